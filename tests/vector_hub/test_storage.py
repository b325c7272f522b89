import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import ModelCard

from tests import tiny
from vector_hub import Probe, SteeringVector, VectorFileError

FILE = "steering_vector.safetensors"
FULL = SteeringVector(
    {0: [1.0, -2.5, 0.125], 11: [0.0, 3.0, 4.0]},
    strength=-0.75,
    positions=(0, -1),
    operator="clamp",
    preserve_norm=True,
    base_model="openai-community/gpt2",
    revision="607a30d",
    model_type="gpt2",
    depth=12,
    method="contrastive",
    data_size=40,
    settings={"read": "last"},
    usable_range=(0.5, 1.5),
    scores={"effect": 0.25},
)
PROBE = Probe(
    [0.5, 0.0, -1.0],
    layer=4,
    bias=-2.0,
    threshold=0.75,
    turn=((1, 7), 1, (2,), 32),
    description="Cooking",
    depth=12,
    scores={"hit_rate": 0.875},
)
GATED = FULL.replace(operator="cap", targets={11: -1.5}, description="A cap").unless(PROBE)
GATED = GATED.replace(samples=[("Hi", "Hello", "Ahoy")])


def test_format_version_2_still_opens():
    assert SteeringVector.from_pretrained(Path(__file__).with_name("format_2.safetensors")) == GATED
    assert Probe.from_pretrained(Path(__file__).with_name("format_2_probe.safetensors")) == PROBE


def test_a_gated_vector_carries_its_probe_and_a_probe_travels_alone(tmp_path):
    GATED.save_pretrained(tmp_path / "vector")
    PROBE.save_pretrained(tmp_path / "probe")
    assert SteeringVector.from_pretrained(tmp_path / "vector") == GATED != GATED.replace(gate=None).when(PROBE)
    assert Probe.from_pretrained(tmp_path / "probe") == PROBE != PROBE.replace(weight=[1, 2, 3])
    assert "unless a probe at layer 4" in (tmp_path / "vector/README.md").read_text()
    assert "hit_rate" in (tmp_path / "probe/README.md").read_text()
    for source in ("probe", "probe/probe.safetensors"):
        with pytest.raises(VectorFileError, match=r"Probe\.from_pretrained"):
            SteeringVector.from_pretrained(tmp_path / source)


@pytest.mark.parametrize(
    ("lose", "cause"),
    [
        (lambda config, tensors: tensors.pop("probe.weight"), "missing.*probe.weight"),
        (lambda config, tensors: config.pop("gate"), "lacks the gate"),
        (lambda config, tensors: config["gate"].pop("negated"), "negated"),
        (lambda config, tensors: config["gate"]["probe"].pop("threshold"), "missing.*threshold"),
        (lambda config, tensors: config["gate"]["probe"].pop("turn"), "missing.*turn"),
        (lambda config, tensors: config.pop("targets"), "missing.*targets"),
        (lambda config, tensors: tensors["probe.weight"].add_(1), "checksum"),
        (lambda config, tensors: config["targets"].update({"3": 1}), "targets has layer 3"),
    ],
)
def test_a_version_2_file_with_a_missing_part_is_refused(tmp_path, lose, cause):
    GATED.save_pretrained(tmp_path)
    with safetensors.safe_open(tmp_path / FILE, "pt") as file:
        config = json.loads(file.metadata()["steering_vector"])
    tensors = safetensors.torch.load((tmp_path / FILE).read_bytes())
    lose(config, tensors)
    safetensors.torch.save_file(tensors, tmp_path / "x.safetensors", {"steering_vector": json.dumps(config)})
    with pytest.raises(VectorFileError, match=cause):
        SteeringVector.from_pretrained(tmp_path / "x.safetensors")


def test_every_field_survives_and_the_file_travels_alone(tmp_path):
    FULL.save_pretrained(tmp_path / "new/folder")
    assert sorted(os.listdir(tmp_path / "new/folder")) == ["README.md", FILE]  # noqa: PTH208
    assert SteeringVector.from_pretrained((tmp_path / "new/folder" / FILE).rename(tmp_path / "x.safetensors")) == FULL


