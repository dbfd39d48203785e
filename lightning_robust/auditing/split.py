"""The audit's split of a table, its scaling and its choice of a radius."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch.utils.data import TensorDataset

from lightning_robust.auditing.tables.reading import option
from lightning_robust.auditing.tables.table import Table
from lightning_robust.core.printing import counted
from lightning_robust.modules.nonparametric import KNNModule
from lightning_robust.pac_bayes.datamodule import PacBayesDataModule

MIN_ROWS = 8
MIN_CERTIFIED_ROWS = 16  # In the training part, half of which the certificate is computed on.
_DEFAULT_TEST_ROWS = 1000
_MAX_BOUND_ROWS = 5000
_MARGIN_ROWS = 200


@dataclass(frozen=True, eq=False)
class Split:
    """Scaled points `x` = (table.x - offset) / unit, and positions in the table.

    `prior` is the part of `train` that the certificate is not computed on. The scaling and the
    radius define the threat, so they learn from `prior` alone. Without training rows it is `test`.
    """

    x: np.ndarray
    y: np.ndarray
    train: np.ndarray
    prior: np.ndarray
    test: np.ndarray
    offset: np.ndarray
    unit: np.ndarray
    units: str
    is_scaled: bool

    @property
    def bound_size(self) -> int:
        return max(0, len(self.train) - len(self.prior))

    @property
    def constant(self) -> np.ndarray:
        """(d,), bool: the features with at most one value on the rows of `prior`."""
        return ~(_range(self.x[self.prior]) > 0)

    def train_set(self, x: np.ndarray | None = None) -> TensorDataset:
        """The training rows of `x`, which is the scaled table by default."""
        points = torch.from_numpy((self.x if x is None else x)[self.train])
        return TensorDataset(points.float(), torch.from_numpy(self.y[self.train]))


def split_table(
    table: Table, test_size: int | None, scale: str, seed: int, *, trains: bool = True
) -> Split:
    """Split at random, and never by class: the certificate needs independent rows.

    A training table, or `trains=False`, leaves nothing to split.
    """
    if trains and not table.train_rows:
        test, train = _random_parts(len(table.y), test_size, seed)
    elif test_size is not None:
        raise ValueError(
            "with your own model or a training table, every row is a test row. Leave out "
            f"{option('test_size')}."
        )
    else:
        test, train = np.split(np.arange(len(table.y)), [len(table.y) - table.train_rows])
    if not len(test) or 0 < len(train) < MIN_ROWS // 2:
        rows = f"{counted(len(test), 'test row')} and {counted(len(train), 'training row')}"
        raise ValueError(f"{rows} are too few.")
    prior = _prior_rows(train, seed) if len(train) >= MIN_CERTIFIED_ROWS else train
    prior = prior if len(train) else test

    offset = np.zeros(table.x.shape[1])
    unit = np.ones(table.x.shape[1])
    units = table.units
    if scale != "none":
        seen = pd.DataFrame(table.x[prior])  # Its statistics skip missing values.
        spread = _range(table.x[prior])
        varies = (spread > 0) & table.numeric
        start = seen.min()
        units = "units of each feature's range"
        if scale == "standard":
            start = seen.mean()
            spread = seen.std(ddof=0).to_numpy()
            units = "units of each feature's standard deviation"
        offset[table.numeric] = start.fillna(0)[table.numeric]
        unit[varies] = spread[varies]
    x = (table.x - offset) / unit
    return Split(x, table.y, train, prior, test, offset, unit, units, scale != "none")


def _range(x: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(x, axis=0) - np.fmin.reduce(x, axis=0)


def _random_parts(count: int, test_size: int | None, seed: int) -> list[np.ndarray]:
    if count < MIN_ROWS:
        raise ValueError(f"an audit needs at least {MIN_ROWS} rows, and the table has {count}.")
    test_size = min(count // 4, _DEFAULT_TEST_ROWS) if test_size is None else test_size
    if test_size not in range(1, count - 3):
        raise ValueError(f"test_size must be 1 to {count - 4} rows, not {test_size}.")
    order = np.random.default_rng(seed).permutation(count)
    return [np.sort(part) for part in np.split(order, [test_size])]


def _prior_rows(train: np.ndarray, seed: int) -> np.ndarray:
    """Ask the DataModule where it will split a training set of this length."""
    rows = TensorDataset(torch.from_numpy(train)[:, None].double(), torch.zeros(len(train)).long())
    bound_size = min(len(train) // 2, _MAX_BOUND_ROWS)
    data = PacBayesDataModule(rows, bound_size=bound_size, seed=seed, allow_duplicates=True)
    return np.sort(train[data.prior_set.indices])


def typical_margin(split: Split, columns: np.ndarray, norm: str) -> float:
    """The median distance from a row to the boundary of 1-NN on other rows; NaN without one."""
    rows = np.random.default_rng(0).permutation(split.prior)
    frame = pd.DataFrame(split.x[rows][:, columns])
    x = frame.fillna(frame.median()).fillna(0).to_numpy()
    y = split.y[rows]
    held = min(len(rows) // 4, _MARGIN_ROWS)
    if held == 0:
        return np.nan
    model = KNNModule(1).fit(x[held:], y[held:])
    margins = model.robust_radii(
        x[:held], model.predict(x[:held]), norm, progress=False
    ).lower.numpy()
    margins = margins[(margins > 0) & np.isfinite(margins)]
    return float(np.median(margins)) if len(margins) else np.nan
