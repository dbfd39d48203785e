"""An audit's findings as plain values: the content of report.json, and of the page."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust import __version__
from lightning_robust.auditing.measure import Audited
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.witnesses import Witnesses, moved_columns, weakest_rows
from lightning_robust.auditing.wording import CONSTANT, answer
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.estimators.fitted import library_of
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.threat import threat_to_dict
from lightning_robust.threat.budgets import Amount, Budget

FORMAT = 1
DELTA = 0.05


@dataclass(frozen=True)
class Question:
    """The model that the report is about, whether it is the user's, and the share it must prove."""

    subject: str
    is_own: bool
    minimum: float | None
    files: Mapping[str, str]


def results_of(
    study: Study,
    question: Question,
    audited: Mapping[str, Audited],
    ceiling: pd.Series,
    witnesses: Witnesses,
) -> dict[str, Any]:
    """Nothing here depends on the clock or on a run's id, so equal inputs give equal files."""
    table = study.table
    split = study.split
    models = {name: _model(each, study) for name, each in audited.items()}
    proved = models[question.subject]["astuteness_lower"]
    minimum = question.minimum
    constant = audited[CONSTANT]
    results = {
        "format": FORMAT,
        "subject": question.subject,
        "own_model": question.is_own,
        "gate": None if minimum is None else {"minimum": minimum, "passed": proved >= minimum},
        "models": models,
        "constant_class": table.classes[constant.predict(constant.points[:1], [0])[0]],
        "ceiling": float(ceiling[study.threat.radius]),
        "confidence": 1 - DELTA,
        "threat": _threat(study),
        "moved_columns": moved_columns(witnesses),
        "weakest_rows": weakest_rows(witnesses, study),
        "curves": {
            "radii": study.grid.tolist(),
            "ceiling": ceiling.tolist(),
            "models": {name: _curves(each, study.grid) for name, each in audited.items()},
        },
        "rows": table.rows_read,
        "test_rows": len(split.test),
        "train_rows": len(split.train),
        "label": table.label,
        "features": list(table.features),
        "categorical_features": list(table.categories),
        "files": dict(question.files),
        "data_fingerprint": fingerprint(table.x, table.y),
        "seed": study.seed,
        "versions": _versions(audited[question.subject].trained.model),
        "notes": list(study.notes),
    }
    return results | {"answer": answer(results)}


def figures_of(verdicts: Verdicts, rows: Any = slice(None)) -> dict[str, float]:
    """The shares of some rows that are right, proved, and not refuted."""
    return {
        "accuracy": _share(verdicts.correct[rows]),
        "astuteness_lower": _share(verdicts.proved[rows]),
        "astuteness_upper": _share(~verdicts.refuted[rows]),
    }


def _share(mask: Any) -> float:
    return int(mask.sum()) / len(mask)


def _model(audited: Audited, study: Study) -> dict[str, Any]:
    verdicts = audited.verdicts
    certificate = audited.trained.certificate
    classes = {
        study.table.classes[label]: _bracket(verdicts, label)
        for label in np.unique(verdicts.labels).tolist()
    }
    about = {
        "kind": verdicts.subject,
        "method": verdicts.method,
        "obstacle": verdicts.obstacle,
        "alpha": verdicts.alpha,
    }
    bounds = {"certificates": _certificates(certificate)} if certificate else {}
    return _bracket(verdicts, None) | about | {"classes": classes} | bounds


def _bracket(verdicts: Verdicts, label: int | None) -> dict[str, Any]:
    rows = np.ones(len(verdicts), bool) if label is None else verdicts.labels == label
    counts = {
        name: int(getattr(verdicts, name)[rows].sum()) for name in ("correct", "proved", "refuted")
    }
    interval = list(verdicts.interval(DELTA, label))
    return figures_of(verdicts, rows) | {"interval": interval, "rows": int(rows.sum())} | counts


def _certificates(vote: Certificate) -> dict[str, float | None]:
    network = None if vote.baseline is None else vote.baseline.bound
    return {"network_risk": network, "vote_risk": vote.bound, "delta": vote.delta}


def _curves(audited: Audited, grid: np.ndarray) -> dict[str, list[float]]:
    return {
        "lower": [_share(audited.radii.proved(radius)) for radius in grid],
        "upper": [_share(~audited.radii.refuted(radius)) for radius in grid],
    }


def _threat(study: Study) -> dict[str, Any]:
    """The threat as it was given, and what it lets each column do in the column's own units."""
    table = study.table
    threat = study.threat
    budgets = threat.budgets or [
        Budget(name, Amount(unit), Amount(unit))
        for name, unit, moves in zip(table.features, study.split.unit, table.numeric, strict=True)
        if moves
    ]
    allowed = {budget.column: _allowance(budget, threat.radius) for budget in budgets}
    columns = {name: allowed[name] for name in table.features if allowed.get(name)}
    values = threat_to_dict(threat)
    if threat.bounds is not None:  # JSON has no infinity.
        values["bounds"] = [
            np.where(np.isinf(end), np.array(None), end).tolist() for end in values["bounds"]
        ]
    title = {"title": threat.title, "axis": threat.unit, "units": study.split.units}
    return values | title | {"columns": columns}


def _allowance(budget: Budget, radius: float) -> str | None:
    def times(amount: Amount) -> str:
        size = f"{amount.size * radius:,.6g}"
        return f"{size}% of its value" if amount.percent else size

    if budget.one_of:
        choices = ", ".join(map(repr, budget.one_of))
        return f"may switch among {choices}" if radius >= 1 else None
    ways = [
        (way, by) for way, by in (("fall", budget.down), ("rise", budget.up)) if by.size * radius
    ]
    if not ways:
        return None
    ways = [("move either way", budget.up)] if budget.down == budget.up else ways
    parts = ["may " + " or ".join(f"{way} by up to {times(by)}" for way, by in ways)]
    if budget.integer:
        parts.append("in whole numbers")
    ends = ("not below", budget.min), ("not above", budget.max)
    return ", ".join(parts + [f"{word} {end:,.10g}" for word, end in ends if math.isfinite(end)])


def _versions(model: Any) -> dict[str, str]:
    names = ("torch", "scikit-learn", "numpy", "pandas")
    versions = {"lightning-robust": __version__} | {name: version(name) for name in names}
    library = library_of(model[-1] if hasattr(model, "steps") else model)
    if library in ("xgboost", "lightgbm"):
        versions[library] = __import__(library).__version__
    return versions