def test_format_version_1_still_opens():
    assert SteeringVector.from_pretrained(Path(__file__).with_name("format_1.safetensors")) == FULL


def test_a_failed_save_keeps_what_was_there(tmp_path, monkeypatch):
    FULL.save_pretrained(tmp_path)
    (tmp_path / "notes.tmp").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError):
        tiny.vector().save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_killed_save_keeps_what_was_there_and_needs_no_transformers(tmp_path):
    FULL.save_pretrained(tmp_path)
    script = f"""
import os, sys, vector_hub
assert not {{"transformers", "steerwrap"}} & set(sys.modules)
os.fsync = lambda _: os.kill(os.getpid(), 9)
vector_hub.SteeringVector({{1: [1.0]}}).save_pretrained({str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert SteeringVector.from_pretrained(tmp_path) == FULL


def test_the_card_is_rewritten_until_someone_edits_it(tmp_path):
    card = tmp_path / "README.md"
    tiny.vector().save_pretrained(tmp_path)
    FULL.save_pretrained(tmp_path)
    data = ModelCard.load(card).data
    assert (data.base_model, data.base_model_relation, data.library_name) == (FULL.base_model, "adapter", "steerwrap")
    assert '"method": "contrastive"' in card.read_text() and str(tmp_path) not in card.read_text()
    card.write_text(edited := card.read_text().replace("An activation", "My activation"))
    tiny.vector().save_pretrained(tmp_path)
    assert card.read_text() == edited


def test_text_stays_text_in_the_card(tmp_path):
    FULL.replace(method="\n```\n<script>").save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "<script>" not in card and card.count("```") == 4


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"format_version": 3}, {}, "newer.*Upgrade"),
        ({"format_version": None}, {}, "format_version"),
        ({"colour": "red"}, {}, "unknown fields.*colour"),
        ({"width": 4}, {}, "width 4"),
        ({"depth": 5}, {}, "out of range"),
        ({"strength": "1"}, {}, "finite number"),
        ({}, {"layer.3": torch.ones(3)}, "lists layers"),
        ({}, {"layer.0": torch.ones(3)}, "checksum"),
        ({}, {"layer.0": torch.full((3,), torch.nan)}, "NaN"),
        ({}, {"extra": torch.ones(3)}, "'extra'"),
    ],
)
def test_a_file_that_disagrees_with_itself_is_refused(tmp_path, config, tensors, cause):
    FULL.save_pretrained(tmp_path)
    with safetensors.safe_open(tmp_path / FILE, "pt") as file:
        metadata = {"steering_vector": json.dumps(json.loads(file.metadata()["steering_vector"]) | config)}
    safetensors.torch.save_file(
        safetensors.torch.load_file(tmp_path / FILE) | tensors, tmp_path / "x.safetensors", metadata
    )
    with pytest.raises(VectorFileError, match=cause):
        SteeringVector.from_pretrained(tmp_path / "x.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda b: b[:-5], "truncated"), (lambda b: b"", "damaged"), (lambda b: b"\0\0\0\1" + b[4:], "limit")],
)
def test_a_damaged_file_is_refused(tmp_path, damage, cause):
    FULL.save_pretrained(tmp_path)
    (tmp_path / FILE).write_bytes(damage((tmp_path / FILE).read_bytes()))
    with pytest.raises(VectorFileError, match=cause):
        SteeringVector.from_pretrained(tmp_path)


def test_other_folders_given_by_mistake_are_named(tmp_path, model_folder):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        SteeringVector.from_pretrained(tmp_path / "missing")
    with pytest.raises(ValueError, match="stays inside"):
        SteeringVector.from_pretrained(tmp_path, subfolder="../other")
    (tmp_path / "adapter_config.json").write_text("{}")
    for source, cause in (
        (tmp_path, "LoRA"),
        (model_folder, "holds a model"),
        (model_folder / "model.safetensors", "no steering"),
    ):
        with pytest.raises(VectorFileError, match=cause):
            SteeringVector.from_pretrained(source)
