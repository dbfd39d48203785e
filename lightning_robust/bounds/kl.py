"""The Kullback-Leibler divergence between two coins, and its inverses."""

from collections.abc import Callable
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Array = NDArray[np.float64]

# binary_kl's rounding moves a root by a few units in the last place; this steps over that.
_ROUND_UP = 1 + 1e-13
_TINY = 1e-300


def binary_kl(q: ArrayLike, p: ArrayLike) -> Array:
    """kl(q‖p) = q ln(q/p) + (1 - q) ln((1 - q)/(1 - p)), in float64, with 0 ln 0 = 0."""
    q = np.asarray(q, np.float64)
    p = np.asarray(p, np.float64)
    return _weighted_log_ratio(q, p, p - q) + _weighted_log_ratio(1 - q, 1 - p, q - p)


def _weighted_log_ratio(a: Array, b: Array, b_minus_a: Array) -> Array:
    with np.errstate(all="ignore"):
        close = np.abs(b_minus_a) < a / 2
        log_ratio = np.where(close, -np.log1p(b_minus_a / a), np.log(a) - np.log(b))
        return np.where(a == 0, 0.0, a * log_ratio)


def _largest(start: Array, divergence: Callable[[Array], Array], c: Array) -> Array:
    """The largest value in [start, 1] whose divergence is at most c, rounded upward."""
    if not ((start >= 0) & (start <= 1)).all():
        raise ValueError(f"a risk must lie in [0, 1], but got {start}.")
    if not (c >= 0).all():
        raise ValueError(f"a divergence cannot be negative or NaN, but got {c}.")
    # Positive floats are ordered like their bits, so 62 halvings reach neighbouring floats.
    low = np.array(np.abs(start)).view(np.int64)
    high = np.ones_like(start).view(np.int64)
    for _ in range(62):
        middle = np.asarray(low + (high - low) // 2)
        within = divergence(middle.view(np.float64)) <= c
        low = np.where(within, middle, low)
        high = np.where(within, high, middle)
    return np.where(c == 0, start, np.minimum(high.view(np.float64) * _ROUND_UP, 1.0))


class _KLInverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, c: Tensor) -> Tensor:
        start = q.detach().cpu().numpy()
        roots = _largest(start, lambda p: binary_kl(start, p), c.detach().cpu().numpy())
        p = torch.as_tensor(roots, device=q.device)
        ctx.save_for_backward(q, p)
        return p

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        # From differentiating kl(q‖p) = c. The clamps keep the infinite slopes at the edges finite.
        q, p = ctx.saved_tensors
        by_c = p * (1 - p) / (p - q).clamp(min=1e-16)
        by_q = by_c * (p.logit() - q.clamp(min=_TINY).logit())
        by_q = torch.where(p == q, 1.0, torch.where(p == 1, 0.0, by_q))
        return grad * by_q, grad * by_c


@overload
def kl_inverse(q: float, c: float) -> float: ...
@overload
def kl_inverse(q: Tensor, c: Tensor | float) -> Tensor: ...
@overload
def kl_inverse(q: float, c: Tensor) -> Tensor: ...
def kl_inverse(q: Tensor | float, c: Tensor | float) -> Tensor | float:
    """The largest p with kl(q‖p) ≤ c, computed in float64 and rounded upward.

    Args:
        q: An empirical risk in [0, 1].
        c: The divergence allowed, at least 0.

    Returns:
        A float for two floats; otherwise a float64 tensor, differentiable in both arguments.

    >>> round(kl_inverse(0.0, 0.1), 6)  # 1 - exp(-0.1)
    0.095163
    """
    tensors = [value for value in (q, c) if isinstance(value, Tensor)]
    device = tensors[0].device if tensors else None
    both = (torch.as_tensor(value, dtype=torch.float64, device=device) for value in (q, c))
    p = _KLInverse.apply(*torch.broadcast_tensors(*both))
    return p if tensors else p.item()


def kl_deviation(p: float, c: float) -> float:
    """The largest q with kl(q‖p) ≤ c: how high a sample's mean may lie above its expectation p."""
    return float(_largest(np.asarray(p, np.float64), lambda q: binary_kl(q, p), np.asarray(c)))
