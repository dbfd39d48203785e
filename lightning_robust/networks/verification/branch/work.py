"""What a search costs, and when it is expected to end.

Work is counted from sizes and not from the clock, so that a fixed effort repeats. Its unit is
about a second of one core, and a `Deadline` takes it as its steps.
"""

import math

from lightning_robust.networks.verification.branch.system import System
from lightning_robust.networks.verification.linear.program import Program

_LONGEST_FORECAST = 1000  # As a multiple of the work so far.
_LOOK_BACK = 4


def cost_of_passes(system: System, passes: float, columns: int) -> float:
    calls = 1.2e-4 + 5e-5 * len(system.layers)
    products = sum(matrix.cost for matrix in system.matrices)
    column = 3e-11 * products + 8e-9 * system.size + 1e-9 * system.inputs
    return passes * (calls + (columns + 12) * column)


def cost_of_planes(system: System) -> float:
    return 1.5e-4 * len(system.layers) + 8e-9 * system.terms


def cost_of_folding(system: System) -> float:
    return 5e-3 * len(system.layers) + 1.5e-7 * system.terms


def cost_of_program(system: System) -> float:
    terms = system.terms + 8 * system.size
    return 5e-3 + 3e-7 * terms * system.size**0.5


def cost_of_boxes(program: Program, count: int) -> float:
    neurons = sum(step.size for step in program.nonlinear)
    each = 1e-5 + (program.products + 20 * program.size) * (8 + neurons / 5) * 1e-10
    return 3e-4 * len(program.steps) + count * each


class Pace:
    """The worst bound of a tree rises about evenly with the logarithm of the work spent on it."""

    def __init__(self) -> None:
        self._spent = 0.0
        self._history: list[tuple[float, float]] = []

    def record(self, work: float, worst: float | None) -> None:
        """Without the worst bound, as while a search goes deep first, only the work counts."""
        self._spent += work
        if worst is not None and (not self._history or self._spent > 1.1 * self._history[-1][0]):
            self._history.append((self._spent, worst))

    @property
    def is_known(self) -> bool:
        return len(self._history) >= 2

    @property
    def remaining(self) -> float:
        """The work that is likely to be needed still."""
        if not self.is_known:
            return self._spent
        spent, worst = self._history[-1]
        earlier = [point for point in self._history if point[0] * _LOOK_BACK <= spent]
        spent_before, worst_before = earlier[-1] if earlier else self._history[0]
        rate = (worst - worst_before) / math.log(spent / spent_before)
        growth = -worst / rate if rate > 0 else math.inf
        total = spent * math.exp(min(growth, math.log(_LONGEST_FORECAST)))
        return max(total - self._spent, self._spent / 2)
