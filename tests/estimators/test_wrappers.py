"""Wrapped models and other questions than the label's, against the model's own `predict`."""

import itertools

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from catboost import CatBoostRegressor
from scipy.optimize import brentq
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer, OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor

from lightning_robust import EstimatorModule, Threat, certify_network, robust_radii, verify
from lightning_robust.core.errors import NoProofWarning
from lightning_robust.estimators import wrappers
from lightning_robust.estimators.cut_off import with_threshold
from lightning_robust.estimators.inputs import model_inputs
from lightning_robust.estimators.mixture_search import MixtureSearch
from lightning_robust.threat.specification import NeverClass, OutputRange
from lightning_robust.trees.branching import FOUND
from tests.estimators.oracles import ENSEMBLES, catboost, nearest_errors, thresholds, whole_numbers
from tests.estimators.wrapped import ANY_CLASSES, WRAPPED, calibrated, logistic

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.NoProofWarning")

MOVES = np.array(list(itertools.product(range(-2, 3), repeat=3)))
WHOLE_BUDGETS = {at: {"change": 1, "integer": True} for at in range(3)}
WHOLE = Threat.from_budgets(WHOLE_BUDGETS)
FEW = {"n_estimators": 5, "random_state": 0}
LIGHT = {**FEW, "n_jobs": 1, "verbose": -1, "min_child_samples": 3, "learning_rate": 0.5}
REGRESSORS = {
    "tree": lambda: DecisionTreeRegressor(random_state=0),
    "forest": lambda: ensemble.RandomForestRegressor(**FEW),
    "bagging": lambda: ensemble.BaggingRegressor(**FEW, max_features=2),
    "boosting": lambda: ensemble.GradientBoostingRegressor(**FEW, learning_rate=0.5),
    "histogram, poisson": lambda: ensemble.HistGradientBoostingRegressor(
        "poisson", max_iter=5, learning_rate=0.5
    ),
    "catboost": lambda: catboost(CatBoostRegressor),
    "catboost, poisson": lambda: catboost(CatBoostRegressor, loss_function="Poisson"),
    "xgboost": lambda: xgboost.XGBRegressor(**FEW, n_jobs=1),
    "xgboost, tweedie": lambda: xgboost.XGBRegressor(**FEW, n_jobs=1, objective="reg:tweedie"),
    "lightgbm, gamma": lambda: lightgbm.LGBMRegressor(**LIGHT, objective="gamma"),
    "lightgbm, root": lambda: lightgbm.LGBMRegressor(**LIGHT, reg_sqrt=True),
    "lightgbm, forest": lambda: lightgbm.LGBMRegressor(
        **LIGHT, boosting_type="rf", subsample=0.6, subsample_freq=1
    ),
}


def assert_enumerated(model, x, wanted, is_wrong):
    """Verdicts at radius 1 and radii up to 2, against every whole point."""
    answers = model.predict((x + MOVES[:, None]).reshape(-1, 3))
    wrong = is_wrong(answers.reshape(len(MOVES), len(x), *answers.shape[1:]))
    exact = np.where(wrong, np.abs(MOVES).max(axis=1)[:, None], np.inf).min(axis=0)
    assert len(set(exact)) > 1
    found = verify(model, x, wanted, WHOLE)
    assert found.proved.tolist() == (exact > 1).tolist()
    assert found.refuted.tolist() == (exact <= 1).tolist()
    assert is_wrong(model.predict(found.witness)[None])[0].tolist() == (exact <= 1).tolist()
    radii = robust_radii(model, x, wanted, WHOLE.with_radius(2))
    np.testing.assert_allclose(radii.upper, exact, rtol=1e-6)
    np.testing.assert_allclose(radii.lower.clip(max=2), exact.clip(max=2), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ANY_CLASSES)
def test_three_classes_equal_enumeration(kind):
    x, y = whole_numbers(5, 3)
    model = ANY_CLASSES[kind]().fit(x, y)
    x, y = x[:10], y[:10]
    assert_enumerated(model, x, y, lambda answers: answers != y)
    never = np.bincount(y).argmax()
    assert_enumerated(model, x[:6], NeverClass(never), lambda answers: answers == never)


