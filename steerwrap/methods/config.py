"""The methods' tuned constants, each with its reason, and their default layers."""

from dataclasses import dataclass
from typing import Literal

from steerwrap.models.decoder import Decoder, LayerSpec

Purpose = Literal["mean", "train", "erase", "imitate", "probe", "search", "sweep"]


def choose_layers(decoder: Decoder, layers: LayerSpec | None, purpose: Purpose) -> list[int]:
    """`layers`, checked; or the default ones for a purpose. No default has block 0, which llama.cpp can't steer."""
    if layers is not None:
        return decoder.check_layers(layers)
    depth = decoder.depth
    match purpose:
        case "mean":  # the middle half does as well as the best single layer, without a search for it
            default = list(range(max(1, round(depth / 4)), round(depth * 3 / 4)))
        case "train":  # the more layers the better, but the last few only favour single tokens
            default = list(range(max(1, round(depth / 10)), round(depth * 0.92)))
        case "erase":  # each block writes the group back in, so nearly all must be cleared
            default = list(range(max(1, round(depth / 12)), round(depth * 11 / 12)))
        case "imitate":  # a style's marks are single tokens, so the late layers help
            default = list(range(1, depth - 1))
        case "probe":  # lower layers go by single words, and so take near misses for the subject
            default = sorted({depth * sixteenths // 16 for sixteenths in (5, 6, 7)})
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

    # A chat model is judged by its greedy replies to plain questions. Each budget is a share of those questions.
    reply_tokens: int = 40  # few unsteered answers are longer
    answer_budget: float = 0.1
    stop_budget: float = 0.12  # some of these would stop soon after `reply_tokens`
    loop_budget: float = 0.06
    clear_overspend: float = 3.5  # times a budget: more than two dozen questions give by chance
    least_answered: float = 0.25  # the replies of a model that answers fewer say nothing of the strength
    multiples: tuple[float, ...] = (0.6, 0.9, 1.35, 2.0)  # of the strength at that drift. Few replies show less
    # A style moves predictions long before it shows in a reply. So a mean over replies is scaled by its own size:
    # these are its strength times its number of layers.
    totals_for_replies: tuple[float, ...] = (1.9, 2.2, 2.6)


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


@dataclass(frozen=True)
class TeacherConfig:
    """For `from_prompt`. These and the next were chosen on the prompt study's development half."""

    rows: int = 76  # writing and ranking them takes half of the time
    reply_tokens: int = 32
    temperature: float = 0.7
    answer_within: int = 20  # tokens. Taught replies that answer late, the student rambles and never does
    kept_share: float = 0.5
    kept_share_with_score: float = 0.85  # the score has already chosen
    least_kept: float = 0.1  # of the rows
    clear_evidence: float = 1.0  # a reply above this plainly follows the prompt
    least_evidence: float = 1.0  # kept replies below this are much like unprompted ones
    steps: int = 15
    answering_reply_weight: float = 2.0  # beside a reply to an open request
    way_to_answer_weight: float = 1.5  # on its tokens up to the answer
    answer_weight: float = 8.0  # on the answer's first token
    strength: float = 1.1  # training aims at 1. Above this, replies obey no more often and answer less
    least_factor: float = 0.85  # by which calibration may lower it. Below that, replies stop obeying

    # For `fit`, whose half-trained vector teaches itself to answer.
    own_rows: int = 32
    least_own_share: float = 0.25  # with fewer right answers, the examples are likely meant to withhold them
    ordinary_surprise: float = 1.0  # nats. A token that surprises the plain model more than this shows the style


@dataclass(frozen=True)
class ImitationConfig:
    learning_rate: float = 0.09  # in units of the residual stream's typical coordinate, shared between the layers
    batch_size: int = 5
    plain_candidates: int = 24
    plain_share: float = 0.8  # of the target, at a token that doesn't show the style
    least_style: float = 0.3  # nats
    most_style: float = 2.0  # or a few tokens would decide everything
    style_weight: float = 0.5
    repetition_weight: float = 3.0  # a constant shift that favours a token favours it again and again
    repeats_a_token: int = 6
    reply_tokens: int = 96  # of each of `fit`'s examples
    examples: int = 256  # more than the default steps ever see


@dataclass(frozen=True)
class ProbingConfig:
    """Chosen on the gate study's development subjects."""

    penalty: float = 100  # with far more dimensions than positives, it must be strong
    folds: int = 5
    least_texts: int = 6  # on each side
    least_area: float = 0.75  # under the ROC curve
    most_chance: float = 0.01  # the p-value of that area
    # The default threshold lies midway between the weakest positives and the strongest negatives.
    positive_tail: float = 0.07
    negative_tail: float = 0.03

    most_contexts: int = 8  # in which one text is read
    examples_a_side: int = 200  # a side with more texts has fewer contexts for each
    context_characters: int = 120
    sampled_texts: int = 96
    sampled_length: int = 40


@dataclass(frozen=True)
class EraseConfig:
    """Chosen on the bias benchmark's development wordings and names."""

    pairs: int = 1024  # a few directions hardly move with more
    following_tokens: int = 8
    least_difference: float = 0.02  # of the largest. Those above count alike, and one far below is only rounding
    least_agreeing: float = 2.5  # examples. Fewer agree by chance, as two mentions of one name do
    least_share_of_first: float = 1 / 8  # with many pairs, even their accidents have that many
    most_rank: int = 12
    ridge: float = 1.0  # there are far fewer tokens than dimensions, so their covariance is only half trusted
    least_spread: float = 0.1  # of the median dimension's, so that a nearly constant one doesn't decide everything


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
TEACHER = TeacherConfig()
IMITATION = ImitationConfig()
PROBE = ProbingConfig()
ERASE = EraseConfig()
TUNE = TuneConfig()
