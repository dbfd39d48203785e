"""What an audit returns, prints and writes."""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import nn

from lightning_robust.data.table import Table
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.radii import Radii
from lightning_robust.threat import Threat
from lightning_robust.workflows.audit.models import Audited
from lightning_robust.workflows.audit.split import Split

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+\.?\d*")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AuditReport:
    """The findings of `audit`. Print it for a summary. Distances are in the scaled units.

    Attributes:
        threat: The threat of `summary`, of the pruning and of the certificate.
        summary: A row for each model: `accuracy`, `astuteness_lower` and `astuteness_upper` on the
            test rows, and `run_id`.
        ceiling: By radius, an upper bound on any classifier's astuteness on the test rows.
        separation: The exact smallest distance between two rows of different classes.
        rows: A row for each of the table's, weakest first: its split, whether pruning dropped
            it, its radii, and a witness in the table's own units.
        radii: By model, the bracket of each test row, in the table's order.
        models: By name, the fitted models. They take `(x - offset) / unit`.
        scaling: By feature, that `offset` and `unit`.
        certificate: The network's vote's worst-case certificate, or None without a network.
            Its `baseline` is the certificate of the network in `summary`.
        figure: Every bracket under the ceiling.
        notes: Each choice that was made for you, and whatever was left out.
        run_id: The MLflow run that the models' runs are nested under, or None.
    """

    threat: Threat
    summary: pd.DataFrame
    ceiling: pd.Series
    separation: float
    rows: pd.DataFrame
    radii: Mapping[str, Radii]
    models: Mapping[str, nn.Module]
    scaling: pd.DataFrame
    certificate: Certificate | None
    figure: Figure
    notes: tuple[str, ...]
    run_id: str | None

    def save(self, directory: str | Path) -> list[Path]:
        """Write report.txt, astuteness.png, rows.csv and scaling.csv, and return their paths.

        Args:
            directory: The folder. It is created, and files of these names in it are replaced.
        """
        Path(directory).mkdir(parents=True, exist_ok=True)
        names = ("report.txt", "astuteness.png", "rows.csv", "scaling.csv")
        text, figure, rows, scaling = paths = [Path(directory, name) for name in names]
        text.write_text(f"{self}\n", encoding="utf-8")
        self.figure.savefig(figure, dpi=150)
        rows.write_text(safe_csv(self.rows), encoding="utf-8")
        scaling.write_text(safe_csv(self.scaling.reset_index()), encoding="utf-8")
        return paths

    def __repr__(self) -> str:
        figures = pd.DataFrame(
            {
                "accuracy": [_percent(v, ROUND_HALF_EVEN) for v in self.summary.accuracy],
                "proved ≥": [_percent(v, ROUND_FLOOR) for v in self.summary.astuteness_lower],
                "attacked ≤": [_percent(v, ROUND_CEILING) for v in self.summary.astuteness_upper],
            },
            index=list(self.summary.index),
        )
        figures.loc["ceiling"] = ["", "", _percent(self.ceiling[self.threat.radius], ROUND_CEILING)]
        ceilings = (
            f"{_percent(c, ROUND_CEILING)} at {r:.3g}" for r, c in self.ceiling[::5].items()
        )
        dropped = self.rows.row[self.rows.dropped_by_pruning.fillna(False)]
        tested = int((self.rows.split == "test").sum())
        findings = [
            f"Separation (exact): the closest rows of different classes are {self.separation:.4g} "
            "apart.",
            f"Ceiling (an upper bound for any classifier on the test rows): {', '.join(ceilings)}.",
            f"Pruning dropped {len(dropped):,} of {len(self.rows) - tested:,} training rows."
            + (" Check their labels: rows.csv marks them." if len(dropped) else ""),
            *self._guarantees(),
        ]
        return "\n\n".join(
            [
                "\n".join(_item(note) for note in self.notes),
                f"Astuteness on the {tested:,} test rows, under {self.threat}:",
                figures.to_string(col_space=11),
                "\n".join(map(_item, findings)),
            ]
        )

    def _guarantees(self) -> list[str]:
        vote = self.certificate
        if vote is None or vote.baseline is None:
            return []
        network, voted = (_percent(c.bound, ROUND_CEILING) for c in (vote.baseline, vote))
        return [
            f"Certificates, for new rows and any attack: the network's worst-case risk is at most "
            f"{network} (Clopper-Pearson), and that of its PAC-Bayes vote at most {voted}"
            f"{' (vacuous)' if vote.vacuous else ''}. Each holds with probability "
            f"{1 - vote.delta:g}, if the rows are independent draws and these settings were not "
            "chosen by comparing audits."
        ]


def rows_table(
    table: Table, split: Split, audited: Mapping[str, Audited], kept: np.ndarray, best: str
) -> pd.DataFrame:
    """Test rows by rising radius under the model `best`, then dropped rows, then the others."""
    classes, chosen = np.array(table.classes, dtype=object), audited[best]
    tested: dict[str, object] = {}
    for name, result in audited.items():
        tested[f"lower: {name}"] = result.radii.lower.numpy()
        tested[f"upper: {name}"] = result.radii.upper.numpy()
    found = chosen.radii.upper.isfinite().numpy()
    tested["witness_model"] = best
    tested["predicted"] = classes[chosen.predicted]
    tested["witness_predicted"] = np.where(found, classes[chosen.witness_predicted], None)
    # As a change to the row, so that a feature that did not move keeps its exact value.
    moved = (chosen.radii.witness.numpy() - split.x[split.test]) * split.unit
    witnesses = pd.DataFrame(
        table.x[split.test] + moved, split.test, [f"witness: {name}" for name in table.features]
    )
    every = pd.DataFrame({"row": list(table.rows), "label": classes[table.y], "split": "train"})
    every.loc[split.test, "split"] = "test"
    every["dropped_by_pruning"] = pd.Series(~kept, split.train, dtype="boolean")
    weakest = split.test[np.lexsort((chosen.radii.lower.numpy(), chosen.radii.upper.numpy()))]
    order = np.concatenate([weakest, split.train[~kept], split.train[kept]])
    parts = (every, pd.DataFrame(tested, split.test), witnesses)
    return pd.concat([part.reindex(order) for part in parts], axis=1).reset_index(drop=True)


def safe_csv(frame: pd.DataFrame) -> str:
    """CSV in which an apostrophe guards any text that a spreadsheet would run as a formula."""

    def guard(cell: object) -> object:
        risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if risky else cell

    texts = frame.select_dtypes(exclude=["number", "bool"])
    guarded = frame.assign(
        **{name: cells.astype(object).map(guard) for name, cells in texts.items()}
    )
    return guarded.to_csv(index=False, lineterminator="\n")


def _percent(share: float, rounding: str) -> str:
    """A bound is rounded outward, so that it stays one."""
    return f"{(100 * Decimal(f'{share:.12f}')).quantize(Decimal('0.1'), rounding)}%"


def _item(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="- ", subsequent_indent="  ")
