"""From a table to a comparison of models under the ceiling that its data allow."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from lightning_robust.checks import check_count
from lightning_robust.data.fingerprint import fingerprint
from lightning_robust.data.table import Table, read_table
from lightning_robust.neighbors.pruning import prune
from lightning_robust.neighbors.separation import separation
from lightning_robust.plots.astuteness import plot_astuteness
from lightning_robust.results.radii import Radii
from lightning_robust.threat import Threat
from lightning_robust.tracking.artifacts import log_file, log_text, writes_to_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.logger import child_logger, mlflow_logger, tracked
from lightning_robust.tracking.status import best_effort
from lightning_robust.workflows.audit.models import (
    Audited,
    audit_neighbors,
    audit_network,
    neighbor_models,
    network_obstacle,
)
from lightning_robust.workflows.audit.report import AuditReport, rows_table, safe_csv
from lightning_robust.workflows.audit.split import Split, split_table, typical_margin

_GRID = np.arange(21) / 5  # In radii. It holds 1 exactly.


def audit(
    data: str | Path | pd.DataFrame | Table,
    label: str | None = None,
    radius: float | None = None,
    *,
    norm: str = "linf",
    scale: str = "minmax",
    test_size: int | None = None,
    k: int = 5,
    models: Sequence[Literal["knn", "kernel", "network"]] = ("knn", "kernel", "network"),
    ignore: Sequence[str] = (),
    drop_missing: bool = False,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    seed: int = 0,
    experiment: str = "audit",
    logger: Any = None,
) -> AuditReport:
    """Find how robust any classifier can be on a table, and how robust some simple ones are.

    It splits the rows at random, scales them by training rows only, and brackets on the test rows
    the astuteness of 1-NN, k-NN and a kernel classifier, each without and with pruning, and of a
    small certified network. Each model is a nested MLflow run.

    Args:
        data: A CSV, TSV, Parquet, LIBSVM or NPZ file, or a DataFrame.
        label: The column of classes, which may be text. LIBSVM needs none, nor does an NPZ file
            with the arrays x and y.
        radius: The threat's radius, in scaled units. None takes half of a typical row's distance
            to the boundary of 1-NN. The figure and the ceiling run from 0 to four times the radius.
        norm: "linf", "l2" or "l1". There is no network under "l1".
        scale: "minmax" for units of each feature's range, "standard" for its standard
            deviation, or "none".
        test_size: The number of test rows. None takes a quarter, and at most 1,000.
        k: The number of neighbours of the second k-NN.
        models: The kinds of model to audit.
        ignore: Columns to leave out. Text and ID columns are left out anyway, with a note.
        drop_missing: Leave out the rows that lack a value, in place of an error.
        decimal: "." or ",". None takes the comma only where the file leaves no doubt.
        encoding: The encoding of a text file.
        seed: It decides the split and the network.
        experiment: The MLflow experiment, if no logger is given.
        logger: An MLflow logger for the parent run, or False for no tracking.
    """
    Threat(norm, 0.0 if radius is None else radius)  # Refuses bad values before a long read.
    check_count("k", k)
    if not models or not set(models) <= {"knn", "kernel", "network"}:
        raise ValueError(f"models must list some of 'knn', 'kernel' and 'network', not {models!r}.")
    options: dict[str, Any] = {"ignore": ignore, "drop_missing": drop_missing, "decimal": decimal}
    table = (
        data if isinstance(data, Table) else read_table(data, label, encoding=encoding, **options)
    )
    split = split_table(table, test_size, scale, seed)
    notes = [*_describe(table, split, scale), *table.notes]
    threat = Threat(norm, _choose_radius(split, norm, notes) if radius is None else radius)
    grid = np.unique(threat.radius * _GRID)
    jobs = _jobs(table, split, threat, grid, models, k, seed, notes)

    if logger is None or logger is True:
        name = Path(data).name if isinstance(data, str | Path) else "table"
        logger = mlflow_logger(experiment, run_name=name)
    logger = logger if writes_to_mlflow(logger) else None
    content = fingerprint(table.x, table.y)
    tag = partial(log_context, threat=threat, fingerprint=content, seed=seed, units=split.units)
    scaling = pd.DataFrame({"offset": split.offset, "unit": split.unit}, table.features)
    scaling = scaling.rename_axis("feature")
    with tracked(logger):
        tag(logger, model_kind="audit")
        kept = prune(split.x[split.train], split.y[split.train], threat).keep.numpy()
        ceiling = _ceiling(split, norm, grid)
        audited, summary = {}, {}
        for name, job in tqdm(jobs.items(), desc="Auditing", unit="model", delay=2, leave=False):
            child = child_logger(logger, name)
            with tracked(child):
                audited[name] = result = job(child)
                summary[name] = _figures(result, split, threat)
                with best_effort(f"the results of {name}"):
                    _log_figures(child, summary[name] | {"ceiling": ceiling[threat.radius]})
                    log_text(child, safe_csv(scaling.reset_index()), "scaling.csv")
                    tag(child, model_kind=_kind(result))
            summary[name]["run_id"] = child and child.run_id

        best = max(summary, key=lambda name: summary[name]["astuteness_lower"])
        radii = {name: result.radii for name, result in audited.items()}
        report = AuditReport(
            threat=threat,
            summary=pd.DataFrame.from_dict(summary, orient="index").rename_axis("model"),
            ceiling=ceiling,
            separation=separation(split.x, split.y, norm),
            rows=rows_table(table, split, audited, kept, best),
            radii=radii,
            models={name: result.model for name, result in audited.items()},
            scaling=scaling,
            certificate=audited["network"].certificate if "network" in audited else None,
            figure=plot_astuteness(radii, grid, ceiling, title=f"In {split.units}"),
            notes=tuple(notes),
            run_id=logger and logger.run_id,
        )
        if logger is not None:
            with best_effort("the audit"):
                _log_report(logger, report)
    return report


def _describe(table: Table, split: Split, scale: str) -> list[str]:
    counts = np.bincount(table.y)
    classes = [
        f"{name[:30]!r} ({count:,})" for name, count in zip(table.classes, counts, strict=True)
    ]
    notes = [
        f"{len(table.y):,} rows, {len(table.features):,} features and {len(classes)} classes: "
        f"{', '.join(classes[:10])}{', ...' * (len(classes) > 10)}. {len(split.train):,} rows "
        f"train and {len(split.test):,} test.",
        f"Distances are in {split.units}"
        + ("." if scale == "none" else f", measured on {len(split.prior):,} training rows."),
    ]
    if scale != "none" and len(flat := np.flatnonzero(np.ptp(split.x[split.prior], axis=0) == 0)):
        notes.append(
            f"{len(flat)} feature(s), such as {table.features[flat[0]]!r}, are constant on those "
            "rows, and keep their own units."
        )
    for absent in np.setdiff1d(table.y, table.y[split.train]):
        notes.append(f"Class {table.classes[absent]!r} has no training row, so no model knows it.")
    return notes


def _choose_radius(split: Split, norm: str, notes: list[str]) -> float:
    margin = typical_margin(split, norm)
    if math.isnan(margin):
        raise ValueError("too few distinct rows of different classes to choose a radius. Give one.")
    radius = float(f"{margin / 2:.2g}")
    notes.append(
        f"No radius was given. A typical row is {margin:.3g} from the boundary of 1-NN, so the "
        f"audit takes half of that, {radius:g}, and the range 0 to {_GRID[-1] * radius:g}."
    )
    return radius


def _jobs(
    table: Table,
    split: Split,
    threat: Threat,
    grid: np.ndarray,
    kinds: Sequence[str],
    k: int,
    seed: int,
    notes: list[str],
) -> dict[str, Callable[[Any], Audited]]:
    """By name, a function from a model's logger to its results."""
    known: dict[str, Radii] = {}
    jobs: dict[str, Callable[[Any], Audited]] = {
        name: partial(audit_neighbors, model, split, threat, known)
        for name, model in neighbor_models(split, threat, k, kinds).items()
    }
    if "network" in kinds:
        if obstacle := network_obstacle(split, threat):
            notes.append(f"There is no certified network, since {obstacle}.")
        else:
            jobs["network"] = partial(audit_network, split, len(table.classes), threat, grid, seed)
    if not jobs:
        raise ValueError(f"{notes[-1]} Ask for another model.")
    return jobs


