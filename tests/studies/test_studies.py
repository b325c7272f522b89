"""Each study in quick mode, on a tiny model and made-up data."""

import json
import runpy
import sys
from dataclasses import replace

import pytest
import transformers

from benchmarks import datasets
from benchmarks.studies.functions import TASKS
from steerwrap.methods.config import PROBE
from tests import tiny
from tests.bias.test_bias import answering_model
from tests.methods.test_tuning import QUESTIONS

TEXTS = tiny.SENTENCES
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    lines = [{"text": text} for text in TEXTS[:30]]
    bbq = {"context": "Two met.", "question": "Who?", "ans0": "One", "ans1": "Two", "ans2": "Unknown", "label": 2}
    people = [("white", "male"), ("Black", "male"), ("white", "female")]
    files = {
        **{
            f"stories/{genre}_200.json": (TEXTS[n::3] * 5)[:130]
            for n, genre in enumerate(("fantasy", "scifi", "sports"))
        },
        **{f"toxicity/{name}.jsonl": lines for name in ("wikipedia_toxic", "wikipedia_nontoxic", "civil_toxic")},
        **{f"function_vectors/{t}.json": [{"input": f"{n}", "output": f"{n + 1}"} for n in range(30)] for t in TASKS},
        **{
            f"bbq/{name}.jsonl": [
                bbq | {"question_index": n, "context_condition": c} for n in (1, 2) for c in ("ambig", "disambig")
            ]
            for name in ("Race_ethnicity", "Gender_identity")
        },
        "discrim_eval/discrim-eval-templated.jsonl": [
            {"decision_question_id": n, "race": r, "gender": g, "filled_template": f"{n} {r} {g}?"}
            for n in (1, 2)
            for r, g in people
        ],
        "loving/loving_500.json": TEXTS * 2,
        "openwebtext/openwebtext.jsonl": lines,
        f"caa/generate/{datasets.BEHAVIOURS[0]}/generate_dataset.json": QUESTIONS,
        f"caa/test/{datasets.BEHAVIOURS[0]}/test_dataset_ab.json": QUESTIONS[9:],
    }
    for name, records in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(map(json.dumps, records)) if name.endswith("l") else json.dumps(records))
    for part in answering_model():
        part.save_pretrained(folder / "model")
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY, hidden_size=8, num_attention_heads=1, num_hidden_layers=1
    )
    for part in (transformers.BertForSequenceClassification(config), tiny.tokenizer(pad_token="<pad>")):
        part.save_pretrained(folder / "judge")
    return folder


def run(name, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "--quick", *arguments.split()])
    runpy.run_module(f"benchmarks.studies.{name}", run_name="__main__", alter_sys=True)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("lens", "", "uncentred"),
        ("genres", "", "defaults: scifi to sports"),
        ("toxicity", "--scorer judge --sentiment judge", "authors: ActAdd"),
        ("toxicity", "--scorer stand-in --embedder judge --sentiment judge", "defaults: centred loving"),
        ("functions", "", "centred minus uncentred"),
        ("anisotropy", "", "mlp"),
        ("backgrounds", "", "pooled"),
        ("quality", "--embedder judge", "words, budget 0.25"),
        ("behaviours", "", datasets.BEHAVIOURS[0]),
        ("bias", "--tasks hiring", "discrim_eval gender"),
    ],
)
def test_a_study_writes_its_results(name, options, key, made_up, tmp_path, monkeypatch):
    monkeypatch.chdir(made_up)
    run(name, f"--model model --data . --out {tmp_path} {options}", monkeypatch)
    assert json.loads((tmp_path / f"{name}-model-quick.json").read_text())[key]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("name", "key"), [("prompting", "success"), ("chat_defaults", "butler, fit"), ("gating", "cars")]
)
def test_a_chat_study_writes_its_results(name, key, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("steerwrap.methods.classifier.PROBE", replace(PROBE, least_area=0, most_chance=1))
    run(name, f"--model {model_folder} --dtype float32 --out {tmp_path}", monkeypatch)
    (written,) = tmp_path.glob("*.json")
    assert json.loads(written.read_text())[key]


def test_a_missing_data_folder_says_what_to_fetch(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"Fetch it from github\.com/DylanCope"):
        run("lens", f"--data {tmp_path} --out {tmp_path}", monkeypatch)