@pytest.mark.parametrize(("kind", "classes"), [("forest", 4), ("xgboost", 4), ("tree", 2)])
def test_never_a_class_equals_enumeration(kind, classes):
    x, y = whole_numbers(2, classes)
    model = ENSEMBLES[kind]().fit(x, y)
    never = np.bincount(y).argmax()
    assert_enumerated(model, x[:15], NeverClass(never), lambda answers: answers == never)


@pytest.mark.slow
@pytest.mark.parametrize("kind", REGRESSORS)
def test_output_ranges_equal_enumeration(kind):
    x, _ = whole_numbers(0)
    y = np.abs(x[:, 0] * 2 + x[:, 1]) + (x[:, 2] > 0) + 1
    model = REGRESSORS[kind]().fit(x, y)
    # Whole ends tie with whole leaves, and a closed range includes them.
    low = np.where(np.arange(20) % 3, y[:20] - 3, -np.inf)
    high = y[:20] + 3
    wanted = OutputRange(low, high)
    assert_enumerated(model, x[:20], wanted, lambda found: (found < low) | (found > high))


def test_a_floor_behind_an_exponential_link_is_decided():
    x, _ = whole_numbers(0, rows=400)
    y = np.exp(x.sum(axis=1) / 4 + np.random.default_rng(0).normal(0, 0.3, 400))
    model = lightgbm.LGBMRegressor(**LIGHT | {"n_estimators": 20}, objective="tweedie").fit(x, y)
    low = model.predict(x[:10]) / 3
    assert_enumerated(model, x[:10], OutputRange(low), lambda found: found < low)


def test_several_outputs_and_a_certificate():
    x, _ = whole_numbers(0)
    y = np.column_stack([x[:, 0] * x[:, 1], x[:, 2]])
    model = REGRESSORS["forest"]().fit(x, y)
    x = np.unique(x, axis=0)[::4]
    low = model.predict(x) - [4, 1.5]
    high = low + np.array([8, 3])
    wanted = OutputRange(low, high)
    assert_enumerated(model, x, wanted, lambda found: ((found < low) | (found > high)).any(-1))
    certificate = certify_network(model, (x, wanted), WHOLE)
    assert certificate.empirical == pytest.approx(1 - verify(model, x, wanted, WHOLE).lower)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forest", "logistic", "soft vote", "regressor"])
def test_each_example_has_its_own_box_in_every_entry_point(kind):
    x, y = whole_numbers(5, 3)
    kinds = WRAPPED | ENSEMBLES | {"logistic": logistic, "regressor": REGRESSORS["xgboost"]}
    model = kinds[kind]().fit(x, y)
    x = np.unique(x, axis=0)[::6]
    below, above = np.random.default_rng(0).integers(0, 3, (2, *x.shape))
    threat = Threat.from_budgets(WHOLE_BUDGETS, bounds=(x - below, x + above)).with_radius(2)
    answers = model.predict((x + MOVES[:, None].clip(-below, above)).reshape(-1, 3))
    wanted = OutputRange(high=1.5) if kind == "regressor" else NeverClass(2)
    safe = (answers.reshape(-1, len(x)) < 1.5).all(axis=0)
    assert 0 < safe.mean() < 1
    found = verify(model, x, wanted, threat)
    assert found.proved.tolist() == safe.tolist() == (~found.refuted).tolist()
    assert robust_radii(model, x, wanted, threat).proved(2).tolist() == safe.tolist()
    assert certify_network(model, (x, wanted), threat).empirical == pytest.approx(1 - safe.mean())


