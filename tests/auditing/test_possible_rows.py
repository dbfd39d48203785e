"""Whole numbers stay whole, and dummies switch together."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import Threat, audit

HOMES = ["home_free", "home_own", "home_rent"]


def customers(count=60, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "calls": np.resize(np.arange(11), count),
            "loans": generator.permutation(np.resize(np.arange(5), count)),
            "home": generator.choice(["free", "own", "rent"], count),
        }
    )
    risk = frame.calls + frame.loans + 3 * frame.home.eq("rent") + generator.normal(size=count)
    return pd.get_dummies(frame).assign(churn=(risk > 8).astype(int))


FRAME = customers()
X = FRAME.drop(columns="churn")
Y = FRAME.churn
TREE = DecisionTreeClassifier(max_depth=4, random_state=0).fit(X, Y)


def astuteness(model, changed_tables):
    return np.all([model.predict(x) == Y for x in changed_tables], axis=0).mean()


def in_home(x, home):
    return x.assign(**{name: name == home for name in HOMES if name in x})


def bracket(report, name="model"):
    return report.summary.loc[name, ["astuteness_lower", "astuteness_upper"]].tolist()


def witnesses(report, columns):
    return report.rows[[f"witness: {name}" for name in columns]].dropna().astype(float)


def from_files(model, threat, frame=FRAME):
    frame.to_csv("t.csv", index=False)
    Path("t.yaml").write_text(threat)
    return audit("t.csv", "churn", model=model, threat="t.yaml", logger=False)


def test_the_default_threat_keeps_whole_numbers_whole_and_dummies_still():
    frame = FRAME.astype(int)
    report = audit(frame, "churn", 0.19, model=TREE, logger=False)  # 1.9 calls, and 0.76 loans.
    exact = astuteness(TREE, (X.assign(calls=X.calls + step) for step in (-1, 0, 1)))
    assert bracket(report) == [exact] * 2
    assert (witnesses(report, X) % 1 == 0).all(axis=None)
    assert witnesses(report, HOMES).sum(axis=1).eq(1).all()
    assert report.results["threat"]["columns"] == {
        "calls": "may move either way by up to 1, in whole numbers"
    }
    assert "keeps whole numbers whole" in " ".join(report.results["answer"])
    assert "less than 1 in 'loans'" in " ".join(report.notes)

    loose = audit(frame, "churn", 0.19, model=TREE, whole_numbers=False, logger=False)
    assert bracket(loose)[1] < exact
    assert "gives fractions to the whole numbers in 'calls'" in " ".join(loose.notes)


@pytest.mark.slow
def test_a_chosen_radius_lets_some_whole_number_move():
    x = pd.DataFrame({"calls": np.arange(50)})  # 49 times 1 / 49 is below 1.
    model = DecisionTreeClassifier().fit(x, x.calls % 2)
    report = audit(x.assign(y=x.calls % 2), "y", model=model, logger=False)
    assert report.threat.radius == 1 / 49
    assert "by up to 1," in report.results["threat"]["columns"]["calls"]
    assert bracket(report) == [0, 0]


@pytest.mark.parametrize(
    ("budget", "steps"),
    [("1.9", (-1, 0, 1)), ("{change: 1.9, integer: no}", (-1.9, -1, 0, 1, 1.9))],
)
def test_a_budget_on_whole_numbers_is_whole_unless_it_says_otherwise(budget, steps):
    frame = FRAME.astype({"calls": float})  # As a column with gaps is written.
    exact = astuteness(TREE, (X.assign(calls=X.calls + step) for step in steps))
    assert bracket(from_files(TREE, f"calls: {budget}", frame)) == [exact] * 2


@pytest.mark.slow
@pytest.mark.parametrize("model", [TREE, LogisticRegression().fit(X, Y)], ids=["tree", "linear"])
@pytest.mark.parametrize(
    "group", ["{one_hot: [home_rent, HOME_OWN, home_free]}", "{one_of: [free, own, rent]}"]
)
def test_dummies_switch_as_one_category(model, group):
    report = from_files(model, f"calls: {{up: 1}}\nhome: {group}")
    changes = itertools.product((0, 1), HOMES)
    exact = astuteness(model, (in_home(X.assign(calls=X.calls + up), to) for up, to in changes))
    assert bracket(report) == [exact] * 2
    assert witnesses(report, HOMES).isin([0, 1]).all(axis=None)
    assert witnesses(report, HOMES).sum(axis=1).eq(1).all()
    fixed = {entry["column"]: entry for entry in report.results["hardening"]["columns"]}
    assert set(fixed) == {"calls", "home"}
    assert fixed["home"]["astuteness_lower"] == astuteness(model, [X, X.assign(calls=X.calls + 1)])
    assert fixed["calls"]["astuteness_lower"] == astuteness(model, (in_home(X, h) for h in HOMES))
    changes = [change for row in report.results["weakest_rows"] for change in row["changes"]]
    assert {change["column"] for change in changes} <= {"calls", "home"}


def test_all_zeros_is_a_category_where_the_first_dummy_was_dropped():
    x = X.drop(columns="home_free")
    model = DecisionTreeClassifier(random_state=0).fit(x, Y)
    report = from_files(model, "home: {one_hot: [home_own, home_rent], drop first: Yes}")
    assert bracket(report) == [astuteness(model, (in_home(x, home) for home in HOMES))] * 2


def test_a_baseline_without_one_dummy_meets_the_same_switch_or_is_refused():
    x = X.drop(columns="home_own")
    baseline = DecisionTreeClassifier(random_state=0).fit(x, Y)
    options = {"model": TREE, "baseline": baseline, "logger": False}
    report = audit(FRAME, "churn", threat={"home": {"one_hot": HOMES}}, **options)
    exact = astuteness(baseline, (in_home(x, home) for home in HOMES))
    assert bracket(report, "baseline") == [exact] * 2
    # To this baseline a free home, which may not switch, looks like one that may.
    with pytest.raises(ValueError, match="does not take 'home_own'"):
        audit(FRAME, "churn", threat={"home": {"one_of": ["own", "rent"]}}, **options)


def test_a_baseline_on_the_category_itself_cannot_keep_the_dummies_still():
    frame = FRAME.assign(home=X[HOMES].idxmax(axis=1).str.removeprefix("home_"))
    baseline = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(frame[["home"]], Y)
    options = {"model": TREE, "baseline": baseline, "logger": False}
    itself = {"home": {"one_of": ["free", "own", "rent"]}}
    for threat in (itself, {"home": {"one_hot": HOMES}}):
        with pytest.raises(ValueError, match="would stay still"):
            audit(frame, "churn", threat=threat, **options)
    report = audit(frame, "churn", threat=itself | {"dummies": {"one_hot": HOMES}}, **options)
    assert bracket(report) == [astuteness(TREE, (in_home(X, home) for home in HOMES))] * 2
    assert bracket(report, "baseline") == [0, 0]


def test_bounds_follow_their_columns_to_a_baseline_with_another_order():
    x = X[["calls", "loans"]]
    model = DecisionTreeClassifier(random_state=0).fit(x, Y)
    baseline = DecisionTreeClassifier(random_state=0).fit(x[["loans", "calls"]], Y)
    options = {"model": model, "baseline": baseline, "logger": False}
    report = audit(FRAME, "churn", threat=Threat("linf", 1, (0, [10, 4])), **options)
    moves = itertools.product((-1, 0, 1), repeat=2)
    exact = astuteness(baseline, ((x[["loans", "calls"]] + list(move)).clip(0) for move in moves))
    assert bracket(report, "baseline") == [exact] * 2
    with pytest.raises(ValueError, match="a box for each example"):
        audit(FRAME, "churn", threat=Threat("linf", 1, (x - 1, x + 1)), **options)


def test_dummies_that_move_one_by_one_get_a_note():
    notes = from_files(TREE, "home_own: {one_of: [0, 1]}", FRAME.astype(int)).notes
    assert "look like dummies" in notes[-1]


@pytest.mark.parametrize(
    ("threat", "cause"),
    [
        ("home: {one_hot: [home_own, home_boat]}", "home_boat"),
        ("home: {one_hot: [home_own, calls]}", "calls"),
        ("home: {one_hot: home_own}", "must list different columns"),
        ("home: {one_hot: [home_own, home_rent]}\nhome_own: 1", "two budgets"),
    ],
)
def test_a_group_that_does_not_fit_the_table_is_refused(threat, cause):
    with pytest.raises(ValueError, match=cause):
        from_files(TREE, threat)
