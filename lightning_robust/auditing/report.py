"""What an audit returns, prints and writes."""

import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lightning_robust.auditing import folder, terminal, wording
from lightning_robust.auditing.page import render_page
from lightning_robust.auditing.rows_file import safe_csv
from lightning_robust.core.files import replacing
from lightning_robust.core.printing import printable
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.radii import Radii
from lightning_robust.threat import Threat


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AuditReport:
    """The findings of `audit`. Print it for a summary. Distances are in the scaled units.

    Attributes:
        threat: The threat of `summary`, of the pruning and of the certificate.
        summary: A row for each model: `accuracy`, `astuteness_lower` and `astuteness_upper` on the
            test rows, and `run_id`.
        ceiling: By radius, an upper bound on any classifier's astuteness on the test rows.
        separation: The exact smallest distance between two rows of different classes. It is NaN
            unless neighbours or a network were trained on numbers alone, under a ball.
        rows: A row for each of the table's, weakest first: its split, whether pruning dropped
            it, its radii, its own cells with any IDs, and a witness in the table's own units.
        radii: By model, the bracket of each test row, in the table's order. Among sparse or
            polars rows, one without a witness stands as it was.
        models: By name, the fitted models. Those that the audit trained take `(x - offset) / unit`.
        scaling: By feature, that `offset` and `unit`.
        certificate: The worst-case certificate of the network's drawn vote, or None without one.
            Its `baseline` is the certificate of the network in `summary`.
        figure: Every bracket under the ceiling.
        notes: Each choice that was made for you, and whatever was left out.
        run_id: The MLflow run that the models' runs are nested under, or None.
        results: The content of report.json.
    """

    threat: Threat
    summary: pd.DataFrame
    ceiling: pd.Series
    separation: float
    rows: pd.DataFrame
    radii: Mapping[str, Radii]
    models: Mapping[str, Any]
    scaling: pd.DataFrame
    certificate: Certificate | None
    figure: Figure
    notes: tuple[str, ...]
    run_id: str | None
    results: Mapping[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """False unless all that `min_astuteness` and `max_drop` ask for is proved."""
        gate = self.results.get("gate")
        return gate is None or gate["passed"]

    def save(self, directory: str | Path) -> list[Path]:
        """Write the report's files, and return their paths.

        They are report.txt, astuteness.png, rows.csv, scaling.csv, report.html and report.json.
        The last two need `results`.

        Args:
            directory: The folder, which is created. An earlier report in it is replaced. If any
                other file has one of these names, nothing is written and FileExistsError is raised.
        """
        directory = Path(directory).expanduser()
        folder.check_folder(directory, self.results.get("files", {}).values())
        buffer = io.BytesIO()
        maker = {"Software": folder.PICTURE_MAKER}
        self.figure.savefig(buffer, format="png", dpi=150, metadata=maker)
        picture = buffer.getvalue()
        files = {
            folder.TEXT: f"{self._text()}\n".encode(),
            folder.PICTURE: picture,
            folder.ROWS: safe_csv(self.rows).encode(),
            folder.SCALING: safe_csv(self.scaling.reset_index()).encode(),
        }
        if self.results:
            values = json.dumps(self.results, indent=2, allow_nan=False)
            files[folder.PAGE] = render_page(self.results, picture, self._findings()).encode()
            files[folder.VALUES] = f"{values}\n".encode()
        for name, content in files.items():
            with replacing(directory / name) as path:
                path.write_bytes(content)
        return [directory / name for name in files]

    def __repr__(self) -> str:
        return printable(self._text())

    def _text(self) -> str:
        parts = terminal.whole(self.results) if self.results else [self.summary.to_string()]
        return "\n\n".join([*parts, terminal.items(self._findings()), terminal.items(self.notes)])

    def _findings(self) -> list[str]:
        ceilings = (f"{wording.at_most(c)} at {r:.3g}" for r, c in self.ceiling[::5].items())
        findings = [
            f"Ceiling (an upper bound for any classifier on the test rows): {', '.join(ceilings)}."
        ]
        if not math.isnan(self.separation):
            findings.append(
                f"Separation (exact): the closest rows of different classes are "
                f"{self.separation:.4g} apart."
            )
        pruned = self.rows.dropped_by_pruning.dropna()
        if len(pruned):
            advice = " Check their labels: rows.csv marks them." if pruned.any() else ""
            findings.append(
                f"Pruning dropped {pruned.sum():,} of {len(pruned):,} training rows.{advice}"
            )
        return findings + (wording.certificates(self.results) if self.results else [])
