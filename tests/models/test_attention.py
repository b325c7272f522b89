import torch

from steerwrap.models.attention import UnfusedAttention
from tests import tiny


def test_unfused_attention_gives_the_fused_kernels_result_and_gradient():
    model, ids = tiny.model().bfloat16(), torch.tensor(tiny.PROMPTS[:1])
    mask = torch.full((7, 7), torch.finfo(torch.bfloat16).min).triu(1).bfloat16()[None, None]

    def gradient():
        loss = model(ids, attention_mask=mask, labels=ids).loss
        return torch.autograd.grad(loss, model.model.embed_tokens.weight)[0].float()

    fused = gradient()
    with UnfusedAttention():
        unfused = gradient()
    assert 0 < (unfused - fused).norm() < 0.05 * fused.norm()
