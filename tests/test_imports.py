import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may import only itself and those before it. "base" is the modules directly inside steerwrap.
ORDER = ["vector_hub", "base", "export", "runtime", "extraction", "tuning", "analysis", "serving", "bias", "cli"]


def level(module):
    top, *rest = module.split(".")
    return ORDER.index(top if top == "vector_hub" else rest[0] if rest[0] in ORDER else "base")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_imports_go_one_way():
    upward = []
    for path in [*ROOT.glob("steerwrap/**/*.py"), *ROOT.glob("vector_hub/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        if module not in ("steerwrap.__init__", "steerwrap.__main__"):
            ours = [name for name in imports_of(path) if name.startswith(("steerwrap.", "vector_hub."))]
            upward += [(module, name) for name in ours if level(name) > level(module)]
    assert not upward


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_steering_loads_nothing_for_plots_statistics_or_the_command_line():
    modules = loaded_by("from steerwrap import SteeredModel, SteeringVector")
    assert not modules & {"matplotlib", "scipy", "pandas", "typer", "rich", "peft", "gguf", "steerwrap.extraction"}


def test_help_needs_no_torch():
    assert "torch" not in loaded_by("import steerwrap.cli")
