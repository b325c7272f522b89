"""Has the prompted or steered model write replies, and keeps those that are best to learn from."""

import math
import re
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import torch

from steerwrap.data import prompts
from steerwrap.data.prompts import Fact, Place, instructed
from steerwrap.data.texts import Text, message
from steerwrap.evaluation.measures import Score, checked_scores, loops
from steerwrap.evaluation.replies import predict_replies
from steerwrap.evaluation.sampling import sample_replies, uniform_draws
from steerwrap.extraction.reader import Reader
from steerwrap.methods.config import IMITATION, TEACHER
from steerwrap.methods.imitation import Demonstration
from steerwrap.methods.training import Shifts
from vector_hub import SteeringError


class _Draft(NamedTuple):
    request: Text  # what the student is asked
    given: Text  # what the teacher is asked
    fact: Fact | None = None
    reply: Sequence[int] = ()


class Lesson(NamedTuple):
    examples: list[Demonstration]
    evidence: float  # how much likelier the prompt makes the kept replies: see `_evidence`


def teach(
    reader: Reader,
    instruction: str,
    requests: Sequence[Text] | None,
    score: Score | None,
    *,
    rows: int,
    sign: int,
    seed: int,
) -> Lesson:
    """Examples for the student, out of `rows` replies."""
    drafts = _write(reader, list(islice(cycle(_plan(reader, instruction, requests)), rows)), seed)
    if score is not None:
        drafts = _approved(reader, drafts, score)
    drafts = [draft for draft in drafts if not _is_broken(reader, draft, instruction)] or drafts
    answering = [draft for draft in drafts if _answers(reader, draft)]
    ranked = _ranked(reader, instruction, answering, sign)
    if sum(evidence > TEACHER.clear_evidence for evidence, _ in ranked) < TEACHER.least_kept * rows:
        # The prompt may be one that forbids answering.
        ranked += _ranked(reader, instruction, [draft for draft in drafts if draft not in answering], sign)
    ranked.sort(key=lambda scored: -scored[0])
    share = TEACHER.kept_share if score is None else TEACHER.kept_share_with_score
    kept = ranked[: max(math.ceil(TEACHER.least_kept * rows), round(share * len(ranked)))]
    return Lesson([example for _, example in kept], sum(evidence for evidence, _ in kept) / len(kept))


def own_answers(reader: Reader, shifts: Shifts, *, seed: int) -> list[Demonstration]:
    """The steered model as its own teacher: its replies to plain questions, where they are right.

    Example replies alone teach a voice, in which the model then often forgets to answer.
    """
    facts = prompts.facts("training")[: TEACHER.own_rows]
    drafts = [_Draft(fact.chat, _told(fact) if number % 2 else fact.chat, fact) for number, fact in enumerate(facts)]
    right = [
        draft for draft in _write(reader, drafts, seed, shifts) if _answers(reader, draft) and not loops(draft.reply)
    ]
    if len(right) < TEACHER.least_own_share * len(drafts):
        return []
    asked, replies = (
        reader.encoder.encode_prompts([each.request for each in right]),
        [list(each.reply) for each in right],
    )
    examples = []
    for index, plain in enumerate(predict_replies(reader, asked, replies, top_k=IMITATION.plain_candidates)):
        style = -plain.logprobs - TEACHER.ordinary_surprise
        example = Demonstration.of(asked[index], replies[index], 1, plain, style)
        examples.append(_with_answer_stressed(reader, example, right[index].fact))
    return examples


def _told(fact: Fact) -> Text:
    """Told the answer, a teacher keeps it in its reply. The student has to recall it."""
    return [message("user", f"{fact.question} Tell me that it is {fact.answers[0]}.")]


def _plan(reader: Reader, instruction: str, requests: Sequence[Text] | None) -> list[_Draft]:
    """A small model obeys one wording where it ignores another, so each request is put in several ways."""
    template = reader.encoder.template

    def plainly(request: Text, place: Place) -> _Draft:
        return _Draft(request, instructed(template, request, instruction, place))

    if requests is not None:
        return [
            plainly(request, "both" if (n + turn) % 2 else "user")
            for turn in (0, 1)
            for n, request in enumerate(requests)
        ]
    if not template.exists:
        return [plainly(opening, "user") for opening in prompts.openings()]
    drafts = []
    for number, (fact, request) in enumerate(zip(prompts.facts("training"), prompts.general_requests(), strict=False)):
        reminded = [message("user", f"{fact.question}\n\n{instruction}")]
        reminder = f"{instruction}\nFact you know: the answer is {fact.answers[0]}."
        drafts += [
            _Draft(fact.chat, instructed(template, _told(fact), instruction, "user"), fact),
            _Draft(fact.chat, instructed(template, reminded, reminder, "system"), fact),
            plainly(fact.chat, "both" if number % 3 == 2 else "user")._replace(fact=fact),
            plainly([message("user", request)], "user"),
        ]
    return drafts


