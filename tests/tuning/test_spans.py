import random
from itertools import pairwise

import pytest
import torch

from steerwrap.probing import probing
from steerwrap.tuning.spans import Span, Spans
from tests import reference, tiny


def random_spans(seed):
    luck = random.Random(seed)
    rows = [[luck.randrange(6) for _ in range(luck.randint(2, 12))] for _ in range(5)]
    return [Span(row, luck.randint(1, len(row) - 1)) for row in rows]


def test_a_batch_predicts_each_scored_token_as_its_span_alone_does(kind):
    model, spans = tiny.model(kind), random_spans(0)
    with probing(model) as probe:
        batch = Spans(probe, spans)
        tiny.close(batch.logits(), torch.cat([reference.logits(model, row)[start - 1 : -1] for row, start in spans]))
    means = [sum(row[start:]) / len(row[start:]) for row, start in spans]
    assert batch.means(batch.targets[:, 0].float()).tolist() == pytest.approx(means)


@pytest.mark.parametrize("seed", range(10))
def test_repeats_are_counted_in_earlier_tokens_and_never_in_padding(seed):
    spans = random_spans(seed)
    window = max(len(row) - start for row, start in spans) + 1
    pasts = [row[max(0, len(row) - window) : end] for row, start in spans for end in range(start, len(row))]
    with probing(tiny.model()) as probe:
        uses, pair_uses = Spans(probe, spans).uses(torch.arange(6).expand(len(pasts), -1))
    assert uses.tolist() == [[past.count(token) for token in range(6)] for past in pasts]
    assert pair_uses.tolist() == [[[*pairwise(past)].count((past[-1], token)) for token in range(6)] for past in pasts]
