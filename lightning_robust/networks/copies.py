"""Copy a user's network."""

import copy
from typing import TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def copy_network(net: M) -> M:
    """A deep copy. Torch's own fails on a kept activation or a pruned weight, which have graphs."""
    values = (value for part in net.modules() for value in vars(part).values())
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(net, {id(value): value.detach().clone() for value in computed})
