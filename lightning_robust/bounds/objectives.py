"""What posterior training minimises (Viallard et al., Appendix C): smooth forms of the bounds."""

import torch
from torch import Tensor

from lightning_robust.bounds.theorems import maurer_confidence, theorem6_confidence


def theorem6_objective(
    loss: Tensor, kl: Tensor, c: Tensor, m: int, delta: float, priors: int
) -> Tensor:
    """Catoni's form of Theorem 6. Its minimum over c > 0 is the theorem's bound."""
    complexity = (kl + theorem6_confidence(m, delta, priors)) / m
    return torch.expm1(-c * loss - complexity) / torch.expm1(-c)


def theorem7_objective(loss: Tensor, kl: Tensor, m: int, delta: float, priors: int) -> Tensor:
    """Theorem 7 for one drawn voter, whose TV term is zero."""
    return loss + torch.sqrt((kl + maurer_confidence(m, delta, priors)) / (2 * m))
