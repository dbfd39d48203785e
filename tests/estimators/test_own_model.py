"""Proofs are about the user's own model, on the rows as they pass them."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model._base import LinearClassifierMixin
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC

from lightning_robust import Threat, certify_network, robust_radii, verify
from lightning_robust.core.errors import CopyMismatchError, NoProofWarning
from lightning_robust.estimators import from_sklearn, kinds, mlp, preprocessing
from lightning_robust.threat.columns import Columns
from tests.estimators.oracles import ENSEMBLES, whole_numbers

pytestmark = pytest.mark.filterwarnings(
    "error::lightning_robust.core.errors.NoProofWarning",
    "ignore::sklearn.exceptions.ConvergenceWarning",
)
AGE = Threat.from_budgets({"age": {"change": 1, "integer": True}})
MODELS = {
    "forest": ENSEMBLES["forest"],
    "tree": ENSEMBLES["tree"],
    "xgboost": ENSEMBLES["xgboost"],
    "lightgbm": ENSEMBLES["lightgbm"],
    "logistic": LogisticRegression,
    "perceptron": lambda: MLPClassifier([4], solver="lbfgs", max_iter=30, random_state=0),
}


def downcast(seed=0, rows=200):
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 70, rows).astype(np.int16)
    x = pd.DataFrame({"age": age, "pay": rng.normal(size=rows).astype(np.float32)})
    x["children"] = rng.integers(0, 6, rows).astype(np.int8)
    return x, (np.sin(age / 3) + x.pay / 2 + rng.normal(0, 0.3, rows) > 0).to_numpy().astype(int)


def assert_exact(found, model, y, neighbours):
    broken = np.any([model.predict(rows) != y for rows in neighbours], axis=0)
    assert (found.proved.tolist(), found.refuted.tolist()) == ((~broken).tolist(), broken.tolist())
    assert ((model.predict(found.witness) != y) == broken).all()
    assert (broken & found.correct.numpy()).any()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["xgboost", "logistic"])
def test_a_downcast_frame_behind_a_scaler_is_exact(kind, seed):
    x, y = downcast(seed, 400)
    y = y if kind == "xgboost" else (x.age > 44).to_numpy().astype(int)
    model = make_pipeline(StandardScaler(), MODELS[kind]()).fit(x, y)
    found = verify(model, x, y, AGE)
    assert_exact(found, model, y, [x.assign(age=x.age + np.int16(step)) for step in (-1, 0, 1)])
    assert found.witness.dtypes.equals(x.dtypes)
    radii = robust_radii(model, x, y, AGE)
    refuted = radii.refuted(1).numpy()
    assert (refuted == found.refuted.numpy()).all()
    assert (model.predict(radii.witness[refuted]) != y[refuted]).all()


@pytest.mark.parametrize("scaled", [["age", "pay", "children"], ["age", "children"]])
def test_fractions_in_short_integers_leave_the_other_columns_rounding_alone(scaled):
    x, y = downcast()
    step = make_column_transformer((StandardScaler(), scaled), remainder="passthrough")
    model = make_pipeline(step, MODELS["xgboost"]()).fit(x, y)
    found = verify(model, x, y, Threat.from_budgets({"age": 0.5}))
    assert found.witness.age.dtype == (np.float32 if "pay" in scaled else np.float64)
    ages = x.age.astype(found.witness.age.dtype)
    assert_exact(found, model, y, [x.assign(age=ages + step) for step in (-0.5, 0, 0.5)])


@pytest.mark.parametrize("kind", ["xgboost", "lightgbm", "forest"])
def test_a_float32_radius_is_the_step_to_the_first_float32_that_is_wrong(kind):
    x, y = downcast()
    x = x[["pay"]].to_numpy()
    model = make_pipeline(StandardScaler(), MODELS[kind]()).fit(x, y)
    x, y = x[:30], model.predict(x[:30])
    found = robust_radii(model, x, y, Threat("linf", 9))
    witness = found.witness.numpy()
    assert (witness.dtype, bool(found.exact.all())) == (np.float32, True)
    assert (model.predict(witness) != y).all()
    assert (model.predict(np.nextafter(witness, x)) == y).all()
    np.testing.assert_allclose(found.lower, np.abs(witness.astype(float) - x)[:, 0], rtol=1e-12)


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array])
@pytest.mark.parametrize("scaled", [False, True])
def test_sparse_rows_stay_sparse_so_that_absent_is_missing(container, scaled):
    x, _ = whole_numbers(0)
    y = ((x[:, 0] == 0) ^ (x[:, 1] > 1)).astype(int)
    steps = [StandardScaler(with_mean=False)] * scaled
    model = make_pipeline(*steps, MODELS["xgboost"]()).fit(container(x), y)
    assert model.score(container(x), y) == 1
    threat = Threat.from_budgets({at: {"change": 1, "integer": True} for at in (0, 1)})
    found = verify(model, container(x), y, threat)
    assert type(found.witness) is container
    moves = itertools.product((-1, 0, 1), (-1, 0, 1), [0])
    assert_exact(found, model, y, [container(x + move) for move in moves])
    # Under a ball an absent entry can appear, with as small a value as there is.
    radii = robust_radii(model, container(x.astype(np.float32)), y, Threat("linf", 2))
    assert (radii.exact | radii.proved(2)).all()
    assert (model.predict(radii.witness) != y).tolist() == radii.exact.tolist()


def test_stored_zeros_that_can_move_are_named():
    x, y = whole_numbers(0)
    model, rows = MODELS["xgboost"]().fit(sparse.csr_matrix(x), y), sparse.csr_matrix(x)
    rows.data[rows.indices == 2] = 0
    with pytest.warns(NoProofWarning, match="column 2 stores zeros"):
        verify(model, rows[:5], y[:5], Threat("linf", 1))
    found = verify(model, rows, y, Threat.from_budgets({0: 0.25}))
    assert not found.undecided.any()
    assert ((model.predict(found.witness) != y) == found.refuted.numpy()).all()


@pytest.mark.parametrize("kind", ["xgboost", "logistic"])
def test_a_polars_frame_gets_the_answers_of_a_pandas_frame(kind):
    x, y = downcast()
    x["home"] = np.where(y ^ (x.children > 3), "own", "rent")
    threat = Threat.from_budgets({"age": 1.5, "home": {"one_of": ["own", "rent"]}})
    step = make_column_transformer((OneHotEncoder(), ["home"]), remainder=StandardScaler())
    rows = pl.from_pandas(x)
    model = make_pipeline(step, MODELS[kind]()).fit(rows, y)
    found = verify(model, rows, pl.Series(y), threat)
    assert isinstance(found.witness, pl.DataFrame)
    assert not found.undecided.any()
    assert found.proved.tolist() == verify(model, x, y, threat).proved.tolist()
    assert ((model.predict(found.witness) != y) == found.refuted.numpy()).all()
    radii = robust_radii(model, rows, y, threat)
    assert radii.witness["pay"].is_null().to_list() == radii.upper.isinf().tolist()


def test_an_empty_category_column_works_or_is_named():
    x, y = downcast()
    x["home"] = np.where(y, "own", "rent")
    step = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["home"]))
    model = make_pipeline(step, LogisticRegression()).fit(x, y)
    threat = Threat.from_budgets({"home": {"one_of": ["own", "rent"]}})
    with pytest.raises(ValueError, match="column 'home' is empty"):
        verify(model, x.assign(home=np.nan), y, threat)
    found = verify(model, x.assign(home=None), y, threat)
    assert found.proved.equal(found.correct)


def test_lightgbm_refuses_columns_in_another_order():
    x, y = downcast()
    x = x.rename(columns={"pay": "net pay"})
    with pytest.raises(ValueError, match="'net pay' stands at position 0"):
        verify(MODELS["lightgbm"]().fit(x, y), x[["net pay", "age", "children"]], y, AGE)


@pytest.mark.filterwarnings("ignore:.*Returning raw scores")
@pytest.mark.parametrize("classes", [2, 3])
def test_raw_scores_from_a_custom_objective_are_refused(classes):
    x, y = whole_numbers(0, classes)

    def squares(labels, raw):
        wanted = 2 * labels - 1 if raw.ndim == 1 else np.eye(classes)[labels.astype(int)]
        return raw - wanted, np.ones_like(raw)

    model = MODELS["lightgbm"](objective=squares).fit(x, y)
    with pytest.raises(ValueError, match="custom objective"):
        verify(model, x, y, Threat("linf", 0.1))


def test_integers_that_lightgbm_rounds_get_no_proof():
    x = 2**25 + np.arange(80)[:, None]
    model = MODELS["lightgbm"]().fit(x.astype(float), np.arange(80) > 41)
    with pytest.warns(NoProofWarning, match="rounds an array of integers"):
        assert not verify(model, x, model.predict(x), Threat("linf", 1)).proved.any()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_linear_model_with_four_classes_has_its_closed_form(dtype):
    x, y = make_classification(1000, 6, n_informative=4, n_classes=4, random_state=0)
    x = x.astype(dtype)
    model, x, y = LogisticRegression().fit(x[:500], y[:500]), x[500:], y[500:]
    scores = model.decision_function(x)
    falls = 0.5 * np.abs(model.coef_[y, None] - model.coef_).sum(axis=2)
    leads = scores[range(500), y, None] - scores - falls
    least = np.where(np.eye(4, dtype=bool)[y], np.inf, leads).min(axis=1)
    found = verify(model, x, y, Threat("linf", 0.5))
    assert (found.proved.sum(), found.undecided.sum()) == (131, 0)
    assert found.proved.tolist() == (least > 0).tolist()
    correct = found.correct.numpy()
    np.testing.assert_allclose(found.margin[correct], least[correct], atol=1e-4)


def test_a_linear_svc_is_exact():
    x, y = whole_numbers(0)
    model = SVC(kernel="linear").fit(x, y)
    found = robust_radii(model, x, model.predict(x), Threat("l2", 99))
    assert found.exact.all()
    expected = np.abs(model.decision_function(x)) / np.linalg.norm(model.coef_)
    np.testing.assert_allclose(found.lower, expected, atol=1e-8)


@pytest.mark.parametrize("kind", MODELS)
def test_margins_bound_the_models_own_scores_and_methods_are_recorded(kind):
    x, y = whole_numbers(3, 3)
    model = MODELS[kind]().fit(x, y)
    x, y = x[:40], model.predict(x[:40])
    scores = {
        "xgboost": lambda rows: model.predict(rows, output_margin=True),
        "lightgbm": lambda rows: model.predict(rows, raw_score=True),
        "logistic": lambda rows: model.decision_function(rows),
        "perceptron": lambda rows: np.log(model.predict_proba(rows)),
    }.get(kind, model.predict_proba)
    moves = itertools.product((-0.6, -0.25, 0, 0.6), repeat=3)
    at_moves = np.array([scores(x + move) for move in moves])
    leads = at_moves[:, range(40), y, None] - at_moves
    least = np.where(np.eye(3, dtype=bool)[y], np.inf, leads).min(axis=(0, 2))
    found = verify(model, x, y, Threat("linf", 0.6))
    proved, margin = found.proved.numpy(), found.margin.numpy()
    assert not (margin > least + 1e-9).any()
    assert (margin[proved] >= 0).all()
    assert margin[proved].max() > least[proved].max() / 2
    assert set(found.methods[proved]) == {found.method}
    assert (found.seconds[proved] > 0).all()


def assert_caught(model, x, y, threat, cause):
    with pytest.warns(NoProofWarning, match=cause):
        found = verify(model, x, y, threat)
    assert (found.proved.any(), found.method) == (False, "none")
    assert "our copy" in found.obstacle
    assert ((model.predict(found.witness) != y) == found.refuted.numpy()).all()
    with pytest.raises(CopyMismatchError, match=cause):
        certify_network(model, (x, y), threat, allow_duplicates=True)


def test_the_check_catches_a_threshold_that_is_shifted_by_a_hair(monkeypatch):
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = (x.sum(1) > 0).astype(int)
    model = MODELS["forest"]().fit(x[:100], y[:100])
    question = model, x[100:], y[100:], Threat("linf", 0.1)
    assert verify(*question).proved.any()

    def shifted(forest):
        conversion = from_sklearn.convert_forest(forest)
        conversion.ensemble.nodes.threshold[0] += 1e-6
        return conversion

    monkeypatch.setitem(kinds._TREES, type(model), shifted)
    assert_caught(*question, "misread one of its settings")


def test_the_check_catches_a_reader_that_widens_types(monkeypatch):
    x, y = downcast(rows=400)
    model = make_pipeline(StandardScaler(), MODELS["xgboost"](n_estimators=20)).fit(x, y)
    decode = Columns.decode
    monkeypatch.setattr(Columns, "decode", lambda *given: decode(*given).astype(np.float64))
    with pytest.warns(NoProofWarning, match="rebuild rows of int16, float32, int8 as float64"):
        assert not verify(model, x, y, AGE).proved.any()
    with pytest.raises(CopyMismatchError, match="as float64"):
        certify_network(model, (x, y), AGE)


@pytest.mark.parametrize("kind", ["logistic", "perceptron"])
def test_the_check_catches_a_scale_that_changes_scores_and_no_label(kind, monkeypatch):
    x = np.random.default_rng(0).normal(size=(60, 2))
    y = (x.sum(1) + np.random.default_rng(1).normal(size=60) > 0).astype(int)
    model = make_pipeline(StandardScaler(), MODELS[kind]()).fit(x, y)
    scale = preprocessing._scale
    monkeypatch.setattr(
        preprocessing,
        "_scale",
        lambda *given: [replace(each, slope=each.slope * 0.9999) for each in scale(*given)],
    )
    assert_caught(model, x, y, Threat("linf", 0.1), "settings or steps")


def test_the_check_catches_a_wrong_activation(monkeypatch):
    x, y = whole_numbers(0)
    monkeypatch.setitem(mlp._ACTIVATIONS, "relu", mlp._ACTIVATIONS["identity"])
    assert_caught(MODELS["perceptron"]().fit(x, y), x[:20], y[:20], Threat("linf", 0.1), "misread")


def test_the_check_catches_a_predict_that_does_not_follow_the_scores(monkeypatch):
    x, y = whole_numbers(0)
    model = LogisticRegression().fit(x, y)

    def with_cut_off(self, rows):
        return (self.decision_function(rows) > 2).astype(int)

    monkeypatch.setattr(LinearClassifierMixin, "predict", with_cut_off)
    assert_caught(model, x, y, Threat("linf", 0.1), "does not answer with the highest score")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (GaussianNB(), "we have no method of proof for GaussianNB"),
        (make_pipeline(PolynomialFeatures(), LogisticRegression()), "its PolynomialFeatures"),
        (ENSEMBLES["xgboost"](booster="gblinear", max_depth=None), "booster='gblinear'"),
    ],
)
def test_no_proof_names_its_cause(model, cause):
    x, y = whole_numbers(0)
    with pytest.warns(NoProofWarning, match=cause):
        found = robust_radii(model.fit(x, y), x[:2], y[:2], Threat("linf", 0.1))
    assert cause in found.obstacle


@pytest.mark.parametrize("kind", ["logistic", "forest"])
def test_a_verifier_is_refused_where_none_runs(kind):
    x, y = whole_numbers(0)
    with pytest.raises(ValueError, match="method="):
        verify(MODELS[kind]().fit(x, y), x, y, Threat("linf", 0.1), method="branch")


def test_a_perceptron_runs_the_verifier_that_is_named():
    x, y = whole_numbers(0)
    model = MODELS["perceptron"]().fit(x, y)
    assert (
        verify(model, x[:9], y[:9], Threat("linf", 0.1), method="intervals").method == "intervals"
    )
