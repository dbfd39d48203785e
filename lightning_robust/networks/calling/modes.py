"""Modes to call a network in, which leave it as it was found."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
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


def eager() -> AbstractContextManager[object]:
    """Run compiled code as it was written, so that its operations can be seen and repeated."""
    # Nothing is compiled until the compiler is loaded, and loading it takes seconds.
    if "torch._dynamo" not in sys.modules or torch.compiler.is_compiling():
        return nullcontext()
    return torch.compiler.set_stance("force_eager")
