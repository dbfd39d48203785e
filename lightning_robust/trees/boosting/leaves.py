"""The values of a tree's leaves, fitted together against the attacker.

A row only counts in the worst leaf that it reaches, and which that is depends on the values. So
each row spreads its weight over its leaves, and moves more of it to the worst one in each pass.
This is fictitious play. It only affects how good the tree is: no proof rests on it.
"""

import numpy as np

from lightning_robust.core.jit import jit
from lightning_robust.trees.boosting.splits import Members, Sample


@jit(error_model="numpy")
def fit_leaves(sample: Sample, members: Members, penalty: float, passes: int) -> np.ndarray:
    """Each leaf's value, from -1 to 1. It also moves the members' shares, from where they are."""
    leaves = len(members.starts) - 1
    shares = members.shares
    lead = np.zeros(leaves)
    total = np.zeros(leaves)
    values = np.zeros(leaves)
    for leaf in range(leaves):
        for at in range(members.starts[leaf], members.starts[leaf + 1]):
            weight = shares[at] * sample.weights[members.rows[at]]
            lead[leaf] += (2.0 * sample.positive[members.rows[at]] - 1) * weight
            total[leaf] += weight
        values[leaf] = lead[leaf] / (total[leaf] + penalty)

    first, entry_of, leaf_of = _by_row(members, len(sample.rows))
    for turn in range(passes):
        step = 2 / (turn + 2)
        for row in range(len(sample.rows)):
            if first[row + 1] - first[row] == 1:
                continue
            sign = 2.0 * sample.positive[row] - 1
            worst = first[row]
            lowest = np.inf
            for at in range(first[row], first[row + 1]):
                margin = sign * values[leaf_of[at]]
                worst = at if margin < lowest else worst
                lowest = min(margin, lowest)
            if shares[entry_of[worst]] == 1:
                continue
            for at in range(first[row], first[row + 1]):
                change = step * ((at == worst) - shares[entry_of[at]])
                if change:
                    leaf = leaf_of[at]
                    shares[entry_of[at]] += change
                    lead[leaf] += sign * change * sample.weights[row]
                    total[leaf] += change * sample.weights[row]
                    values[leaf] = lead[leaf] / (total[leaf] + penalty)
    return values


@jit()
def _by_row(members: Members, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries sorted by row: where each row's begin, their old places, and their leaves."""
    first = np.zeros(rows + 2, np.int64)
    for row in members.rows:
        first[row + 2] += 1
    for row in range(rows):
        first[row + 2] += first[row + 1]
    entry_of = np.empty(len(members.rows), np.uint32)
    leaf_of = np.empty(len(members.rows), np.uint32)
    for leaf in range(len(members.starts) - 1):
        for at in range(members.starts[leaf], members.starts[leaf + 1]):
            place = first[members.rows[at] + 1]
            first[members.rows[at] + 1] += 1
            entry_of[place] = at
            leaf_of[place] = leaf
    return first, entry_of, leaf_of
