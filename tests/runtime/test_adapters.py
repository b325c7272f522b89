import logging

import pytest
import torch

import steerwrap
from steerwrap import SteeredModel, SteeringVector
from tests import reference, tiny

IDS = torch.tensor(tiny.PROMPTS[:1])
A, B = tiny.vector(1), tiny.vector(2, [0, 2], strength=0.5)


def assert_steers(model, *steering):
    tiny.close(model(IDS).logits[0], reference.logits(tiny.model(), tiny.PROMPTS[0], steering))


@pytest.fixture
def steered():
    steered = SteeredModel(tiny.model(), A)
    steered.add_adapter("b", B)
    return steered


def test_the_first_adapter_is_active_and_later_ones_wait(steered):
    assert steered.active_adapters == ["default"]
    assert_steers(steered, (A, 1))
    assert_steers(steered.get_base_model(), (A, 1))


@pytest.mark.parametrize(
    ("choice", "terms"),
    [("b", [(B, 1)]), (["b", "default"], [(A, 1), (B, 1)]), ({"b": -2}, [(B, -2)]), (None, []), (-A, [(A, -1)])],
)
def test_set_adapter_takes_every_kind_of_choice(steered, choice, terms):
    steered.set_adapter(choice)
    assert_steers(steered, *terms)


def test_deleting_never_activates_another(steered):
    steered.delete_adapter("default")
    steered.add_adapter("c", A)
    assert steered.active_adapters == []
    assert_steers(steered)


def test_a_name_in_use_needs_overwrite_and_then_takes_effect(steered):
    with pytest.raises(ValueError, match="overwrite=True"):
        steered.add_adapter("default", B)
    assert_steers(steered, (A, 1))
    steered.add_adapter("default", B, overwrite=True)
    assert_steers(steered, (B, 1))


def test_a_weighted_adapter_takes_negative_weights_and_differing_layers(steered):
    steered.add_weighted_adapter(["default", "b"], [0.5, -2], "mix")
    steered.set_adapter("mix")
    assert_steers(steered, (A, 0.5), (B, -2))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m: m.set_adapter("typo"),
        lambda m: m.set_adapter({"b": 1e39}),
        lambda m: m.set_adapter(["b", None]),
        lambda m: m.delete_adapter("typo"),
        lambda m: m.add_adapter("default", B * 1e39, overwrite=True),
        lambda m: m.add_weighted_adapter(["b", "typo"], [1, 1], "mix"),
        lambda m: m.add_weighted_adapter(["b"], [1, 1], "mix"),
        *(lambda m, name=name: m.add_adapter(name, B) for name in ("../up", "a/b", "a\\b", "", "..", "README.md", 3)),
    ],
)
def test_a_mistake_changes_nothing(steered, mistake):
    with pytest.raises(steerwrap.SteeringError):
        mistake(steered)
    assert dict(steered.adapters) == {"default": A, "b": B}
    assert_steers(steered, (A, 1))


@pytest.mark.parametrize(
    ("vector", "cause"),
    [
        (tiny.vector(layers=[1, 99]), "Layer 99 is out of range"),
        (tiny.vector(width=1), "width is 1"),
        (tiny.vector(model_type="gpt2"), "model type is gpt2"),
        (tiny.vector(depth=12), "depth is 12"),
        ("some/folder", "from_pretrained"),
    ],
)
def test_a_wrong_vector_leaves_the_model_untouched(vector, cause):
    model = tiny.model()
    with pytest.raises(ValueError, match=cause):
        SteeredModel(model, vector)
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in tiny.model().modules()]


def test_the_same_architecture_under_another_name_is_logged_once(caplog):
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            SteeredModel(tiny.model(), tiny.vector(base_model="someone/fine-tune"))
    assert caplog.text.count("someone/fine-tune") == 1


def test_wrapping_twice_never_steers_twice(steered):
    for target in (steered, steered.get_base_model(), steered.model):
        with pytest.raises(ValueError, match="already wrapped"):
            SteeredModel(target, B)
    assert_steers(steered, (A, 1))
    assert_steers(SteeredModel(steerwrap.unload(steered.get_base_model()), B), (B, 1))
    with pytest.raises(ValueError, match="unloaded"):
        steered(IDS)


def test_unloading_keeps_the_users_hooks_and_later_patches(steered):
    calls, block = [], steered.model.layers[1]
    block.register_forward_hook(lambda *_: calls.append("hook"))
    ours = block.forward
    block.forward = lambda *args, **kwargs: (calls.append("patch"), ours(*args, **kwargs))[1]
    assert_steers(steered.unload())
    assert calls == ["patch", "hook"]


def test_adapters_save_as_peft_lays_them_out(steered, tmp_path):
    steered.save_pretrained(tmp_path)
    assert SteeringVector.from_pretrained(tmp_path / "b") == B
    assert not list(tmp_path.rglob("adapter_config.json"))
    loaded = SteeredModel.from_pretrained(tiny.model(), tmp_path)
    assert_steers(loaded, (A, 1))
    with pytest.raises(ValueError, match="subfolder='b'"):  # or the top vector would load under b's name
        loaded.load_adapter(tmp_path, "b")
    loaded.load_adapter(tmp_path, "second", subfolder="b")
    assert dict(loaded.adapters) == {"default": A, "second": B}


@pytest.mark.parametrize("deleted", ["default", "b"])
@pytest.mark.parametrize("checkpoint", [{}, {"state_dict": None}])
def test_a_save_never_passes_off_a_deleted_adapter_as_its_own(steered, tmp_path, deleted, checkpoint):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    steered.save_pretrained(tmp_path)
    before = files()
    steered.delete_adapter(deleted)
    steered.add_adapter("new", A)
    with pytest.raises(ValueError, match=rf"holds \['{deleted}'\]"):
        steered.save_pretrained(tmp_path, **checkpoint)
    assert files() == before
    steered.add_adapter(deleted, 2 * B)
    steered.save_pretrained(tmp_path, **checkpoint)
    assert SteeringVector.from_pretrained(tmp_path, subfolder=deleted.replace("default", "")) == 2 * B
