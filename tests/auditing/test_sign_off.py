"""What a reviewer signs: gates, evasion rates, a baseline, what to harden, and the evidence."""

import hashlib
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from scipy.stats import beta, multinomial
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import RobustBoostingClassifier, Threat, audit, mlflow_logger, verify
from lightning_robust.auditing import hardening, paired
from lightning_robust.workflows.runs import load_results
from tests.auditing.loans import BUDGETS, THREAT, astute, fitted, loans
from tests.tracking.stores import new_store

FRAME = loans()
X = FRAME.drop(columns="outcome")
Y = FRAME.outcome
PARTS = {None: np.ones(len(Y), bool), "bad": Y.eq("bad").values, "good": Y.eq("good").values}
FOREST = fitted(RandomForestClassifier(5, max_depth=4, random_state=0))
STUMP = fitted(DecisionTreeClassifier(max_depth=1, random_state=0))
NEW = astute(FOREST.predict, X, Y)
OLD = astute(STUMP.predict, X, Y)


def audited(model=FOREST, data=FRAME, **options):
    return audit(data, "outcome", model=model, **{"threat": BUDGETS, "logger": False} | options)


def part(figures, name):
    return figures if name is None else figures["classes"][name]


def bracket(figures):
    return [figures["astuteness_lower"], figures["astuteness_upper"]]


def cut_at(model, threshold):
    return lambda x: np.where(model.predict_proba(x)[:, 1] >= threshold, "good", "bad")


@pytest.fixture(scope="module")
def results():
    return audited(baseline=STUMP).results


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_the_evasion_rate_is_the_share_of_right_answers_that_brute_force_overturns(results, name):
    correct = PARTS[name] & Y.eq(FOREST.predict(X)).values
    count = correct.sum()
    evaded = (correct & ~NEW).sum()
    figures = part(results["models"]["model"], name)
    assert figures["evasion_lower"] == figures["evasion_upper"] == evaded / count
    assert figures["evasion_interval"] == pytest.approx(
        [beta.ppf(0.025, evaded, count - evaded + 1), beta.isf(0.025, evaded + 1, count - evaded)]
    )


@pytest.mark.parametrize("name", PARTS)
def test_the_difference_to_the_baseline_is_paired_row_by_row(results, name):
    rows = PARTS[name]
    difference = part(results["baseline"], name)
    assert difference["gained"] == (NEW & ~OLD)[rows].sum()
    assert difference["lost"] == (OLD & ~NEW)[rows].sum()
    assert bracket(difference) == pytest.approx([NEW[rows].mean() - OLD[rows].mean()] * 2)
    accuracies = [model.score(X[rows], Y[rows]) for model in (FOREST, STUMP)]
    assert difference["accuracy"] == pytest.approx(accuracies[0] - accuracies[1])


@pytest.mark.parametrize(("gain", "loss"), [(0.5, 0.5), (0.3, 0.05), (0.02, 0.2), (0.9, 0.0)])
def test_the_paired_bound_fails_no_more_often_than_it_says(gain, loss):
    count = 20
    failing = [
        (gains, losses, count - gains - losses)
        for gains in range(count + 1)
        for losses in range(count + 1 - gains)
        if paired.least_difference(gains, losses, count, 0.1) > gain - loss
    ]
    chance = sum(multinomial.pmf(each, count, [gain, loss, 1 - gain - loss]) for each in failing)
    assert chance <= 0.1
    assert paired.least_difference(300, 100, 10_000, 0.025) > 0.013  # The estimate is 0.02.


def test_undecided_rows_widen_the_difference_both_ways():
    x = np.arange(4.0)[:, None]
    model = DecisionTreeClassifier().fit(x, [0, 0, 1, 1])
    exact = verify(model, x, np.array([0, 0, 1, 0]), Threat("linf", 0.1))
    open_ = replace(exact, proved=torch.tensor([True, False, False, False]))
    assert bracket(paired.difference(exact, exact, "ab", 0.05)) == [0, 0]
    assert bracket(paired.difference(open_, exact, "ab", 0.05)) == [-0.5, 0]
    assert bracket(paired.difference(exact, open_, "ab", 0.05)) == [0, 0.5]


@pytest.mark.slow
def test_a_gate_on_a_class_passes_at_its_proved_share_and_fails_just_above_it():
    share = NEW[PARTS["bad"]].mean()
    assert audited(min_astuteness={"BAD": share, "all": NEW.mean()}).passed
    report = audited(min_astuteness={"bad": share + 1e-9, "all": 0})
    assert not report.passed
    checks = report.results["gate"]["checks"]
    assert [(check["class"], check["passed"]) for check in checks] == [("bad", False), (None, True)]


