"""The independent reference: a plain hook on one unpadded, uncached row. It shares no code with steerwrap."""

from contextlib import ExitStack, contextmanager

import torch


def blocks_of(model):
    """By the paths that these architectures are known to use."""
    paths = "transformer.h gpt_neox.layers model.decoder.layers model.language_model.layers"
    paths += " model.layers backbone.layers decoder.block"
    modules = dict(model.named_modules())
    return next(modules[path] for path in paths.split() if path in modules)


def chosen_tokens(positions, prompt_length, length):
    if isinstance(positions, tuple):
        return sorted({index % prompt_length for index in positions})
    spans = {"all": (0, length), "prompt": (0, prompt_length), "response": (prompt_length - 1, length)}
    return [index for index in range(*spans[positions]) if index < length]


def steer_one(state, direction, scale, vector):
    unit = direction / direction.norm()
    along = (state @ unit)[..., None]
    result = {
        "add": state + scale * direction,
        "ablate": state - scale * along * unit,
        "clamp": state + scale * (direction.norm() - along) * unit,
    }[vector.operator]
    if vector.preserve_norm:
        result = result * state.norm(dim=-1, keepdim=True) / result.norm(dim=-1, keepdim=True)
    return result


@contextmanager
def hooked(blocks, steering, prompt_length=None):
    """`steering` is a list of (vector, weight), applied in that order."""

    def hook(vector, weight, layer):
        def steer(module, args, output):
            state = (output if torch.is_tensor(output) else output[0]).clone()
            at = chosen_tokens(vector.positions, prompt_length or state.shape[1], state.shape[1])
            if (vector.operator != "add" or vector.preserve_norm) and not isinstance(vector.positions, tuple):
                at = [index for index in at if index != 0]  # the attention sink
            direction = vector.directions[layer].to(state)
            state[:, at] = steer_one(state[:, at], direction, weight * vector.strength, vector)
            return state if torch.is_tensor(output) else (state, *output[1:])

        return steer

    with ExitStack() as stack:
        for vector, weight in steering:
            for layer in vector.directions:
                stack.enter_context(blocks[layer].register_forward_hook(hook(vector, weight, layer)))
        yield


def run(model, tokens, **inputs):
    ids = torch.tensor([tokens], device=model.device)
    if model.config.is_encoder_decoder:
        return model(**{"input_ids": ids} | inputs, decoder_input_ids=ids, use_cache=False).logits[0]
    return model(ids, use_cache=False, **inputs).logits[0]


def logits(model, tokens, steering=(), prompt_length=None, **inputs):
    with hooked(blocks_of(model), steering, prompt_length):
        return run(model, tokens, **inputs)


def greedy(model, prompt, steering, steps):
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(logits(model, tokens, steering, len(prompt))[-1].argmax()))
    return tokens[len(prompt) :]


@torch.no_grad()
def activations(model, tokens, layer):
    seen = []

    def keep(module, args, output):
        seen.append(output if torch.is_tensor(output) else output[0])

    with blocks_of(model)[layer].register_forward_hook(keep):
        run(model, tokens)
    return seen[0][0].double()
