"""Runs the docs' Python blocks and steerwrap commands, with a small random model in place of each real one."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

from docs import build_reference
from steerwrap.cli import app
from steerwrap.methods.config import PROBE
from tests import tiny
from tests.vector_hub.test_hub import hub  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOR_CHAT_MODELS = ("README.md", "probes.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("steerwrap ")]


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = transformers.GPTJConfig(vocab_size=tiny.VOCABULARY, n_embd=8, n_layer=8, n_head=1, rotary_dim=4)
    model = transformers.GPTJForCausalLM(config).eval()
    tokenizer = tiny.tokenizer(chat=page.name in FOR_CHAT_MODELS, pad_token="<pad>")
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(list("ABCD"))] = 6  # so that it can take the bias test
    for part in (model, tokenizer):
        part.save_pretrained("small")
    for seed, name in enumerate(("fantasy", "loving")):
        tiny.vector(seed, [5, 6, 7], width=8).save_pretrained(f"out/{name}")
    Path("docs").symlink_to(ROOT / "docs")
    # A random model knows no subjects, so its probe may be no better than chance.
    monkeypatch.setattr("steerwrap.methods.classifier.PROBE", replace(PROBE, least_area=0, most_chance=1))

    def on_the_small_model(text):
        return re.sub(r"openai-community/gpt2|HuggingFaceTB/[\w.-]+", "small", text)

    names = {"model": model, "tokenizer": tokenizer, "batch": tiny.batch(tiny.PROMPTS[:2])}
    for block in blocks(page, "python"):
        exec(on_the_small_model(block), names)
    for command in commands(page):
        shorter = ["--limit", "6", "--tasks", "hiring"] * command.startswith("steerwrap bias")
        result = CliRunner().invoke(app, shlex.split(on_the_small_model(command))[1:] + shorter, catch_exceptions=False)
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]


def test_the_reference_is_built_from_todays_docstrings():
    assert build_reference.PAGE.read_text(encoding="utf-8") == build_reference.page()
