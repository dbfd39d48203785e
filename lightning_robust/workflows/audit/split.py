"""The audit's split of a table, its scaling and its choice of a radius."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import TensorDataset

from lightning_robust.data.pac_bayes import PacBayesDataModule
from lightning_robust.data.table import Table
from lightning_robust.modules.nonparametric import KNNModule

MIN_ROWS = 8
MIN_CERTIFIED_ROWS = 16  # In the training part, half of which the certificate is computed on.
_DEFAULT_TEST_ROWS = 1000
_MAX_BOUND_ROWS = 5000
_MARGIN_ROWS = 200


@dataclass(frozen=True, eq=False)
class Split:
    """Scaled points `x` = (table.x - offset) / unit, and positions in the table.

    `prior` is the part of `train` that the certificate is not computed on. The scaling and the
    radius define the threat, so they learn from `prior` alone.
    """

    x: np.ndarray
    y: np.ndarray
    train: np.ndarray
    prior: np.ndarray
    test: np.ndarray
    offset: np.ndarray
    unit: np.ndarray
    units: str

    @property
    def bound_size(self) -> int:
        return len(self.train) - len(self.prior)

    def train_set(self) -> TensorDataset:
        x, y = torch.from_numpy(self.x[self.train]), torch.from_numpy(self.y[self.train])
        return TensorDataset(x.float(), y)


def split_table(table: Table, test_size: int | None, scale: str, seed: int) -> Split:
    """Split at random, and never by class: the certificate needs independent rows."""
    count = len(table.y)
    if scale not in ("minmax", "standard", "none"):
        raise ValueError(f"scale must be 'minmax', 'standard' or 'none', not {scale!r}.")
    if count < MIN_ROWS:
        raise ValueError(f"an audit needs at least {MIN_ROWS} rows, and the table has {count}.")
    test_size = min(count // 4, _DEFAULT_TEST_ROWS) if test_size is None else test_size
    if test_size not in range(1, count - 3):
        raise ValueError(f"test_size must be 1 to {count - 4} rows, not {test_size}.")
    test, train = map(
        np.sort, np.split(np.random.default_rng(seed).permutation(count), [test_size])
    )
    prior = _prior_rows(train, seed) if len(train) >= MIN_CERTIFIED_ROWS else train

    seen = table.x[prior]
    offset, unit = np.zeros(seen.shape[1]), np.ones(seen.shape[1])
    units = table.units
    if scale != "none":
        spread, name = (np.ptp, "range") if scale == "minmax" else (np.std, "standard deviation")
        units = f"units of each feature's {name}"
        varies = np.ptp(seen, axis=0) > 0
        offset = seen.min(axis=0) if scale == "minmax" else seen.mean(axis=0)
        unit[varies] = spread(seen, axis=0)[varies]
    return Split((table.x - offset) / unit, table.y, train, prior, test, offset, unit, units)


def _prior_rows(train: np.ndarray, seed: int) -> np.ndarray:
    """Ask the DataModule where it will split a training set of this length."""
    rows = TensorDataset(torch.from_numpy(train)[:, None].double(), torch.zeros(len(train)).long())
    bound_size = min(len(train) // 2, _MAX_BOUND_ROWS)
    prior_set = PacBayesDataModule(rows, rows, bound_size=bound_size, seed=seed).prior_set
    return np.sort(train[prior_set.indices])


def typical_margin(split: Split, norm: str) -> float:
    """The median distance from a row to the boundary of 1-NN on other rows; NaN without one."""
    rows = np.random.default_rng(0).permutation(split.prior)
    held, rest = np.split(rows, [min(len(rows) // 4, _MARGIN_ROWS)])
    model, x = KNNModule(1).fit(split.x[rest], split.y[rest]), split.x[held]
    margins = model.robust_radii(x, model.predict(x), norm).lower.numpy()
    margins = margins[(margins > 0) & np.isfinite(margins)]
    return float(np.median(margins)) if len(margins) else np.nan
