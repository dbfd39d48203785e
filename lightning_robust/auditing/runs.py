"""An audit in MLflow: one run, and a nested run for each model."""

import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning_robust.auditing.folder import PICTURE
from lightning_robust.auditing.measure import Trained
from lightning_robust.auditing.report import AuditReport
from lightning_robust.auditing.rows_file import safe_csv
from lightning_robust.auditing.study import Study
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.tracking.artifacts import log_file, log_text, writes_to_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.keys import numbered, write_metrics
from lightning_robust.tracking.logger import child_logger, mlflow_logger, tracked
from lightning_robust.tracking.status import best_effort
from lightning_robust.tracking.threats import threat_prefix

# Every other file of a report shows cells, in its rows, its witnesses, its scaling or its notes.
_WITHOUT_ROWS = (PICTURE,)
_FIGURES = ("accuracy", "astuteness_lower", "astuteness_upper", "evasion_lower", "evasion_upper")
_MAX_CLASS_NAME = 100  # MLflow limits a key's length.


def parent_logger(logger: Any, experiment: str, files: Mapping[str, str], share_rows: bool) -> Any:
    """The MLflow logger of the audit's run. None for False, and for any other kind of logger."""
    if logger is None or logger is True:
        name = Path(files.get("data", "table")).name
        logger = mlflow_logger(experiment, run_name=name, share_rows=share_rows)
    return logger if writes_to_mlflow(logger) else None


class AuditRuns:
    """Without a logger it records nothing.

    Attributes:
        ids: By model, its run's id, or None.
    """

    def __init__(self, study: Study, logger: Any, ceiling: float) -> None:
        self._logger = logger
        self._study = study
        self._ceiling = {"test/ceiling": ceiling}
        self._class_keys = _class_keys(study.table.classes)
        self._tag = partial(
            log_context,
            threat=study.threat,
            fingerprint=fingerprint(study.table.x, study.table.y),
            seed=study.seed,
            units=study.split.units,
        )
        self.run_id: str | None = self._logger and self._logger.run_id
        self.ids: dict[str | None, str | None] = {}

    @contextmanager
    def parent(self) -> Iterator[None]:
        with tracked(self._logger):
            self._tag(self._logger, model_kind="audit")
            yield

    @contextmanager
    def child(self, name: str | None) -> Iterator[Any]:
        """The logger of a model's run. A model without a name has none."""
        child = None if name is None else child_logger(self._logger, name)
        self.ids[name] = None if child is None else child.run_id
        with tracked(child):
            yield child

    def log_model(self, child: Any, trained: Trained, figures: Mapping[str, Any]) -> None:
        """`figures` are the model's entry in report.json."""
        kind = type(trained.model).__name__ if trained.certificate is None else "network"
        with best_effort("a model's results"):
            self._tag(child, model_kind=kind)
            self._log(child, self._metrics("test", figures) | self._ceiling)
            log_text(child, safe_csv(self._study.scaling.reset_index()), "scaling.csv")

    def log_report(self, report: AuditReport) -> None:
        if self._logger is None:
            return
        apart = {} if math.isnan(report.separation) else {"data/separation": report.separation}
        with best_effort("the audit"), tempfile.TemporaryDirectory() as scratch:
            self._log(self._logger, self._sign_off(report.results) | self._ceiling | apart)
            for role, digest in report.results["hashes"].items():
                key = _plain(f"{role}_{digest['kind']}")
                self._logger.experiment.set_tag(self.run_id, f"hash.{key}", digest["value"])
            for path in report.save(scratch):
                log_file(self._logger, path, holds_rows=path.name not in _WITHOUT_ROWS)

    def _sign_off(self, results: Mapping[str, Any]) -> dict[str, float]:
        """The subject's figures, its difference to the baseline, and the gate."""
        metrics = self._metrics("test", results["models"][results["subject"]])
        if results["baseline"] is not None:
            metrics |= self._metrics("test/minus_baseline", results["baseline"])
        if results["gate"] is not None:
            metrics["gate/passed"] = float(results["gate"]["passed"])
        return metrics

    def _metrics(self, stem: str, figures: Mapping[str, Any]) -> dict[str, float]:
        parts = {stem: figures}
        for name, part in figures["classes"].items():
            parts[f"{stem}/class/{self._class_keys[name]}"] = part
        return {
            f"{prefix}/{name}": part[name]
            for prefix, part in parts.items()
            for name in _FIGURES
            if part.get(name) is not None
        }

    def _log(self, logger: Any, metrics: Mapping[str, float]) -> None:
        if logger is not None:
            prefix = threat_prefix(logger, self._study.threat)
            write_metrics(logger, {prefix + key: value for key, value in metrics.items()}, step=0)


def _class_keys(classes: Sequence[str]) -> dict[str, str]:
    """A part of a metric's key for each class. MLflow reads a key as a path."""
    keys: dict[str, str] = {}
    taken = set()
    for name in sorted(classes, key=lambda name: _plain(name) != name):
        keys[name] = numbered(_plain(name), lambda key: key.casefold() not in taken)
        taken.add(keys[name].casefold())
    return keys


def _plain(name: str) -> str:
    return re.sub(r"[^\w -]", "_", name[:_MAX_CLASS_NAME])
