"""Classifiers that answer from other classifiers: cut-offs, calibrators, votes and stacks.

Each has a function that lists its parts, and one that gives its outputs from theirs.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from sklearn import ensemble, model_selection
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyClassifier
from sklearn.multiclass import OneVsRestClassifier

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.cut_off import CutOff
from lightning_robust.estimators.fitted import Fitted, Member, dense, library_of, unwrap
from lightning_robust.estimators.formulas import (
    EPS,
    Curve,
    Doubt,
    Formula,
    Sum,
    all_of,
    constant,
    is_positive,
)
from lightning_robust.estimators.kinds import is_linear, is_sum_of_trees
from lightning_robust.estimators.outputs import (
    Outputs,
    linear_outputs,
    normalized,
    sigmoid,
    softmax,
)
from lightning_robust.estimators.preprocessing import Selection

_LOG_FLOOR = 1e-12  # what temperature scaling adds to a probability before it takes the logarithm


class _Part(NamedTuple):
    """A model inside a wrapper. With `columns` it gets those of the inputs, as an array."""

    model: Any
    columns: np.ndarray | None = None

    def behind(self, owner: Fitted) -> Member:
        """The model, with the steps that lead to it through its wrapper."""
        chosen = [] if self.columns is None else [Selection(self.columns)]
        own_steps, final = unwrap(self.model)
        return Member([*owner.steps, *chosen, *own_steps], final)


class _Wrapper(NamedTuple):
    parts: Callable[[Any], list[_Part]]
    outputs: Callable[[Any, list[Outputs]], Outputs]


def is_wrapper(model: Any) -> bool:
    return _wrapper(model) is not None


def members_of(fitted: Fitted) -> list[Fitted]:
    """The innermost models, each with all the steps that lead to it."""
    wrapper = _wrapper(fitted.final)
    if wrapper is None:
        return [fitted]
    return [
        each for part in wrapper.parts(fitted.final) for each in members_of(part.behind(fitted))
    ]


def outputs_of(fitted: Fitted, members: Iterator[Outputs]) -> dict[Fitted, Outputs]:
    """The outputs of a model and of each wrapper in it, from its members' in their order."""
    wrapper = _wrapper(fitted.final)
    if wrapper is None:
        return {fitted: next(members)}
    parts = []
    inside: dict[Fitted, Outputs] = {}
    for part in wrapper.parts(fitted.final):
        inner = part.behind(fitted)
        found = outputs_of(inner, members)
        # Its owner asks the outermost object which methods it has.
        parts.append(replace(found[inner], model=part.model))
        if is_wrapper(inner.final):
            inside |= found
    return {fitted: wrapper.outputs(fitted.final, parts)} | inside


def _wrapper(model: Any) -> _Wrapper | None:
    if type(model) is CutOff:
        return _Wrapper(_inner, _cut_off)
    if library_of(model) != "sklearn" or is_sum_of_trees(model):
        return None
    return next((found for kind, found in _WRAPPERS.items() if isinstance(model, kind)), None)


def _inner(model: Any) -> list[_Part]:
    return [_Part(getattr(model, "estimator_", model.estimator))]


def _estimators(model: Any) -> list[_Part]:
    return [_Part(part) for part in model.estimators_ if not isinstance(part, str)]


def _folds(model: Any) -> list[_Part]:
    return [_Part(fold.estimator) for fold in model.calibrated_classifiers_]


def _bagged(model: Any) -> list[_Part]:
    pairs = zip(model.estimators_, model.estimators_features_, strict=True)
    return [_Part(part, columns) for part, columns in pairs]


def _boosted(model: Any) -> list[_Part]:
    return [_Part(part, np.arange(model.n_features_in_)) for part in model.estimators_]


def _stacked(model: Any) -> list[_Part]:
    """With `passthrough`, the head's weights on the inputs themselves are one more linear model."""
    parts = _estimators(model)
    head = model.final_estimator_
    if model.passthrough and is_linear(head) and "coef_" in vars(head):
        direct = copy.copy(head)
        direct.coef_ = np.atleast_2d(dense(head.coef_))[:, sum(model._n_feature_outs) :]
        direct.intercept_ = np.zeros(len(direct.coef_))
        direct.n_features_in_ = direct.coef_.shape[1]
        parts.append(_Part(direct))
    return parts


def _cut_off(model: CutOff, parts: list[Outputs]) -> Outputs:
    return _with_threshold(parts[0], "predict_proba", model.threshold, positive=1)


def _fixed_threshold(model: Any, parts: list[Outputs]) -> Outputs:
    method = _threshold_method(model, parts[0])
    threshold = model.threshold
    if threshold == "auto":
        threshold = 0.5 if method == "predict_proba" else 0.0
    return _with_threshold(parts[0], method, threshold, _positive(model, model.pos_label))


