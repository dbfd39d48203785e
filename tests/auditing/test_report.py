"""What a report says and draws, and where its files may go."""

import base64
import io
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import audit, mlflow_logger
from lightning_robust.auditing import progress, wording
from lightning_robust.tracking.store import tracking_uri
from tests.tracking.stores import new_store

NAMES = ["report.txt", "astuteness.png", "rows.csv", "scaling.csv", "report.html", "report.json"]
RELEASED = Path(__file__).parents[1] / "fixtures" / "release_0.1.0_report"


@pytest.fixture(scope="module")
def report():
    """Two rows of three are robust, and the third is lost when its category switches."""
    x = pd.DataFrame({"home": ["own", "boat", "boat"]})
    encoder = make_column_transformer((OneHotEncoder(), ["home"]))
    model = make_pipeline(encoder, DecisionTreeClassifier())
    model.fit(pd.DataFrame({"home": ["own", "rent", "boat"]}), [0, 1, 0])
    threat = {"home": {"one_of": ["own", "rent"]}}
    return audit(x.assign(y=0), "y", model=model, threat=threat, logger=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_an_exact_share_is_one_figure(report):
    page = report.save("out")[4].read_text(encoding="utf-8")
    for text in (str(report), page):
        assert "proved right on 66.7%" in text
        assert "66.7% (exact)" in text
        assert "66.6%" not in text
        assert "attacked" not in text.lower().replace("be attacked", "")


def test_an_open_bracket_is_rounded_outwards_and_nearly_all_is_not_all():
    bracket = {"proved": 2, "refuted": 0, "rows": 3}
    ends = {"astuteness_lower": 2 / 3, "astuteness_upper": 1}
    assert wording.astuteness(bracket | ends) == "66.6% to 100.0%"
    assert [wording.about(s) for s in (0, 1e-5, 1 - 1e-5, 1)] == ["0.0%", "0.1%", "99.9%", "100.0%"]


def test_the_curve_jumps_where_a_category_may_switch(report):
    for line in report.figure.axes[0].lines[:2]:
        radii, shares = line.get_path().vertices.T
        assert not ((np.diff(radii) != 0) & (np.diff(shares) != 0)).any()
        assert radii[1:][np.diff(shares) != 0].tolist() == [1]
        assert set(shares) == {1, 2 / 3}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_users_file_among_an_earlier_reports_is_not_replaced(report, name):
    assert [path.name for path in report.save("out")] == NAMES
    own = io.BytesIO()
    Figure(figsize=(1, 1)).savefig(own)
    mine = {".png": own.getvalue(), ".json": b'{"format": 1}'}.get(Path(name).suffix, b"row,label")
    Path("out", name).write_bytes(mine)
    before = contents("out")
    with pytest.raises(FileExistsError, match=f"would replace out.{name}"):
        report.save("out")
    assert contents("out") == before


def test_an_earlier_report_is_replaced_unless_it_is_the_input_or_linked(report):
    shutil.copytree(RELEASED, "out")
    assert json.loads(Path("out/report.json").read_text())["format"] == 1
    assert base64.b64encode(Path("out/astuteness.png").read_bytes()) in contents("out")[NAMES[4]]
    report.save("out")
    Path("out/report.html").unlink()
    report.save("out")
    assert json.loads(Path("out/report.json").read_text()) == report.results

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(report.results, "files", {"data": "out/../out/rows.csv"})
        with pytest.raises(FileExistsError, match="which this audit reads"):
            report.save("out")
    Path("out/rows.csv").rename("kept.csv")
    Path("out/rows.csv").symlink_to("../kept.csv")
    with pytest.raises(FileExistsError, match="not from an earlier report"):
        report.save("out")


@pytest.mark.slow
@pytest.mark.parametrize("share_rows", [False, True])
def test_a_shared_store_gets_no_cell_unless_the_user_asks(monkeypatch, share_rows):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri(new_store("shared")))
    values = 7000 + np.arange(12) + 0.123456
    frame = pd.DataFrame({"a": values, "name": [f"Patient-{n}" for n in range(12)]})
    frame = frame.assign(y=np.arange(12) // 6).set_axis([f"Case-{n}" for n in range(12)])
    options = {"scale": "none", "models": ["knn"], "k": 1, "share_rows": share_rows}
    report = audit(frame, "y", 0.1, **options)

    def with_cells(folder):
        marks = [b".123456", b"Patient-", b"Case-", *(value.tobytes() for value in values)]
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {path.name for path in files if any(mark in path.read_bytes() for mark in marks)}

    holders = {"rows.csv", "report.html", "report.json", "report.txt", "model.ckpt"}
    assert holders <= with_cells("shared" if share_rows else "mlruns/private")
    assert with_cells("mlruns" if share_rows else "shared") == set()
    uploaded = {path.name for path in Path("shared/artifacts").rglob("*") if path.is_file()}
    assert share_rows or uploaded == {"astuteness.png"}
    assert Path("mlruns/private", report.run_id, "scaling.csv").exists() != share_rows
    with pytest.raises(ValueError, match=r"mlflow_logger\(\.\.\., share_rows=True"):
        audit(frame, "y", logger=mlflow_logger("e"), share_rows=True)


@pytest.mark.parametrize("show", [True, False])
def test_a_long_step_is_named_off_a_terminal_once_a_minute(monkeypatch, capsys, show):
    class Ticks(threading.Event):
        def wait(self, seconds):
            steps.step = next(script, None)
            return steps.step is None

    script = iter(["forest"] * 2 + ["network"] * 13)
    steps = progress.Progress(show)
    monkeypatch.setattr(steps, "_ended", Ticks())
    with steps:
        assert not steps.bars
    lines = [line.removeprefix("Auditing, after ") for line in capsys.readouterr().err.splitlines()]
    assert lines == ["5 s: forest", "15 s: network", "75 s: network"] * show