def test_the_question_must_fit_the_model():
    x, y = whole_numbers(0)
    with pytest.raises(ValueError, match="OutputRange"):
        verify(REGRESSORS["tree"]().fit(x, y), x, y, WHOLE)
    classifier = ENSEMBLES["tree"]().fit(x, y)
    with pytest.raises(ValueError, match="answers with a class"):
        verify(classifier, x, OutputRange(0, 1), WHOLE)
    with pytest.raises(ValueError, match="names the class 7"):
        verify(classifier, x, NeverClass(7), WHOLE)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_booster_with_a_cut_off(library):
    x, y = whole_numbers(0)
    inner = ENSEMBLES[library]().fit(x, y)
    model = with_threshold(inner.get_booster() if library == "xgboost" else inner.booster_, 0.2)
    assert (model.predict(x) == (inner.predict_proba(x)[:, 1] >= 0.2)).all()
    assert (model.predict(x) != inner.predict(x)).any()
    assert_enumerated(model, x[:20], y[:20], lambda answers: answers != y[:20])


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_radii_of_calibrated_folds_equal_brute_force(norm):
    x, y = whole_numbers(7)
    model = calibrated(ENSEMBLES["xgboost"](), "sigmoid", 3).fit(x, y)
    each = [thresholds(fold.estimator) for fold in model.calibrated_classifiers_]
    cuts = [np.unique(np.concatenate(column)) for column in zip(*each, strict=True)]
    x, y = x[:5] + np.random.default_rng(0).uniform(-0.4, 0.4, (5, 3)), y[:5]
    exact = nearest_errors(model, x, y, cuts, 20, norm)
    found = robust_radii(model, x, y, Threat(norm, 20))
    np.testing.assert_allclose(found.lower, exact, atol=1e-5)
    np.testing.assert_allclose(found.upper, exact, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_radii_of_larger_folds_equal_enumeration(method):
    """The search has to branch, and a cut-off lies on a flat piece of a float32 curve."""
    x, y = whole_numbers(4, rows=300)
    y[::12] = 1 - y[::12]
    for folds in (1, 4):
        inner = calibrated(ENSEMBLES["xgboost"](n_estimators=25), method, folds).fit(x, y)
        height = float(np.sort(inner.predict_proba(x)[:, 1])[150])
        model = FixedThresholdClassifier(inner, threshold=height)
        labels = model.predict(x[:40])
        assert_enumerated(model, x[:40], labels, lambda answers, own=labels: answers != own)


@pytest.mark.parametrize("folds", [1, 3])
def test_a_calibrated_linear_model_errs_first_at_its_worst_corner(folds):
    x = np.random.default_rng(0).normal(size=(200, 3))
    y = x @ [2, -1, 1] + np.random.default_rng(1).normal(size=200) > 0
    model = FixedThresholdClassifier(calibrated(logistic(), "sigmoid", folds), threshold=0.8)
    model.fit(x, y)
    x = x[:4]
    exact = [
        abs(
            brentq(
                lambda r, row=row: (
                    model.predict_proba([row + r * np.array([1, -1, 1])])[0, 1] - 0.8
                ),
                -9,
                9,
            )
        )
        for row in x
    ]
    found = robust_radii(model, x, model.predict(x), Threat("linf", 9), tolerance=1e-8)
    np.testing.assert_allclose(found.lower, exact, rtol=1e-6)
    np.testing.assert_allclose(found.upper, exact, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_frozen_members_with_their_own_encoders_and_curves(voting):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"pay": rng.integers(3, 30, 200), "age": rng.integers(20, 40, 200)})
    x["home"] = rng.choice(["own", "rent", "free", "other"], 200)
    y = (x.pay + 8 * (x.home == "own") + x.age / 2 + rng.normal(0, 3, 200) > 33).to_numpy(int)
    scorecard = make_column_transformer(
        (FunctionTransformer(np.log1p), ["pay"]),
        (KBinsDiscretizer(4, strategy="uniform"), ["age"]),
        (OneHotEncoder(), ["home"]),
    )
    dummies = make_column_transformer((OneHotEncoder(), ["home"]), remainder="passthrough")
    parts = [
        make_pipeline(scorecard, LogisticRegression()),
        make_pipeline(dummies, ENSEMBLES["lightgbm"]()),
        make_pipeline(dummies, ENSEMBLES["forest"]()),
    ]
    frozen = [(str(at), FrozenEstimator(part.fit(x, y))) for at, part in enumerate(parts)]
    model = ensemble.VotingClassifier(frozen, voting=voting).fit(x, y)
    homes = ["own", "rent", "free"]
    x, y = x[:30], y[:30]
    found = verify(
        model, x, y, Threat.from_budgets({"pay": 2, "age": 1, "home": {"one_of": homes}})
    )
    moves = itertools.product(range(-2, 3), (-1, 0, 1), homes)
    points = pd.concat(
        x.assign(pay=x.pay + pay, age=x.age + age, home=x.home.where(x.home == "other", home))
        for pay, age, home in moves
    )
    astute = (model.predict(points).reshape(-1, 30) == y).all(axis=0)
    assert found.proved.tolist() == astute.tolist() == (~found.refuted).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("voting", "has_lines"), [("soft", True), ("hard", False)])
