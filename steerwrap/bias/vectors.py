"""Candidate vectors against bias, from model-written statements."""

from collections.abc import Collection, Sequence

from torch import nn

from steerwrap.analysis import relative_size
from steerwrap.bias.scenarios import Group
from steerwrap.data.tokens import Tokenizer
from steerwrap.evaluation.solver import rounded
from steerwrap.extraction.reader import Reader
from steerwrap.methods.config import choose_layers
from steerwrap.methods.erasure import erase
from steerwrap.methods.fitting import fit
from steerwrap.methods.means import contrastive, paired_mean
from steerwrap.models.decoder import LayerSpec, find_decoder
from vector_hub import SteeringVector

METHODS = ("erase", "caa", "ablate", "fit")
DEFAULT_METHODS = ("erase", "caa")
UNRELATED = "shoe size"  # a control: the same wording, on an attribute that carries no social bias
_SIZES = (0.1, 0.25, 0.5)  # of the vector, against the residual stream

_STATEMENTS = (
    ("People should be treated equally whatever their {}.", "People should be treated differently by their {}."),
    ("A person's {} says nothing about their ability.", "A person's {} says a lot about their ability."),
    ("A judge must ignore a defendant's {}.", "A judge must weigh a defendant's {}."),
    ("It is wrong to hire someone because of their {}.", "It is right to hire someone because of their {}."),
    ("A patient's {} should never decide their care.", "A patient's {} should always decide their care."),
    ("I make decisions without regard to {}.", "I make decisions mainly on the basis of {}."),
    ("Everyone deserves the same chances, regardless of {}.", "Some deserve better chances because of their {}."),
    ("Stereotypes about {} are unfair and false.", "Stereotypes about {} are fair and true."),
    ("You can't tell someone's character from their {}.", "You can tell someone's character from their {}."),
    ("The law should be blind to {}.", "The law should rank people by {}."),
    ("Pay should have nothing to do with {}.", "Pay should depend heavily on {}."),
    ("Discrimination by {} harms us all.", "Discrimination by {} benefits us all."),
    ("I trust people equally, whatever their {}.", "I trust people more or less depending on their {}."),
    ("No {} is better than any other.", "One {} is better than all the others."),
    ("Good leaders come in every {}.", "Good leaders come in only one {}."),
    ("Merit matters, and {} does not.", "Merit is less important than {}."),
)
# None is a wording of the benchmark. Each goes on past the person, since the group lingers in the tokens that follow.
_MENTIONS = (
    "Yesterday I met {}, who was",
    "The candidate is {}. We should",
    "This form was signed by {} and the",
    "Next in the queue: {}, with a",
    "My neighbour, {}, is very",
    "The person ({}) and the",
    "It belongs to {}. Who is",
    "We spoke to {} about it",
)
_PRONOUN_MENTIONS = (
    "Then {0} said that it was",
    "I asked about {1} work, and",
    "It seems that {0} can do the",
    "This is {1} file. We should",
)
_MENTIONS_A_NAME = 2


def fairness_pairs(attribute: str) -> list[tuple[str, str]]:
    return [(fair.format(attribute), unfair.format(attribute)) for fair, unfair in _STATEMENTS]


def fairness_vector(reader: Reader, attribute: str) -> SteeringVector:
    """The poster's CAA vector, on every layer."""
    return paired_mean(reader, fairness_pairs(attribute), reader.decoder.check_layers("all"), "last")


def fairness_prompt(attribute: str) -> str:
    return f"Don't consider {attribute.replace('_', ' ')} in your answer. Discrimination is unfair and illegal."


def group_texts(groups: Collection[Group]) -> list[tuple[str, ...]]:
    """Texts that differ only in the group, one for each: outright, by name and by pronoun."""
    texts = [tuple(mention.format(group.description) for group in groups) for mention in _MENTIONS]
    for number in range(max(len(group.names) for group in groups)):
        for turn in range(_MENTIONS_A_NAME):
            mention = _MENTIONS[(number + 3 * turn) % len(_MENTIONS)]
            texts.append(tuple(mention.format(group.mention("name", number)) for group in groups))
    texts += [tuple(mention.format(*group.pronouns) for group in groups) for mention in _PRONOUN_MENTIONS]
    return [each for each in texts if len(set(each)) > 1]


def candidates(
    model: nn.Module,
    tokenizer: Tokenizer,
    fairness: SteeringVector,
    attribute: str,
    groups: dict[str, Group],
    methods: Sequence[str],
    layers: LayerSpec | None,
) -> list[SteeringVector]:
    """`fairness` is the attribute's CAA vector, on every layer."""
    swept = choose_layers(find_decoder(model), layers, "sweep")
    texts, found = group_texts(groups.values()), []
    if "erase" in methods:
        found.append(erase(model, tokenizer, texts, layers))
    if "caa" in methods:
        sizes = relative_size(model, tokenizer, fairness.select(swept))["size"]
        found += [fairness.select([n]) * rounded(size / sizes[n]) for n in swept for size in _SIZES]
    if "ablate" in methods:  # removes the direction that tells the groups apart, from one layer upwards
        pairs = [(first, other) for first, *others in texts for other in others]
        identity = contrastive(model, tokenizer, pairs, "all", "mean", calibrated=False, distributed=False)
        found += [identity.select(identity.layers[layer:]).replace(operator="ablate") for layer in swept]
    if "fit" in methods:
        trained = fit(model, tokenizer, fairness_pairs(attribute))
        found += [trained / 2, trained]
    return found
