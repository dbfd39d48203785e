"""Proofs for tree ensembles, and for wrappers around trees and linear models."""

import numpy as np

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators import linear, tree_search
from lightning_robust.estimators.affine import AffineFeatures
from lightning_robust.estimators.conversion import Conversion
from lightning_robust.estimators.formulas import EPS, Score
from lightning_robust.estimators.head import ClassifierHead, Limit, RegressionHead
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.kinds import convert_trees, is_linear, is_sum_of_trees
from lightning_robust.estimators.linear import LinearScores
from lightning_robust.estimators.mixture import Mixture, score_count
from lightning_robust.estimators.outputs import (
    Outputs,
    linear_outputs,
    regression_outputs,
    tree_outputs,
)
from lightning_robust.estimators.tree_copy import TracedTrees, TreeCopy, trace
from lightning_robust.estimators.wrappers import is_wrapper, members_of, outputs_of
from lightning_robust.threat.specification import LinearSpecification


def prove_members(job: Job) -> str:
    """Fill the evidence, and return the method's name."""
    is_bare = not is_wrapper(job.fitted.final)
    jobs = [job] if is_bare else [job.about(member) for member in members_of(job.fitted)]
    conversions = [_conversion(job, each) for each in jobs]
    # The trees come first, since they may stop columns from moving.
    traced = [
        trace(each, found) if found else None for each, found in zip(jobs, conversions, strict=True)
    ]
    members = [
        trees or LinearScores(AffineFeatures(each), each.fitted.final)
        for each, trees in zip(jobs, traced, strict=True)
    ]
    head = _head(job, jobs, conversions, members, is_bare)

    # One member under monotone curves only has to stay on one side of a cut-off.
    limits = head.limits(job.specification) if len(members) == 1 else None
    if limits is None:
        assert isinstance(head, ClassifierHead)
        tree_search.search_mixture(Mixture(job.under(head), members), head)
        return tree_search.MIXTURE_METHOD
    # A bare classifier's copy knows its own answers, ties included.
    only = job if is_bare and not job.fitted.is_regressor else jobs[0].under(head)
    if isinstance(members[0], TracedTrees):
        tree_search.search_trees(TreeCopy(only, members[0]), limits)
        return tree_search.METHOD
    only.specification = _on_scores(limits, score_count(members[0]))
    linear.solve_linear(only)
    return linear.METHOD


def _conversion(whole: Job, job: Job) -> Conversion | None:
    """A member's trees, or None if it is linear."""
    fitted = job.fitted
    is_known = is_sum_of_trees(fitted.final) or is_linear(fitted.final)
    if fitted.is_regressor != whole.fitted.is_regressor or not is_known:
        raise NoProofError(
            f"we cannot yet bound the {fitted.title} inside it. Inside a {whole.fitted.title} we "
            "prove classifiers that are tree ensembles or linear, so replace it with one of those."
        )
    return convert_trees(job)


def _head(
    job: Job,
    jobs: list[Job],
    conversions: list[Conversion | None],
    members: list[TracedTrees | LinearScores],
    is_bare: bool,
) -> ClassifierHead | RegressionHead:
    outputs = []
    divisors: list[int] = []
    for own, conversion, member in zip(jobs, conversions, members, strict=True):
        count = score_count(member)
        scores = [Score(len(divisors) + place) for place in range(count)]
        divisors += [1 if conversion is None else conversion.divisor] * count
        if conversion is None:
            outputs.append(linear_outputs(own.fitted.final, scores, _precision(own)))
        elif job.fitted.is_regressor:
            formulas = regression_outputs(conversion, scores)
            return RegressionHead(job.fitted, formulas, np.array(divisors))
        elif is_bare:
            outputs.append(Outputs(model=own.fitted.final, ranking=list(scores), eps=EPS))
        else:
            outputs.append(tree_outputs(own.fitted.final, conversion, scores))
    return ClassifierHead(job.fitted, outputs_of(job.fitted, iter(outputs)), np.array(divisors))


def _precision(job: Job) -> float:
    """That of a linear model's scores, for the rows as they are passed."""
    scores = job.fitted.call("decision_function", job.real.given(np.zeros(1, np.int64)))
    return max(EPS, float(np.finfo(scores.dtype).eps))


def _on_scores(limits: list[list[Limit]], count: int) -> LinearSpecification:
    """The limits as rows that must stay positive. The spare last score takes the place −1."""
    most = max(map(len, limits))
    weights = np.zeros((len(limits), most, count + 1))
    offsets = np.ones((len(limits), most))
    for row, own in enumerate(limits):
        for turn, limit in enumerate(own):
            weights[row, turn, limit.rising] = -1
            weights[row, turn, limit.falling] = 1
            offsets[row, turn] = limit.safe
    return LinearSpecification(weights[:, :, :count], offsets)
