"""`from_prompt`: a vector under which the unprompted model replies as the prompted one does."""

import logging
import zlib
from collections.abc import Iterable
from typing import Literal

from torch import nn

from steerwrap.data.chats import TemplateOptions
from steerwrap.data.records import texts_in
from steerwrap.data.texts import Text, is_reply
from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.measures import Score
from steerwrap.evaluation.solver import rounded, solve_strength
from steerwrap.extraction.reader import Reader
from steerwrap.methods.calibration import ReplyBudget
from steerwrap.methods.config import CALIBRATION, TEACHER, choose_layers
from steerwrap.methods.imitation import imitate
from steerwrap.methods.teacher import teach
from steerwrap.models.decoder import LayerSpec
from vector_hub import SteeringError, SteeringVector

logger = logging.getLogger(__name__)


def from_prompt(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    opposite: str | None = None,
    requests: Iterable[object] | None = None,
    score: Score | None = None,
    positions: Literal["response", "all"] = "response",
    layers: LayerSpec | None = None,
    description: str | None = None,
    chat_template_kwargs: TemplateOptions | None = None,
    seed: int = 0,
) -> SteeringVector:
    """Make a vector from one sentence, such as "Talk like a pirate."

    The prompted model writes replies, and the vector is trained on those that obey the prompt and still answer.

    Args:
        model: A decoder-only language model. Its weights don't change, and its active adapters are ignored.
        tokenizer: Its tokenizer.
        prompt: The instruction. For a base model, it's text that stands before each opening.
        opposite: An instruction for the negated vector to follow.
        requests: The users' messages or chats to train on, or a base model's openings. It uses up to 76 of them,
            or 38 with `opposite`. By default, they're built in.
        score: Takes a list of replies, and gives each a truth value, or a number that is above 0 for a good one.
            Only the better ones are learnt from.
        positions: "response" steers best. "all" gives a vector that every export takes.
        layers: A list of layers, or "all". By default, all but the first and the last.
        description: Text for the vector's card. The prompt itself is never stored.
        chat_template_kwargs: Variables for the chat template.
        seed: Seeds the sampling and the batches.
    """
    instructions = {1: _checked(prompt, "prompt")} | ({} if opposite is None else {-1: _checked(opposite, "opposite")})
    if len(set(instructions.values())) < len(instructions):
        raise SteeringError("opposite is the same as the prompt.")
    if score is not None and not callable(score):
        raise SteeringError(f"score must be a function that takes a list of replies, not {score!r:.60}.")
    if positions not in ("response", "all"):
        raise SteeringError(f"positions must be 'response' or 'all', not {positions!r}.")
    with Reader.of(model, tokenizer, chat_template_kwargs=chat_template_kwargs) as reader:
        reader.require_decoder_only("from_prompt")
        chosen = choose_layers(reader.decoder, layers, "imitate")
        asked = None if requests is None else _requests(reader, requests)
        rows = TEACHER.rows // len(instructions)
        lessons = [
            teach(reader, text, asked, score if sign > 0 else None, rows=rows, sign=sign, seed=seed)
            for sign, text in instructions.items()
        ]
        if lessons[0].evidence < TEACHER.least_evidence:
            logger.warning(
                "The model hardly follows this prompt itself, so the vector may do little. Reword the prompt, or "
                "write a few dozen example replies and use fit on them."
            )
        examples = [example for lesson in lessons for example in lesson.examples]
        shifts = imitate(reader, examples, chosen, steps=TEACHER.steps, from_reply=positions == "response", seed=seed)
        vector = SteeringVector(
            shifts,
            positions=positions,
            method="from_prompt",
            data_size=len(examples),
            description=description,
            settings={"seed": seed, "evidence": round(lessons[0].evidence, 2)},
            **reader.decoder.origin,
        )
        return vector.replace(strength=_strength(reader, vector, instructions[1])) if reader.is_chat_model else vector


def _strength(reader: Reader, vector: SteeringVector, instruction: str) -> float:
    """The most at which the model answers and stops as the prompted one does. So "Decline everything" can work."""
    budget = ReplyBudget(reader, instruction)
    strongest = vector.replace(strength=TEACHER.strength)
    spent = budget.spent([strongest])
    strength = rounded(solve_strength(lambda _: spent, [TEACHER.strength], step_limits=(TEACHER.least_factor, 1)))
    if spent[0] > CALIBRATION.clear_overspend:
        logger.warning(
            "No strength both shows this vector and keeps replies sound, so it's set to %.3g. %s.",
            strength,
            budget.figures(strongest),
        )
    return strength


def _checked(instruction: object, name: str) -> str:
    if not isinstance(instruction, str):
        raise SteeringError(f"{name} must be a string, not a {type(instruction).__name__}.")
    if not instruction.strip():
        raise SteeringError(f"The {name} is empty. Say what you want, as in 'Talk like a pirate.'")
    return instruction.strip()


def _requests(reader: Reader, requests: Iterable[object]) -> list[Text]:
    """Prompts that await a reply, in an order that doesn't depend on the one given."""
    texts = (text[:-1] if is_reply(text) else text for text in texts_in(requests))
    asked = [reader.encoder.as_request(text) for text in texts if text]
    if not asked:
        raise SteeringError("requests is empty, or has only blank ones. Leave it out to use the built-in requests.")
    return sorted(asked, key=lambda text: zlib.crc32(repr(text).encode()))
