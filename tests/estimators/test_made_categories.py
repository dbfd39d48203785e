"""A number keeps moving when a step makes a category of it."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from lightning_robust import NoProofWarning, Threat, verify
from tests.estimators.oracles import check_verdicts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.random.default_rng(0).uniform(0, 6, (200, 1))


def fitted(step, coded, x, y):
    trees = HistGradientBoostingClassifier(max_iter=5, learning_rate=1, categorical_features=coded)
    return make_pipeline(step, trees).fit(x, y)


def broken(model, x, y, steps):
    return np.any([model.predict(x + step) != y for step in steps], axis=0)


def test_beside_the_marker_of_its_gaps():
    x = np.where(np.arange(200)[:, None] % 9, X, np.nan)
    y = x[:, 0] > 3
    model = fitted(SimpleImputer(add_indicator=True), [1], x, y)
    expected = broken(model, x, y, np.linspace(-0.5, 0.5, 21))
    assert expected.sum() > 10
    check_verdicts(verify(model, x, y, Threat("linf", 0.5)), model, x, y, expected)


def test_whole_numbers_that_are_capped():
    x = X.astype(int) + 1
    y = x[:, 0] == 2
    model = fitted(FunctionTransformer(np.clip, kw_args={"a_min": 1, "a_max": 4}), [0], x, y)
    expected = broken(model, x, y, (-1, 0, 1))
    assert 0 < expected.mean() < 1
    check_verdicts(verify(model, x, y, Threat.from_budgets({0: 1})), model, x, y, expected)


def test_fractions_that_are_rounded_are_only_attacked():
    y = X[:, 0] // 1 % 2
    model = fitted(FunctionTransformer(np.floor), [0], X, y)
    with pytest.warns(NoProofWarning, match=r"\(floor\) into a category"):
        found = verify(model, X[:5], y[:5], Threat("linf", 0.6, (0, 5.99)))
    assert not found.proved.any()
    assert found.refuted.any()