@pytest.mark.slow
def test_the_gate_on_the_drop_passes_at_the_drop_and_fails_just_below_it():
    new, old = (FOREST, STUMP) if NEW.sum() < OLD.sum() else (STUMP, FOREST)
    drop = abs(int(NEW.sum()) - int(OLD.sum())) / len(Y)
    assert drop > 0
    assert audited(new, baseline=old, max_drop=drop).passed
    assert not audited(new, baseline=old, max_drop=drop - 1e-9).passed
    assert audited(old, baseline=new, max_drop=0).passed


def test_a_rare_class_that_is_always_evaded_is_in_the_headline_and_beside_a_passing_gate():
    frame = pd.DataFrame({"amount": [1.5] * 97 + [10.5] * 3, "outcome": ["No"] * 97 + ["Yes"] * 3})
    model = DecisionTreeClassifier().fit(frame[["amount"]], frame.outcome)
    report = audited(model, frame, threat={"amount": {"down": 9}}, min_astuteness=0.9)
    assert report.passed
    text = " ".join(str(report).split())
    assert "97.0% of the 100 test rows" in text
    assert "but on none of the 3 rows of class 'Yes'" in text
    assert "--min-astuteness '{all: 0.9, Yes: 0.5}'" in text


def test_a_baseline_that_is_only_attacked_says_why_and_cannot_hide_a_drop():
    numbers = ["months", "debts"]
    stump = DecisionTreeClassifier(max_depth=1).fit(X[numbers], Y)
    bayes = GaussianNB().fit(X[numbers], Y)
    report = audited(stump, FRAME.head(12), threat={"months": 1}, baseline=bayes, max_drop=1)
    baseline = report.results["models"]["baseline"]
    proved = report.results["models"]["model"]["astuteness_lower"]
    [check] = report.results["gate"]["checks"]
    assert check["value"] == pytest.approx(baseline["astuteness_upper"] - proved)
    assert baseline["astuteness_lower"] == 0
    assert baseline["obstacle"].rstrip(".") in " ".join(str(report).split())


@pytest.mark.slow
def test_a_threshold_holds_for_both_models_unless_the_baseline_has_its_own():
    def shares(**options):
        models = audited(threshold=0.8, **options).results["models"]
        return [bracket(models[name]) for name in ("model", "baseline")]

    def expected(*thresholds):
        return [[astute(cut_at(FOREST, each), X, Y).mean()] * 2 for each in thresholds]

    assert expected(0.8) != expected(0.3) != [[NEW.mean()] * 2]
    assert shares(baseline=FOREST) == expected(0.8, 0.8)
    assert shares(baseline=FOREST, baseline_threshold=0.3) == expected(0.8, 0.3)


@pytest.mark.slow
def test_a_baseline_keeps_the_cut_off_that_it_holds():
    wrapped = FixedThresholdClassifier(FOREST, threshold=0.3)
    report = audited(threshold=0.8, baseline=wrapped.fit(X, Y))
    assert report.summary.accuracy["baseline"] == wrapped.score(X, Y)
    assert "The baseline decides by its own rule." in report.results["answer"]


def test_a_baseline_may_take_other_columns():
    old = LogisticRegression().fit(X[["debts", "months"]], Y)
    figures = audited(baseline=old).results["models"]
    right = astute(lambda x: old.predict(x[["debts", "months"]]), X, Y)
    assert bracket(figures["baseline"]) == [right.mean()] * 2
    assert bracket(figures["model"]) == [NEW.mean()] * 2


def with_fixed(column):
    return astute(lambda x: FOREST.predict(x.assign(**{column: X[column]})), X, Y)


@pytest.mark.slow
def test_each_fixed_column_gets_the_astuteness_of_brute_force(results):
    entries = results["hardening"]["columns"]
    assert {entry["column"] for entry in entries} == set(BUDGETS)
    for entry, name in itertools.product(entries, PARTS):
        assert bracket(part(entry, name)) == [with_fixed(entry["column"])[PARTS[name]].mean()] * 2
    assert entries[0]["proved"] == max(entry["proved"] for entry in entries) > NEW.sum()
    assert results["hardening"]["limits"] == []


@pytest.mark.slow
def test_rows_beyond_the_limit_of_hardening_stay_undecided(monkeypatch):
    monkeypatch.setattr(hardening, "MIN_SEARCHES", 6)
    monkeypatch.setattr(hardening, "_SEARCHES_PER_ROW", 0)
    found = audited().results["hardening"]
    for entry in found["columns"]:
        low, high = bracket(entry)
        assert NEW.mean() <= low <= with_fixed(entry["column"]).mean() <= high
    assert "At most 2 rows" in found["limits"][0]


