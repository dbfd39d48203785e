"""The pairs of boxes that overlap, by a sweep along the column that tells them apart best."""

import numpy as np

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.jit import jit
from lightning_robust.core.progress import progress_bar
from lightning_robust.core.threads import in_parallel
from lightning_robust.threat.footprints import Footprints

BLOCK_PAIRS = 2**22


class Sweep:
    """In `order`, box u can only meet the later boxes before `stops[u]`.

    Attributes:
        pairs: How many pairs that leaves to compare.
    """

    def __init__(self, boxes: Footprints) -> None:
        ends = zip(boxes.low.T, boxes.high.T, strict=True)
        overlaps = [np.sort(low).searchsorted(high, "right").sum(dtype=float) for low, high in ends]
        self._columns = np.argsort(overlaps, kind="stable")
        self.order = boxes.low[:, self._columns[0]].argsort(kind="stable")
        self.boxes = boxes.rows(self.order)
        starts, finishes = (end[:, self._columns[0]] for end in (self.boxes.low, self.boxes.high))
        self._stops = starts.searchsorted(finishes, "right")
        self._compared = (self._stops - np.arange(1, len(starts) + 1)).cumsum(dtype=np.int64)
        self.pairs = int(self._compared[-1])

    def conflicts(self, labels: np.ndarray, progress: bool) -> np.ndarray:
        """(2, E): the overlapping pairs with different labels, each once. All are in `order`."""
        low, high = (
            np.ascontiguousarray(end[:, self._columns[1:]])
            for end in (self.boxes.low, self.boxes.high)
        )
        cuts = self._compared.searchsorted(np.arange(BLOCK_PAIRS, self.pairs, BLOCK_PAIRS))
        blocks = np.split(np.arange(len(low), dtype=np.int64), cuts)

        def compare(block: int) -> np.ndarray:
            return _overlaps(low, high, labels, blocks[block], self._stops)

        found = {}
        with progress_bar("Comparing points", len(low), progress) as advance:
            for block, pairs in in_parallel(compare, range(len(blocks)), Deadline()):
                found[block] = pairs
                advance(len(blocks[block]))
        return np.hstack([found[block] for block in sorted(found)])


@jit()
def _overlaps(
    low: np.ndarray, high: np.ndarray, labels: np.ndarray, rows: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    most = count = 0
    for u in rows:
        most += stops[u] - u - 1
    pairs = np.empty((2, most), np.int32)
    for u in rows:
        for v in range(u + 1, stops[u]):
            if labels[u] != labels[v]:
                for j in range(low.shape[1]):
                    if (low[v, j] > high[u, j]) | (low[u, j] > high[v, j]):
                        break
                else:
                    pairs[0, count] = u
                    pairs[1, count] = v
                    count += 1
    return pairs[:, :count].copy()