def _tuned_threshold(model: Any, parts: list[Outputs]) -> Outputs:
    method = _threshold_method(model, parts[0])
    positive = _positive(model, model._curve_scorer._get_pos_label())
    return _with_threshold(parts[0], method, model.best_threshold_, positive)


def _threshold_method(model: Any, part: Outputs) -> str:
    if model.response_method == "auto":
        return part.method("predict_proba", "decision_function")
    return model.response_method


def _positive(model: Any, label: Any) -> int:
    return 1 if label is None else model.classes_.tolist().index(label)


def _with_threshold(part: Outputs, method: str, threshold: float, positive: int) -> Outputs:
    """The positive class wins where its response is at least the threshold."""
    response = part.response(method)
    if method == "predict_proba":
        value = response[positive]
    else:
        value = Sum(response, 1.0 if positive else -1.0)
    if part.eps > EPS:
        # NumPy rounds the threshold to compare it with float32 values.
        value = Curve(value, np.positive, abs(float(threshold)) * part.eps)
    ranking = [constant(threshold), value] if positive else [value, constant(threshold)]
    return replace(part, ranking=ranking, last_wins_ties=bool(positive))


def _calibrated(model: Any, parts: list[Outputs]) -> Outputs:
    _require_all_classes(model, parts)
    eps = _eps(parts)
    folds = []
    for fold, part in zip(model.calibrated_classifiers_, parts, strict=True):
        method = part.method("decision_function", "predict_proba")
        response = part.response(method)
        if len(part.ranking) == 2:
            response = response[-1:]
        if fold.method == "temperature":
            ranking, shares = _tempered(float(fold.calibrators[0].beta_), response, method, eps)
        else:
            pairs = zip(fold.calibrators, response, strict=True)
            ranking = [_calibration(calibrator, value, eps) for calibrator, value in pairs]
            shares = normalized(ranking, EPS)
        folds.append(shares)
    # Whatever the calibrators give is gathered in float64.
    found = _by_probability(model, _mean(folds, np.ones(len(folds)), EPS), EPS)
    if len(folds) == 1 and len(ranking) > 2:
        # Dividing by one sum keeps the order, but for values that it rounds to the same number.
        blurred: list[Formula] = [Curve(each, np.positive, 2 * eps, 4 * eps) for each in ranking]
        return replace(found, ranking=blurred)
    return found


def _calibration(calibrator: Any, value: Formula, eps: float) -> Formula:
    if type(calibrator).__name__ == "_SigmoidCalibration":
        return sigmoid(Sum([value], -calibrator.a_, -calibrator.b_, rounding=4 * eps), eps)
    if type(calibrator).__name__ != "IsotonicRegression" or not calibrator.increasing_:
        raise NoProofError(
            f"we cannot yet bound its {type(calibrator).__name__}. Calibrate with "
            "method='sigmoid', 'isotonic' or 'temperature'."
        )
    return _isotonic(calibrator, value, eps)


def _isotonic(calibrator: Any, value: Formula, eps: float) -> Formula:
    """A threshold often equals the height of a flat piece, so the curve must carry no error.

    We repeat SciPy's interpolation in the calibrator's own precision. Rounded, it still rises
    within each piece, but may end a little above the start of the next.
    """
    knots = calibrator.X_thresholds_
    heights = calibrator.y_thresholds_
    if len(knots) == 1:
        return Sum([value], 0.0, heights[0])
    slopes = np.diff(heights) / np.diff(knots)
    # NumPy gives a knot to the piece after it, and SciPy, for float32, to the one before.
    is_double = knots.dtype == np.float64
    lasts = np.nextafter(knots[1:], -np.inf) if is_double else knots[1:]
    peaks = np.maximum.accumulate(slopes * (lasts - knots[:-1]) + heights[:-1])
    floors = np.append(heights[0], peaks)
    ceilings = np.append(heights[1:], heights[-1])
    slopes = np.append(slopes, slopes[:1] * 0)

    def interpolate(score: Any) -> tuple[Any, Any]:
        held = np.clip(score, float(knots[0]), float(knots[-1])).astype(knots.dtype)
        piece = np.searchsorted(lasts, held)
        return (slopes[piece] * (held - knots[piece]) + heights[piece]).astype(np.float64), piece

    def highest(score: Any) -> Any:
        height, piece = interpolate(score)
        return np.maximum(height, floors[piece])

    def lowest(score: Any) -> Any:
        height, piece = interpolate(score)
        return np.minimum(height, ceilings[piece])

    shares = np.linspace(0, 1, 12)[:, None]
    probes = np.append(knots[:-1] + shares * np.diff(knots), [knots[1:], lasts]).astype(knots.dtype)
    if np.array_equal(interpolate(probes)[0], calibrator.predict(probes)):
        return Curve(value, highest, lower=lowest)
    return Curve(value, highest, 0.0, 8 * max(eps, float(np.finfo(knots.dtype).eps)), lowest)


