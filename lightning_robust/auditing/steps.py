"""From a study to its report: train, measure, and record each model."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.auditing.categories import UnseenPolicy
from lightning_robust.auditing.figure import draw_brackets
from lightning_robust.auditing.gates import Gate
from lightning_robust.auditing.hardening import hardening
from lightning_robust.auditing.hashes import Hash
from lightning_robust.auditing.measure import Audited, Trained, ceiling, measure
from lightning_robust.auditing.models import Training, comparison, constant_model
from lightning_robust.auditing.own_models import OwnModel
from lightning_robust.auditing.progress import Progress
from lightning_robust.auditing.report import AuditReport
from lightning_robust.auditing.results import Question, figures_of, model_entry, results_of
from lightning_robust.auditing.rows_file import rows_table
from lightning_robust.auditing.runs import AuditRuns, parent_logger
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.tables.reading import option
from lightning_robust.auditing.witnesses import witnesses_of
from lightning_robust.auditing.wording import CONSTANT
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import MaskedGradientWarning
from lightning_robust.neighbors.pruning import prune
from lightning_robust.neighbors.separation import separation
from lightning_robust.trainer.quiet import quiet_lightning

_GEOMETRIC = {"knn", "kernel", "network"}  # These come with the pruning and the separation.
_SEARCH_SHARE = 0.9  # Of a model's time. The rest takes needless changes out of its witnesses.


@dataclass(frozen=True, kw_only=True)
class Request:
    """The models to audit and the gate to apply, as `audit` documents them."""

    own: Mapping[str, OwnModel]
    classes: Sequence[Any] | None
    unseen: UnseenPolicy
    kinds: Sequence[str]
    k: int
    time_budget: float | None
    has_baseline: bool
    gate: Gate
    files: Mapping[str, str]
    hashes: Mapping[str, Hash]
    progress: Progress


def run_audit(
    study: Study, request: Request, logger: Any, experiment: str, share_rows: bool
) -> AuditReport:
    progress = request.progress
    progress.step = "preparing the models"
    kept = _kept_by_pruning(study, request)
    trainings = _trainings(study, request, kept)
    progress.step = "the ceiling"
    ceilings = ceiling(study, own_units=bool(request.own))
    logger = parent_logger(logger, experiment, request.files, share_rows)
    runs = AuditRuns(study, logger, ceilings[study.threat.radius])
    # The constant classifier is always measured, but has a row and a run only if it is wanted.
    listed = list(trainings)
    if request.own or CONSTANT in request.kinds:
        listed.append(CONSTANT)
    trainings[CONSTANT] = lambda _: constant_model(study)

    audited: dict[str, Audited] = {}
    with runs.parent(), quiet_lightning():
        for turn, (name, train) in enumerate(trainings.items(), start=1):
            progress.step = f"{name} ({turn} of {len(trainings)})"
            with runs.child(name if name in listed else None) as child:
                trained = train(child)
                audited[name] = _measure(name, trained, study, request, audited)
                runs.log_model(child, trained, model_entry(audited[name], study))
        progress.step = "the report"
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
    x = study.view.take(rows)
    return prune(x, study.table.y[rows], study.threat, progress=request.progress.bars).keep.numpy()


def _trainings(study: Study, request: Request, kept: np.ndarray | None) -> dict[str, Training]:
    def fitted(name: str, own: OwnModel) -> Training:
        try:
            trained = Trained(own.model, own.view(study, request.classes, request.unseen))
        except ValueError as error:
            if len(request.own) == 1:
                raise
            raise ValueError(f"for {name!r}, {error}") from error
        return lambda _: trained

    own = {name: fitted(name, model) for name, model in request.own.items()}
    compared = {}
    if len(study.split.train):
        compared = comparison(study, request.kinds, request.k, 0 if kept is None else kept.sum())
    taken = sorted(own.keys() & {*compared, CONSTANT})
    if taken:
        raise ValueError(f"the audit has a model {taken[0]!r} of its own. Give yours another name.")
    if not own and not compared:
        cause = study.notes[-1] if set(request.kinds) != {CONSTANT} else "It is always shown."
        raise ValueError(
            f"only the constant classifier is left. {cause} Ask for another kind, such as forest, "
            f"with {option('models')}."
        )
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
        deadline = Deadline(request.time_budget).share(_SEARCH_SHARE)
        return measure(trained, study, deadline, request.progress.bars)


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
    question = Question(
        subject, request.own, request.has_baseline, request.gate, request.files, request.hashes
    )
    trimming = Deadline(request.time_budget).share(1 - _SEARCH_SHARE)
    witnesses = witnesses_of(audited[subject], study, trimming)
    request.progress.step = "which columns to harden"
    hardened = hardening(witnesses, study, request.time_budget)
    request.progress.step = "the report"
    results = results_of(study, question, audited, ceilings, witnesses, hardened)
    has_ball = study.threat.is_ball or study.scaled is not None
    separable = kept is not None and has_ball and study.table.is_numbers
    split = study.scaled or study.split
    tested = np.array(study.table.classes)[split.y[split.test]]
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
        figure=draw_brackets(results, {name: each.radii for name, each in audited.items()}, tested),
        notes=tuple(study.notes),
        run_id=run_id,
        results=results,
    )
