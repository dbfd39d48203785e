"""CatBoost against its own `predict` on every row that a threat allows."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoost, CatBoostRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_robust import EstimatorModule, NoProofWarning, Threat, robust_radii, verify
from lightning_robust.estimators.cut_off import with_threshold
from lightning_robust.estimators.files import load_model
from lightning_robust.estimators.inputs import model_inputs
from tests.estimators.oracles import catboost, check_verdicts, nearest_errors, whole_numbers

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.NoProofWarning")

CODED = ("job", "zone", "owner")
OPTIONS = {"job": ["a", "b", "c", "never seen"], "zone": [0, 1, 2, 3], "owner": ["yes", "no"]}


def people(classes=2, rows=400):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"job": rng.choice(list("abcde"), rows), "pay": rng.integers(0, 12, rows)})
    x["zone"] = rng.integers(0, 4, rows)
    x["debt"] = np.where(rng.random(rows) < 0.15, np.nan, rng.integers(0, 9, rows))
    x["owner"] = rng.choice(["yes", "no"], rows)
    score = (x.job < "c") * (x.pay - 5) + (x.zone % 2) * (x.owner == "yes") * 3 + x.pay / 2
    score += (
        3 * ((x.zone > 1) ^ (x.job > "b") ^ (x.pay > 7))
        + x.debt.fillna(9) / 3
        + rng.normal(size=rows)
    )
    return x, pd.qcut(score, classes, labels=list("uvw")[:classes]).to_numpy(str)


def with_categories(**more):
    # Below 200 trees, CatBoost would leave out its statistics of several columns.
    return catboost(cat_features=CODED, **{"iterations": 60, "max_ctr_complexity": 3} | more)


def assert_enumerated(model, x, y, switching):
    budgets = {name: {"one_of": OPTIONS[name]} for name in switching}
    threat = Threat.from_budgets(budgets | {"pay": 1, "debt": {"change": 1, "integer": True}})
    points = []
    for pay, debt, *chosen in itertools.product(*[(-1, 0, 1)] * 2, *map(OPTIONS.get, switching)):
        moved = x.assign(pay=x.pay + pay, debt=x.debt + debt)
        for name, value in zip(switching, chosen, strict=True):
            moved.loc[x[name].isin(OPTIONS[name]), name] = value
        points.append(moved)
    broken = (model.predict(pd.concat(points)).reshape(-1, len(x)) != y).any(axis=0)
    assert 0 < broken.mean() < 1
    found = verify(model, x, y, threat)
    assert found.refuted.tolist() == broken.tolist() == (~found.proved).tolist()
    assert (model.predict(found.witness).ravel() != y).tolist() == broken.tolist()


@pytest.fixture(scope="module")
def fitted():
    x, y = people()
    return with_categories(iterations=120, depth=4).fit(x, y), x[:60], y[:60]


def test_the_model_has_statistics_of_every_kind(fitted, tmp_path):
    fitted[0].save_model(tmp_path / "model.json", format="json")
    statistics = json.loads((tmp_path / "model.json").read_text())["features_info"]["ctrs"]
    kinds = {element["combination_element"] for each in statistics for element in each["elements"]}
    assert kinds == {"cat_feature_value", "cat_feature_exact_value", "float_feature"}


@pytest.mark.slow
@pytest.mark.parametrize("switching", [(), ("job",), ("zone", "owner"), CODED])
def test_categories_equal_enumeration(fitted, switching):
    assert_enumerated(*fitted, switching)


def test_a_frame_is_read_by_name(fitted):
    model, x, y = fitted
    assert_enumerated(model, x[["owner", "debt", "zone", "pay", "job"]].assign(id=1), y, ["job"])


@pytest.mark.parametrize(
    "more", [{"loss_function": "MultiClassOneVsAll"}, {"nan_mode": "Max", "one_hot_max_size": 4}]
)
def test_three_classes(more):
    x, y = people(3)
    assert_enumerated(with_categories(iterations=20, **more).fit(x, y), x[:40], y[:40], ["zone"])


@pytest.mark.slow
def test_categories_behind_steps_and_inside_a_vote(fitted):
    x, y = people()
    scale = make_column_transformer(
        (StandardScaler(), ["debt", "pay"]),
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    piped = make_pipeline(scale.set_output(transform="pandas"), with_categories(iterations=20))
    assert_enumerated(piped.fit(x, y), x[:30], y[:30], ["job"])
    assert model_inputs(piped).coded == (0, 2, 4)
    members = [("piped", FrozenEstimator(piped)), ("plain", FrozenEstimator(fitted[0]))]
    assert_enumerated(VotingClassifier(members, voting="soft").fit(x, y), x[:15], y[:15], ["job"])


def test_cut_offs_of_its_own_and_around_it(fitted):
    model, x, y = fitted
    assert_enumerated(with_threshold(model, 0.1), x, y, ["owner"])
    own = model.copy()
    own.set_probability_threshold(0.9)
    assert (own.predict(x) != model.predict(x)).any()
    assert_enumerated(own, x, y, ["owner"])
    assert_enumerated(with_threshold(own, 0.1), x, y, ["owner"])


@pytest.mark.parametrize("policy", ["SymmetricTree", "Lossguide"])
def test_radii_equal_brute_force(policy):
    x, y = whole_numbers(1)
    model = catboost(grow_policy=policy).fit(x, y)
    x = x[:10] + np.random.default_rng(0).uniform(-0.4, 0.4, (10, 3))
    exact = nearest_errors(model, x, y[:10], [*map(np.array, model.get_borders().values())], 9)
    found = robust_radii(model, x, y[:10], Threat("linf", 9))
    np.testing.assert_allclose(found.lower, exact, atol=1e-5)
    np.testing.assert_allclose(found.upper, exact, atol=1e-5)


def test_categories_stay_under_a_ball(fitted):
    model, x, y = fitted
    with pytest.warns(UserWarning, match="'zone' as categories"):
        found = verify(model, x, y, Threat("linf", 0.7))
    check_verdicts(found, model, x, y)
    assert not found.undecided.any()


def test_files_and_checkpoints(fitted, tmp_path):
    model, x, y = fitted
    model.save_model(tmp_path / "model.cbm")
    loaded = load_model(tmp_path / "model.cbm", allow_code_execution=False)
    inputs = model_inputs(loaded)
    assert (inputs.names, inputs.count, inputs.coded) == (list(x), 5, (0, 2, 4))
    assert_enumerated(loaded, x, y, ["job"])
    threat = Threat.from_budgets({"pay": 2})
    expected = verify(model, x, y, threat).proved.tolist()
    stored = EstimatorModule()
    stored.set_extra_state(EstimatorModule(model).get_extra_state())
    for other in (stored, CatBoost().load_model(tmp_path / "model.cbm")):
        assert verify(other, x, y, threat).proved.tolist() == expected

    counts = catboost(CatBoostRegressor, loss_function="Poisson").fit(x[["pay"]], x.zone)
    counts.save_model(tmp_path / "counts.cbm")
    assert load_model(tmp_path / "counts.cbm", False).predict([3]) == counts.predict([3])
    (tmp_path / "cut.cbm").write_bytes((tmp_path / "model.cbm").read_bytes()[:200])
    with pytest.raises(ValueError, match="cannot load"):
        load_model(tmp_path / "cut.cbm", False)


def test_what_stops_a_proof_is_named():
    x, y = people()
    model = with_categories(iterations=20, grow_policy="Depthwise").fit(x, y)
    with pytest.warns(NoProofWarning, match="grow_policy='SymmetricTree'"):
        verify(model, x[:2], y[:2], Threat.from_budgets({"pay": 1}))
    with pytest.raises(ValueError, match="not fitted"):
        verify(catboost(), x, y, Threat.from_budgets({"pay": 1}))


def test_a_model_without_its_unused_features_is_refused_by_name():
    x, y = whole_numbers(0)
    x[:, 0] = 1
    model = catboost().fit(x, y)
    model.drop_unused_features()
    with pytest.warns(NoProofWarning, match="drop_unused_features"):
        assert not verify(model, x[:3], y[:3], Threat("linf", 1)).proved.any()


def test_classes_without_scores_and_cut_offs_at_the_ends_are_refused_by_name():
    x, y = whole_numbers(0, 3)
    model = catboost(classes_count=5, loss_function="MultiClass").fit(x, 2 * y)
    with pytest.warns(NoProofWarning, match="classes that its training rows lacked"):
        assert not verify(model, x[:3], 2 * y[:3], Threat("linf", 1)).proved.any()
    model = catboost().fit(x, y.clip(max=1))
    model.set_probability_threshold(1.0)
    with pytest.warns(NoProofWarning, match="threshold is 1.0"):
        assert not verify(model, x[:3], np.zeros(3, int), Threat("linf", 1)).proved.any()


def test_a_reordered_frame_that_lacks_an_unused_column_is_not_read_by_position():
    x, y = whole_numbers(1)
    frame = pd.DataFrame(x, columns=list("abc"))
    model = catboost().fit(frame.assign(unused=1), y)
    rows = frame[list("cba")].assign(other=1)[:3]
    with pytest.warns(NoProofWarning, match="all the 4 columns"):
        assert not verify(model, rows, y[:3], Threat("linf", 1)).proved.any()


def test_its_json_is_not_taken_for_xgboosts(fitted, tmp_path):
    fitted[0].save_model(tmp_path / "model.json", format="json")
    with pytest.raises(ValueError, match="CatBoost's JSON"):
        load_model(tmp_path / "model.json", False)
