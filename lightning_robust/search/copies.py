"""The one check that our copy of a model is the model, for every family and entry point.

Samples cannot show equality, so it backs the exact rules up and never replaces them.
"""

from typing import Protocol

import numpy as np

from lightning_robust.core.errors import CopyMismatchError


class Copy(Protocol):
    """What a proof is really about: a recorded graph, converted trees, a pulled-back pipeline."""

    def compare(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, ...]:
        """The real model's scores (n, C), the copy's, and the rounding allowed between them."""

    def holds(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(n,), bool: where the copy meets the specification, in exact arithmetic."""

    def explain(self, row: int, point: np.ndarray) -> str:
        """Why the two may differ at this point, and what the user can do about it."""


def check_copy(
    copy: Copy,
    rows: np.ndarray,
    points: np.ndarray,
    title: str,
    positions: np.ndarray | None = None,
) -> None:
    """Raise `CopyMismatchError` unless the scores agree at these points around these rows.

    Args:
        title: The model, as messages name it.
        positions: Each row's place in its data set, if that is not the row itself.
    """
    if not len(rows):
        return
    real, copied, allowed = copy.compare(rows, points)
    if real.shape != copied.shape:
        at = 0
        found = f"{copied.shape[1]} scores where the model gives {real.shape[1]}"
    else:
        with np.errstate(invalid="ignore"):
            agrees = (real == copied) | (np.abs(real - copied) <= allowed)
        if agrees.all():
            return
        at, output = np.argwhere(~agrees)[0].tolist()
        found = f"{copied[at, output]:.9g} where the model scores {real[at, output]:.9g}"
    row = int(rows[at])
    raise CopyMismatchError(
        f"near example {row if positions is None else positions[row]}, our copy of the {title} "
        f"gives {found}, so no proof about the copy stands. {copy.explain(row, points[at])}"
    )
