import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from scipy.stats import beta
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from lightning_robust import Threat, audit
from lightning_robust.auditing import measure
from lightning_robust.core import deadline
from tests.auditing.loans import THREAT, astute, fitted, loans

FRAME = loans()
X, Y = FRAME.drop(columns="outcome"), FRAME.outcome
NUMBERS = ["months", "debts"]
FOREST = fitted(RandomForestClassifier(5, max_depth=4, random_state=0))


def under_threat(model, data=FRAME, **options):
    Path("threat.yaml").write_text(THREAT)
    return audit(data, "outcome", model=model, threat="threat.yaml", logger=False, **options)


def bracket(report, name="model"):
    return report.summary.loc[name, ["astuteness_lower", "astuteness_upper"]].tolist()


def test_a_pipelines_figures_are_those_of_brute_force():
    report, right = under_threat(FOREST), astute(FOREST.predict, X, Y)
    model, count = report.results["models"]["model"], right.sum()
    assert 0 < right.mean() < FOREST.score(X, Y) == model["accuracy"]
    assert bracket(report) == [right.mean()] * 2
    assert model["interval"] == pytest.approx(
        [beta.ppf(0.025, count, 61 - count), beta.isf(0.025, count + 1, 60 - count)]
    )
    for name, figures in model["classes"].items():
        assert (figures["proved"], figures["rows"]) == (right[name == Y].sum(), (name == Y).sum())
    assert bracket(report, "constant") == [Y.value_counts().max() / 60] * 2
    assert report.summary.index.tolist() == ["model", "constant"]
    assert (report.rows.split == "test").all()


def test_witnesses_fool_the_model_and_explain_the_report():
    report = under_threat(FOREST)
    rows = report.rows[report.rows["upper: model"].between(0, 1, inclusive="right")]
    before = X.loc[rows.row]
    after = rows[[f"witness: {name}" for name in X]].set_axis(X.columns, axis=1)
    after = after.set_axis(before.index).astype({"branch": int})
    assert (FOREST.predict(after) != Y[rows.row]).all()
    assert (after.months - before.months).isin([-2, -1, 0, 1, 2]).all()
    assert (after.debts - before.debts).isin([0, 1]).all()
    moved = ((after != before) & before.notna()).sum()
    counted = {move["column"]: move["witnesses"] for move in report.results["moved_columns"]}
    assert counted == moved[moved > 0].to_dict()
    assert set(counted) <= {"months", "debts", "insured"}

    weakest = report.results["weakest_rows"]
    assert weakest[0]["radius"] == rows["upper: model"].min()
    for row in weakest:
        original = X.loc[[int(row["row"])]]
        changed = original.assign(**{c["column"]: c["after"] for c in row["changes"]})
        assert all(original[c["column"]].item() == c["before"] for c in row["changes"])
        assert FOREST.predict(original) == row["label"] != row["becomes"] == FOREST.predict(changed)


def test_rows_that_the_radii_leave_open_are_decided_at_the_threats_radius(monkeypatch):
    whole = measure.robust_radii
    monkeypatch.setattr(
        measure, "robust_radii", lambda m, x, y, t, **kw: whole(m, x, y, t.with_radius(0.1), **kw)
    )
    assert bracket(under_threat(FOREST)) == [astute(FOREST.predict, X, Y).mean()] * 2


def test_a_scaled_ball_moves_numbers_by_their_range_and_no_code():
    model = fitted(LogisticRegression(max_iter=1000))
    report = audit(FRAME, "outcome", 0.05, model=model, whole_numbers=False, logger=False)
    numbers = X[["months", "debts", "income"]]
    moves = 0.05 * (numbers.max() - numbers.min()).to_numpy() * numbers.notna().to_numpy()
    margins = model.decision_function(X) * np.where(Y == "good", 1, -1)
    right = margins > moves @ np.abs(model[-1].coef_[0, -3:])
    assert right.mean() < model.score(X, Y)
    assert bracket(report) == [right.mean()] * 2
    assert list(report.results["threat"]["columns"]) == list(numbers)
    assert report.results["threat"]["columns"]["debts"] == "may move either way by up to 0.2"


@pytest.mark.slow
@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "sklearn"])
def test_boosted_trees_with_their_own_categories_load_from_files(library):
    train = loans(200, seed=1)
    kinds = {name: pd.CategoricalDtype(train[name].unique()) for name in ("insured", "branch")}
    x, y = train.drop(columns="outcome").astype(kinds), train.outcome == "good"
    if library == "xgboost":
        module = pytest.importorskip("xgboost", "3.1")
        model = module.XGBClassifier(n_estimators=5, enable_categorical=True).fit(x, y.astype(int))
        model.save_model(path := "model.ubj")
    elif library == "lightgbm":
        module = pytest.importorskip("lightgbm")
        model = module.LGBMClassifier(n_estimators=5, verbose=-1).fit(x, y.astype(int))
        model.booster_.save_model(path := "model.txt")
    else:
        model = HistGradientBoostingClassifier(max_iter=5, categorical_features="from_dtype")
        skops.io.dump(model.fit(x, y.astype(int)), path := "model.skops")
    FRAME.iloc[:, ::-1].assign(note="x").to_csv("test.csv", index=False)

    with pytest.raises(ValueError, match=r"holds 'bad', 'good'.*classes are 0, 1.*--classes"):
        under_threat(path, "test.csv")
    report = under_threat(path, "test.csv", classes=["bad", "good"])
    right = astute(model.predict, X.astype(kinds), Y == "good")
    assert bracket(report) == [right.mean()] * 2
    assert report.results["features"] == list(X)


