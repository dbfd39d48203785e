"""What is asked of a batch, where the examples come a batch at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_robust.threat.specification import Specification

# A specification for the whole data set, or a function from a batch's targets to the batch's.
Wanted = Specification | Callable[[Any], Specification]


def check_wanted(wanted: Any) -> Wanted | None:
    """A value of the argument `specification=`."""
    if wanted is None or isinstance(wanted, Specification):
        return wanted
    if not callable(wanted) or isinstance(wanted, type):
        raise TypeError(
            "specification must be one such as NeverClass(3), or a function of a batch's targets, "
            f"such as lambda y: OutputRange(y - 5, y + 5), not {wanted!r}."
        )
    return wanted


def follows_places(wanted: Wanted | None) -> bool:
    """Whether it holds values for each example of a data set, which are found by their places."""
    return isinstance(wanted, Specification) and not wanted.is_shared


def for_batch(wanted: Wanted, targets: Any, places: Tensor, total: int) -> Specification:
    """The specification of a batch, whose examples have these places among `total`."""
    if isinstance(wanted, Specification):
        if wanted.is_shared:
            return wanted.for_examples(len(places))
        return wanted.for_examples(total)[places]
    made = wanted(targets)
    if not isinstance(made, Specification):
        raise TypeError(
            "a function of the targets must return a specification, such as "
            f"OutputRange(y - 5, y + 5), not a {type(made).__name__}."
        )
    return made.for_examples(len(places))
