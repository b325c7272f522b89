import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from steerwrap import SteeringVector, contrastive
from tests import reference, tiny


def confident_model():
    model = tiny.model()
    model.lm_head.weight.data *= 6
    return model


@torch.no_grad()
def drift_and_entropy_rise(model, vector, opening=()):
    """On 64 texts from transformers' own sampler."""
    prompts = torch.tensor([[*opening, first] for first in range(40, 104)])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        ids = model.generate(prompts, do_sample=True, top_k=0, max_new_tokens=28)
    plain = Categorical(logits=model(ids).logits[:, -24:])
    with reference.hooked(reference.blocks_of(model), [(vector, 1)]):
        steered = Categorical(logits=model(ids).logits[:, -24:])
    return kl_divergence(plain, steered).mean().item(), (steered.entropy() - plain.entropy()).mean().item()


def test_a_default_vector_moves_predictions_by_the_stated_drift():
    model = confident_model()
    vectors = [contrastive(model, tiny.tokenizer(), [("I love it", "I hate them")], seed=seed) for seed in range(5)]
    drifts = torch.tensor([drift_and_entropy_rise(model, vector)[0] for vector in vectors])
    assert drifts.mean() == pytest.approx(0.8, abs=0.1) and drifts.max() < 1.2  # each is judged on eight texts


def test_a_direction_that_only_confuses_the_model_is_held_to_the_stated_entropy():
    model, tokenizer = confident_model(), tiny.tokenizer()
    model.model.embed_tokens.weight.data[tokenizer("<end>").input_ids, 0] = 100
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data[0] = 0  # nothing reads this coordinate, so a shift along it only drowns the others
    drift, rise = drift_and_entropy_rise(model, contrastive(model, tokenizer, [("It<end>", "It is")]))
    assert rise == pytest.approx(0.2, abs=0.05) and drift < 0.4


def test_a_chat_models_replies_are_held_to_the_drift_too():
    model, chat = confident_model(), tiny.tokenizer(chat=True)
    opening = chat.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True).input_ids

    def surer_in_replies(module, args, kwargs):
        ids = kwargs["input_ids"]
        if kwargs["cache"] is None or not kwargs["cache"].get_seq_length():
            model.model.norm.weight.data.fill_(2 if ids[0, :2].tolist() == opening[:2] else 1)

    model.model.register_forward_pre_hook(surer_in_replies, with_kwargs=True)
    vector = contrastive(model, chat, [("I love it", "I hate them")])
    assert drift_and_entropy_rise(model, vector, opening)[0] == pytest.approx(0.8, abs=0.2)


def test_several_named_layers_are_calibrated_and_one_is_not():
    both, pairs = (confident_model(), tiny.tokenizer()), [("I love it", "I hate them")]
    assert contrastive(*both, pairs, [1, 2]) == contrastive(*both, pairs) != contrastive(*both, pairs, calibrated=False)
    assert contrastive(*both, pairs, [2]).strength == contrastive(*both, pairs, "all", calibrated=False).strength == 1
    assert contrastive(*both, pairs, "all").select([2]).strength == 1


def test_a_calibration_never_carries_over_to_something_else(tmp_path):
    (-2 * tiny.vector(layers=range(8)).calibrated(0.125)).save_pretrained(tmp_path)
    vector = SteeringVector.from_pretrained(tmp_path)
    assert vector.strength == vector.select(range(8)).strength == vector.replace(operator="add").strength == -0.25
    assert vector.select([3]).strength == vector.replace(operator="ablate").strength == -2
    assert vector.select([1, 2]).strength == -1 and vector.select([1, 2]).select([1]).strength == -2
    assert tiny.vector(layers=range(8)).calibrated(0.5).select([1, 2]).strength == 1
    assert vector.replace(operator="clamp", strength=0.5).strength == 0.5
    assert vector.replace(strength=3).select([1]).strength == 3
    trained = tiny.vector(strength=0.7)
    assert trained.select([1]).strength == trained.replace(operator="ablate").strength == 0.7
