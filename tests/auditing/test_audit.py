import csv
import io
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import beta
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from lightning_robust import PacBayesDataModule, Threat, audit, mlflow_logger, robust_radii
from lightning_robust.auditing import network as audit_network
from lightning_robust.auditing.split import split_table
from lightning_robust.auditing.tables.table import read_table
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.workflows.runs import load_results, load_run
from tests.tracking.stores import new_store

FEATURES = ["grams", "metres"]
QUICK = {"models": ["knn"], "k": 1, "logger": False}


def blobs(count=120, classes=("no", "yes"), distance=5):
    """Features in very different units, and rows named r0, r1, ..."""
    kinds = np.arange(count) % len(classes)
    x = np.random.default_rng(0).normal(size=(count, 2)) + distance * kinds[:, None]
    frame = pd.DataFrame(x * [1000, 0.01] + [5e4, -3], [f"r{i}" for i in range(count)], FEATURES)
    return frame.assign(kind=np.array(classes)[kinds])


def scaled(report, values):
    return (np.asarray(values) - report.scaling.offset.values) / report.scaling.unit.values


def part(report, frame, name):
    return frame[frame.index.isin(report.rows.row[report.rows.split == name])]


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """A whole audit of a table in which one training row has the wrong label."""
    frame, store = blobs(), new_store(tmp_path_factory.mktemp("store"))
    split = split_table(read_table(frame, "kind"), None, "minmax", 0)
    central = split.train[np.abs(split.x[split.train] - 0.2).sum(axis=1).argmin()]
    frame.loc[frame.index[central], "kind"] = "yes"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit_network, "_PRIOR_STEPS", 60)
        kinds = ["knn", "kernel", "network"]
        report = audit(frame, "kind", 0.05, models=kinds, logger=mlflow_logger("e", store))
    return report, frame, store, frame.index[central]


@pytest.mark.slow
def test_every_bracket_lies_under_the_ceiling(full):
    report, *_ = full
    assert len(report.summary) == 7
    for bracket, (radius, ceiling) in itertools.product(
        report.radii.values(), report.ceiling.items()
    ):
        assert not (bracket.proved(radius) & bracket.refuted(radius)).any()
        assert bracket.proved(radius).double().mean() <= ceiling
    summary = report.summary
    assert (summary.astuteness_upper <= summary.accuracy).all()
    assert summary.astuteness_lower["1-NN, pruned"] > summary.astuteness_upper["1-NN"]


@pytest.mark.slow
def test_accuracy_and_separation_match_scikit_learn_and_scipy(full):
    report, frame, *_ = full
    train, test = (part(report, frame, name) for name in ("train", "test"))
    oracle = KNeighborsClassifier(5).fit(scaled(report, train[FEATURES]), train.kind)
    assert report.summary.accuracy["5-NN"] == oracle.score(
        scaled(report, test[FEATURES]), test.kind
    )
    sides = (scaled(report, rows[FEATURES]) for _, rows in frame.groupby("kind"))
    assert report.separation == pytest.approx(cdist(*sides, "chebyshev").min())


@pytest.mark.slow
def test_rows_mark_the_wrong_label_and_put_the_weakest_first(full):
    report, frame, _, mislabelled = full
    rows = report.rows.set_index("row")
    assert rows.label.sort_index().tolist() == frame.kind.sort_index().tolist()
    assert rows.dropped_by_pruning[mislabelled]
    assert rows.dropped_by_pruning.sum() == report.models["1-NN, pruned"].pruning.dropped
    assert rows[f"upper: {rows.witness_model.iloc[0]}"][:30].is_monotonic_increasing


def test_a_witness_in_the_tables_units_fools_an_independent_classifier():
    frame = blobs(60, ("a", "b", "c"), distance=10)
    report = audit(frame, "kind", 0.001, **QUICK)
    train, rows = part(report, frame, "train"), report.rows[report.rows.split == "test"]
    witnesses = scaled(report, rows[[f"witness: {name}" for name in FEATURES]])
    oracle = KNeighborsClassifier(1).fit(scaled(report, train[FEATURES]), train.kind)
    assert oracle.predict(witnesses).tolist() == rows.witness_predicted.tolist()
    assert (rows.witness_predicted != rows.label).all()
    moved = np.abs(witnesses - scaled(report, frame.loc[rows.row, FEATURES])).max(axis=1)
    np.testing.assert_allclose(moved, rows["upper: 1-NN"], atol=1e-5)