def _tempered(
    beta: float, response: list[Formula], method: str, eps: float
) -> tuple[list[Formula], list[Formula]]:
    """The logits and the probabilities after temperature scaling."""

    def logarithm(share: Any) -> Any:
        return np.log(np.clip(share, 0, 1) + _LOG_FLOOR)

    if method == "predict_proba" and len(response) == 1:
        blurred = Curve(response[0], np.positive, eps)
        odds = Curve(blurred, lambda p: logarithm(p) - logarithm(1 - p), 128 * eps)
        logits: list[Formula] = [Sum([odds], beta, rounding=4 * eps)]
    elif method == "predict_proba":
        logs = [Curve(share, logarithm, 2 * eps, 2 * eps) for share in response]
        logits = [Sum([each], beta, rounding=2 * eps) for each in logs]
    else:
        scale = 2 * beta if len(response) == 1 else beta
        logits = [Sum([score], scale, rounding=2 * eps) for score in response]
    shares = softmax(logits, eps)
    if method == "decision_function" and len(response) > 1:
        # scikit-learn takes scores for probabilities if they happen to look like some.
        flags = [is_positive(score, or_zero=True) for score in response]
        flags.append(is_positive(Sum(response, 1.0, -0.999)))
        flags.append(is_positive(Sum(response, -1.0, 1.001)))
        mistaken = all_of(flags)
        shares = [Sum([share, Doubt(mistaken)]) for share in shares]
    return logits, shares


def _voting(model: Any, parts: list[Outputs]) -> Outputs:
    _require_all_classes(model, parts)
    eps = _eps(parts)
    given = model._weights_not_none
    weights = np.ones(len(parts)) if given is None else np.asarray(given, np.float64)
    if (weights < 0).any() or not weights.any():
        raise NoProofError("we cannot bound a vote with negative weights. Give positive ones.")
    if model.voting == "soft":
        shares = [part.response("predict_proba") for part in parts]
        return _by_probability(model, _mean(shares, weights, eps), eps)
    ranking = _count([part.votes() for part in parts], weights)
    return Outputs(model=model, ranking=ranking, eps=eps)


def _bagging(model: Any, parts: list[Outputs]) -> Outputs:
    eps = _eps(parts)
    weights = np.ones(len(parts))
    soft = hasattr(parts[0].model, "predict_proba")
    shares = []
    for part in parts:
        # A member's sample may lack a class. Its labels are places among the bag's classes.
        own = part.response("predict_proba") if soft else part.votes()
        known = dict(zip(part.model.classes_.tolist(), own, strict=True))
        shares.append([known.get(place, constant(0)) for place in range(len(model.classes_))])
    found = _by_probability(model, _mean(shares, weights, eps), eps)
    decisions = [part.decision for part in parts if part.decision is not None]
    if len(decisions) == len(parts) and all(len(p.ranking) == len(shares[0]) for p in parts):
        found = replace(found, decision=_mean(decisions, weights, eps))
    return found if soft else replace(found, ranking=_count(shares, weights))


def _adaboost(model: Any, parts: list[Outputs]) -> Outputs:
    _require_all_classes(model, parts)
    count = len(model.classes_)
    weights = model.estimator_weights_[: len(parts)]
    shares = _mean([part.votes() for part in parts], weights, EPS)
    # A member gives its weight to its answer, and takes as much from the other classes together.
    scale = count / (count - 1)
    rounding = 4 * (len(parts) + 2) * EPS
    decision: list[Formula] = [Sum([s], scale, 1 - scale, rounding=rounding) for s in shares]
    ranking = decision
    if count == 2:
        decision = [Sum(decision[1:], 2.0)]
        ranking = [constant(0), decision[0]]
    logits = [Sum([each], divisor=count - 1) for each in decision]
    return Outputs(
        model=model,
        ranking=ranking,
        probabilities=softmax(logits, EPS),
        decision=decision,
        eps=_eps(parts),
    )


def _one_against_rest(model: Any, parts: list[Outputs]) -> Outputs:
    eps = _eps(parts)
    method = parts[0].method("decision_function", "predict_proba")
    scores = [part.response(method)[-1] for part in parts]
    ranking = scores
    if len(parts) == 1:
        ranking = [constant(0.5 if method == "predict_proba" else 0.0), scores[0]]
    shares = [part.probabilities[1] for part in parts if part.probabilities is not None]
    probabilities = normalized(shares, eps) if len(shares) == len(parts) else None
    if probabilities is not None and len(parts) > 1:
        # Where no member claims a point, scikit-learn leaves zeros, and not equal shares.
        unclaimed = is_positive(Sum(shares, -1.0), or_zero=True)
        probabilities = [Sum([share, Doubt(unclaimed)]) for share in probabilities]
    return Outputs(
        model=model,
        ranking=ranking,
        probabilities=probabilities,
        decision=scores if method == "decision_function" else None,
        eps=eps,
        last_wins_ties=len(parts) > 1 and _last_member_wins_ties(),
    )


