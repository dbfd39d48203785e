"""From a study to its report: train, measure, and record each model."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from lightning_robust.auditing.figure import draw_brackets
from lightning_robust.auditing.measure import Audited, Trained, ceiling, measure
from lightning_robust.auditing.models import Training, comparison, constant_model
from lightning_robust.auditing.own_models import OwnModel
from lightning_robust.auditing.report import AuditReport
from lightning_robust.auditing.results import Question, figures_of, results_of
from lightning_robust.auditing.runs import AuditRuns
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.witnesses import rows_table, witnesses_of
from lightning_robust.auditing.wording import CONSTANT
from lightning_robust.core.errors import MaskedGradientWarning
from lightning_robust.neighbors.pruning import prune
from lightning_robust.neighbors.separation import separation
from lightning_robust.trainer.quiet import quiet_lightning

_GEOMETRIC = {"knn", "kernel", "network"}  # These come with the pruning and the separation.


@dataclass(frozen=True, kw_only=True)
class Request:
    """The models to audit and the gate to apply, as `audit` documents them."""

    own: Mapping[str, OwnModel]
    classes: Sequence[Any] | None
    kinds: Sequence[str]
    k: int
    time_budget: float | None
    minimum: float | None
    files: Mapping[str, str]


def run_audit(study: Study, request: Request, logger: Any, experiment: str) -> AuditReport:
    kept = _kept_by_pruning(study, request)
    trainings = _trainings(study, request, kept)
    ceilings = ceiling(study, own_units=bool(request.own))
    runs = AuditRuns(study, logger, experiment, request.files, ceilings[study.threat.radius])
    listed = [*trainings] + [CONSTANT] * (CONSTANT in request.kinds or bool(request.own))
    trainings[CONSTANT] = lambda _: constant_model(study)

    audited: dict[str, Audited] = {}
    with runs.parent(), quiet_lightning():
        for name in tqdm(
            trainings, desc="Auditing", unit="model", delay=2, leave=False, disable=None
        ):
            with runs.child(name if name in listed else None) as child:
                trained = trainings[name](child)
                audited[name] = _measure(name, trained, study, request, audited)
                runs.log_model(child, trained, figures_of(audited[name].verdicts))
        summary = pd.DataFrame(
            [figures_of(audited[name].verdicts) | {"run_id": runs.ids[name]} for name in listed],
            pd.Index(listed, name="model"),
        )
        report = _report(study, request, audited, summary, ceilings, kept, runs.run_id)
        runs.log_report(report)
    return report


def _kept_by_pruning(study: Study, request: Request) -> np.ndarray | None:
    rows = study.split.train
    if not len(rows) or not _GEOMETRIC.intersection(request.kinds):
        return None
    return prune(study.view.take(rows), study.table.y[rows], study.threat).keep.numpy()


def _trainings(study: Study, request: Request, kept: np.ndarray | None) -> dict[str, Training]:
    def fitted(own: OwnModel) -> Training:
        trained = Trained(own.model, own.view(study, request.classes))
        return lambda _: trained

    own = {name: fitted(model) for name, model in request.own.items()}
    compared = {}
    if len(study.split.train):
        compared = comparison(study, request.kinds, request.k, 0 if kept is None else kept.sum())
    if taken := sorted(own.keys() & {*compared, CONSTANT}):
        raise ValueError(f"the audit has a model {taken[0]!r} of its own. Give yours another name.")
    if not own and not compared:
        cause = study.notes[-1] if set(request.kinds) != {CONSTANT} else "It is always shown."
        raise ValueError(f"only the constant classifier is left. {cause} Ask for another model.")
    return own | compared


def _measure(
    name: str, trained: Trained, study: Study, request: Request, done: Mapping[str, Audited]
) -> Audited:
    twin = done.get(name.removesuffix(", pruned"))
    if twin and name not in request.own and trained.model.pruning.dropped == 0:
        return Audited(trained, twin.radii, twin.verdicts, twin.region, twin.points)
    with warnings.catch_warnings():
        if trained.certificate:  # Its training leaves flat regions, where the proofs do the work.
            warnings.simplefilter("ignore", MaskedGradientWarning)
        return measure(trained, study, request.time_budget)


def _report(
    study: Study,
    request: Request,
    audited: Mapping[str, Audited],
    summary: pd.DataFrame,
    ceilings: pd.Series,
    kept: np.ndarray | None,
    run_id: str | None,
) -> AuditReport:
    best = summary.astuteness_lower.drop(CONSTANT, errors="ignore").idxmax()
    subject = next(iter(request.own), best)
    question = Question(subject, bool(request.own), request.minimum, request.files)
    witnesses = witnesses_of(audited[subject], study)
    results = results_of(study, question, audited, ceilings, witnesses)
    separable = kept is not None and study.is_plain
    split = study.split
    return AuditReport(
        threat=study.threat,
        summary=summary,
        ceiling=ceilings,
        separation=separation(split.x, split.y, study.threat.norm) if separable else math.nan,
        rows=rows_table(
            study, {n: audited[n].radii for n in summary.index}, subject, witnesses, kept
        ),
        radii={name: audited[name].radii for name in summary.index},
        models={name: audited[name].trained.model for name in summary.index},
        scaling=study.scaling,
        certificate=next(
            (a.trained.certificate for a in audited.values() if a.trained.certificate), None
        ),
        figure=draw_brackets(results),
        notes=tuple(study.notes),
        run_id=run_id,
        results=results,
    )