@pytest.mark.slow
def test_the_hashes_are_those_of_the_files_and_rows_keep_their_ids():
    ids = [f"{number:05}" for number in range(len(Y))]
    FRAME.assign(customer_id=ids, label="=x").to_csv("test.csv", index=False)
    skops.io.dump(FOREST, "new.skops")
    skops.io.dump(STUMP, "old.skops")
    Path("threat.yaml").write_text(THREAT)
    report = audited("new.skops", "test.csv", threat="threat.yaml", baseline="old.skops")
    report.save("out")
    assert list(report.results["files"]) == ["data", "threat", "model", "baseline"]
    for role, name in report.results["files"].items():
        digest = hashlib.sha256(Path(name).read_bytes()).hexdigest()
        assert report.results["hashes"][role]["value"] == digest
        assert all(digest in Path("out", f"report.{end}").read_text() for end in ("html", "txt"))

    rows = pd.read_csv("out/rows.csv", dtype={"customer_id": str})
    rows = rows.sort_values("customer_id", ignore_index=True)
    assert rows.customer_id.tolist() == ids
    assert set(rows["input: label"]) == {"'=x"}
    pd.testing.assert_frame_equal(rows[list(X)], X, check_dtype=False)
    assert rows.verdict.eq("proved").tolist() == NEW.tolist()
    assert all(ids[int(row["row"]) - 2] == row["id"] for row in report.results["weakest_rows"])


def test_objects_have_fingerprints_that_tell_them_apart(results):
    other = audited(STUMP, FRAME.head(59), threat=BUDGETS | {"debts": 1}, baseline=FOREST).results
    for role in ("model", "data", "threat"):
        assert results["hashes"][role] != other["hashes"][role]
    assert results["hashes"]["model"] == other["hashes"]["baseline"]


@pytest.mark.slow
def test_mlflow_has_each_class_the_difference_the_gate_and_the_hashes():
    names = {"bad": "../bad?", "good": "good"}
    logger = mlflow_logger("e", new_store())
    report = audited(
        data=FRAME.replace({"outcome": names}),
        classes=list(names.values()),
        baseline=STUMP,
        min_astuteness=1,
        logger=logger,
    )
    runs = load_results("e").set_index("run_id")
    parent = runs.loc[report.run_id]
    results = report.results
    for name, run_id in (("model", report.run_id), ("baseline", report.summary.run_id["baseline"])):
        evasion = results["models"][name]["classes"]["../bad?"]["evasion_upper"]
        assert runs.loc[run_id, "test/class/___bad_/evasion_upper"] == evasion
    assert parent["test/minus_baseline/astuteness_lower"] == pytest.approx(NEW.mean() - OLD.mean())
    assert parent["gate/passed"] == 0
    tags = logger.experiment.get_run(report.run_id).data.tags
    assert tags["hash.model_fingerprint"] == results["hashes"]["model"]["value"]


@pytest.mark.slow
def test_a_training_table_shows_what_a_robust_model_would_gain_and_cost():
    report = audited(train=loans(200, seed=1), models=["robust"])
    booster = report.models["robust boosting"].estimator
    assert isinstance(booster, RobustBoostingClassifier)
    x = X.astype({"branch": str})
    right = astute(booster.predict, x, Y == "good")
    gain = report.results["gains"]["robust boosting"]
    assert bracket(gain) == pytest.approx([right.mean() - NEW.mean()] * 2)
    assert gain["accuracy"] == pytest.approx(booster.score(x, Y == "good") - FOREST.score(X, Y))
    assert "What a robust model would gain" in report.save("out")[4].read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_astuteness": {"fraud": 0.5}}, "names the class 'fraud'.*'bad', 'good'"),
        ({"min_astuteness": {"bad": 50}}, "from 0 to 1"),
        ({"min_astuteness": {}}, "from 0 to 1"),
        ({"min_astuteness": float("nan")}, "from 0 to 1"),
        ({"min_astuteness": {"bad": 0.1, "Bad": 0.2}}, "two limits for 'bad'"),
        ({"max_drop": 0.1}, "--max-drop.* needs --baseline"),
        ({"baseline_threshold": 0.1}, "needs --baseline"),
        ({"model": None, "threshold": 0.1}, "--threshold.* needs --model"),
        ({"model": None, "baseline": STUMP}, "--baseline.* needs --model"),
        ({"threshold": 20}, "between 0 and 1"),
        ({"model": {"baseline": FOREST}, "baseline": STUMP}, "another name"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        audited(**options)
