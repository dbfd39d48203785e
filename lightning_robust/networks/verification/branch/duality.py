"""The bound that any multipliers prove. Given the system, only this has to be right."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.cells import WHOLE, Cells
from lightning_robust.networks.verification.branch.matrices import Matrix
from lightning_robust.networks.verification.branch.system import Goals, System

# The bound of a region that holds no counterexample, where no more is known of it.
BARELY = 1e-300


class Proof(NamedTuple):
    """Bounds (B,), and the neurons' parts in them.

    Attributes:
        prices, pulls: (n, B). A neuron's term is `price * output - pull * z`.
        terms: (n, B). The least value of each on its cell.
    """

    bounds: Tensor
    prices: Tensor
    pulls: Tensor
    terms: Tensor


def combined(goals: Goals | None, rows: Goals, weights: Tensor) -> Goals:
    """The goals plus weighted rows, which is no more than the goals where the rows are at most 0.

    Without goals it is a mean of the rows, and so no more than the largest.
    """
    weights = weights.to(rows.floor).clamp(min=0)
    if goals is None:
        weights = weights / weights.sum(0)
        return Goals(rows.coefficients @ weights, rows.floor @ weights)
    return Goals(
        goals.coefficients + rows.coefficients @ weights, goals.floor + rows.floor @ weights
    )


def prove(system: System, goals: Goals, cells: Tensor, multipliers: Tensor) -> Proof:
    """Lower bounds on the goals where the neurons lie in these cells, in exact arithmetic.

    For each neuron we add a multiple of (row - z), which is 0, and a multiple of (plane - output)
    that is at most 0. That leaves one term for the inputs, and one for each neuron.
    """
    multipliers = multipliers.to(goals.floor, copy=True).contiguous()
    on_rows, on_planes = multipliers[:, 0], multipliers[:, 1:]
    on_planes.clamp_(max=0).mul_(system.is_relu[:, :, None])
    flat = multipliers.flatten(0, 1)
    coefficients = goals.coefficients.clone(memory_format=torch.contiguous_format)
    for layer, matrix in zip(system.layers, system.matrices, strict=True):
        matrix.add_transposed(multipliers[layer.neurons], coefficients)
    slopes, on_residuals = coefficients[: system.inputs], coefficients[system.inputs :]

    neurons = system.neurons
    prices = on_residuals - on_planes.sum(1)
    pulls = torch.addcmul(on_rows, on_residuals, neurons.slope)
    total = goals.floor + system.offsets.flatten() @ flat - neurons.error[:, 0] @ on_rows.abs()
    total -= neurons.middle[:, 0] @ on_residuals
    terms = least_terms(system, system.cells.pick(cells), prices, pulls)
    total += terms.sum(0) + system.unit.minimize(slopes)[0]
    return Proof(total.nan_to_num(-torch.inf, -torch.inf, -torch.inf), prices, pulls, terms)


def needed_cells(system: System, proof: Proof, cells: Tensor) -> Tensor:
    """The cells, made whole wherever the same multipliers keep the bound above 0 without them."""
    whole = Cells(*(part[:, WHOLE, None] for part in system.cells))
    losses = proof.terms - least_terms(system, whole, proof.prices, proof.pulls)
    losses = losses.nan_to_num(torch.inf, torch.inf, torch.inf).clamp_(min=0)
    # A leaf has few splits, and only those are sorted.
    most = int((cells != WHOLE).sum(0).max())
    losses, order = losses.masked_fill_(cells == WHOLE, torch.inf).topk(most, 0, largest=False)
    affordable = losses.cumsum(0) < 0.99 * proof.bounds
    return cells.scatter(0, order, cells.gather(0, order).masked_fill(affordable, WHOLE))


def least_terms(system: System, cells: Cells, prices: Tensor, pulls: Tensor) -> Tensor:
    """(n, B): the least of `price * output - pull * z` on each cell.

    It is least at an end of the cell or, for a ReLU, at its kink.
    """
    kink = torch.zeros_like(cells.low).clamp_(cells.low, cells.high)
    ends = (cells.low, cells.high)
    least = _least_of([prices * z.relu() - pulls * z for z in (*ends, kink)])
    if system.cuts == 1:
        return least
    lines = ((cells.lower_slope, cells.lower_shift), (cells.upper_slope, cells.upper_shift))
    corners = [prices * (slope * z + shift) - pulls * z for slope, shift in lines for z in ends]
    return least.where(system.is_relu, _least_of(corners))


def _least_of(values: list[Tensor]) -> Tensor:
    for other in values[1:]:
        torch.minimum(values[0], other, out=values[0])
    return values[0]


def plane_offsets(system: System, matrices: list[Matrix]) -> Tensor:
    """(n, 1): constants with which the planes of these matrices lie above the ReLUs' outputs.

    An output is 0 or z, so the plane must lie above both, on the whole box of the variables.
    Each entry of a plane must lie between 0 and that of its row.
    """
    above_zero, above_z = [], []
    for matrix in matrices:
        rows, planes = matrix.values.unbind(1)
        radii = matrix.met(system.radii)
        above_zero.append(planes.abs().mul_(radii).sum(1, keepdim=True))
        above_z.append((rows - planes).abs_().mul_(radii).sum(1, keepdim=True))
    neurons = system.neurons
    lifted = torch.cat(above_z) + neurons.offset + neurons.error
    return torch.cat(above_zero).maximum(lifted) + neurons.rounding
