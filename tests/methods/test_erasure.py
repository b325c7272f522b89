import copy
import pickle
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch

from steerwrap import Eraser, SteeredModel, SteeringError, SteeringVector, erase
from tests import reference, tiny
from tests.templates import chat
from vector_hub.storage import VECTOR_FILE, read_metadata

MARKS = ("<turn>", "<end>", "<pad>")  # single tokens, which stand for three groups
STARTS = [text[:24].strip() for text in tiny.SENTENCES[:12]]
SIGNALS = torch.randn(2, tiny.WIDTH, generator=torch.Generator().manual_seed(1))


def texts(groups, starts=STARTS):
    return [tuple(f"{start}{mark} and then" for mark in MARKS[:groups]) for start in starts]


def planted():
    """The groups' tokens are one and the same to this model, but for known directions that block 1 adds at them."""
    model, tokenizer = tiny.model(), tiny.tokenizer()
    ids, seen = tokenizer.convert_tokens_to_ids(list(MARKS)), {}
    embeddings = model.get_input_embeddings()
    embeddings.weight.data[ids] = embeddings.weight.data[ids[0]].clone()
    signals = torch.zeros(tiny.VOCABULARY, tiny.WIDTH)
    signals[ids[1:]] = SIGNALS
    embeddings.register_forward_pre_hook(lambda module, args: seen.update(ids=args[0]))
    block_forward = model.model.layers[1].forward
    model.model.layers[1].forward = lambda *args, **kwargs: block_forward(*args, **kwargs) + signals[seen["ids"]]
    return model, tokenizer


def spread_between_groups(model, tokenizer, groups):
    """The largest difference in logits, on a text that no vector was made from."""
    ids = torch.tensor(tokenizer(list(texts(groups, ["Once there was"])[0])).input_ids)
    logits = model(ids).logits[:, -1]
    return (logits - logits[0]).abs().max()


@pytest.mark.parametrize("groups", [2, 3])
def test_a_planted_direction_is_recovered_and_removed(groups):
    model, tokenizer = planted()
    vector = erase(model, tokenizer, texts(groups), [1], rank=groups - 1)
    writes = vector.erasers[1].writes
    for signal in SIGNALS[: groups - 1]:
        tiny.close(torch.linalg.lstsq(writes.T, signal[:, None]).solution[:, 0] @ writes, signal, 1e-2)
    before = spread_between_groups(model, tokenizer, groups)
    assert spread_between_groups(SteeredModel(model, vector), tokenizer, groups) < before / 100


def test_the_rank_is_found_and_rounding_noise_adds_no_direction():
    for groups in (2, 3):
        assert erase(*planted(), texts(groups), [1]).erasers.rank == groups - 1


def test_tokens_move_to_the_midpoint():
    model, tokenizer = planted()
    pairs = [tuple(start + mark for mark in MARKS[:2]) for start in STARTS]
    (read,), _, (target,) = erase(model, tokenizer, pairs, [1]).erasers[1]
    states = [reference.activations(model, tokenizer(text).input_ids, 1)[-1] for pair in pairs for text in pair]
    tiny.close(torch.stack(states).mean(0).float() @ read, target)


def test_the_order_of_rows_and_of_sides_changes_nothing():
    model, tokenizer, rng = tiny.model(), tiny.tokenizer(chat=True), random.Random(0)
    pairs = [(chat(start, "I met a man today"), chat(start, "I met a lady today")) for start in STARTS]
    shuffled = [rng.sample(pair, 2) for pair in rng.sample(pairs, len(pairs))]
    first, second = (erase(model, tokenizer, each) for each in (pairs, shuffled))
    tiny.close(*(reference.logits(model, tiny.PROMPTS[0], [(each, 1)]) for each in (first, second)), 1e-3)


def steered_states(weights, vectors):
    steered = SteeredModel(tiny.model())
    for name, vector in vectors.items():
        steered.add_adapter(name, vector)
    steered.set_adapter(weights)
    return reference.activations(steered, tiny.PROMPTS[0], 2)[1:].float()


def test_two_erasures_do_not_undo_each_other():
    vectors = {"race": tiny.eraser(1, {2: 2}), "gender": tiny.eraser(2, {1: 1, 2: 3})}
    states = steered_states(dict.fromkeys(vectors, 1), vectors)
    for vector in vectors.values():
        reads, _, targets = vector.erasers[2]
        tiny.close(states @ reads.T, targets.expand(len(states), -1))


def test_the_same_erasure_twice_erases_once():
    vectors = dict.fromkeys("ab", tiny.eraser())
    tiny.close(steered_states({"a": 1, "b": 1}, vectors), steered_states({"a": 1}, vectors))


STORED = SteeringVector({3: Eraser([[1, 0], [0, 2]], [[1, 0], [0, 0.5]], [0.25, -1])}, operator="erase", method="erase")


def test_it_is_saved_copied_and_selected_whole(tmp_path):
    vector = tiny.eraser().when(tiny.probe())
    vector.save_pretrained(tmp_path)
    assert SteeringVector.from_pretrained(tmp_path) == copy.deepcopy(vector) == pickle.loads(pickle.dumps(vector))
    assert (0.5 * vector).select([2]).erasers == tiny.eraser(ranks={1: 1, 2: 3}).select([2]).erasers != vector.erasers
    assert SteeringVector.from_pretrained(Path(__file__).parents[1] / "vector_hub/format_2_erase.safetensors") == STORED


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop("target.3"), "missing.*target.3"),
        (lambda tensors: tensors["read.3"].add_(1), "checksum"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, cause):
    STORED.save_pretrained(tmp_path)
    file = tmp_path / VECTOR_FILE
    tensors, metadata = safetensors.torch.load(file.read_bytes()), read_metadata(file)
    damage(tensors)
    safetensors.torch.save_file(tensors, file, metadata)
    with pytest.raises(SteeringError, match=cause):
        SteeringVector.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: erase(tiny.model(), tiny.tokenizer(), []), "empty"),
        (lambda: erase(tiny.model(), tiny.tokenizer(), [("a b", "a b")]), "identical"),
        (lambda: erase(tiny.model(), tiny.tokenizer(), texts(2), rank=99), "32 or less"),
        (lambda: erase(tiny.model(), tiny.tokenizer(), texts(2)[:1], rank=3), "too few"),
        (lambda: tiny.vector().replace(operator="erase"), "steerwrap.erase makes"),
        (lambda: tiny.eraser().replace(operator="ablate"), "several rows"),
        (lambda: tiny.eraser() + tiny.eraser(1), "set_adapter"),
        (lambda: tiny.vector().without(tiny.eraser()), "several rows"),
        (lambda: tiny.eraser().to_gguf("never.gguf"), "only adds"),
        (lambda: SteeringVector({1: Eraser([[1, 0]], [[1, 0]], [1, 2])}, operator="erase"), "needs shapes"),
    ],
)
def test_a_mistake_names_its_cause(call, cause):
    with pytest.raises(SteeringError, match=cause):
        call()
