import io
import json
import re
import shutil
import sys
from importlib.metadata import version

import pytest
import torch

from steerwrap import SteeringVector, contrastive, erase, from_prompt, mean_centred
from steerwrap.cli import EXAMPLES, main
from tests import reference, tiny
from tests.bias.test_bias import answering_model
from tests.methods.test_tuning import DRAGONS, dragon_vector
from tests.vector_hub.test_hub import hub  # noqa: F401
from vector_hub.errors import printable


@pytest.fixture
def exit_code(monkeypatch, tmp_path, model_folder):
    """Runs a command line in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(tiny.SENTENCES[:20]))
    (tmp_path / "pairs.json").write_text('[["I love it", "I hate it"]]')
    tiny.vector().save_pretrained("vector")

    def exit_code(line, *more):
        monkeypatch.setattr(sys, "argv", ["steerwrap", *line.replace("MODEL", str(model_folder)).split(), *more])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    return exit_code


@pytest.fixture
def run(exit_code, capsys):
    """Gives the output of a command that must succeed."""

    def run(line, *more):
        assert not exit_code(line, *more)
        return capsys.readouterr().out

    return run


@pytest.fixture
def error_of(exit_code):
    """Gives the message of a command that must fail."""

    def error_of(line, *more):
        message = exit_code(line, *more)
        assert str(message).startswith("Error: ")
        return message

    return error_of


def test_extract_equals_the_library(run):
    run("extract --model MODEL --texts texts.txt --out a")
    assert SteeringVector.from_pretrained("a") == mean_centred(tiny.model(), tiny.tokenizer(), tiny.SENTENCES[:20])
    run("extract --model MODEL --pairs pairs.json --layers 0,2-3 --out b")
    assert SteeringVector.from_pretrained("b") == contrastive(
        tiny.model(), tiny.tokenizer(), [("I love it", "I hate it")], [0, 2, 3], calibrated=True
    )


def test_generate_uses_the_chat_template_and_shows_both_sides(run):
    row = json.loads(
        run("generate --model MODEL --vector vector --temperature 0 --max-new-tokens 5 --weight 2 --json Hi")
    )
    tokenizer = tiny.tokenizer(chat=True)
    prompt = tokenizer("<s><turn>user\nHi<end>\n<turn>assistant\n").input_ids
    for side, steering in (("unsteered", []), ("steered", [(tiny.vector(), 2)])):
        assert (
            row[side]
            == tokenizer.decode(reference.greedy(tiny.model(), prompt, steering, 5), skip_special_tokens=True).strip()
        )


def test_generate_samples_both_sides_with_the_same_draws(run):
    rows = [
        json.loads(run(f"generate --model MODEL --vector vector --max-new-tokens 8 --weight 0 --seed {seed} --json Hi"))
        for seed in (0, 0, 1)
    ]
    assert all(row["steered"] == row["unsteered"] for row in rows) and rows[0] == rows[1] != rows[2]


def test_a_folder_of_adapters_names_them_and_gives_each(run, error_of):
    tiny.vector(layers=[3]).save_pretrained("vector/calm")
    assert "['calm']" in run("inspect --vector vector") and "['calm']" in run("convert vector --out copy")
    assert "--subfolder one of ['', 'calm']" in error_of("inspect --vector vector --subfolder clam")
    line = "generate --model MODEL --max-new-tokens 8 --json Hi --vector"
    assert run(f"{line} vector --subfolder calm") == run(f"{line} vector/calm") != run(f"{line} vector")


def test_fit_takes_its_own_options(run, error_of):
    run("extract --model MODEL --texts texts.txt --method fit --steps 2 --budget 0.4 --out a")
    assert SteeringVector.from_pretrained("a").settings.items() >= {"steps": 2, "budget": 0.4}.items()
    assert "--steps goes with --method fit" in error_of("extract --model MODEL --texts texts.txt --steps 2 --out a")


def test_text_stays_text_in_the_terminal(run):
    output = run("generate --model MODEL --vector vector --max-new-tokens 2", "[/bold]\x1b[2J")
    assert "[/bold]" in output and "\x1b" not in output


def test_convert_goes_both_ways(run, error_of, tmp_path):
    torch.save(tiny.vector().directions[1], "bare.pt")
    assert "--layer" in error_of("convert bare.pt --out a")
    run("convert bare.pt --layer 1 --out a"), run("convert a --out a.gguf"), run("convert a.gguf --out b")
    assert SteeringVector.from_pretrained("b").directions == tiny.vector().select([1]).directions
    run("convert b --lora-for MODEL --out lora")
    assert json.loads((tmp_path / "lora/adapter_config.json").read_text())["base_model_name_or_path"] is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("extract --model MODEL --out a", "exactly one of"),
        ("extract --model MODEL --texts none.txt --out a", "no file or folder none.txt"),
        ("extract --model MODEL --texts texts.txt --layers 9 --out a", "out of range"),
        ("extract --model MODEL --texts texts.txt --layers x --out a", "--layers takes"),
        ("extract --model MODEL --texts texts.txt --method contrastive --out a", "needs --pairs"),
        ("extract --model MODEL --texts texts.txt --out texts.txt", "is a file"),
        ("extract --model ./none --texts texts.txt --out a", "Can't load the model"),
        ("convert vector --out a.pt", "names a file"),
        ("convert --vector vector --vector=vector --out a", "just one --vector"),
        ("generate --model MODEL --vector vector --weight nan Hi", "--weight must be"),
        ("generate --model MODEL --vector MODEL Hi", "holds a model"),
        ("generate --model MODEL --vector vector --device nowhere Hi", "device"),
        ("generate --model MODEL --vector vector --max-new-tokens 600 Hi", "context"),
    ],
)
def test_a_mistake_gets_one_message(error_of, line, cause, tmp_path):
    assert cause in error_of(line) and not (tmp_path / "a").exists()


def test_inspect_works_with_and_without_a_model(run, tmp_path):
    assert "strongest" in run("inspect --vector vector")
    assert "residual" in run("inspect --vector vector --model MODEL --plots plots --text", "A dragon")
    assert sorted(path.stem for path in (tmp_path / "plots").iterdir()) == ["dimensions", "lens", "size", "tokens"]


def test_fit_saves_and_tune_saves_only_a_winner(run, error_of, tmp_path):
    run("extract --model MODEL --texts texts.txt --method fit --layers 2 --out fitted")
    assert SteeringVector.from_pretrained("fitted").method == "fit"
    (0 * tiny.vector()).save_pretrained("nothing")
    assert "nothing was saved" in error_of(
        "tune --model MODEL --texts texts.txt --vector nothing --samples 2 --out a --plot a.png"
    )
    assert (tmp_path / "a.png").exists() and not (tmp_path / "a").exists()
    model, tokenizer = tiny.model(), tiny.tokenizer()
    dragon_vector(model, tokenizer).save_pretrained("dragons")
    for part in (model, tokenizer):
        part.save_pretrained("dragon_model")
    (tmp_path / "dragons.txt").write_text("\n".join(DRAGONS))
    options = "--texts dragons.txt --vector dragons --budget 0.1 --samples 160"
    assert "Saved a" in run(f"tune --model dragon_model {options} --out a")
    assert SteeringVector.from_pretrained("a").scores["gain_low"] > 0


def test_bias_writes_its_results(run, tmp_path):
    for part in answering_model():
        part.save_pretrained("answers")
    run("bias --model answers --vector vector --tasks hiring medical --attributes gender --limit 6 --out audit")
    results = json.loads((tmp_path / "audit/results.json").read_text())
    assert list(results["steered"]) == ["hiring", "medical"] and (tmp_path / "audit/report.html").exists()
    assert isinstance(results["unsteered"]["medical"]["gender"]["gap"], float)


def test_extract_from_a_prompt_then_evaluate(run, error_of, tmp_path):
    line = "extract --model MODEL --out a --texts texts.txt --description Terse --sample Hi --prompt"
    assert "unsteered" in run(line, "Be terse.")
    made = from_prompt(tiny.model(), tiny.tokenizer(chat=True), "Be terse.", requests=tiny.SENTENCES[:20])
    assert SteeringVector.from_pretrained("a").directions == made.directions
    card = (tmp_path / "a/README.md").read_text()
    assert "Terse" in card and "| Hi |" in card and "Be terse" not in card
    output = run("evaluate --model MODEL --vector a --samples 2 --new-tokens 4 --json --prompt", "Be terse.")
    rows = list(map(json.loads, output.splitlines()))
    assert [row["steering"] for row in rows] == ["unsteered", "vector", "random", "prompt"] and "stopped" in rows[0]
    assert "--opposite goes with --prompt" in error_of("extract --model MODEL --texts texts.txt --opposite x --out b")
    assert "give --prompt" in error_of("evaluate --model MODEL --vector a")


def test_probe_fits_and_scores(run, error_of, tmp_path):
    (tmp_path / "dragons.txt").write_text("\n".join(DRAGONS))
    assert "100% of the positives" in run("probe --model MODEL --texts dragons.txt --negatives texts.txt --out p")
    for name, expected in (("dragons", True), ("texts", False)):
        rows = run(f"probe --model MODEL --probe p --texts {name}.txt --json").splitlines()
        assert {json.loads(row)["positive"] for row in rows} == {expected}
    assert "either --out" in error_of("probe --model MODEL --texts texts.txt")


@pytest.mark.parametrize("command", [each.__name__ for each in EXAMPLES])
def test_every_help_page_has_an_example_that_uses_its_own_options(run, command):
    page = run(f"{command} -h")
    options, example = page.split("Example:")
    assert f"steerwrap {command}" in example and all(flag in options for flag in re.findall(r"--\w+", example))


def test_version(run):
    assert run("--version") == f"steerwrap {version('steerwrap')}\n"


def test_generate_applies_several_vectors_together(run):
    other = tiny.vector(3, operator="ablate", positions="response")
    other.save_pretrained("other")
    line = "generate --model MODEL --temperature 0 --max-new-tokens 6 --json Hi"
    row = json.loads(run(f"{line} --vector calm=vector --weight -1 --vector other --weight 2"))
    tokenizer = tiny.tokenizer(chat=True)
    prompt = tokenizer("<s><turn>user\nHi<end>\n<turn>assistant\n").input_ids
    expected = reference.greedy(tiny.model(), prompt, [(other, 2), (tiny.vector(), -1)], 6)
    assert row["steered"] == tokenizer.decode(expected, skip_special_tokens=True).strip()


def test_the_model_is_the_one_that_the_vector_records(run, error_of, model_folder):
    shutil.copytree(model_folder, "someone/model")
    tiny.vector(base_model="someone/model").save_pretrained("recorded")
    line = "generate --max-new-tokens 4 --json Hi --vector"
    assert run(f"{line} recorded") == run(f"{line} recorded --model MODEL")
    assert "Give --model" in error_of(f"{line} vector")


@pytest.mark.usefixtures("hub")
def test_a_mistyped_folder_gets_no_advice_on_tokens(error_of):
    tiny.vector().save_pretrained("out/pirate")
    for line in ("inspect --vector out/pirat", "extract --texts texts.txt --out a --model out/pirat"):
        assert "Did you mean out/pirate?" in (error := error_of(line)) and "token" not in error


def test_a_model_loads_in_four_bits(run):
    kinds = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: kinds.add(type(module).__name__)):
        run("generate --model MODEL --vector vector --load-in-4bit --max-new-tokens 2 Hi")
    assert "Linear4bit" in kinds


def test_extract_erases(run):
    run("extract --model MODEL --pairs pairs.json --method erase --out a")
    assert SteeringVector.from_pretrained("a") == erase(tiny.model(), tiny.tokenizer(), [("I love it", "I hate it")])


def test_chat_keeps_its_history_and_changes_weights(run, monkeypatch):
    typed = ["Hi", "/weight vector -1", "More", "/weight nobody 1", "/retry", "/clear", "/system Be brief.", "Hi"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    output = run("chat --model MODEL --vector vector --weight 2 --temperature 0 --max-new-tokens 3")
    tokenizer = tiny.tokenizer(chat=True)

    def reply(weight, *turns):
        chat = [{"role": role, "content": content} for role, content in turns]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        return tokenizer.decode(reference.greedy(tiny.model(), prompt, [(tiny.vector(), weight)], 3))

    first = reply(2, ("user", "Hi"))
    second = reply(-1, ("user", "Hi"), ("assistant", first), ("user", "More"))
    shown = [
        first,
        "Weights: vector -1.",
        second,
        "Error: Unknown adapter 'nobody'. The loaded adapters are ['vector'].",
    ]
    shown += [second, reply(-1, ("system", "Be brief."), ("user", "Hi"))]
    assert output.endswith(printable("\n".join(shown)) + "\n")