@pytest.mark.slow
def test_each_model_is_a_nested_run_that_reloads(full):
    report, frame, store, _ = full
    runs = load_results("e", store).set_index("run_id")
    children = runs.loc[report.summary.run_id]
    assert (runs.status == "FINISHED").all()
    assert (children.parent_run_id == report.run_id).all()
    for column in ("norm", "data_fingerprint", "seed", "threat/radius", "test/ceiling"):
        assert runs[column].nunique(dropna=False) == 1
    for column in ("accuracy", "astuteness_lower", "astuteness_upper"):
        assert children[f"test/{column}"].tolist() == report.summary[column].tolist()

    x = torch.tensor(scaled(report, frame[FEATURES]))
    kernel = load_run(report.summary.run_id["kernel, pruned"], store)
    assert torch.equal(kernel(x), report.models["kernel, pruned"](x))
    net = nn.Sequential(
        nn.BatchNorm1d(2, affine=False), nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    network = load_run(report.summary.run_id["network"], store, net=net).prior_network()
    assert torch.equal(network.double()(x), report.models["network"](x))


@pytest.mark.slow
def test_the_certificate_is_computed_on_the_rows_that_the_scaler_never_saw(full):
    report, frame, *_ = full
    split = split_table(read_table(frame, "kind"), None, "minmax", 0)
    x, y = split.train_set().tensors
    held = PacBayesDataModule(split.train_set(), bound_size=45, seed=0).bound_set.indices
    assert report.certificate.data == fingerprint(x[held], y[held])
    assert set(split.train[held]) == set(split.train) - set(split.prior)
    baseline = report.certificate.baseline
    errors = round(baseline.empirical * 45)
    assert baseline.bound == pytest.approx(
        beta.isf(0.05 / baseline.priors, errors + 1, 45 - errors)
    )


@pytest.mark.parametrize("scale", ["minmax", "standard"])
def test_the_threat_learns_nothing_from_test_or_certificate_rows(scale):
    frame = blobs(40)
    prior = split_table(read_table(frame, "kind"), None, scale, 3).prior
    changed = frame.copy()
    changed.loc[frame.index.delete(prior), FEATURES] *= 1.1
    first, second = (audit(f, "kind", scale=scale, seed=3, **QUICK) for f in (frame, changed))
    assert first.scaling.equals(second.scaling)
    assert first.threat == second.threat
    assert f"{first.threat.radius:g}, and the range 0 to" in " ".join(first.notes)


def test_the_ceiling_is_the_brute_force_one_on_the_test_rows():
    frame = blobs(40, distance=1)
    report = audit(frame, "kind", 0.1, norm="l2", **QUICK)
    test = part(report, frame, "test")
    x, y = scaled(report, test[FEATURES]), test.kind.to_numpy()
    subsets = np.array(list(itertools.product([0, 1], repeat=len(y))))
    for radius, ceiling in report.ceiling.items():
        conflicts = (cdist(x, x) <= 2 * radius) & (y[:, None] != y)
        separated = ((subsets @ conflicts) * subsets).sum(axis=1) == 0
        assert ceiling == subsets[separated].mean(axis=1).max()
    assert report.ceiling.min() < 1


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_a_linear_networks_bracket_holds_its_true_radii_to_one_step(norm, dual):
    torch.manual_seed(0)
    net, x, y = nn.Linear(3, 2).double(), torch.randn(40, 3).double(), torch.zeros(40).long()
    logits = net(x).detach()
    true = (logits[:, 0] - logits[:, 1]).relu() / (net.weight[0] - net.weight[1]).norm(dual).item()
    radii = robust_radii(net, x, y, Threat(norm, 6))
    assert (true == 0).any()
    assert (radii.lower <= true).all()
    assert (true <= radii.upper).all()
    assert (radii.upper - radii.lower <= 0.5 + 1e-9).all()
    assert (net(radii.witness).argmax(1) == 1).all()


def test_users_text_stays_text_in_the_files():
    frame = blobs(20, ("=1+1", "-1")).rename(columns={"grams": "@cmd,$\\x$"})
    frame.index = "+" + frame.index
    paths = audit(frame, "kind", **QUICK).save("out")
    cells = {
        cell
        for path in paths
        if path.suffix == ".csv"
        for row in csv.reader(io.StringIO(path.read_text("utf-8")))
        for cell in row
    }
    assert {"'=1+1", "-1", "'+r0", "'@cmd,$\\x$", "witness: @cmd,$\\x$"} <= cells
    assert not any(cell.startswith(("=", "+", "@")) for cell in cells)
    assert [path.name for path in Path().iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("frame", "norm", "cause"),
    [
        (blobs(40), "l1", "under L1"),
        (blobs(8), "linf", "too few"),
        (pd.concat([blobs(60)] * 2), "linf", "repeat"),
    ],
)
def test_a_network_that_cannot_be_certified_is_left_out_with_its_cause(frame, norm, cause):
    report = audit(frame, "kind", norm=norm, **QUICK | {"models": ["knn", "network"]})
    assert report.certificate is None
    assert cause in report.notes[-1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"radius": -1}, "radius"),
        ({"scale": "log"}, "scale"),
        ({"test_size": 0.2}, "test_size"),
        ({"models": "knn"}, "models"),
        ({"label": "sort"}, "Choose among 'grams'"),
        ({"data": blobs(6)}, "at least 8 rows"),
        ({"data": blobs().assign(grams=1, metres=1)}, "choose a radius"),
    ],
)
def test_bad_arguments_fail_before_a_run_begins(options, cause):
    with pytest.raises(ValueError, match=cause):
        audit(**{"data": blobs(), "label": "kind"} | options)
    assert not Path("mlruns").exists()
