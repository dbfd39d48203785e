"""The audit hands a model the rows that its user would hand it."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import Threat, audit, verify
from lightning_robust.threat.columns import as_table

WHOLE = {"change": 1, "integer": True}


def small_integers(count, seed):
    generator = np.random.default_rng(seed)
    x = pd.DataFrame(generator.integers(0, 12, (count, 3)), columns=["a", "b", "c d"])
    return x, (x.a + x.b / 2 + generator.normal(size=count) > 8).astype(int)


def figures(data, model, threat, **options):
    label = None if str(data).endswith((".npz", ".libsvm")) else "y"
    report = audit(data, label, model=model, threat=threat, logger=False, **options)
    return report.summary.loc["model"].tolist()[:3], report


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pandas", "parquet", "polars", "npz"])
def test_a_scaler_before_xgboost_gets_float32_rows_as_float32(form):
    xgboost = pytest.importorskip("xgboost")
    (train, labels), (x, y) = small_integers(300, 0), small_integers(100, 1)

    def held(frame):
        frame = frame.astype(np.float32)
        if form == "polars":
            return pytest.importorskip("polars").from_pandas(frame)
        return frame.to_numpy() if form == "npz" else frame

    trees = xgboost.XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1)
    model = make_pipeline(StandardScaler(), trees).fit(held(train), labels)
    if form != "polars":  # scikit-learn widens a polars frame itself.
        assert (model.predict(held(x)) != model.predict(held(x).astype(float))).any()
    if form == "npz":
        np.savez(data := "t.npz", x=held(x), y=y)
    elif form == "parquet":
        held(x).assign(y=y).to_parquet(data := "t.parquet")
    else:
        data = held(x.assign(y=y))
    right = np.all([model.predict(held(x.assign(a=x.a + step))) == y for step in (-1, 0, 1)], 0)
    found, _ = figures(data, model, {0: WHOLE})
    assert found == [model.score(held(x), y), right.mean(), right.mean()]


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_a_model_without_names_does_not_guess_how_narrow_polars_rows_reach_it():
    polars = pytest.importorskip("polars")
    x, y = small_integers(60, 0)
    rows = x.to_numpy(np.float32)
    model = make_pipeline(StandardScaler(), DecisionTreeClassifier(random_state=0)).fit(rows, y)
    frame = polars.from_pandas(x.astype(np.float32).assign(y=y))
    with pytest.raises(ValueError, match=r"no feature names.*Float64.*to_pandas"):
        figures(frame, model, {0: WHOLE})
    wide = frame.cast({polars.Float32: polars.Float64})
    for data, held in ((wide, rows.astype(float)), (frame.to_pandas(), rows)):
        steps = np.outer([-1, 0, 1], [1, 0, 0]).astype(held.dtype)
        right = np.all([model.predict(held + step) == y for step in steps], 0).mean()
        assert figures(data, model, {0: WHOLE})[0][1:] == pytest.approx([right, right])


def test_the_witnesses_of_a_downcast_frame_fool_the_pipeline_in_the_report_too():
    xgboost = pytest.importorskip("xgboost")
    x, y = small_integers(150, 0)
    x = x.astype({"a": np.int16, "b": np.float32, "c d": np.float32})
    trees = xgboost.XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1)
    model = make_pipeline(StandardScaler(), trees).fit(x, y)
    verdicts = verify(model, x, y, Threat.from_budgets({"a": 0.5}))
    found, report = figures(x.assign(y=y), model, {"a": 0.5})
    assert found == pytest.approx([model.score(x, y), verdicts.lower, verdicts.upper])
    broken = report.rows[np.isfinite(report.rows["upper: model"])]
    assert len(broken) > 30
    assert (broken.witness_predicted != broken.label).all()


class Recorder:
    classes_ = np.array([0, 1])

    def __init__(self, names):
        self.feature_names_in_, self.calls = np.array(names), []

    def predict(self, x):
        self.calls.append(x)
        return (as_table(x)["small"].to_numpy() > 3).astype(int)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_every_column_reaches_the_model_as_the_frame_holds_it(library):
    x = pd.DataFrame(
        {
            "small": np.arange(8, dtype=np.int16),
            "gaps": pd.array([1, None] * 4, "Int32"),
            "single": np.linspace(0, 1, 8, dtype=np.float32),
            "large": 2**60 + np.arange(8),
            "flag": [True, False] * 4,
            "padded": [" a", "?", "NA", None] * 2,
            "level": pd.Categorical(["9", "10"] * 4, ["9", "10", "11"], ordered=True),
            "day": pd.date_range("2024-01-01", periods=8),
        }
    )
    model, frame = Recorder(list(x)), x.iloc[:, ::-1].assign(y=np.arange(8) // 4, spare=1.5)
    if library == "polars":
        polars = pytest.importorskip("polars")
        frame, x = polars.from_pandas(frame), polars.from_pandas(x)
    found, _ = figures(frame, model, {"small": WHOLE})
    assert (found[0], found[2]) == (1, 0.75)
    assert model.calls[0].equals(x)
    assert {type(call) for call in model.calls} == {type(x)}
    assert all(list(call.dtypes) == list(x.dtypes) for call in model.calls)


def test_whole_numbers_in_a_csv_file_are_integers_as_in_pandas():
    frame = pd.DataFrame({"small": range(8), "real": np.arange(8.0), "gaps": [1, None] * 4})
    frame.assign(y=np.arange(8) // 4).to_csv("t.csv", index=False)
    model = Recorder(list(frame))
    figures("t.csv", model, {"small": WHOLE})
    assert model.calls[0].reset_index(drop=True).equals(pd.read_csv("t.csv").drop(columns="y"))


def test_text_is_not_taken_for_numbers_where_the_model_reads_it_otherwise():
    class ByLength(Recorder):
        def predict(self, x):
            return np.array([isinstance(cell, str) and len(cell) > 1 for cell in x.code], int)

    frame = pd.DataFrame({"code": ["1", "01"] * 4, "small": range(8), "y": [0, 1] * 4})
    model = ByLength(["code", "small"])
    with pytest.raises(ValueError, match=r"text in 'code' was read as numbers.*'category'"):
        figures(frame, model, {"small": 1})
    assert figures(frame.astype({"code": "category"}), model, {"small": 1})[0][0] == 1


@pytest.mark.parametrize("native", [False, True])
def test_lightgbm_gets_its_columns_in_its_own_order(native):
    lightgbm = pytest.importorskip("lightgbm")
    x, y = small_integers(150, 0)
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(x, y)
    swapped = x[["c d", "b", "a"]]
    right = np.all([model.predict(x.assign(a=x.a + step)) == y for step in (-1, 0, 1)], 0)
    found, _ = figures(swapped.assign(y=y), model.booster_ if native else model, {"a": WHOLE})
    assert found == [model.score(x, y), right.mean(), right.mean()]
    assert ((model.booster_.predict(swapped) > 0.5) == y).mean() < found[0]


def libsvm_rows():
    x = sparse.random(120, 4, 0.5, "csr", random_state=0)
    y = (x[:, 0].toarray().ravel() > 0.6).astype(int)
    dump_svmlight_file(x, y, "t.libsvm")
    return load_svmlight_file("t.libsvm")[0], y


def test_xgboost_reads_an_absent_entry_of_a_libsvm_file_as_missing():
    xgboost = pytest.importorskip("xgboost")
    x, y = libsvm_rows()
    y[x[:, 0].toarray().ravel() == 0] = 1
    dump_svmlight_file(x, y, "t.libsvm")
    model = xgboost.XGBClassifier(n_estimators=5, max_depth=2, n_jobs=1).fit(x, y)
    assert model.score(x.toarray(), y) < 0.7 < model.score(x, y)
    threat = Threat("linf", 0.05)
    found, report = figures("t.libsvm", model, threat)
    verdicts = verify(model, x, y, threat)
    assert found == pytest.approx([model.score(x, y), verdicts.lower, verdicts.upper])
    assert found[1] > 0
    assert "does not read an absent entry as 0" in " ".join(report.notes)
    proved = report.radii["model"].proved(0.05).numpy()
    for step in (-0.049, 0.049):
        stored = sparse.csr_matrix((x.data + step, x.indices, x.indptr), x.shape)
        for moved in (stored, sparse.csr_matrix(x.toarray() + step)):
            assert (model.predict(moved) == y)[proved].all()


def test_a_model_that_takes_no_sparse_rows_gets_them_dense():
    x, y = libsvm_rows()
    model = HistGradientBoostingClassifier(max_iter=10, min_samples_leaf=5).fit(x.toarray(), y)
    verdicts = verify(model, x.toarray(), y, Threat("linf", 0.05))
    found, _ = figures("t.libsvm", model, Threat("linf", 0.05))
    assert found == pytest.approx([model.score(x.toarray(), y), verdicts.lower, verdicts.upper])