@cache
def _last_member_wins_ties() -> bool:
    """That differs between the versions of scikit-learn, so three equal members are asked."""
    rows = np.zeros((3, 1))
    return bool(OneVsRestClassifier(DummyClassifier()).fit(rows, [0, 1, 2]).predict(rows)[0])


def _stacking(model: Any, parts: list[Outputs]) -> Outputs:
    head = model.final_estimator_
    if not is_linear(head) or "coef_" not in vars(head):
        raise NoProofError(
            f"we cannot yet bound a stack under a {type(head).__name__}. Give it a linear "
            "final_estimator, such as LogisticRegression."
        )
    eps = _eps(parts)
    inputs: list[Formula] = []
    for part, method in zip(parts, model.stack_method_, strict=False):
        if method == "predict":
            inputs.append(Sum(part.votes(), part.model.classes_))
        else:
            response = part.response(method)
            inputs += response[-1:] if len(model.classes_) == 2 else response
    coefficients = np.atleast_2d(dense(head.coef_))
    intercepts = np.broadcast_to(head.intercept_, len(coefficients))
    rounding = (coefficients.shape[1] + 4) * eps
    scores: list[Formula] = []
    for place, weights in enumerate(coefficients[:, : len(inputs)]):
        direct = [parts[-1].response("decision_function")[place]] if model.passthrough else []
        mix = np.append(weights, np.ones(len(direct)))
        scores.append(Sum([*inputs, *direct], mix, intercepts[place], rounding=rounding))
    if len(scores) == 1:
        scores = [constant(0), scores[0]]
    return linear_outputs(head, scores, eps)


def _mean(parts: Sequence[list[Formula]], weights: np.ndarray, eps: float) -> list[Formula]:
    """Each output's weighted mean over the parts."""
    if len(parts) == 1 and weights[0] == 1:
        return parts[0]
    rounding = 4 * (len(parts) + 2) * eps
    return [
        Sum(terms, weights, divisor=weights.sum(), rounding=rounding)
        for terms in zip(*parts, strict=True)
    ]


def _count(votes: Sequence[list[Formula]], weights: np.ndarray) -> list[Formula]:
    """The ranking of a hard vote, whose ties go to the first class."""
    by_class = list(zip(*votes, strict=True))
    are_whole = not (weights % 1).any()
    ranking: list[Formula]
    if are_whole:
        # Whole numbers add up exactly, so a fraction of a vote can break their ties.
        handicaps = -np.arange(len(by_class)) / len(by_class)
        ranking = [Sum(own, weights, less) for own, less in zip(by_class, handicaps, strict=True)]
    else:
        ranking = _mean(votes, weights, EPS)
    if len(by_class) == 2:
        # The second class wins with more than half, which asks each member only once.
        ranking = [constant((weights.sum() - 0.5) / 2 if are_whole else 0.5), ranking[1]]
    return ranking


def _by_probability(model: Any, shares: list[Formula], eps: float) -> Outputs:
    """The likeliest class wins. Of two, the second does so if its probability is above a half."""
    ranking = [constant(0.5), shares[1]] if len(shares) == 2 else shares
    return Outputs(model=model, ranking=ranking, probabilities=shares, eps=eps)


def _eps(parts: list[Outputs]) -> float:
    return max(part.eps for part in parts)


def _require_all_classes(model: Any, parts: list[Outputs]) -> None:
    if any(len(part.ranking) != len(model.classes_) for part in parts):
        raise NoProofError(
            f"a member of its {type(model).__name__} was fitted without one of the classes. Fit "
            "each on rows of all classes."
        )


_WRAPPERS = {
    model_selection.FixedThresholdClassifier: _Wrapper(_inner, _fixed_threshold),
    model_selection.TunedThresholdClassifierCV: _Wrapper(_inner, _tuned_threshold),
    CalibratedClassifierCV: _Wrapper(_folds, _calibrated),
    ensemble.VotingClassifier: _Wrapper(_estimators, _voting),
    ensemble.BaggingClassifier: _Wrapper(_bagged, _bagging),
    ensemble.AdaBoostClassifier: _Wrapper(_boosted, _adaboost),
    ensemble.StackingClassifier: _Wrapper(_stacked, _stacking),
    OneVsRestClassifier: _Wrapper(_estimators, _one_against_rest),
}