def _ceiling(split: Split, norm: str, grid: np.ndarray) -> pd.Series:
    x, y = split.x[split.test], split.y[split.test]
    ceilings = [prune(x, y, Threat(norm, radius)).ceiling for radius in grid]
    # A bound at one radius holds at every larger one, where an inexact search may do worse.
    return pd.Series(ceilings, pd.Index(grid, name="radius"), name="ceiling").cummin()


def _figures(result: Audited, split: Split, threat: Threat) -> dict[str, Any]:
    return {
        "accuracy": float((result.predicted == split.y[split.test]).mean()),
        "astuteness_lower": result.radii.proved(threat.radius).double().mean().item(),
        "astuteness_upper": (~result.radii.refuted(threat.radius)).double().mean().item(),
    }


def _kind(result: Audited) -> str:
    return type(result.model).__name__ if result.certificate is None else "network"


def _log_figures(logger: Any, figures: dict[str, float]) -> None:
    if logger is not None:
        logger.log_metrics({f"test/{name}": value for name, value in figures.items()})


def _log_report(logger: Any, report: AuditReport) -> None:
    ceiling = report.ceiling[report.threat.radius]
    logger.log_metrics({"test/ceiling": ceiling, "data/separation": report.separation})
    with tempfile.TemporaryDirectory() as scratch:
        for path in report.save(scratch):
            log_file(logger, path)
