"""Corners of XGBoost's format, and of how it reads rows."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from xgboost import XGBRegressor

from lightning_robust import NoProofWarning, OutputRange, Threat, verify
from lightning_robust.estimators.files import load_model
from tests.estimators.oracles import ENSEMBLES, nearest_errors, thresholds, whole_numbers

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.NoProofWarning")

X, Y = whole_numbers(1)


@pytest.mark.parametrize("release", [[3, 3, 0], [3, 4, 0]])
def test_quantiles_get_no_proof_from_a_release_that_sorts_them(release, monkeypatch):
    options = {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}
    model = XGBRegressor(n_estimators=2, n_jobs=1, **options).fit(X, X[:, 0])
    saved = json.loads(model.get_booster().save_raw("json")) | {"version": release}
    monkeypatch.setattr(xgboost.Booster, "save_raw", lambda *_: json.dumps(saved).encode())
    question = model, X[:2], OutputRange(-9, 9), Threat("linf", 0.1)
    if release < [3, 4]:
        assert verify(*question).proved.all()
        return
    with pytest.warns(NoProofWarning, match="sorts its quantiles"):
        assert not verify(*question).proved.any()


def test_a_tiny_base_score():
    model = ENSEMBLES["xgboost"](base_score=1e-7, max_delta_step=9, min_child_weight=0).fit(X, Y)
    broken = nearest_errors(model, X[:20], Y[:20], thresholds(model), 1) < np.inf
    assert 0 < broken.mean() < 1
    assert verify(model, X[:20], Y[:20], Threat("linf", 1)).proved.tolist() == (~broken).tolist()


@pytest.mark.skipif(not hasattr(xgboost.Booster, "get_categories"), reason="it does not recode")
def test_a_marker_that_means_another_category_than_in_the_fit():
    x = pd.DataFrame({"kind": pd.Categorical(list("abcd") * 20)})
    y = (x.kind == "b").to_numpy(int)
    model = ENSEMBLES["xgboost"](enable_categorical=True, missing=0).fit(x, y)
    threat = Threat.from_budgets({"kind": {"one_of": ["c", "d"]}})
    assert verify(model, x[:4], y[:4], threat).proved.all()
    reordered = x[:4].assign(kind=x.kind[:4].cat.reorder_categories(list("bacd")))
    assert model.predict(reordered)[1] != model.predict(x)[1]
    with pytest.warns(NoProofWarning, match="missing=0 stands for another category"):
        assert not verify(model, reordered, y[:4], threat).proved.any()


@pytest.mark.parametrize(("option", "like"), [(-0.5, 3), (1 - 1e-9, 1)])
def test_a_fraction_is_not_the_category_below_it(option, like):
    x = np.arange(80.0)[:, None] % 4
    y = x[:, 0] == 0
    model = ENSEMBLES["xgboost"](enable_categorical=True, feature_types=["c"], max_cat_to_onehot=9)
    model.fit(x, y)
    assert model.predict([[0], [option], [like]]).tolist() == [1, 0, 0]
    with pytest.warns(NoProofWarning, match="fractions as categories"):
        found = verify(model, x[:1], y[:1], Threat.from_budgets({0: {"one_of": [0, option]}}))
    assert not found.proved.any()


def test_a_regressors_file_stops_at_its_best_round(tmp_path):
    model = XGBRegressor(early_stopping_rounds=3, n_jobs=1)
    model.fit(X, Y, eval_set=[whole_numbers(2)], verbose=False).save_model(tmp_path / "model.ubj")
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    loaded = load_model(tmp_path / "model.ubj", allow_code_execution=False)
    assert np.array_equal(loaded.predict(X), model.predict(X))
