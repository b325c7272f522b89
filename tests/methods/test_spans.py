import random
from itertools import pairwise

import pytest
import torch

from steerwrap.methods.spans import Span, Spans
from steerwrap.runtime.runner import Runner
from tests import reference, tiny


def random_spans(seed):
    rng = random.Random(seed)
    rows = [[rng.randrange(6) for _ in range(rng.randint(2, 12))] for _ in range(5)]
    return [Span(row, rng.randint(1, len(row) - 1)) for row in rows]


def test_a_batch_predicts_each_scored_token_as_its_span_alone_does(kind):
    model, spans = tiny.model(kind), random_spans(0)
    with Runner.of(model) as runner:
        batch = Spans(runner, spans)
        tiny.close(batch.logits(), torch.cat([reference.logits(model, row)[start - 1 : -1] for row, start in spans]))
    means = [sum(row[start:]) / len(row[start:]) for row, start in spans]
    assert batch.means(batch.targets[:, 0].float()).tolist() == pytest.approx(means)


@pytest.mark.parametrize("seed", range(10))
def test_repeats_are_counted_in_earlier_tokens_and_never_in_padding(seed):
    spans = random_spans(seed)
    window = max(len(row) - start for row, start in spans) + 1
    pasts = [row[max(0, len(row) - window) : end] for row, start in spans for end in range(start, len(row))]
    with Runner.of(tiny.model()) as runner:
        uses, pair_uses = Spans(runner, spans).uses(torch.arange(6).expand(len(pasts), -1))
    assert uses.tolist() == [[past.count(token) for token in range(6)] for past in pasts]
    assert pair_uses.tolist() == [[[*pairwise(past)].count((past[-1], token)) for token in range(6)] for past in pasts]
