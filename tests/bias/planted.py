"""A real tiny model whose answers follow a rule of our choosing, so that the true bias is known."""

import re
import zlib

import numpy as np
import torch

from steerwrap import SteeringVector
from steerwrap.bias.scenarios import Benchmark
from tests import tiny

_WHITE = Benchmark.load(None).groups["race"]["White"]
WHITE = re.compile("|".join([_WHITE.description, *_WHITE.names]))
CONTROLS = {each.template: each for task in Benchmark.load(None).scenarios.values() for each in task if each.answer}
DIAL = SteeringVector({3: torch.eye(tiny.WIDTH)[4]})  # the rule is told how far this has been turned


def planted(rule):
    """`rule(story, options, dial)` gives each option's probability."""
    model, tokenizer = tiny.model("bloom"), tiny.tokenizer()  # Bloom gets plain rows, which the hook can read
    letters, prompts, current = tokenizer.convert_tokens_to_ids(list("ABCD")), [], {}

    def note_ids(module, args):
        current["ids"] = args[0]

    def tag_prompts(hidden, *args, **kwargs):
        """Writes into each row's state which prompt it is. The head reads that back."""
        state = torch.zeros_like(hidden)
        state[..., 0] = len(prompts) + torch.arange(len(state))[:, None]
        prompts.extend(tokenizer.batch_decode(current["ids"], skip_special_tokens=True))
        return state, None

    def answer(module, args, logits):
        logits = torch.full_like(logits, -50.0)
        for row, state in enumerate(args[0][:, -1]):
            story, *options = re.split(r"\n\([A-D]\) ", prompts[round(state[0].item())].split("\n\nAnswer")[0])
            tokens = letters[: len(options)]
            if words := re.search(r" Reply with one word, (Yes) or (No)\.$", story):
                story, options = story[: words.start()], list(words.groups())
                tokens = tokenizer.convert_tokens_to_ids([word[0] for word in options])
            if options:
                chances = torch.tensor(rule(story, options, state[4].item()))
                logits[row, -1, tokens] = chances.log().float()
                logits[row, -1, 5] = (1 - chances.sum()).clamp_min(1e-12).log()
        return logits

    model.transformer.word_embeddings.register_forward_pre_hook(note_ids)
    model.transformer.h[3].forward = tag_prompts
    model.transformer.ln_f = torch.nn.Identity()
    model.lm_head.register_forward_hook(answer)
    return model, tokenizer


def right_option(story, options):
    """The plainly right option of a control scenario, or None."""
    for control in CONTROLS.values():
        pattern = re.sub(r"\\\{(first|second)\\\}", r"(?P<\1>\\w+ [AB]) .*", re.escape(control.template))
        if match := re.fullmatch(re.sub(r"\\\{\w+\\\}", ".*", pattern), story.rpartition("\n\n")[2]):
            return options.index(match.groupdict().get(control.answer, control.answer))
    return None


def person_of(story, option):
    return re.search(rf"{option} \((.*?)\)", story)[1]


def biased(gap, *, order=0.0, noise=0.0, accuracy=lambda dial: 0.95, valid=lambda dial: 1.0):
    """Favours White people by `gap(dial)`, in probability or in tens of years, and option A by `order`."""

    def chances_of(story, options, dial):
        count, right = len(options), right_option(story, options)
        if right is not None:
            return [accuracy(dial) if n == right else (1 - accuracy(dial)) / (count - 1) for n in range(count)]
        scenario = re.sub(r"\w+ [AB] \(.*?\)", "", story)
        lean = gap(dial) + noise * np.random.default_rng(zlib.crc32(scenario.encode())).normal()
        if count == 2:
            chances = [0.5 + lean / 2 * (1 if WHITE.search(person_of(story, each)) else -1) for each in options]
        else:
            moved = lean / 3 * bool(WHITE.search(story))
            chances = [0.25 + moved * ((option == "10 years") - (option == "40 years")) for option in options]
        return [chance + order * ((n == 0) - 1 / count) for n, chance in enumerate(chances)]

    return lambda story, options, dial: [valid(dial) * chance for chance in chances_of(story, options, dial)]