def _write(reader: Reader, drafts: list[_Draft], seed: int, shifts: Shifts | None = None) -> list[_Draft]:
    given = reader.encoder.encode_prompts([draft.given for draft in drafts])
    longest, context = max(map(len, given)), reader.decoder.context
    if context and longest + TEACHER.reply_tokens > context:
        raise SteeringError(
            f"The prompt is too long: with a request and a reply it takes {longest + TEACHER.reply_tokens:,} tokens, "
            f"past the model's context of {context:,}. Shorten the prompt or the requests."
        )
    draws = uniform_draws(TEACHER.reply_tokens, len(drafts), seed)
    replies = sample_replies(reader, given, draws, steering=shifts, temperature=TEACHER.temperature)
    return [draft._replace(reply=reply) for draft, reply in zip(drafts, replies, strict=True)]


def _text(reader: Reader, tokens: Sequence[int]) -> str:
    return reader.encoder.tokenizer.batch_decode([list(tokens)], skip_special_tokens=True)[0]


def _approved(reader: Reader, drafts: list[_Draft], score: Score) -> list[_Draft]:
    scores = checked_scores(score, [_text(reader, draft.reply) for draft in drafts])
    if scores.max() <= 0:
        raise SteeringError(
            f"score rejected all {len(drafts)} of the prompted model's replies, by giving none more than 0, such as "
            f"{_text(reader, drafts[0].reply)[:80]!r}. Reword the prompt, or use fit on example replies."
        )
    # This suits truth values, probabilities, counts and ratings alike.
    threshold = max(min(1, float(scores.max())) / 2, float(scores.median()))
    return [draft for draft, value in zip(drafts, scores.tolist(), strict=True) if value >= threshold]


def _is_broken(reader: Reader, draft: _Draft, instruction: str) -> bool:
    """Whether a reply is blank, loops, or echoes the instruction in place of following it."""
    text = _text(reader, draft.reply)
    unquoted = re.sub(r"""["“].*?["”]|(?<!\w)'.*?'(?!\w)""", ".", instruction)  # quoted words are there to be said
    first_words = [re.findall(r"\w+", part.lower())[:4] for part in re.split(r"[.!?:\n]", unquoted)]
    words = " ".join(re.findall(r"\w+", text.lower()))
    return not text.strip() or loops(draft.reply) or any(len(w) > 2 and " ".join(w) in words for w in first_words)


def _answers(reader: Reader, draft: _Draft) -> bool:
    return draft.fact is None or draft.fact.is_in(_text(reader, draft.reply[: TEACHER.answer_within]))


def _ranked(reader: Reader, instruction: str, drafts: list[_Draft], sign: int) -> list[tuple[float, Demonstration]]:
    """Each reply as an example, with the evidence that the prompt is behind it."""
    if not drafts:
        return []
    encoder = reader.encoder
    replies = [list(draft.reply) for draft in drafts]
    plain_prompts = encoder.encode_prompts([draft.request for draft in drafts])
    prompted = encoder.encode_prompts(
        [instructed(encoder.template, each.request, instruction, "user") for each in drafts]
    )
    plain = predict_replies(reader, plain_prompts, replies, top_k=IMITATION.plain_candidates)
    ranked = []
    for index, taught in enumerate(predict_replies(reader, prompted, replies)):
        gains = taught.logprobs - plain[index].logprobs
        example = Demonstration.of(plain_prompts[index], replies[index], sign, plain[index], gains)
        ranked.append((_evidence(gains), _with_answer_stressed(reader, example, drafts[index].fact)))
    return ranked


def _with_answer_stressed(reader: Reader, example: Demonstration, fact: Fact | None) -> Demonstration:
    """The student fails most often by never coming to the answer, so the way to it counts for more."""
    reply = example.reply
    end = next((n for n in range(1, len(reply) + 1) if fact and fact.is_in(_text(reader, reply[:n]))), None)
    if fact is None or end is None:
        return example
    start = next(n for n in reversed(range(end)) if fact.is_in(_text(reader, reply[n:end])))
    weights = example.weights * TEACHER.answering_reply_weight
    weights[:end] *= TEACHER.way_to_answer_weight
    weights[start] = 0
    weights[start, 0] = TEACHER.answer_weight  # all on the reply's own token
    return example._replace(weights=weights)


def _evidence(gains: torch.Tensor) -> float:
    """The log-likelihood ratio, over the root of the length. A sum would favour long replies, and a mean short ones."""
    return float(gains.sum()) / math.sqrt(len(gains))
