"""The library's sampler beside `generate`. It's worth keeping only while `generate` costs over 10% more."""

import torch

from benchmarks.speed.conftest import SMOL, load
from steerwrap.data.prompts import answered_questions, open_requests
from steerwrap.evaluation.sampling import sample
from steerwrap.extraction.reader import Reader

TOKENS = 64


def test_replies_that_are_free_to_end(race, report, default_kernels):
    model, tokenizer = load(SMOL)
    chats = open_requests() + [chat[:1] for chat in answered_questions()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")

    def ours():
        with Reader.of(model, tokenizer) as reader:
            sample(reader, prompts, torch.zeros(TOKENS, len(prompts)), top_k=50, stop=[tokenizer.eos_token_id])

    seconds = race({"ours": ours, "generate": lambda: model.generate(**batch, max_new_tokens=TOKENS)}, rounds=3)
    assert report("% more time for generate, on 36 replies", (seconds["generate"] / seconds["ours"] - 1) * 100) > 10