def test_padded_text_and_booleans_reach_the_model_as_it_knows_them():
    def restyled(frame):
        return frame.assign(branch=frame.branch > 10, outcome=frame.outcome == "good")

    train = restyled(loans(200, seed=1))
    model = fitted(DecisionTreeClassifier(max_depth=4), train.assign(insured=" " + train.insured))
    restyled(FRAME).to_csv("test.csv", index=False)
    x = restyled(FRAME).drop(columns="outcome")
    right = astute(lambda x: model.predict(x.assign(insured=" " + x.insured)), x, Y == "good")
    assert bracket(under_threat(model, "test.csv")) == [right.mean()] * 2


@pytest.mark.slow
def test_a_network_comes_from_an_import_path(monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("my_threshold.py").write_text(
        "import torch\n"
        "def build():\n"
        "    net = torch.nn.Linear(1, 2)\n"
        "    net.weight.data, net.bias.data = torch.tensor([[0.], [1.]]), torch.tensor([0., -.5])\n"
        "    return net\n"
    )
    x = (np.arange(100) + 0.5) / 100
    grid = pd.DataFrame({"x": x, "y": (x > 0.5).astype(int)})
    report = audit(grid, "y", model="my_threshold:build", threat=Threat("l2", 0.1), logger=False)
    assert isinstance(report.models["model"], nn.Linear)
    assert bracket(report) == [0.8, 0.8]
    assert report.ceiling[0.1] in (0.8, 0.81)  # Rounding decides the pairs that are 0.2 apart.
    assert torch.is_tensor(report.radii["model"].witness)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("name", ["model.pkl", "model.skops", "model.json"])
def test_a_pickle_is_not_opened_unasked_whatever_its_name(name):
    Path(name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match=r"runs any code.*--allow-code-execution"):
        under_threat(name)
    assert not Path("sprung").exists()


def test_a_pickle_loads_with_the_flag():
    Path("model.pkl").write_bytes(pickle.dumps(FOREST))
    report = under_threat("model.pkl", allow_code_execution=True)
    assert report.summary.accuracy["model"] == FOREST.score(X, Y)


def test_a_model_without_proofs_fails_the_gate_and_says_why():
    model = GaussianNB().fit(X[NUMBERS].to_numpy(), Y)
    frame = FRAME[[*NUMBERS, "outcome"]].head(12)
    report = audit(frame, "outcome", model=model, threat={0: 1}, min_astuteness=0.1, logger=False)
    assert bracket(report)[0] == 0
    assert not report.passed
    headline, *rest = report.results["answer"]
    assert "beyond what lightning-robust can prove" in headline
    assert "GaussianNB" in report.results["models"]["model"]["obstacle"]
    assert report.results["models"]["model"]["obstacle"].rstrip(".") in " ".join(rest)


def test_an_obstacle_that_one_search_finds_voids_the_proofs_of_the_other(monkeypatch):
    whole = measure.verify
    monkeypatch.setattr(
        measure, "verify", lambda *args, **kw: replace(whole(*args, **kw), obstacle="a mismatch")
    )
    report = under_threat(FOREST)
    assert bracket(report) == [0, astute(FOREST.predict, X, Y).mean()]
    assert not report.rows["lower: model"].any()


def test_both_searches_share_one_time_budget(monkeypatch):
    def timed(search):
        def run(*args, time_budget, **options):
            budgets.append(time_budget)
            found = search(*args, **options)
            clock[0] += 30
            return found

        return run

    budgets, clock = [], [0.0]
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    for name in ("robust_radii", "verify"):
        monkeypatch.setattr(measure, name, timed(getattr(measure, name)))
    under_threat(FOREST, time_budget=100)
    assert budgets[:2] == [45, 60]


def test_a_training_table_adds_the_comparison_and_the_report_stays_about_your_model():
    stump = fitted(DecisionTreeClassifier(max_depth=1))
    report = under_threat(stump, train=loans(100, seed=2), models=["linear"])
    assert report.summary.index.tolist() == ["model", "linear", "constant"]
    assert (report.results["rows"], report.results["train_rows"]) == (60, 100)
    assert report.results["subject"] == "model"
    linear = report.models["linear"].estimator
    right = astute(linear.predict, X.astype({"branch": str}), Y == "good")
    assert bracket(report, "linear") == [right.mean()] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": FRAME.drop(columns=["debts", "branch"])}, "columns 'debts', 'branch'"),
        (
            {"data": FRAME.assign(insured="maybe")},
            "'insured' holds categories that the model never saw",
        ),
        ({"model": LogisticRegression().fit(X.fillna(0).iloc[:, :3], Y)}, "'income'.*imputer"),
        ({"model": LogisticRegression()}, "not fitted"),
        ({"model": "nothing.skops"}, "no model file"),
        ({"model": "json:nothing"}, "cannot import json:nothing"),
        ({"model": "json:__name__"}, "must be a fitted classifier"),
        ({"model": {"constant": FOREST}}, "another name"),
        ({"norm": "l2"}, "--scale none"),
        ({"test_size": 10}, "every row is a test row"),
        ({"min_astuteness": 60}, "from 0 to 1"),
    ],
)
def test_what_does_not_fit_is_named_before_a_run_begins(options, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        audit(**{"data": FRAME, "label": "outcome", "radius": 0.1, "model": FOREST} | options)
    assert not Path("mlruns").exists()


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04", b'{"a": 1}', b"tree\n", b"a,b\n"])
def test_a_damaged_model_file_is_named(content):
    Path("model.bin").write_bytes(content)
    with pytest.raises(ValueError, match=r"cannot load model.bin"):
        under_threat("model.bin")
