"""Arithmetic as IEEE 754 defines it, whatever the user has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from lightning_robust.threat.units import float64_device

# The spacing of float64 values near 1. One operation errs by at most half of it, relatively.
EPS = torch.finfo(torch.float64).eps


@contextmanager
def ieee() -> Iterator[None]:
    """Turn off autocast, TF32 and reduced-precision matrix products, and restore them after."""
    backends = torch.backends
    with ExitStack() as stack:
        for kind in ("cpu", "cuda", "mps", "xpu"):
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        # Torch 2.9 added these switches, and refuses to read the older ones once they disagree.
        named = (
            getattr(backend, name, None)
            for backend in (backends.cuda, backends.cudnn, backends.mkldnn)
            for name in ("matmul", "conv", "rnn")
        )
        switches = [switch for switch in named if hasattr(switch, "fp32_precision")]
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)  # type: ignore[union-attr]
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"  # type: ignore[union-attr]
        yield


def proof_like(x: Tensor) -> Tensor:
    """A tensor of the dtype and device in which proofs about x are computed."""
    return torch.zeros((), dtype=torch.float64, device=float64_device(x.device))
