import itertools
import json
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
import torch
import xgboost
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from lightning_robust import (
    EstimatorModule,
    RobustBoostingClassifier,
    Threat,
    TrackedRun,
    audit,
    certify_network,
    load_run,
    mlflow_logger,
    verify,
)
from lightning_robust.threat.whole_numbers import with_fractions_elsewhere
from lightning_robust.trees.boosting import parallel, training
from lightning_robust.trees.boosting.bins import Regions, choose_cuts, to_bins
from lightning_robust.trees.boosting.splits import Members, Sample, Scoring, find_candidates

FIXTURE = Path(__file__).parents[1] / "fixtures" / "robust_boosting_v1.skops"
BALL = Threat("linf", 0.2)
BUDGETS = Threat.from_budgets(
    {
        "amount": "15%",
        "age": {"change": 2, "integer": True, "min": 18},
        "debt": {"down": 0.3},
        "job": {"one_of": ["cook", "clerk"]},
        "owner": {"one_of": [False, True]},
    }
)
JOBS = ["cook", "clerk", "pilot", "nurse", "smith"]


def booster(threat=BALL, **settings):
    return RobustBoostingClassifier(threat, **{"random_state": 0, "n_estimators": 30} | settings)


def loans(count, seed, classes=2):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "amount": rng.lognormal(size=count).astype(np.float32),
            "age": rng.integers(18, 70, count),
            "debt": np.where(rng.random(count) < 0.2, np.nan, rng.normal(size=count)),
            "job": rng.choice(JOBS, count),
            "owner": rng.random(count) < 0.5,
            "town": pd.Categorical(rng.choice([30, 10, 20], count), [30, 10, 20]),
        }
    )
    risk = np.log(x.amount) + (x.age < 35) + x.debt.fillna(2.5) + 0.3 * x.owner + (x.town == 10)
    risk += x.job.map(dict(zip(JOBS, [0, 1, -2, 2, 0], strict=True)))
    return x, np.array(["fair", "bad", "awful"])[np.digitize(risk, [1.5, 3][: classes - 1])]


