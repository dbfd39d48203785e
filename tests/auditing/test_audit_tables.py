"""The comparison on tables with categories and gaps, and threat files."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.dummy import DummyClassifier

from lightning_robust import Threat, audit
from lightning_robust.auditing import measure, network
from lightning_robust.auditing.tables.table import read_table
from lightning_robust.auditing.threat_file import match_table, read_threat
from tests.auditing.loans import BUDGETS, THREAT, astute, fitted, loans

FRAME = loans(80)
TABLE = read_table(FRAME, "outcome")


def threat_of(text, encoding="utf-8"):
    Path("threat.yaml").write_text(text, encoding=encoding, newline="")
    return match_table(read_threat("threat.yaml"), TABLE, {})


def rows_of(report, split):
    return FRAME.loc[sorted(report.rows.row[report.rows.split == split])]


@pytest.mark.slow
def test_every_compared_model_brackets_its_brute_force_astuteness():
    report = audit(FRAME, "outcome", threat=BUDGETS, k=1, logger=False)
    assert {"1-NN", "forest", "boosted trees", "linear", "constant"} < set(report.summary.index)
    test, train = rows_of(report, "test"), rows_of(report, "train")
    x, y = test.drop(columns="outcome"), test.outcome == "good"
    for name, figures in report.summary.iterrows():
        right = astute(report.models[name].predict, x, y).mean()
        assert figures.astuteness_lower <= right <= figures.astuteness_upper
        assert figures.astuteness_lower == figures.astuteness_upper or "NN" in name
        assert right <= report.ceiling[1.0]
    assert report.results["features"] == list(x)
    assert report.results["subject"] != "constant"
    assert all(cause in " ".join(report.notes) for cause in ("no kernel", "cannot switch"))

    imputer = report.models["linear"].estimator[0].named_transformers_["numbers"][0]
    assert imputer.statistics_[2] == train.income.median() != FRAME.income.median()


@pytest.mark.slow
def test_the_networks_witnesses_leave_the_categories_alone(monkeypatch):
    monkeypatch.setattr(network, "_PRIOR_STEPS", 10)
    frame = FRAME.drop(columns="income")
    report = audit(frame, "outcome", 0.2, models=["network"], logger=False)
    rows = report.rows[report.rows["upper: network"].between(1e-9, 0.2)]
    assert len(rows) > 0
    assert "certificates are void: remove them" in " ".join(report.notes)
    assert rows["witness: insured"].tolist() == frame.insured[rows.row].tolist()
    moves = (rows["witness: months"] - frame.months[rows.row].to_numpy()).abs()
    assert moves.isin(range(int(0.2 * 23) + 1)).all()  # The months run from 1 to 24.
    witness = report.radii["network"].witness
    assert torch.isin(witness[~witness.isnan().any(1), -2:], torch.tensor([0, 1])).all()


@pytest.mark.slow
def test_the_constant_is_shown_even_where_it_was_not_asked_for():
    report = audit(FRAME, "outcome", 0.1, drop_missing=True, models=["linear"], logger=False)
    commonest = rows_of(report, "train").outcome.mode().item()
    share = (rows_of(report, "test").outcome == commonest).mean()
    assert report.summary.index.tolist() == ["linear"]
    assert report.results["models"]["constant"]["astuteness_lower"] == share
    assert f"Always answering {commonest!r}" in " ".join(str(report).split())
    assert report.results["rows"] == 80 > len(report.rows)


def test_the_ceiling_under_budgets_is_the_brute_force_one_and_blocks_only_raise_it(monkeypatch):
    frame = FRAME.head(12).assign(income=1.0, branch=10, outcome=["good", "bad"] * 6)
    options = {"model": fitted(DummyClassifier())}
    options |= {"threat": BUDGETS, "logger": False}
    months, debts = (np.abs(np.subtract.outer(*[frame[n].values] * 2)) for n in ("months", "debts"))
    conflicts = (months <= 4) & (debts <= 1) & np.not_equal.outer(*[np.arange(12) % 2] * 2)
    subsets = np.array(list(itertools.product([0, 1], repeat=12)))
    best = subsets[((subsets @ conflicts) * subsets).sum(axis=1) == 0].mean(axis=1).max()
    assert audit(frame, "outcome", **options).ceiling[1.0] == best < 1
    monkeypatch.setattr(measure, "CEILING_ROWS", 4)
    assert audit(frame, "outcome", **options).ceiling[1.0] >= best


def test_a_table_of_categories_alone_says_that_nothing_moves():
    frame = FRAME[["insured", "outcome"]]
    report = audit(frame, "outcome", models=["linear"], logger=False)
    assert report.summary.astuteness_lower.item() == report.summary.accuracy.item()
    assert "changes nothing" in report.results["answer"][1]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (THREAT, "utf-8"),
        (THREAT.replace("\n", "\r\n"), "utf-8-sig"),
        (THREAT, "utf-16"),
        (THREAT.upper(), "utf-8"),
        ("# Loans\n---\n\n" + THREAT.replace("one_of", "one of").replace("debts", "1"), "utf-8"),
    ],
)
def test_threat_files_as_people_write_them_give_the_same_threat(text, encoding):
    assert threat_of(text, encoding) == Threat.from_budgets(BUDGETS)


def test_percentages_and_numeric_categories_are_read():
    expected = Threat.from_budgets({"income": "10%", "branch": {"one_of": [10, 20]}, "debts": 10})
    assert threat_of("income: 10 %\nbranch: {one_of: [10, 20]}\ndebts: 010") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must name a column"),
        ("months: 1\nmonths: 2", "line 2"),
        ("months: 1\nMonths: 2", "two budgets"),
        ("months: [1", "line 1"),
        ("months: 1,5\ndebts: {upp: 1}", "(?s)2 problems.*'1,5'.*'upp'"),
        ("month: 1\ninsured: 1", "(?s)2 problems.*one_of of 'no', 'yes'.*'month'"),
        ("insured: {one_of: [yes, maybe]}", "no category 'maybe'"),
        ("debts: {one_of: [a, b]}", "holds numbers"),
        ("a: &a [1, 2]\nb: [*a, *a]", "take a number"),
        ("months: !!python/object/apply:os.getcwd []", "'months'"),
        ("#" * 2**20 + "\n", "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_threat_file_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        threat_of(text)


def test_a_row_outside_its_budget_is_named_as_the_file_numbers_it():
    FRAME.assign(months=pd.Series([9, 9, 0]).reindex(range(80), fill_value=9)).to_csv("t.csv")
    with pytest.raises(ValueError, match="'months' holds 0 in row 4"):
        audit("t.csv", "outcome", threat=BUDGETS)
