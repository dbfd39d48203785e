import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

from lightning_robust import Threat, robust_radii, verify
from lightning_robust.estimators import tree_search
from tests.estimators.oracles import (
    ENSEMBLES,
    check_verdicts,
    milp_radius,
    nearest_errors,
    thresholds,
    whole_numbers,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.core.errors.NoProofWarning")


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", ENSEMBLES)
def test_verdicts_equal_brute_force_with_regions_that_end_on_thresholds(kind, classes):
    x, y = whole_numbers(classes, classes)
    model = ENSEMBLES[kind]().fit(x, y)
    cuts = thresholds(model)
    # Half of the rows lie on thresholds themselves.
    x, y = np.vstack([x[:15], x[15:30] + 0.5]), y[:30]
    for radius in (0, 0.5, 1):
        broken = nearest_errors(model, x, y, cuts, radius) < np.inf
        check_verdicts(verify(model, x, y, Threat("linf", radius)), model, x, y, broken)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("kind", ENSEMBLES)
def test_radii_equal_brute_force(kind, norm):
    x, y = whole_numbers(7, 3)
    model = ENSEMBLES[kind]().fit(x, y)
    x, y = x[:12] + np.random.default_rng(0).uniform(-0.4, 0.4, (12, 3)), y[:12]
    exact = nearest_errors(model, x, y, thresholds(model), 20, norm)
    found = robust_radii(model, x, y, Threat(norm, 20))
    np.testing.assert_allclose(found.lower, exact, atol=1e-5)
    np.testing.assert_allclose(found.upper, exact, atol=1e-5)
    assert (model.predict(found.witness.numpy()) != y).all()


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_a_forest_in_eight_dimensions_agrees_with_a_milp(norm):
    x = np.random.default_rng(0).normal(size=(300, 8))
    forest = RandomForestClassifier(9, max_depth=4, random_state=0).fit(x, x[:, :4].sum(1) > 0)
    x, y = x[:4], forest.predict(x[:4])
    exact = [milp_radius(forest, row, int(label), norm) for row, label in zip(x, y, strict=True)]
    np.testing.assert_allclose(robust_radii(forest, x, y, Threat(norm, 9)).lower, exact, atol=1e-5)


@pytest.mark.parametrize("kind", ["tree", "forest", "histogram boosting", "xgboost", "lightgbm"])
def test_missing_values_stay_missing(kind):
    x, y = whole_numbers(1)
    x[np.random.default_rng(0).random(x.shape) < 0.2] = np.nan
    model = ENSEMBLES[kind]().fit(x, y)
    x, y = x[:30], y[:30]
    found = verify(model, x, y, Threat("linf", 1))
    check_verdicts(found, model, x, y, nearest_errors(model, x, y, thresholds(model), 1) < np.inf)
    assert (np.isnan(found.witness) == np.isnan(x)).all()


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_trees_after_the_best_round_do_not_count(library):
    (x, y), checked = whole_numbers(1), {"eval_set": [whole_numbers(2)]}
    if library == "xgboost":
        model = XGBClassifier(early_stopping_rounds=5, n_jobs=1).fit(x, y, verbose=False, **checked)
    else:
        model = LGBMClassifier(early_stopping_round=5, n_jobs=1, verbose=-1).fit(x, y, **checked)
    broken = nearest_errors(model, x[:30], y[:30], thresholds(model), 1) < np.inf
    check_verdicts(verify(model, x[:30], y[:30], Threat("linf", 1)), model, x[:30], y[:30], broken)


def test_without_enough_effort_the_bracket_stays_valid(monkeypatch):
    x = np.random.default_rng(0).normal(size=(400, 12))
    model = RandomForestClassifier(40, random_state=0).fit(x, x.sum(1) > 0)
    question = model, x[:10], model.predict(x[:10]), Threat("linf", 5)
    exact = robust_radii(*question)
    monkeypatch.setattr(tree_search, "WORK", 2000)
    rough = robust_radii(*question)
    assert exact.exact.all()
    assert not rough.exact.all()
    assert ((rough.lower <= exact.lower) & (exact.upper <= rough.upper)).all()
