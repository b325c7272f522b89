"""The package as a stranger gets it: built, and installed in clean environments outside the checkout."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests import tiny
from tests.bias.test_bias import answering_model

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MAIN_JOB = ["extract --model model --texts texts.txt --out vector", "generate --model model --vector vector Hello"]
NEEDING_EXTRAS = {
    "convert vector --out vector.gguf": "gguf",
    "inspect --vector vector --plots plots": "plot",
    "bias --model model --tasks hiring --attributes race --limit 6 --out audit": "plot",
}


def run(folder, *command, check=True):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def environment(folder, *requirements):
    run(folder, sys.executable, "-m", "venv", "env")
    run(folder, folder / "env/bin/pip", "install", *requirements)
    return folder / "env/bin"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT, sys.executable, "-m", "build", "--outdir", folder)
    return next(folder.glob("*.whl")), next(folder.glob("*.tar.gz"))


def test_every_command_from_the_wheel_and_the_main_job_from_each_source(built, tmp_path):
    for part in answering_model():
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "texts.txt").write_text("\n".join(tiny.SENTENCES[:20]))
    (tmp_path / "texts.parquet").touch()
    tools = environment(tmp_path, built[0])

    def steerwrap(line, check=True):
        return run(tmp_path, tools / "steerwrap", *line.split(), check=check)

    more = ["inspect --model model --vector vector", "convert vector --lora-for model --out lora"]
    for line in (*MAIN_JOB, *more, "extract --model model --texts texts.txt --method fit --out fitted"):
        steerwrap(line)
    # A random model may have no winner, and there is no Hub to push to.
    assert "samples" in steerwrap("tune --model model --texts texts.txt --samples 2 --out tuned", check=False).stdout
    assert "no file or folder" in steerwrap("push ./nothing you/vector", check=False).stderr
    for line, extra in (NEEDING_EXTRAS | {"extract --model model --texts texts.parquet --out x": "parquet"}).items():
        assert f"'{extra}' extra" in (error := steerwrap(line, check=False).stderr) and "Traceback" not in error
    run(tmp_path, tools / "pip", "install", f"{built[0]}[gguf,plot]")
    for line in NEEDING_EXTRAS:
        steerwrap(line)
    for source in (built[1], f"git+{ROOT.as_uri()}"):
        run(tmp_path, tools / "pip", "install", "--force-reinstall", "--no-deps", source)
        for line in MAIN_JOB:
            steerwrap(line)


def test_the_suite_passes_on_the_lowest_versions_claimed(built, tmp_path):
    extras = [each for name, needs in PROJECT["optional-dependencies"].items() if name != "dev" for each in needs]
    lowest = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"] + extras]
    tools = environment(tmp_path, f"{built[0]}[dev]", *lowest)
    run(ROOT, tools / "pytest", "--numprocesses", "2", "-p", "no:cacheprovider")
