import pytest
import torch

from steerwrap.evaluation.sampling import choose_tokens, sample, uniform_draws
from steerwrap.evaluation.solver import solve_strength
from steerwrap.extraction.reader import Reader
from tests import reference, tiny
from tests.runtime import mix

PROMPTS = [[5, 9, 14, 33, 71, *rest] for rest in ([8, 21], [8], [3, 4, 5], [8, 21])] + [[7]]


@pytest.mark.parametrize("kind", [kind for kind in tiny.ARCHITECTURES if kind != "t5"])
@pytest.mark.parametrize("names", ["clamp none indices add none", "clamp keep keep response ablate"])
def test_rows_that_share_a_prefix_or_end_early_are_written_as_they_would_be_alone(kind, names):
    model, vectors = tiny.model(kind), [mix.VECTORS.get(name) for name in names.split()]
    expected = [
        reference.greedy(model, prompt, [(vector, 1)] if vector else [], 14)
        for prompt, vector in zip(PROMPTS, vectors, strict=True)
    ]
    stop = expected[0][1]
    with Reader.of(model, tiny.tokenizer()) as reader:
        written = sample(reader, PROMPTS, torch.zeros(14, 5), top_k=5, steering=vectors, stop=[stop])
    assert written == [row[: row.index(stop) + 1] if stop in row else row for row in expected]


def test_tokens_are_drawn_with_their_probabilities():
    logits = torch.tensor([0.1, 0.5, 0.05, 0.35]).log().expand(20_000, -1)
    tokens = choose_tokens(logits, uniform_draws(1, 20_000, seed=0)[0], top_k=3)
    assert (tokens.bincount() / 20_000).tolist() == pytest.approx([0.1 / 0.95, 0.5 / 0.95, 0, 0.35 / 0.95], abs=0.01)


@pytest.mark.parametrize("strengths", [[0.01], [50], [1, 2, 4, 8], [0.1, 0.2]])
@pytest.mark.parametrize("power", [1, 2])
def test_the_solver_finds_where_the_budget_runs_out(strengths, power):
    found = solve_strength(lambda tried: [(strength / 3) ** power for strength in tried], strengths, rounds=20)
    assert found == pytest.approx(3, rel=0.07)