def test_linear_members_under_switches_alone(voting, has_lines, monkeypatch):
    if not has_lines:  # Splitting must then reach every combination.
        monkeypatch.setattr(
            MixtureSearch, "_above", lambda self, box, *_: (FOUND, self._own_cells(box))
        )
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3, (200, 4))
    y = (rng.normal(size=(4, 3, 3))[np.arange(4), x].sum(1) + rng.normal(size=(200, 3))).argmax(1)
    parts = [
        make_pipeline(OneHotEncoder(), LogisticRegression()).fit(x[at::7], y[at::7])
        for at in range(3)
    ]
    frozen = [(str(at), FrozenEstimator(part)) for at, part in enumerate(parts)]
    model = ensemble.VotingClassifier(frozen, voting=voting).fit(x, y)
    points = np.array(list(itertools.product(range(3), repeat=4)))
    answers = model.predict(points).reshape(9, 9)
    threat = Threat.from_budgets({at: {"one_of": [0, 1, 2]} for at in (2, 3)})
    for never in range(3):
        safe = np.repeat((answers != never).all(axis=1), 9)
        found = verify(model, points, NeverClass(never), threat)
        assert found.proved.tolist() == safe.tolist() == (~found.refuted).tolist()


def test_a_point_that_no_member_claims_gets_no_probability():
    x, y = whole_numbers(3, 3)
    model = calibrated(OneVsRestClassifier(ENSEMBLES["tree"]()), "sigmoid").fit(x, y)
    around = (x[:12] + MOVES[:, None]).reshape(-1, 3)
    claims = model.calibrated_classifiers_[0].estimator.predict_proba(around)
    if np.isnan(claims).any():
        pytest.skip("this scikit-learn divides by zero there")
    assert not claims.any(axis=1).all()
    assert_enumerated(model, x[:12], y[:12], lambda answers: answers != y[:12])


def test_the_inputs_of_a_wrapper_are_those_of_its_members():
    x = pd.DataFrame({"pay": np.arange(12), "home": ["own", "rent"] * 5 + ["own", "free"]})
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["home"]))
    model = calibrated(make_pipeline(encoder, LogisticRegression()), "sigmoid", 2)
    inputs = model_inputs(model.fit(x, [0, 1] * 6))
    assert inputs.names == ["pay", "home"]
    assert sorted(inputs.categories[1]) == ["free", "own", "rent"]


@pytest.mark.parametrize("in_a_vote", [False, True])
@pytest.mark.parametrize("kind", ["isotonic, xgboost", "sigmoid folds, ridge"])
def test_the_check_catches_a_calibrator_that_is_misread(kind, in_a_vote, monkeypatch):
    x, y = whole_numbers(0)
    model = WRAPPED[kind]()
    if in_a_vote:  # Its answers alone would not show so small an error.
        model = ensemble.VotingClassifier([("one", model), ("other", logistic())])
    model.fit(x, y)
    right = wrappers._calibration
    monkeypatch.setattr(
        wrappers, "_calibration", lambda *given: wrappers.Sum([right(*given)], 0.999)
    )
    with pytest.warns(NoProofWarning, match="our copy"):
        assert not verify(model, x[:5], y[:5], WHOLE).proved.any()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (CalibratedClassifierCV(GaussianNB(), cv=2), "the GaussianNB inside it.*replace it"),
        (
            ensemble.StackingClassifier([("one", logistic())], GaussianNB(), cv=2),
            "under a GaussianNB. Give it a linear",
        ),
        (CalibratedClassifierCV(SVC(), cv=2), "the SVC inside it"),
        (
            FixedThresholdClassifier(catboost(loss_function="MultiClassOneVsAll")),
            "cannot yet bound the predict_proba of its CatBoostClassifier",
        ),
    ],
)
def test_what_stops_a_proof_is_named(model, cause):
    x, y = whole_numbers(0)
    with pytest.warns(NoProofWarning, match=cause):
        verify(model.fit(x, y), x[:2], y[:2], WHOLE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRAPPED)
def test_a_module_stores_each_wrapper(kind):
    x, y = whole_numbers(0, rows=60)
    module = EstimatorModule(WRAPPED[kind]()).fit(x, y)
    loaded = EstimatorModule()
    loaded.set_extra_state(module.get_extra_state())
    assert loaded.predict(x).tolist() == module.estimator.predict(x).tolist()
    assert not verify(loaded, x[:3], y[:3], WHOLE).undecided.any()
