"""Eval mode that leaves a network as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def eval_mode(net: nn.Module) -> Iterator[None]:
    """Put a network in eval mode, then give each of its parts its own mode back."""
    modes = [(part, part.training) for part in net.modules()]
    if not any(training for _, training in modes):
        yield
        return
    net.eval()
    try:
        yield
    finally:
        net.train(modes[0][1])  # An overridden train() may do more than set flags.
        for part, training in modes:
            part.training = training
