"""The difference between two models on the same rows, under the same threat."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_robust.bounds.binomial import clopper_pearson_upper
from lightning_robust.results.verdicts import Verdicts


def difference(
    model: Verdicts, other: Verdicts, classes: Sequence[str], delta: float
) -> dict[str, Any]:
    """`model` less `other`, over all rows and for each class that has any."""
    by_class = {
        classes[label]: _on_rows(model, other, model.labels == label, delta)
        for label in np.unique(model.labels).tolist()
    }
    return _on_rows(model, other, np.ones(len(model), bool), delta) | {"classes": by_class}


def _on_rows(model: Verdicts, other: Verdicts, rows: np.ndarray, delta: float) -> dict[str, Any]:
    """A row is gained if only `model` is astute on it, and lost if only `other` is.

    At each end of the bracket, every undecided row goes the way that widens it.
    """
    count = int(rows.sum())
    gained = int((model.proved & other.refuted)[rows].sum())
    lost = int((model.refuted & other.proved)[rows].sum())
    most_gained = int((~model.refuted & ~other.proved)[rows].sum())
    most_lost = int((~model.proved & ~other.refuted)[rows].sum())
    wrong_verdicts = 2 * (model.alpha + other.alpha)  # Each can turn a loss into a gain.
    low = least_difference(gained, most_lost, count, delta / 2) - wrong_verdicts
    high = wrong_verdicts - least_difference(lost, most_gained, count, delta / 2)
    more_correct = int(model.correct[rows].sum()) - int(other.correct[rows].sum())
    return {
        "accuracy": more_correct / count,
        "astuteness_lower": (gained - most_lost) / count,
        "astuteness_upper": (most_gained - lost) / count,
        "interval": [max(-1.0, low), min(1.0, high)],
        "rows": count,
        "gained": gained,
        "lost": lost,
    }


def least_difference(gains: int, losses: int, count: int, delta: float) -> float:
    """A lower bound on P(gain) − P(loss) for new rows, which fails with probability delta.

    Each count is binomial, and gets a Clopper-Pearson bound at delta / 2. The result only falls
    if gains are undercounted or losses overcounted, so undecided rows leave it valid.
    """
    least_gain = 1 - clopper_pearson_upper(count - gains, count, delta / 2)
    return least_gain - clopper_pearson_upper(losses, count, delta / 2)
