"""Pipelines on a table with text and gaps, under budgets, against a list of the valid rows."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler

from lightning_robust import Threat, robust_radii, verify
from tests.estimators.oracles import ENSEMBLES

THREAT = Threat.from_budgets(
    {
        "age": {"change": 2, "integer": True, "min": 18},
        "debts": {"up": 1, "integer": True},
        "housing": {"one_of": ["rent", "own"]},
    }
)
EXACT = ENSEMBLES | {"logistic": LogisticRegression}
BRACKETED = {
    "k-NN": lambda: KNeighborsClassifier(3),
    "MLP": lambda: MLPClassifier([6], solver="lbfgs", max_iter=40, random_state=0),
}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def loans(rows=200):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"age": rng.integers(18, 40, rows), "debts": rng.integers(0, 6, rows)})
    x["housing"] = rng.choice(["rent", "own", "free"], rows)
    x["income"] = np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows))
    score = x.age / 8 - x.debts / 2 + (x.housing == "own") + x.income.fillna(0) / 2
    return x, (score + rng.normal(0, 0.3, rows) > 2.6).to_numpy().astype(int)


def pipeline(final, scaler=StandardScaler, encoder=OneHotEncoder):
    numbers = make_pipeline(SimpleImputer(), scaler()), ["age", "debts", "income"]
    return make_pipeline(make_column_transformer(numbers, (encoder(), ["housing"])), final)


def valid_rows(x):
    for age, debts, swap in itertools.product(range(-2, 3), (0, 1), (False, True)):
        housing = x.housing.astype(str).replace({"rent": "own", "own": "rent"} if swap else {})
        yield x.assign(
            age=(x.age + age).clip(18),
            debts=x.debts + debts,
            housing=housing.astype(x.housing.dtype),
        )


def checked(model, x, y):
    """The verdicts, once their witnesses are found among the valid rows, and the true ones."""
    found, rows = verify(model, x, y, THREAT), list(valid_rows(x))
    broken = np.any([model.predict(each) != y for each in rows], axis=0)
    assert found.witness.dtypes.equals(x.dtypes)
    assert np.any([((found.witness == each) | x.isna()).all(axis=1) for each in rows], 0).all()
    assert ((model.predict(found.witness) != y) == found.refuted.numpy()).all()
    assert not (found.proved.numpy() & broken).any()
    assert 0 < broken.mean() < 1
    return found, broken


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize("steps", [(), (MinMaxScaler, OrdinalEncoder)], ids=["one-hot", "ordinal"])
def test_trees_and_linear_models_are_exact(kind, steps):
    x, y = loans()
    found, broken = checked(pipeline(EXACT[kind](), *steps).fit(x, y), x[:50], y[:50])
    assert (found.proved.tolist(), found.refuted.tolist()) == ((~broken).tolist(), broken.tolist())


@pytest.mark.parametrize("kind", BRACKETED)
def test_neighbours_and_perceptrons_are_bracketed(kind):
    x, y = loans()
    found, _ = checked(pipeline(BRACKETED[kind]()).fit(x, y), x[:40], y[:40])
    assert found.upper - found.lower <= 0.15


@pytest.mark.parametrize(
    "make",
    [
        lambda: HistGradientBoostingClassifier(max_iter=9, categorical_features="from_dtype"),
        lambda: ENSEMBLES["xgboost"](enable_categorical=True, max_cat_to_onehot=1),
        lambda: ENSEMBLES["lightgbm"](min_data_per_group=3, cat_smooth=1),
    ],
    ids=["sklearn", "xgboost", "lightgbm"],
)
def test_native_categories(make):
    x, y = loans()
    x = x.astype({"housing": "category"})
    found, broken = checked(make().fit(x, y), x[:50], y[:50])
    assert found.proved.tolist() == (~broken).tolist()


@pytest.mark.slow
def test_any_other_model_is_attacked_and_says_that_nothing_is_proved():
    x, y = loans()
    y = np.array(["bad", "good"])[y]
    found, broken = checked(pipeline(GaussianNB()).fit(x, y), x[:40], y[:40])
    assert (found.lower, found.refuted.tolist()) == (0, broken.tolist())
    assert "attack only" in str(found)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", np.inf)])
def test_a_scaled_linear_model_has_the_closed_form_in_raw_units(norm, dual):
    x = np.random.default_rng(0).normal(size=(90, 4)) * [1, 10, 100, 0.1]
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, np.arange(90) % 3)
    y, scores, slopes = (
        model.predict(x),
        model.decision_function(x),
        model[1].coef_ / model[0].scale_,
    )
    lengths = np.linalg.norm(slopes[y, None] - slopes, dual, axis=2)
    gaps = (scores.max(1, keepdims=True) - scores) / np.where(lengths > 0, lengths, np.nan)
    found = robust_radii(model, x, y, Threat(norm, 100))
    assert found.exact.all()
    np.testing.assert_allclose(found.lower, np.nanmin(gaps, axis=1), rtol=1e-6)


def test_a_share_of_the_rows_own_value():
    x = pd.DataFrame({"amount": [50.0, 90.0, 95.0, 105.0, 112.0, 150.0]})
    y = (x.amount > 100).to_numpy()
    model = ENSEMBLES["tree"]().fit(x, y)
    found = verify(model, x, y, Threat.from_budgets({"amount": "10%"}))
    assert found.proved.tolist() == [True, True, False, False, True, True]


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        ({"agee": 1}, "agee"),
        ({"housing": 1}, "housing"),
        ({"housing": {"one_of": ["rent", "castle"]}}, "castle"),
        ({"age": -1}, "age"),
    ],
)
def test_a_budget_that_makes_no_sense_is_named(budgets, message):
    x, y = loans()
    with pytest.raises(ValueError, match=message):
        verify(pipeline(LogisticRegression()).fit(x, y), x, y, Threat.from_budgets(budgets))
