"""`OutputRange` and `NeverClass` for linear models and perceptrons."""

import itertools

import numpy as np
import pytest
from scipy.optimize import linprog
from sklearn import linear_model
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler
from sklearn.svm import SVR

from lightning_robust import Threat, robust_radii, verify
from lightning_robust.threat.specification import NeverClass, OutputRange

pytestmark = [
    pytest.mark.filterwarnings("error::lightning_robust.core.errors.NoProofWarning"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
X = np.random.default_rng(0).normal(size=(120, 2))
PRICES = np.exp(X @ [0.5, -0.3] + np.random.default_rng(1).normal(0, 0.2, 120))
SECTORS = np.array(list("abcde"))[(np.arctan2(*X.T) / (2 * np.pi) % 1 * 5).astype(int)]


def around(model, x, radius):
    """(N, points, ...): the model's answers on a grid over each box."""
    moves = np.array(list(itertools.product(np.linspace(-radius, radius, 21), repeat=2)))
    return model.predict((x[:, None] + moves).reshape(-1, 2)).reshape(len(x), len(moves), -1)


@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        (make_pipeline(StandardScaler(), linear_model.Ridge()), 1),
        (make_pipeline(KBinsDiscretizer(strategy="uniform"), linear_model.LinearRegression()), 1),
        (linear_model.LinearRegression(), 2),
        (linear_model.SGDRegressor(random_state=0), 1),
        (linear_model.PoissonRegressor(alpha=0), 1),
        (SVR(kernel="linear"), 1),
        (MLPRegressor(hidden_layer_sizes=4, solver="lbfgs", max_iter=30, random_state=0), 1),
    ],
)
def test_a_regressor_stays_in_its_range_where_the_grid_does(model, outputs):
    targets = PRICES if outputs == 1 else np.column_stack([PRICES, X[:, 0]])
    model.fit(X, targets)
    x = X[:40]
    low = targets[:40].reshape(40, -1) - 0.6
    high = low + 1.2
    low[::5] = -np.inf
    answers = around(model, x, 0.3)
    broken = ((answers < low[:, None]) | (answers > high[:, None])).any(axis=(1, 2))
    verdicts = verify(model, x, OutputRange(low, high), Threat("linf", 0.3))
    assert 0 < broken.sum() < 40
    assert verdicts.refuted.tolist() == broken.tolist()
    if isinstance(model, MLPRegressor):
        assert verdicts.proved.sum() >= 0.8 * (~broken).sum()
    else:
        assert verdicts.proved.tolist() == (~broken).tolist()


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", np.inf)])
def test_a_linear_regressor_s_radii_are_the_closed_form(norm, dual):
    model = linear_model.Ridge().fit(X, PRICES)
    radii = robust_radii(model, X, OutputRange(PRICES - 0.5, PRICES + 0.5), Threat(norm, 5))
    room = (0.5 - np.abs(model.predict(X) - PRICES)).clip(0)
    np.testing.assert_allclose(radii.lower, room / np.linalg.norm(model.coef_, dual), atol=1e-8)
    np.testing.assert_allclose(radii.upper, radii.lower, atol=1e-8)


def distance_to_class(model, row, wanted):
    """The L∞ distance to the polyhedron in which that class wins, by a linear program."""
    weights = model.coef_ - model.coef_[wanted]
    leads = model.decision_function(row[None])[0]
    box = np.column_stack([np.vstack([np.eye(2), -np.eye(2)]), -np.ones(4)])
    rules = np.vstack([np.pad(weights, ((0, 0), (0, 1))), box])
    limits = np.append(leads[wanted] - leads, np.zeros(4))
    return linprog([0, 0, 1], rules, limits, bounds=(None, None)).fun


def test_never_class_is_exact_although_no_one_rival_always_leads():
    model = linear_model.LogisticRegression(C=100).fit(X, SECTORS)
    x = X[:30]
    exact = np.array([distance_to_class(model, row, 2) for row in x])
    rivals = [0, 1, 3, 4]
    leads = model.decision_function(x)[:, rivals] - model.decision_function(x)[:, [2]]
    one_rival = (leads / np.abs(model.coef_[rivals] - model.coef_[2]).sum(axis=1)).max(axis=1)
    hardest = (exact - one_rival.clip(0)).argmax()
    assert exact[hardest] > 1.02 * one_rival[hardest]
    radius = (exact[hardest] + one_rival[hardest]) / 2
    verdicts = verify(model, x, NeverClass("c"), Threat("linf", radius))
    assert verdicts.proved.tolist() == (exact > radius).tolist() == (~verdicts.refuted).tolist()
    radii = robust_radii(model, x, NeverClass("c"), Threat("linf", 5))
    assert (radii.lower.numpy() <= exact + 1e-9).all()
    np.testing.assert_allclose(radii.lower, exact, rtol=5e-3, atol=1e-9)
    np.testing.assert_allclose(radii.upper, exact, rtol=5e-3, atol=1e-9)


def test_a_perceptron_never_answers_a_class():
    model = MLPClassifier(5, solver="lbfgs", max_iter=40, random_state=0).fit(X, SECTORS)
    broken = (around(model, X[:40], 0.3) == "c").any(axis=(1, 2))
    verdicts = verify(model, X[:40], NeverClass("c"), Threat("linf", 0.3))
    assert verdicts.refuted.tolist() == broken.tolist()
    assert verdicts.proved.sum() >= 0.8 * (~broken).sum() > 0


def test_a_perceptron_keeps_labels_that_are_text():
    model = MLPClassifier(5, solver="lbfgs", max_iter=40, random_state=0).fit(X, SECTORS)
    broken = (around(model, X[:40], 0.1) != SECTORS[:40, None, None]).any(axis=(1, 2))
    verdicts = verify(model, X[:40], SECTORS[:40], Threat("linf", 0.1))
    assert not verdicts.proved[broken].any()
    assert verdicts.proved.sum() >= 0.8 * (~broken).sum() > 0
