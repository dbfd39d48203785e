"""What a search may spend."""

from dataclasses import dataclass

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.branch.system import System


@dataclass
class Budget:
    """Work is counted from sizes and not from the clock, so that a fixed effort repeats.

    Its unit is about a second of one core.
    """

    deadline: Deadline
    spent: float = 0.0

    @property
    def interrupted(self) -> bool:
        return self.deadline.expired

    def below(self, limit: float) -> bool:
        return self.spent < limit and not self.interrupted


def cost_of_passes(system: System, passes: float, columns: int) -> float:
    calls = 6e-5 + 3e-5 * len(system.layers)
    products = sum(block.matrix.cost for block in system.quick)
    column = 4e-11 * products + 4e-9 * system.neurons + 2e-9 * system.inputs
    return passes * (calls + columns * column)


def cost_of_program(system: System) -> float:
    terms = sum(rows.matrix.nnz for rows in system.layers) + 8 * system.neurons
    return 4e-3 + 3e-7 * terms * system.neurons**0.5
