"""A prompt's unsteered and steered continuations, written as one batch with the same luck."""

from typing import Any

import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from steerwrap.blocks import find_decoder, placement
from steerwrap.products import fast_products
from steerwrap.runtime.model import SteeredModel


def continue_both_ways(
    model: SteeredModel,
    tokenizer: Any,
    prompt: list[int],
    weight: float,
    new_tokens: int,
    temperature: float,
    seed: int,
) -> list[str]:
    decoder, luck = find_decoder(model), torch.Generator().manual_seed(seed)
    if decoder.context and len(prompt) + new_tokens > decoder.context:
        raise ValueError(f"The prompt and --max-new-tokens come to more than the context of {decoder.context} tokens.")

    def add_noise(ids: Tensor, scores: Tensor) -> Tensor:
        """The greedy choice after Gumbel noise is a sample. Rows that share it differ only by their steering."""
        return scores - torch.empty(scores.shape[1]).exponential_(generator=luck).log().to(scores.device)

    warpers = [TopKLogitsWarper(50), TopPLogitsWarper(0.95), add_noise]
    device, dtype = placement(decoder.root)
    ids = torch.tensor([prompt] * 2, device=device)
    with fast_products(device, dtype, decoder.width or 0):
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            steering=[None, {"default": weight}],
            max_new_tokens=new_tokens,
            pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id,
            do_sample=False,
            logits_processor=[TemperatureLogitsWarper(temperature), *warpers] if temperature else [],
        )
    new = output[:, 0 if decoder.is_encoder_decoder else len(prompt) :]
    return [text.strip() for text in tokenizer.batch_decode(new, skip_special_tokens=True)]
