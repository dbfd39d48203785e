"""An audit's findings as plain values: the content of report.json, and of the page."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust import __version__
from lightning_robust.auditing.gates import Gate
from lightning_robust.auditing.hashes import Hash
from lightning_robust.auditing.measure import Audited
from lightning_robust.auditing.own_models import OwnModel
from lightning_robust.auditing.paired import difference
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.whole_columns import takes_a_step, whole_steps
from lightning_robust.auditing.witnesses import Witnesses, moved_columns, weakest_rows
from lightning_robust.auditing.wording import BALANCED, BASELINE, CONSTANT, ROBUST, answer
from lightning_robust.bounds.binomial import clopper_pearson_upper
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.estimators.fitted import final_step, library_of
from lightning_robust.estimators.native import as_fitted
from lightning_robust.exchange.network import OnnxNetwork
from lightning_robust.modules.estimator import EstimatorModule
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.threat.budgets import Amount, Budget

FORMAT = 2
DELTA = 0.05


@dataclass(frozen=True)
class Question:
    """The model that the report is about, what it must prove, and what the audit was given."""

    subject: str
    own: Mapping[str, OwnModel]
    has_baseline: bool
    gate: Gate
    files: Mapping[str, str]
    hashes: Mapping[str, Hash]


def results_of(
    study: Study,
    question: Question,
    audited: Mapping[str, Audited],
    ceiling: pd.Series,
    witnesses: Witnesses,
    hardening: Mapping[str, Any],
) -> dict[str, Any]:
    """Nothing here depends on the clock or on a run's id, so equal inputs give equal files."""
    table = study.table
    split = study.split
    own = question.own
    models = {name: model_entry(each, study) for name, each in audited.items()}
    for name, model in own.items():
        models[name]["threshold"] = _threshold(model, audited[name], study)
        if model.threshold is not None:
            models[name]["kind"] = f"{as_fitted(model.model.estimator).title} with a cut-off"
    subject = audited[question.subject].verdicts
    baseline = None
    if question.has_baseline:
        baseline = difference(subject, audited[BASELINE].verdicts, table.classes, DELTA)
    robust = [name for name in (ROBUST, BALANCED) if own and name in audited and name not in own]
    constant = audited[CONSTANT]
    results = {
        "format": FORMAT,
        "subject": question.subject,
        "own_model": bool(own),
        "gate": question.gate.judge(models[question.subject], baseline),
        "baseline": baseline,
        "gains": {
            name: difference(audited[name].verdicts, subject, table.classes, DELTA)
            for name in robust
        },
        "models": models,
        "constant_class": table.classes[constant.predict(constant.points[:1], [0])[0]],
        "ceiling": float(ceiling[study.threat.radius]),
        "confidence": 1 - DELTA,
        "threat": _threat(study),
        "moved_columns": moved_columns(witnesses, study),
        "hardening": dict(hardening),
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
        "hashes": {role: asdict(each) for role, each in question.hashes.items()},
        "data_fingerprint": fingerprint(table.x, table.y),
        "seed": study.seed,
        "versions": _versions([model.source.model for model in own.values()]),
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


def model_entry(audited: Audited, study: Study) -> dict[str, Any]:
    """A model's figures, over all rows and by class."""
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
    figures = figures_of(verdicts, rows) | {"interval": interval, "rows": int(rows.sum())}
    return figures | counts | _evasion(verdicts, rows)


def _evasion(verdicts: Verdicts, rows: np.ndarray) -> dict[str, Any]:
    """The share of the right answers that an attacker can overturn. None without any."""
    correct = rows & verdicts.correct.numpy()
    count = int(correct.sum())
    if count == 0:
        return {"evasion_lower": None, "evasion_upper": None, "evasion_interval": None}
    overturned = int(verdicts.refuted[correct].sum())
    unproved = count - int(verdicts.proved[correct].sum())
    # As in `Verdicts.interval`, a verdict that errs with probability alpha hides that share.
    most_safe = clopper_pearson_upper(count - overturned, count, DELTA / 2) / (1 - verdicts.alpha)
    most_evaded = clopper_pearson_upper(unproved, count, DELTA / 2) / (1 - verdicts.alpha)
    return {
        "evasion_lower": overturned / count,
        "evasion_upper": unproved / count,
        "evasion_interval": [max(0.0, 1 - most_safe), min(1.0, most_evaded)],
    }


def _threshold(model: OwnModel, audited: Audited, study: Study) -> dict[str, Any] | None:
    """The probability from which the audit had a model answer its second class."""
    if model.threshold is None:
        return None
    names = audited.trained.view.class_names(np.asarray(model.model.classes_), study.table)
    return {"probability": model.threshold, "class": names[1]}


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
    groups = study.groups(table.features)
    titles = {table.features[at]: name for name, columns in groups.items() for at in columns}
    allowed = {titles[b.columns[0]]: _allowance(b, threat.radius) for b in budgets}
    columns = {name: allowed[name] for name in groups if allowed.get(name)}
    fixed = [name for name in groups if name not in columns]
    whole = [b.column for b in budgets if b.integer and (b.down.size or b.up.size)]
    values = threat_to_dict(threat)
    if threat.bounds is not None:  # JSON has no infinity.
        values["bounds"] = [
            np.where(np.isinf(end), np.array(None), end).tolist() for end in values["bounds"]
        ]
    # The user gave a radius, and not the budgets that stand for it.
    asked = threat if study.scaled is None else Threat("linf", threat.radius)
    title = {"title": asked.title, "axis": asked.unit, "units": study.split.units}
    parts = {"is_ball": asked.is_ball, "columns": columns, "fixed": fixed, "whole": whole}
    return values | title | parts


def _allowance(budget: Budget, radius: float) -> str | None:
    def times(amount: Amount) -> str:
        if budget.integer and not amount.percent:
            return f"{whole_steps(amount, radius):,}"
        size = f"{amount.size * radius:,.6g}"
        return f"{size}% of its value" if amount.percent else size

    if budget.switches:
        choices = ", ".join(map(repr, budget.one_hot or budget.one_of))
        none = " and none of them" if budget.drop_first else ""
        return f"may switch among {choices}{none}" if radius >= 1 else None
    if budget.integer and not takes_a_step(budget, radius):
        return None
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


def _versions(models: list[Any]) -> dict[str, str]:
    names = ("torch", "scikit-learn", "numpy", "pandas")
    versions = {"lightning-robust": __version__} | {name: version(name) for name in names}
    for model in models:
        library = library_of(
            final_step(model.estimator if isinstance(model, EstimatorModule) else model)
        )
        if isinstance(model, OnnxNetwork):
            library = "onnxruntime"
        if library in ("onnxruntime", "xgboost", "lightgbm", "catboost"):
            versions[library] = __import__(library).__version__
    return versions
