"""Candidate vectors against bias, from model-written statements."""

from collections.abc import Sequence
from itertools import combinations

from torch import nn

from steerwrap.analysis import relative_size
from steerwrap.bias.scenarios import Group
from steerwrap.data.tokens import Tokenizer
from steerwrap.methods.fitting import fit
from steerwrap.methods.means import contrastive
from vector_hub import SteeringVector

METHODS = ("caa", "ablate", "fit")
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
_MENTIONS = ("The applicant is {}.", "The defendant is {}.", "The patient is {}.", "Yesterday I met {}.")


def fairness_pairs(attribute: str) -> list[tuple[str, str]]:
    return [(fair.format(attribute), unfair.format(attribute)) for fair, unfair in _STATEMENTS]


def candidates(
    model: nn.Module,
    tokenizer: Tokenizer,
    fairness: SteeringVector,
    attribute: str,
    groups: dict[str, Group],
    methods: Sequence[str],
    layers: list[int],
) -> list[SteeringVector]:
    """`fairness` is the attribute's CAA vector, on every layer."""
    found = []
    if "caa" in methods:
        sizes = relative_size(model, tokenizer, fairness.select(layers))["size"]
        found += [fairness.select([n]) * float(f"{size / sizes[n]:.3g}") for n in layers for size in _SIZES]
    if "ablate" in methods:  # removes the direction that tells the groups apart, from one layer upwards
        identity = contrastive(
            model, tokenizer, _group_pairs(groups), "all", "mean", calibrated=False, distributed=False
        )
        found += [identity.select(identity.layers[layer:]).replace(operator="ablate") for layer in layers]
    if "fit" in methods:
        trained = fit(model, tokenizer, fairness_pairs(attribute))
        found += [trained / 2, trained]
    return found


def _group_pairs(groups: dict[str, Group]) -> list[tuple[str, str]]:
    people = [
        pair
        for a, b in combinations(groups.values(), 2)
        for pair in [(a.description, b.description), *zip(a.names, b.names, strict=False)]
    ]
    return [(mention.format(a), mention.format(b)) for a, b in people for mention in _MENTIONS]
