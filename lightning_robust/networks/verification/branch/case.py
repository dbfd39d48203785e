"""An open example, which gets ever longer attempts."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_robust.networks.verification.branch.budget import Budget
from lightning_robust.networks.verification.branch.folding import Folded, fold
from lightning_robust.networks.verification.branch.refinement import refine
from lightning_robust.networks.verification.branch.search import MarginSearch
from lightning_robust.networks.verification.linear.crown import Crown
from lightning_robust.networks.verification.linear.examples import Example

_FIRST_WORK = 0.2
_GROWTH = 3
_LONGEST_FORECAST = 4  # In attempts.
_FALSE_ALARMS = 3
_FEW_NEURONS = 40  # A tree over so few ends soon, however slowly its bound rises until then.


@dataclass
class Case:
    """What is kept between attempts. The tree is not, so that memory does not grow with the batch.

    Attributes:
        margins: (C,), on the CPU: the bounds that are proved so far.
        work: What the next attempt may spend.
        forecast: The work at which a proof is expected, if the bounds keep their pace.
        suspect: A point that the latest attempt took for an error.
        hopeless: Whether further attempts cannot succeed.
    """

    margins: Tensor
    work: float = _FIRST_WORK
    forecast: float = _FIRST_WORK
    suspect: Tensor | None = None
    hopeless: bool = False
    _known: np.ndarray | None = None
    _root: float | None = None
    _refining: float = 0.0
    _neglect: float = 1e-3
    _alarm: float = 0.0
    _alarms: int = 0

    def attempt(self, example: Example, like: Tensor, budget: Budget) -> None:
        """Refine the hidden neurons' bounds, fold again, and branch on the margins."""
        before, self.suspect = self.margins.min().item(), None
        if (folded := self._fold(example, like)) is None:
            return
        if len(folded.system.layers) > 1:
            refine(folded.system, budget, self._refining * self.work)
            self._remember(folded.known)
            if (folded := self._fold(example, like)) is None:
                return
        rivals = self.margins <= 0
        search = MarginSearch(folded, self.margins[rivals].to(like), self._alarm, budget)
        self._share_work(search.tree.relaxed.min().item())
        search.run(max(self.work, budget.spent + self.work / 4))
        self.margins[rivals] = search.tree.bounds.cpu()

        if search.suspect is not None:  # If the network disagrees, wait for a clearer one.
            self.suspect, self._alarm = search.suspect, 2 * search.alarm - 1e-6
            self._alarms += 1
        self.hopeless = (search.stuck and folded.whole) or self._alarms > _FALSE_ALARMS
        self._neglect *= 0 if search.stuck or self._alarms else 0.5
        after = self.margins.min().item()
        attempts = -after / (after - before) if after > before else _LONGEST_FORECAST
        longest = 1 if folded.system.neurons <= _FEW_NEURONS else _LONGEST_FORECAST
        self.forecast = self.work * _GROWTH ** float(np.clip(attempts, 1, longest))
        self.work *= _GROWTH

    def _fold(self, example: Example, like: Tensor) -> Folded | None:
        crown = Crown(example.net, example.enclosure, self._known)
        rows = example.rows
        bounds = crown.row_bounds(rows.weights[0], rows.offsets[0])
        self.margins = self.margins.fmax(rows.best_of_groups(bounds[None])[0])
        self.hopeless = not self.margins.min().isfinite()  # The bounds have overflowed.
        rivals = (self.margins <= 0).nonzero()[:, 0].numpy()
        if self.hopeless or not len(rivals):
            return None
        best = [bounds.where(rows.groups == group, -np.inf).argmax().item() for group in rivals]
        return fold(crown, rows.weights[0, best], rows.offsets[0, best], self._neglect, like)

    def _remember(self, known: np.ndarray) -> None:
        """Neurons that an earlier attempt made stable are no longer in the system."""
        if self._known is not None:
            known = np.hstack([known, self._known[:, ~np.isin(self._known[0], known[0])]])
        self._known = known

    def _share_work(self, root: float) -> None:
        """Refinement gets most of the work while it pays, as it does in deep dense networks."""
        if self._root is None:
            self._refining = 0.5
        else:
            self._refining = 0.75 if root > 0.7 * self._root else 0.25
        self._root = root
