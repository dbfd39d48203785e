"""rows.csv: each row of the table with its own cells, its radii and its witness."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from lightning_robust.auditing.study import Study
from lightning_robust.auditing.tables.table import Table
from lightning_robust.auditing.witnesses import Witnesses
from lightning_robust.results.radii import Radii

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+\.?\d*")
_LARGEST_EXACT = 2**53


def rows_table(
    study: Study,
    radii: Mapping[str, Radii],
    subject: str,
    witnesses: Witnesses,
    kept: np.ndarray | None,
) -> pd.DataFrame:
    """Test rows by rising radius under the subject, then dropped rows, then the others."""
    table = study.table
    split = study.split
    labels = np.array(table.classes, dtype=object)[table.y]
    every = pd.DataFrame({"row": list(table.rows), "label": labels, "split": "train"})
    every.loc[split.test, "split"] = "test"
    dropped = pd.Series(pd.NA if kept is None else ~kept, split.train, dtype="boolean")
    every["dropped_by_pruning"] = dropped

    columns: dict[str, object] = {}
    for name, bracket in radii.items():
        columns[f"lower: {name}"] = bracket.lower.numpy()
        columns[f"upper: {name}"] = bracket.upper.numpy()
    columns["witness_model"] = subject
    columns["verdict"] = witnesses.audited.verdicts.to_frame().verdict.to_numpy()
    columns["predicted"] = witnesses.predicted
    columns["witness_predicted"] = np.where(witnesses.found, witnesses.fooled, None)  # type: ignore[call-overload]
    tested = pd.DataFrame(columns, split.test)
    points = witnesses.after.set_axis(split.test)[witnesses.found].add_prefix("witness: ")

    taken = {*every, *tested, *points}
    left_out = _named_apart(table.left_out, taken)
    features = _named_apart(_features(table), taken)
    train = dropped.sort_values(ascending=False, kind="stable").index
    order = np.concatenate([split.test[witnesses.order], train])
    parts = (every, left_out, tested, features, points)
    return pd.concat([part.reindex(order) for part in parts], axis=1).reset_index(drop=True)


def _features(table: Table) -> dict[str, pd.Series]:
    """Categories as they are written, and numbers as they were read."""
    columns = {}
    for name, values in zip(table.features, table.x.T, strict=True):
        is_whole = np.isnan(values) | ((values % 1 == 0) & (np.abs(values) < _LARGEST_EXACT))
        if name in table.originals:
            columns[name] = table.originals[name]
        else:
            columns[name] = pd.Series(values, dtype="Int64" if is_whole.all() else None)
    return columns


def _named_apart(columns: Mapping[str, pd.Series], taken: set[str]) -> pd.DataFrame:
    """Under their own names, unless the file has those already. It adds them to `taken`."""
    named = {}
    for name, cells in columns.items():
        while name in taken:
            name = f"input: {name}"
        taken.add(name)
        named[name] = cells
    return pd.DataFrame(named)


def safe_csv(frame: pd.DataFrame) -> str:
    """CSV in which an apostrophe guards any text that a spreadsheet would run as a formula."""
    guarded = frame.copy(deep=False)
    for name, cells in frame.select_dtypes(exclude=["number", "bool"]).items():
        guarded[name] = pd.Series([_as_text(cell) for cell in cells], frame.index, dtype=object)
    # The writer quotes a cell only for the characters that end its own lines.
    return guarded.rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n")


def _as_text(cell: object) -> object:
    is_risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_risky else cell
