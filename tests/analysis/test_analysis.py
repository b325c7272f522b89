import io

import pytest
import torch
from rich.console import Console

from steerwrap import SteeringVector, analysis, mean_activation, next_token_logprobs
from tests import reference, tiny

TEXTS = [f"The old wizard said {sentence}" for sentence in tiny.SENTENCES[:5]]


def draws(result):
    result.plot().savefig(buffer := io.BytesIO(), format="png")
    return buffer.tell() > 1000


def test_the_lens_is_the_head_on_the_normed_vector_without_the_bias(kind):
    model, tokenizer, vector = tiny.model(kind), tiny.tokenizer(), -tiny.vector()
    norm = model.transformer.ln_f if kind == "gpt2" else model.model.norm
    norm.weight.data.uniform_(0.5, 2)
    scores = model.lm_head(norm(-vector.directions[2]))[: len(tokenizer)]
    if kind == "gpt2":
        norm.bias.data.normal_(std=10)
    lens = analysis.logit_lens(model, tokenizer, vector, top=3)
    assert lens.top[2] == [tokenizer.decode([token]) for token in scores.topk(3).indices]
    assert lens.bottom[2] == [tokenizer.decode([token]) for token in (-scores).topk(3).indices] and draws(lens)


@pytest.mark.parametrize("part", ["residual", "attention", "mlp"])
def test_anisotropy_equals_the_mean_over_all_pairs(kind, part):
    model, tokenizer, seen = tiny.model(kind), tiny.tokenizer(), []
    curves = analysis.anisotropy(model, tokenizer, TEXTS)
    block = reference.blocks_of(model)[2]
    module = {"residual": block, "attention": block.attn if kind == "gpt2" else block.self_attn, "mlp": block.mlp}[part]
    module.register_forward_hook(lambda _, __, output: seen.append(output[0][0] if part == "attention" else output[0]))
    for tokens in tokenizer(TEXTS).input_ids:
        reference.run(model, tokens)
    states = torch.cat(seen)
    cosines = torch.cosine_similarity(states[:, None], states[None], dim=2)
    assert curves[part][2] == pytest.approx(cosines[~torch.eye(len(states), dtype=bool)].mean().item(), abs=1e-5)


def test_similarity_and_dimensions():
    a, b = SteeringVector({1: [3.0, 0, -4, 0], 2: [1.0, 0, 0, 0]}), SteeringVector({1: [1.0, 0, 0, 0]})
    curves = analysis.similarity({"$a^": a, "_b$": -b})
    assert curves == {"$a^ / _b$": {1: pytest.approx(-0.6)}} and draws(curves)
    dimensions = analysis.strongest_dimensions(a, top=2, bins=2)
    assert (
        dimensions.top[1] == [2, 0] and dimensions.pooled[0].tolist() == pytest.approx([0.6, 0.8]) and draws(dimensions)
    )
    with pytest.raises(ValueError, match="shared layer"):
        analysis.similarity({"a": a.select([2]), "b": b})


def test_token_scores_are_cosines_and_text_stays_text():
    model, tokenizer, vector, text = tiny.model(), tiny.tokenizer(), tiny.vector(), "A <b>dragon</b> 🐉 [red]$x^$\x1b"
    result = analysis.token_scores(model, tokenizer, vector, text, layer=2)
    states = reference.activations(model, tokenizer(text).input_ids, 2)
    assert result.scores == pytest.approx(
        torch.cosine_similarity(states, vector.directions[2][None]).tolist(), abs=1e-5
    )
    assert "".join(result.tokens) == text and "<b>" not in result._repr_html_() and "&lt;" in result._repr_html_()
    Console(file=(plain := io.StringIO())).print(result)
    assert "[red]" in plain.getvalue() and "\x1b" not in plain.getvalue()
    assert draws(analysis.token_scores(model, tokenizer, vector, "$x^$"))


def test_relative_size_is_near_the_ratio_on_any_text():
    model, vector = tiny.model(), tiny.vector(strength=-2.0)
    expected = (
        2 * vector.directions[1].norm() / reference.activations(model, tiny.PROMPTS[0] * 2, 1).norm(dim=1).median()
    )
    assert analysis.relative_size(model, tiny.tokenizer(), vector)["size"][1] == pytest.approx(expected.item(), rel=0.3)


def test_mean_activation_is_uncentred():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    states = torch.cat([reference.activations(model, tokens, 1) for tokens in tokenizer(TEXTS).input_ids])
    tiny.close(mean_activation(model, tokenizer, TEXTS, [1], pooled=True).directions[1], states.mean(0).float())


@pytest.mark.parametrize("kind", [kind for kind in tiny.ARCHITECTURES if kind != "t5"])
@pytest.mark.parametrize("positions", ["all", (-1, 0)])
def test_next_token_logprobs_equal_the_reference(kind, positions):
    model, tokenizer = tiny.model(kind), tiny.tokenizer()
    vectors = [tiny.vector(1, [3]), None, tiny.vector(2, [0, 2], operator="clamp", positions=positions)]
    result = next_token_logprobs(model, tokenizer, TEXTS[:3], vectors)
    for vector, rows in zip(vectors, result, strict=True):
        terms = [(vector, 1)] if vector else []
        tiny.close(
            rows,
            torch.stack([reference.logits(model, t, terms)[-1] for t in tokenizer(TEXTS[:3]).input_ids]).log_softmax(1),
        )
