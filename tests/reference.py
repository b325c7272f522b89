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


def steer_one(state, layer, scale, vector):
    direction = vector.directions[layer].to(state)
    unit, target = direction / direction.norm(), vector.targets.get(layer, direction.norm())
    along = (state @ unit)[..., None]
    rows = zip(*(part.to(state) for part in vector.erasers[layer]), strict=True) if vector.erasers else ()
    result = {
        "add": state + scale * direction,
        "ablate": state - scale * along * unit,
        "clamp": state + scale * (target - along) * unit,
        "erase": state - scale * sum((state @ read - level)[..., None] * write for read, write, level in rows),
        "cap": torch.where(along > target, state - scale * (along - target) * unit, state),
    }[vector.operator]
    if vector.preserve_norm:
        result = result * state.norm(dim=-1, keepdim=True) / result.norm(dim=-1, keepdim=True)
    return result


@contextmanager
def hooked(blocks, steering, prompt_length=None):
    """`steering` is a list of (vector, weight), applied in that order. Every gate is taken to be open."""

    def hook(vector, weight, layer):
        def steer(module, args, output):
            state = (output if torch.is_tensor(output) else output[0]).clone()
            at = chosen_tokens(vector.positions, prompt_length or state.shape[1], state.shape[1])
            if (vector.operator != "add" or vector.preserve_norm) and not isinstance(vector.positions, tuple):
                at = [index for index in at if index != 0]  # the attention sink
            if vector.gate is not None:
                prompt = prompt_length or state.shape[1]
                first = prompt - 1 if layer > vector.gate.probe.layer else prompt
                at = [index for index in at if index >= first]
            state[:, at] = steer_one(state[:, at], layer, weight * vector.strength, vector)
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


def turn_of(probe, prompt):
    """The indices of the tokens that a probe reads."""
    start, gap, end, last = probe.turn
    if not start:
        return list(range(1, len(prompt)))[-last:] or [0]
    opening = max(n for n in range(len(prompt)) if tuple(prompt[n : n + len(start)]) == start) + len(start)
    return list(
        range(opening + gap, min(n for n in range(opening, len(prompt)) if tuple(prompt[n : n + len(end)]) == end))
    )


def probability(model, probe, tokens, at, steering=(), prompt_length=None):
    """Of the mean state at these indices, as the stream arrives at the probe's layer."""
    below = [(v.select(kept), w) for v, w in steering if (kept := [n for n in v.layers if n < probe.layer])]
    with hooked(blocks_of(model), below, prompt_length):
        states = activations(model, tokens, probe.layer)
    return torch.sigmoid(states[at].mean(0) @ probe.weight.double() + probe.bias).item()


def without_shut_gates(model, prompt, steering):
    kept = [term for term in steering if term[0].gate is None]
    for term in sorted((term for term in steering if term[0].gate), key=lambda term: term[0].gate.probe.layer):
        probe, negated = term[0].gate
        so_far = [each for each in steering if each in kept]
        if (probability(model, probe, prompt, turn_of(probe, prompt), so_far) >= probe.threshold) != negated:
            kept.append(term)
    return [term for term in steering if term in kept]


def logits(model, tokens, steering=(), prompt_length=None, **inputs):
    steering = without_shut_gates(model, tokens[:prompt_length], steering)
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
