"""Arithmetic as IEEE 754 defines it, whatever the user has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from lightning_robust.threat.units import float64_device

# The spacing of float64 values near 1. One operation errs by at most half of it, relatively.
EPS = torch.finfo(torch.float64).eps


@contextmanager
def ieee() -> Iterator[None]:
    """Turn off autocast, TF32 and reduced-precision matrix products, and restore them after."""
    with ExitStack() as stack:
        for kind in ("cpu", "cuda", "mps", "xpu"):
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if hasattr(torch.backends, "fp32_precision"):  # Since torch 2.9.
            _override_precision_tree(stack)
        else:
            _override_matmul_precision(stack)
            _override(stack, torch.backends.cudnn, "allow_tf32", False)
        yield


def _override_precision_tree(stack: ExitStack) -> None:
    """A switch reads as its parent until it is set, so writing back what was read would pin it.

    Hence the parents are cleared first. What a switch then reads as is its own setting.
    """
    backends: Any = torch.backends
    _override(stack, backends, "fp32_precision", "none")
    for parent in (backends.cudnn, backends.mkldnn):
        if parent.fp32_precision != "none":
            _override(stack, parent, "fp32_precision", "none")
    # The older switch sets both of these, and torch refuses to work while old and new disagree.
    for switch in (backends.cuda.matmul, backends.mkldnn.matmul):
        stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    with suppress(RuntimeError):
        _override_matmul_precision(stack)
    backends.fp32_precision = "ieee"
    switches = [backends.cuda.matmul, backends.mkldnn.matmul]
    for parent in (backends.cudnn, backends.mkldnn):
        switches += [parent.conv, parent.rnn]
    for switch in switches:
        if switch.fp32_precision != "ieee":
            _override(stack, switch, "fp32_precision", "ieee")


def _override_matmul_precision(stack: ExitStack) -> None:
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _override(stack: ExitStack, holder: Any, name: str, value: Any) -> None:
    stack.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)


def spacing(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def largest_of(dtype: torch.dtype) -> float:
    """The size up to which a result is sure not to overflow, with room for rounding."""
    return torch.finfo(dtype if dtype.is_floating_point else torch.float32).max / 2


def smallest_of(dtype: torch.dtype) -> float:
    """The size down to which a value is sure not to be taken for 0."""
    return torch.finfo(dtype if dtype.is_floating_point else torch.float32).tiny


def proof_like(x: Tensor) -> Tensor:
    """A tensor of the dtype and device in which proofs about x are computed."""
    return torch.zeros((), dtype=torch.float64, device=float64_device(x.device))
