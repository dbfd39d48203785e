"""The bound that any multipliers prove. Of all of branching, only this has to be right."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.system import Rows, System


class Goals(NamedTuple):
    """For each column, a value that is at least `coefficients · variables + floor`."""

    coefficients: Tensor
    floor: Tensor

    @classmethod
    def of(cls, rows: Rows, like: Tensor) -> "Goals":
        parts = (rows.matrix.T.toarray("C"), rows.offset - rows.error)
        return cls(*(torch.from_numpy(part).to(like) for part in parts))

    def pick(self, columns: Tensor) -> "Goals":
        return Goals(self.coefficients.index_select(1, columns), self.floor[columns])


def split_ranges(system: System, signs: Tensor) -> tuple[Tensor, Tensor]:
    """The neurons' ranges where those of sign 1 are at least 0, and those of -1 at most 0."""
    signs = signs.to(system.low)
    return system.low * (1 - signs).clamp_(max=1), system.high * (1 + signs).clamp_(max=1)


def proved_bounds(system: System, goals: Goals, signs: Tensor, multipliers: Tensor) -> Tensor:
    """Lower bounds on the goals, where the neurons have these signs, in exact arithmetic.

    Adding multiplier * (row - z), which is 0, for each neuron leaves one term for the inputs and
    one for each neuron, a * relu(z) - multiplier * z. That is least at 0 or an end of z's range.
    """
    multipliers, coefficients = multipliers.to(system.low), goals.coefficients.clone()
    total = goals.floor - system.error @ multipliers.abs()
    for block in system.exact:
        own = multipliers[block.neurons]
        block.transposed.add_product(own, coefficients[block.reads])
        total += block.offset[:, 0] @ own
    a, (low, high) = coefficients[system.inputs :], split_ranges(system, signs)
    ends = [(a * z.relu()).addcmul_(multipliers, z, value=-1) for z in (low, high)]
    # The kink is in the range of an unstable neuron, whatever its sign.
    kink = torch.where(system.unstable, 0, torch.inf)
    total += torch.minimum(*ends).minimum(kink).sum(0)
    total += system.unit.minimize(coefficients[: system.inputs])[0]
    return total.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