def brittle(count, seed):
    """Column 0 gives the label away by a tiny gap. Column 1 is robust, but right on 85% only."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=count)
    x = np.column_stack([0.1 * y, np.where(rng.random(count) < 0.85, y, 1 - y)])
    return x + rng.uniform(0, 0.02, x.shape), y


@pytest.fixture(scope="module", params=[2, 3])
def loan_model(request):
    return booster(BUDGETS, robustness=0.7).fit(*loans(600, 0, request.param))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_is_a_scikit_learn_classifier():
    check_estimator(booster(Threat("linf", 0.05), n_estimators=8))


@pytest.mark.parametrize("spared", [0, 0.2])
def test_each_split_is_the_best_against_an_attacker_who_tries_both_orders(spared):
    rng = np.random.default_rng(0)
    x = np.where(rng.random((60, 70)) < 0.1, np.nan, rng.integers(8, size=(60, 70)))
    low = x - rng.integers(2, size=x.shape)
    high = x + rng.integers(2, size=x.shape)
    positive = rng.random(60) < 0.5
    weights = rng.random(60, np.float32)
    cuts = choose_cuts(low, high, positive.astype(int), np.full(70, 6))
    regions = Regions.of(to_bins(low, high, cuts), cuts, rng)
    rows = np.arange(60, dtype=np.uint32)
    members = Members(np.array([0, 60]), rows, np.ones(60, np.float32))
    sample = Sample(rows, positive.view(np.uint8), weights)
    scoring = Scoring(np.float32(1), np.float32(spared))
    found = find_candidates(regions, sample, members, np.array([60]), 20, scoring)

    def leaf(shares):
        lead = (weights * shares * (2 * positive - 1)).sum()
        value = lead / ((weights * shares).sum() + 1)
        return value, value * lead

    for at, column in enumerate(np.roll(regions.order, -60)[:20]):
        best = 0
        for cut, missing_right, rising in itertools.product(cuts[column], [0, 1], [0, 1]):
            worse = np.where(positive == rising, low[:, column], high[:, column])
            better = np.where(positive == rising, high[:, column], low[:, column])
            right = (1 - spared) * (worse >= cut) + spared * (better >= cut)
            right[np.isnan(worse)] = missing_right
            if (leaf(right)[0] > leaf(1 - right)[0]) == rising:
                best = max(best, leaf(right)[1] + leaf(1 - right)[1] - leaf(1)[1])
        assert found.gain[0, :, at].max() == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_margin_and_verify_agree_with_trying_every_point(classes):
    rng = np.random.default_rng(classes)
    x = rng.integers(12, size=(500, 3)).astype(float)
    y = np.digitize(x[:, 0] + x[:, 1] - x[:, 2] + rng.normal(size=500), [5, 11][: classes - 1])
    x[rng.random(x.shape) < 0.1] = np.nan
    threat = Threat.from_budgets({at: {"change": 1, "integer": True} for at in range(3)})
    model = booster(threat, robustness=0.8, early_stopping=False).fit(x, y)
    leads = []
    for step in itertools.product([-1, 0, 1], repeat=3):
        scores = np.log(model.predict_proba(x + step))
        own = y[:, None] == np.arange(classes)
        leads.append(scores[own] - np.where(own, -np.inf, scores).max(axis=1))
    least = np.min(leads, axis=0)
    margins = model.proved_margin(x, y)
    assert (margins <= least + 1e-9).all()
    assert 0.3 < (margins > 0).mean() < 0.9
    verdicts = verify(model, x, y, threat)
    assert not verdicts.undecided.any()
    assert (verdicts.proved.numpy() == (least > 0))[least != 0].all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [bool, int, float, "category"])
def test_a_group_of_dummies_is_trained_and_claimed_as_trying_each_category_allows(kind):
    rng = np.random.default_rng(0)
    job = rng.integers(3, size=400)
    size = rng.normal(size=400)
    y = size + np.array([0, 0.5, 3])[job] > 1

    def table(jobs):
        dummies = {f"job_{name}": jobs == at for at, name in enumerate("abc")}
        return pd.DataFrame(dummies).astype(kind).assign(size=size)

    threat = Threat.from_budgets({"job": {"one_hot": ["job_a", "job_b"], "drop_first": False}})
    model = booster(threat, robustness=0.5).fit(table(job), y)
    right = [model.predict(table(np.where(job < 2, other, job))) == y for other in (0, 1)]
    astute = right[0] & right[1]
    claimed = model.proved_margin(table(job), y) > 0
    assert astute[claimed].all()
    assert claimed.mean() > 0.85
    assert (verify(model, table(job), y, threat).proved.numpy() == astute).all()


def test_a_fault_in_a_group_of_dummies_names_the_users_own_row():
    x = pd.DataFrame({"a": np.arange(99) % 2, "b": 1 - np.arange(99) % 2}, range(500, 599))
    x.loc[577] = 1
    with pytest.raises(ValueError, match="row 577 has a 1 in several"):
        booster(Threat.from_budgets({"group": {"one_hot": ["a", "b"]}})).fit(x, np.arange(99) % 2)


def test_columns_of_an_integer_type_move_by_whole_steps():
    y = np.arange(100) % 2
    x = pd.DataFrame({"count": 3 * y})
    threat = Threat.from_budgets({"count": 1.9})
    model = booster(threat).fit(x, y)
    assert (model.proved_margin(x, y) > 0).all()
    assert verify(model, x, y, threat).lower == 1
    assert (model.proved_margin(x.astype(float), y) < 0).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_polishing_raises_the_margins_of_many_trees_that_move_together(classes, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.random((1500, 6))
    y = np.digitize(x[:, :4].sum(axis=1), [1.8, 2.3][: classes - 1])
    settings = {"n_estimators": 150, "max_depth": 3, "early_stopping": False}
    model = booster(Threat("linf", 0.03), **settings)
    polished = (model.fit(x, y).proved_margin(x, y) > 0).mean()
    monkeypatch.setattr(training, "polished", lambda forest, *_: forest)
    assert polished > (model.fit(x, y).proved_margin(x, y) > 0).mean() > 0.5


@pytest.mark.slow
def test_the_margin_never_claims_a_row_that_verify_refutes(loan_model):
    x, y = loans(300, 1, len(loan_model.classes_))
    x.loc[:20, "job"] = "unheard of"
    claimed = loan_model.proved_margin(x, y) > 0
    verdicts = verify(loan_model, x, y, BUDGETS)
    assert not verdicts.undecided.any()
    assert verdicts.proved[claimed].all()
    assert 0.5 < claimed.mean() <= verdicts.lower < loan_model.score(x, y) - 0.05


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_regions_that_end_on_a_threshold_are_claimed_only_if_they_are_proved(kind):
    model = booster(Threat("linf", 0.1)).fit([[0.1], [0.7]], [0, 1])
    [cut] = model._forest.cuts[0, :1]
    steps = np.arange(-40, 41) * 2.0**-28
    x = np.concatenate([cut - 0.1 + steps, cut + 0.1 + steps]).astype(kind)[:, None]
    y = np.repeat([0, 1], len(steps))
    claimed = model.proved_margin(x, y) > 0
    assert 0.2 < claimed.mean() < 0.8
    assert verify(model, x, y, model.threat).proved[claimed].all()


def test_one_setting_trades_accuracy_for_astuteness():
    x, y = brittle(1000, 1)
    plain = booster(robustness=0).fit(*brittle(400, 0))
    robust = booster().fit(*brittle(400, 0))
    assert plain.score(x, y) == 1
    assert verify(plain, x, y, BALL).upper == 0
    best = (x[:, 1].round() == y).mean()
    assert verify(robust, x, y, BALL).lower == pytest.approx(best, abs=0.01)


def test_well_separated_classes_are_all_proved():
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 2
    x = (rng.random(3000) + 1.45 * y)[:, None]
    model = booster().fit(x, y)
    assert (model.proved_margin(x, y) > 0).all()


def test_only_the_attacked_class_needs_room():
    rng = np.random.default_rng(0)
    y = np.array(["honest", "fraud"])[np.arange(400) % 2]
    x = (rng.uniform(0, 0.05, 400) + 0.3 * (y == "fraud"))[:, None]
    model = booster(attacked_classes=["fraud"]).fit(x, y)
    assert model.score(x, y) == 1
    assert verify(model, x[1::2], y[1::2], BALL).lower == 1
    # An honest row can be made to look like fraud, so it has no proof.
    assert (model.proved_margin(x, y) > 0).tolist() == (y == "fraud").tolist()
    assert verify(model, x[::2], y[::2], BALL).upper == 0
    with pytest.warns(UserWarning, match="constant classifier"):
        booster().fit(x, y)


@pytest.mark.filterwarnings("ignore:No trees beat")
@pytest.mark.parametrize("seed", range(3))
def test_noise_and_identifiers_do_not_lose_to_the_constant(seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(3300, 5))).assign(name=rng.integers(400, size=3300))
    x = x.astype({"name": str}).rename(columns=str)
    y = rng.random(3300) < 0.35
    model = booster(Threat("linf", 0.02), n_estimators=1000).fit(x[:300], y[:300])
    assert len(model.validation_score_) < 100
    assert (model.proved_margin(x[300:], y[300:]) > 0).mean() > (~y[300:]).mean() - 0.02


def test_a_rare_class_is_learnt():
    rng = np.random.default_rng(0)
    y = np.arange(6000) % 200 == 0
    x = rng.random((6000, 4)) + 1.5 * y[:, None] * [1, 0, 0, 0]
    assert (booster(n_estimators=200).fit(x, y).proved_margin(x, y) > 0).all()


def test_weights_decide_contested_rows_and_only_their_proportions_matter():
    x = np.repeat([[0.0], [1.0], [2.0]], 100, axis=0)
    y = np.repeat(["a", "b", "a", "b"], [100, 30, 70, 100])
    weights = np.where(y == "b", 5.0, 1.0)
    assert booster().fit(x, y).predict([[1]]) == ["a"]
    by_class = booster(class_weight={"b": 5}).fit(x, y)
    assert by_class.predict([[1]]) == ["b"]
    by_row = booster().fit(x, y, weights / 1024)
    assert (by_row.decision_function(x) == by_class.decision_function(x)).all()
    balanced = booster(class_weight="balanced").fit(x[:210], y[:210])
    assert balanced.predict([[1]]) == ["b"]


def test_the_users_own_held_back_rows_choose_the_rounds():
    x, y = brittle(400, 0)
    x_val, y_val = brittle(100, 1)
    model = booster().fit(x, y, X_val=x_val, y_val=y_val)
    proved = (model.proved_margin(x_val, y_val) > 0).mean()
    assert model.validation_score_[model.n_estimators_] == pytest.approx(proved)
    with pytest.warns(UserWarning, match="constant classifier"):
        assert booster().fit(x, y, X_val=x_val, y_val=1 - y_val).n_estimators_ == 0


@pytest.mark.parametrize("settings", [{}, {"early_stopping": False}])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_trees_do_not_depend_on_the_number_of_cores(classes, settings, monkeypatch):
    x, y = loans(200, 0, classes)
    monkeypatch.setattr(parallel, "_LEAST_WORK", 1)
    before = torch.get_num_threads()
    scores = []
    try:
        for cores in (1, 3):
            torch.set_num_threads(cores)
            model = booster(BUDGETS, n_estimators=4, **settings).fit(x, y)
            scores.append(model.decision_function(x))
    finally:
        torch.set_num_threads(before)
    assert len(np.unique(scores[0])) > 5
    assert (scores[0] == scores[1]).all()


@pytest.mark.slow
def test_every_container_gives_the_same_model(loan_model):
    x, y = loans(600, 0, len(loan_model.classes_))
    expected = loan_model.decision_function(x)
    reordered = x.astype({"job": pd.CategoricalDtype(JOBS[::-1]), "debt": "Float64"})
    assert (clone(loan_model).fit(reordered, y).decision_function(x) == expected).all()
    assert (loan_model.decision_function(x.to_numpy()) == expected).all()
    frame = pl.from_pandas(x.astype({"town": str})).cast({"town": pl.Categorical})
    model = clone(loan_model).fit(frame, pl.Series(y))
    assert (model.decision_function(frame) == expected).all()
    assert (model.proved_margin(frame, y) == loan_model.proved_margin(x, y)).all()


def test_xgboost_gives_the_same_scores_at_thresholds_gaps_and_categories(loan_model):
    pytest.importorskip("xgboost", "3.1")
    x = loans(3000, 2)[0].astype({"job": "category", "amount": float, "age": float})
    rng = np.random.default_rng(0)
    for at in range(3):
        cuts = loan_model._forest.cuts[at]
        cuts = rng.choice(cuts[np.isfinite(cuts)], len(x))
        x.iloc[:, at] = cuts + np.spacing(cuts) * rng.choice([-1, -0.51, -0.5, -0.49, 0, 1], len(x))
    for name in ("amount", "age", "debt", "job", "town"):
        x.loc[rng.random(len(x)) < 0.1, name] = np.nan
    loan_model.to_xgboost().save_model("model.json")
    exported = xgboost.XGBClassifier()
    exported.load_model("model.json")
    labels = np.array(json.loads(exported.get_booster().attr("classes")))
    assert (exported.predict(x, output_margin=True) == loan_model.decision_function(x)).all()
    assert (labels[exported.predict(x)] == loan_model.predict(x)).all()
    assert np.allclose(exported.predict_proba(x), loan_model.predict_proba(x), atol=1e-6)


def test_xgboost_agrees_on_gaps_that_say_it_all_and_on_text_beyond_ascii():
    pytest.importorskip("xgboost", "3.1")
    y = np.arange(240) % 3
    towns = pd.Categorical(np.where(y == 1, None, np.tile(["Köln", "Ulm", "Åre", "東京"], 60)))
    x = pd.DataFrame({"size": np.where(y == 2, np.nan, 1.0), "town": towns})
    model = booster().fit(x, y)
    assert model.score(x, y) == 1
    assert (model.to_xgboost().predict(x) == y).all()
    y = x.town.isin(["Åre", "Ulm"])
    assert (booster().fit(x, y).to_xgboost().predict(x) == y).all()


def test_xgboost_agrees_on_sparse_rows():
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(300, 4)) * (rng.random((300, 4)) < 0.4)
    x = sparse.csr_matrix(dense)
    model = booster(Threat("linf", 0.01)).fit(x, dense.sum(axis=1) > 0.3)
    assert model.n_estimators_ > 5
    exported = model.to_xgboost()
    assert (exported.predict(x, output_margin=True) == model.decision_function(dense)).all()


@pytest.mark.filterwarnings("ignore:No trees beat")
@pytest.mark.parametrize("y", [[0, 1], [1, 1], [0, 1, 2], [0, 1, 1]])
def test_a_constant_model_is_verified_and_exported_with_its_ties(y):
    x = np.zeros((len(y), 1))
    model = booster().fit(x, y)
    assert (model.classes_[model.to_xgboost().predict(x)] == model.predict(x)).all()
    assert verify(model, x, y, BALL).lower == pytest.approx(model.score(x, y))


def test_it_is_proved_behind_a_scaler():
    x, y = brittle(200, 0)
    model = make_pipeline(StandardScaler(), booster(Threat("linf", 0.5), robustness=1)).fit(x, y)
    verdicts = verify(model, x, y, Threat("linf", 0.01))
    assert 0.8 < verdicts.lower == verdicts.upper


def test_a_file_gives_the_same_model_back(loan_model):
    x, y = loans(100, 1, len(loan_model.classes_))
    loan_model.save("model.skops")
    loaded = RobustBoostingClassifier.load("model.skops")
    assert loaded.get_params() == loan_model.get_params()
    assert (loaded.proved_margin(x, y) == loan_model.proved_margin(x, y)).all()
    assert (loaded.predict(x) == loan_model.predict(x)).all()


def test_format_1_answers_as_it_did():
    stored = json.loads(FIXTURE.with_suffix(".json").read_bytes())
    model = RobustBoostingClassifier.load(FIXTURE)
    x = pd.DataFrame(stored["rows"])
    assert model.threat == with_fractions_elsewhere(BUDGETS)
    assert model.decision_function(x).tolist() == stored["scores"]
    assert model.predict(x).tolist() == stored["labels"]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("left", 0, "do not form trees"),
        ("left", 10**6, "outside itself"),
        ("column", 6, "outside itself"),
        ("cut", 254, "outside itself"),
        ("classes", 3, "outside itself"),
        ("starts", 1, "differ in length"),
        ("cuts", np.nan, "out of order"),
        ("value", 0.1, "no fit gives"),
        ("format_version", 2, "Upgrade"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(field, value, cause, monkeypatch):
    model = RobustBoostingClassifier.load(FIXTURE)
    state = model.__getstate__()
    if field in state:
        state[field] = value
    else:
        state["_forest"][field][0] = value
    monkeypatch.setattr(RobustBoostingClassifier, "__getstate__", lambda self: state)
    skops.io.dump(model, "damaged.skops")
    with pytest.raises(ValueError, match=cause):
        RobustBoostingClassifier.load("damaged.skops")


@pytest.mark.slow
def test_a_module_prunes_certifies_and_logs_it():
    x, y = loans(400, 0)
    module = EstimatorModule(booster(BUDGETS), prune=BUDGETS).fit(x, y)
    assert module.pruning.dropped > 0
    x_new, y_new = loans(400, 1)
    risk = 1 - verify(module, x_new, y_new, BUDGETS).lower
    assert risk < certify_network(module, (x_new, y_new), BUDGETS).bound < risk + 0.05 < 0.45

    logger = mlflow_logger("boosting")
    with TrackedRun(logger):
        module.log_fit(logger)
    expected = module.predict(x_new).tolist()
    assert load_run(logger.run_id).predict(x_new).tolist() == expected
    [folder] = {path.parent for path in Path().rglob("MLmodel")}
    assert np.ravel(mlflow.pyfunc.load_model(folder).predict(x_new)).tolist() == expected


@pytest.mark.slow
def test_the_audit_reads_its_file():
    x, y = loans(150, 1, 3)
    x.assign(risk=y).to_csv("rows.csv", index=False)
    audit("rows.csv", label="risk", model=FIXTURE, threat=BUDGETS).save("report")
    audited = json.loads(Path("report/report.json").read_bytes())["models"]["model"]
    verdicts = verify(RobustBoostingClassifier.load(FIXTURE), x, y, BUDGETS)
    assert audited["astuteness_lower"] == verdicts.lower == verdicts.upper


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"threat": 0.1}, "must be a Threat"),
        ({"threat": Threat("l2", 0.1)}, r"Threat\('linf', 0.1\) holds that ball"),
        ({"threat": Threat("linf", 0.1, (0, 1))}, "holds 7 in row 77,"),
        ({"threat": Threat.from_budgets({"age": 1})}, "unknown column 'age'"),
        ({"threat": Threat("linf", 0.1, (0, np.full((100, 1), 9)))}, "a box for each example"),
        ({"robustness": 2}, "from 0 to 1"),
        ({"attacked_classes": ["fraud"]}, "'fraud', but the classes are 0, 1"),
        ({"attacked_classes": []}, "is empty"),
        ({"class_weight": {0: -1}}, "not negative"),
        ({"learning_rate": 0}, "learning_rate"),
        ({"n_estimators": 10**6}, "must stay below"),
        ({"max_depth": 33}, "at most 32"),
    ],
)
def test_a_bad_setting_is_named_and_the_last_fit_is_kept(settings, cause):
    x = np.arange(100.0)[:, None] % 2
    y = np.arange(100) % 2
    model = booster(n_estimators=2).fit(x, y)
    x[77] = 7
    with pytest.raises((ValueError, TypeError), match=cause):
        model.set_params(**settings).fit(np.hstack([x, x]), y)
    assert (model.predict(x) == y).all()


def test_other_columns_are_refused(loan_model):
    x = loans(5, 0)[0]
    with pytest.raises(ValueError, match="same order"):
        loan_model.predict(x[x.columns[::-1]])
    with pytest.raises(ValueError, match="column 'age' does not hold"):
        loan_model.predict(x.assign(age="old"))
