"""The methods' tuned constants, each with its reason, and their default layers."""

from dataclasses import dataclass
from typing import Literal

from steerwrap.models.decoder import Decoder, LayerSpec


def choose_layers(
    decoder: Decoder, layers: LayerSpec | None, purpose: Literal["mean", "train", "search", "sweep"]
) -> list[int]:
    """`layers`, checked; or the default ones for a purpose. No default has block 0, which llama.cpp can't steer."""
    if layers is not None:
        return decoder.check_layers(layers)
    depth = decoder.depth
    match purpose:
        case "mean":  # the middle half does as well as the best single layer, without a search for it
            default = list(range(max(1, round(depth / 4)), round(depth * 3 / 4)))
        case "train":  # the more layers the better, but the last few only favour single tokens
            default = list(range(max(1, round(depth / 10)), round(depth * 0.92)))
        case "search":  # neighbouring layers act alike, so a dozen will do
            default = sorted({round(1 + (depth - 2) * n / 11) for n in range(12)}) if depth > 1 else []
        case "sweep":  # each layer costs a whole bias benchmark, so a few from a third of the depth up
            default = sorted({depth * sixths // 6 for sixths in (2, 3, 4, 5)} - {0})
    return default or [depth - 1]


@dataclass(frozen=True)
class MeansConfig:
    noise_floor: float = 1e-5  # of the states' norm. Float32 rounding stays a hundred times below it
    # A reply is far longer than the other side's if it passes both of these. Lesser differences leak little, and
    # cutting them would lose the words that matter.
    length_ratio: float = 2
    length_slack: int = 16


@dataclass(frozen=True)
class BackgroundConfig:
    sampled_texts: int = 64  # with this length, the vector has cosine 0.96 or more with one centred on web text
    sampled_length: int = 64
    joined_rows: int = 32  # of texts joined end to end, where a target is longer than the background's texts
    # A late position weighs little in a mean, so few joined rows need to reach it: every second row stops at the
    # first of these lengths, every fourth at the second, and every eighth at the third.
    joined_lengths: tuple[int, ...] = (128, 256, 512)
    texts_at_a_position: int = 16  # fewer would pass their own topics off as the background


@dataclass(frozen=True)
class CalibrationConfig:
    drift: float = 0.8  # nats a token between plain and steered predictions: plainly visible
    entropy_rise: float = 0.2  # a direction that means little to the model drifts by confusing it, and breaks the text
    texts: int = 8
    length: int = 28
    skipped_tokens: int = 4  # the first predictions hardly depend on the text
    rounds: int = 12


@dataclass(frozen=True)
class FitConfig:
    """The weights are in nats a token, beside the data's own loss. They were chosen by generated text."""

    learning_rate: float = 0.1  # in units of the residual stream's typical coordinate, shared between the layers
    steps_between_checks: int = 4
    held_out_noise: float = 0.05  # a smaller rise in the held-out loss is chance

    fluency_weight: float = 1.5  # on the unsteered model's surprise at the next token
    topic_weight: float = 5.0  # on tokens that are typical of the data
    answer_weight: float = 2.0  # on answering a plain question first
    repeated_token_cost: float = 10.0
    repeated_pair_cost: float = 40.0  # a repeated pair is how a loop begins
    likeliest_tokens: int = 256  # sampling cuts the tail off, and a cost on it would only cool the model down
    rare_share: float = 2e-5  # a token this rare on both sides says nothing of the topic
    counted_texts: int = 48  # enough to tell typical tokens from the rest
    answers_a_step: int = 3

    own_text_share: float = 0.5  # of the expected cost, taken where the steered model would drift and loop
    own_rows_a_step: int = 4
    own_steps_at_once: int = 6  # decoding costs little more for several steps' rows than for one's
    own_tokens: int = 26
    own_prompt_tokens: int = 3

    strengths: tuple[float, ...] = (0.7, 1.0, 1.35, 1.8)  # training aims at 1
    strength_samples: int = 24
    answer_budget: float = 0.15  # the share of plain questions that a chat model may stop answering
    reply_tokens: int = 16


@dataclass(frozen=True)
class TuneConfig:
    multiples: tuple[float, ...] = (0.5, 0.7, 0.9, 1.15, 1.5, 2.0)  # of the strength whose drift equals the budget
    further_multiples: tuple[float, ...] = (2.6, 3.3, 4.2)  # a trained vector can drift much more and stay fluent
    training_items: int = 256  # a mean hardly moves with more
    held_out_items: int = 96
    # Successive halving: the share of the samples that each round has seen, and the candidates that it keeps.
    rounds: tuple[tuple[float, int], ...] = ((1 / 16, 36), (1 / 8, 20), (1 / 4, 12), (1 / 2, 6))


MEANS = MeansConfig()
BACKGROUND = BackgroundConfig()
CALIBRATION = CalibrationConfig()
FIT = FitConfig()
TUNE = TuneConfig()
