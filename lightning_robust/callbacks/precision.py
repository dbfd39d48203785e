"""Calling a module in the Trainer's precision, which Lightning does not do for callbacks."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning_robust.adapt import adapt
from lightning_robust.networks.calling.target import BatchNet
from lightning_robust.networks.model import logits_source
from lightning_robust.search.model import KnowsItsKind

# These lower torch's default dtype, which only the module's own code may see.
_TRUE_HALF = ("16-true", "bf16-true")


def trainers_precision(trainer: Any, module: Any) -> AbstractContextManager[object]:
    """The Trainer's autocast or float64, for a module that is attacked. Proofs leave autocast."""
    if trainer.precision in _TRUE_HALF or not adapt(module).takes_attacks:
        return nullcontext()
    return trainer.precision_plugin.forward_context()


def forward_in_half(trainer: Any, module: Any, forward: Any) -> Any:
    """The `forward=` to adapt the module with, so that under true half precision it runs in it."""
    if trainer.precision not in _TRUE_HALF or isinstance(module, KnowsItsKind):
        return forward

    def call(*args: Any) -> Any:
        with trainer.precision_plugin.forward_context():
            return (forward or logits_source(module))(*args)

    return call if forward is None else BatchNet(call)
