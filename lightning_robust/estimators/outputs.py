"""A model's answers, probabilities and decision function, as formulas of its scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, SGDClassifier

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.conversion import Conversion
from lightning_robust.estimators.formulas import (
    EPS,
    Curve,
    Formula,
    Sum,
    all_of,
    is_positive,
    lead,
)

_TINY = 1e-300
_REGRESSION_LINKS = {
    "exp": np.exp,
    "sigmoid": expit,
    "signed square": lambda value: value * np.abs(value),
}


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """A classifier's. What it lacks, or we cannot read, is None.

    Attributes:
        model: The classifier.
        ranking: One formula for each class. It answers with the class whose value is highest.
        decision: As its `decision_function`, so only one formula if there are two classes.
        eps: The coarsest precision in which any of it computes.
        last_wins_ties: Whether a tie goes to the last class, and not to the first.
    """

    model: Any
    ranking: list[Formula]
    probabilities: list[Formula] | None = None
    decision: list[Formula] | None = None
    eps: float
    last_wins_ties: bool = False

    def wins_tie(self, one: int, other: int) -> bool:
        return (one > other) == self.last_wins_ties

    def votes(self) -> list[Formula]:
        """For each class, 1 if it is the answer and 0 if not."""
        classes = range(len(self.ranking))
        return [
            all_of([self._beats(one, other) for other in classes if other != one])
            for one in classes
        ]

    def method(self, *names: str) -> str:
        """The first of these methods that the model has."""
        return next((name for name in names if hasattr(self.model, name)), names[-1])

    def response(self, method: str) -> list[Formula]:
        """What `predict_proba` or `decision_function` returns."""
        formulas = {"predict_proba": self.probabilities, "decision_function": self.decision}
        found = formulas.get(method)
        if found is None:
            raise NoProofError(
                f"we cannot yet bound the {method} of its {type(self.model).__name__}. Use a model "
                "whose probabilities come from a logistic function there, or its decision_function."
            )
        return found

    def _beats(self, one: int, other: int) -> Formula:
        ahead = lead(self.ranking[one], self.ranking[other])
        return is_positive(ahead, or_zero=self.wins_tie(one, other))


def tree_outputs(model: Any, conversion: Conversion, scores: Sequence[Formula]) -> Outputs:
    """The scores are the sums of the leaves, one for each class."""
    eps = conversion.ensemble.eps
    link = conversion.link
    shares: list[Formula] = [Sum([score], divisor=conversion.divisor) for score in scores]
    decision = _decision(scores)
    probabilities: list[Formula] | None
    if link == "identity":
        probabilities = list(shares)
        if conversion.share_error:
            probabilities = [Curve(share, np.positive, conversion.share_error) for share in shares]
    else:
        scale = conversion.link_scale
        logits = [Sum([each], scale, conversion.link_offset, rounding=2 * eps) for each in decision]
        probabilities = softmax(logits, eps)
        if link == "sigmoid":
            # Two separate sigmoids need not add up to 1, which wrappers of two classes rely on.
            probabilities = [sigmoid(logit, eps) for logit in logits] if len(logits) > 1 else None
    return Outputs(
        model=model,
        ranking=list(scores),
        probabilities=probabilities,
        decision=None if link == "identity" else decision,
        eps=eps,
    )


def regression_outputs(conversion: Conversion, scores: Sequence[Formula]) -> list[Formula]:
    """What a regressor's `predict` returns."""
    means: list[Formula] = [Sum([score], divisor=conversion.divisor) for score in scores]
    if conversion.link_scale != 1:
        means = [Sum([mean], conversion.link_scale, rounding=4 * EPS) for mean in means]
    if conversion.link == "identity":
        return means
    link = _REGRESSION_LINKS[conversion.link]
    # The error is for what underflows.
    return [Curve(mean, link, 1e-37, rounding=8 * conversion.ensemble.eps) for mean in means]


def linear_outputs(model: Any, scores: Sequence[Formula], eps: float) -> Outputs:
    """The scores are one for each class."""
    decision = _decision(scores)
    each: list[Formula] | None = None
    probabilities = None
    loss = model.loss if isinstance(model, SGDClassifier) else None
    if loss == "log_loss" or _is_one_against_rest(model):
        each = [sigmoid(score, eps) for score in decision]
    elif loss == "modified_huber":
        each = [Curve(score, _huber, 2 * eps) for score in decision]
    elif isinstance(model, LogisticRegression | LinearDiscriminantAnalysis):
        probabilities = softmax(decision, eps)
    if each is not None:
        probabilities = normalized(each, eps)
    return Outputs(
        model=model, ranking=list(scores), probabilities=probabilities, decision=decision, eps=eps
    )


def sigmoid(logit: Formula, eps: float) -> Formula:
    return Curve(logit, expit, 8 * eps)


def softmax(logits: Sequence[Formula], eps: float) -> list[Formula]:
    """A single logit is the lead of the second of two classes."""
    if len(logits) == 1:
        return normalized([sigmoid(logits[0], eps)], eps)
    found: list[Formula] = []
    for place, own in enumerate(logits):
        others = [*logits[:place], *logits[place + 1 :]]
        # The first of the others sets the scale, so that large logits do not overflow.
        powers = [Curve(lead(other, others[0]), np.exp, rounding=4 * eps) for other in others[1:]]
        rest = Curve(Sum(powers, offset=1.0, rounding=len(logits) * eps), np.log, rounding=4 * eps)
        logit = Sum([own, others[0], rest], [1.0, -1.0, -1.0], rounding=4 * eps)
        found.append(Curve(logit, expit, (len(logits) + 8) * eps))
    return found


def normalized(shares: Sequence[Formula], eps: float) -> list[Formula]:
    """Shares over their sum, or equal ones if all are 0. A single one is the second class's."""
    if len(shares) == 1:
        return [Curve(Sum(shares, -1.0, 1.0), np.positive, 0.0, _single(eps)), shares[0]]
    positive = [Curve(share, lambda value: np.maximum(value, _TINY)) for share in shares]
    found: list[Formula] = []
    for place, own in enumerate(positive):
        rest = Sum([*positive[:place], *positive[place + 1 :]], rounding=len(shares) * eps)
        odds = lead(Curve(own, np.log, rounding=4 * eps), Curve(rest, np.log, rounding=4 * eps))
        found.append(Curve(odds, expit, (len(shares) + 8) * eps))
    return found


def _single(eps: float) -> float:
    """The error of one operation that we repeat in float64."""
    return 0.0 if eps < 1e-12 else eps


def _decision(scores: Sequence[Formula]) -> list[Formula]:
    return [lead(scores[1], scores[0])] if len(scores) == 2 else list(scores)


def _huber(score: Any) -> Any:
    return (np.clip(score, -1, 1) + 1) / 2


def _is_one_against_rest(model: Any) -> bool:
    """Older versions of scikit-learn fit a logistic regression of many classes in this way."""
    if not isinstance(model, LogisticRegression):
        return False
    return model.solver == "liblinear" or getattr(model, "multi_class", None) == "ovr"
