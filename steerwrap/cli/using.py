"""Commands that show what a vector does."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from steerwrap.cli import options


def generate(
    prompts: Annotated[list[str], Argument(help="One or more prompts.")],
    model: options.Model,
    vector: options.Vector,
    weight: Annotated[float, Option(help="Multiplies the vector's own strength.")] = 1.0,
    max_new_tokens: Annotated[int, Option(min=1)] = 60,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.8,
    chat: Annotated[bool, Option(help="Use the chat template, if the model has one.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines and no table.")] = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
) -> None:
    """Continue prompts, unsteered beside steered."""
    import torch

    from steerwrap import SteeredModel
    from steerwrap.blocks import find_decoder
    from steerwrap.terminal import print_table

    base, tokenizer = options.load_model(model, device, dtype)
    steered = SteeredModel.from_pretrained(base, vector)
    steered.set_adapter({"default": weight})
    sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature, "top_k": 50, "top_p": 0.95}

    def continuation(inputs: Any, **steering: None) -> str:
        prompt_length, context = inputs.input_ids.shape[1], find_decoder(base).context
        if context and prompt_length + max_new_tokens > context:
            raise ValueError(f"The prompt and --max-new-tokens come to more than the context of {context} tokens.")
        torch.manual_seed(seed)
        output = steered.generate(
            input_ids=inputs.input_ids.to(base.device),
            attention_mask=inputs.attention_mask.to(base.device),
            max_new_tokens=max_new_tokens,
            pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id,
            **(sampling if temperature else {"do_sample": False}),
            **steering,
        )
        new = output[0, 0 if base.config.is_encoder_decoder else prompt_length :]
        return str(tokenizer.decode(new, skip_special_tokens=True)).strip()

    rows = []
    for prompt in prompts:
        if not prompt.strip():
            raise ValueError("A prompt is empty. Give the model some words to continue.")
        if chat and tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        rows.append(
            {"prompt": prompt, "unsteered": continuation(inputs, steering=None), "steered": continuation(inputs)}
        )
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
    else:
        print_table(rows, lines=True)
