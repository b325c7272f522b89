"""A model with one adapter of every kind, and what the reference says each choice should do."""

import torch

from steerwrap import SteeredModel
from tests import reference, tiny

# In the order in which adapters are documented to apply.
VECTORS = {
    "erase": tiny.eraser(),
    "ablate": tiny.vector(1, operator="ablate"),
    "clamp": tiny.vector(2, [0, 2], operator="clamp", positions="response", strength=0.7),
    "cap": tiny.vector(9, [1, 3], operator="cap", targets={1: -0.2}),
    "keep": tiny.vector(3, preserve_norm=True, positions="prompt"),
    "add": tiny.vector(4, strength=0.5),
    "other": tiny.vector(5, [0, 3]),
    "prompt": tiny.vector(6, positions="prompt"),
    "response": tiny.vector(7, positions="response"),
    "indices": tiny.vector(8, positions=(0, -2)),
}
ROWS = [
    {"response": 1.0, "add": -2.0, "clamp": 1.0, "ablate": 0.5},
    None,
    {"indices": 2.0, "keep": 1.0, "prompt": 1.0, "cap": 1.0, "erase": 0.8},
]


def wrap(model):
    steered = SteeredModel(model)
    for name, vector in VECTORS.items():
        steered.add_adapter(name, vector)
    steered.set_adapter(None)
    return steered


def terms(choice):
    weights = {choice: 1.0} if isinstance(choice, str) else choice or {}
    return [(vector, weights[name]) for name, vector in VECTORS.items() if name in weights]


def assert_generates_as_reference(kind, output, choices, prompts=tiny.PROMPTS):
    """Each step's logits, against the reference on that row's own tokens."""
    plain, steps = tiny.model(kind), len(output.logits)
    copies = len(output.sequences) // len(prompts)
    for row, sequence in enumerate(output.sequences):
        prompt, inputs = prompts[row // copies], {}
        if plain.config.is_encoder_decoder:
            prompt, inputs = [1], {"input_ids": torch.tensor([prompt])}
        tokens = prompt + sequence[-steps:-1].tolist()
        expected = reference.logits(plain, tokens, terms(choices[row // copies]), len(prompt), **inputs)
        tiny.close(torch.stack(output.logits)[:, row], expected[-steps:])


LOGITS = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
