from pathlib import Path

import pytest
from _cli import run
from audit import main
from sklearn.datasets import load_wine

from lightning_robust.workflows.runs import load_results
from tests.tracking.stores import new_store

CONFIG = str(Path(__file__).parents[2] / "recipes" / "configs" / "audit.yaml")


def test_the_shipped_config_audits_a_csv(capsys):
    wine = load_wine(as_frame=True).frame.rename(columns={"target": "class"})
    wine.to_csv("wine.csv", sep=";", decimal=",")
    new_store()
    small = ["--models", "[knn]", "--k", "1", "--test-size", "10", "--ignore", "hue"]
    report = run(main, ["wine.csv", "--config", CONFIG, *small])

    shown = capsys.readouterr().out
    assert "178 rows, 12 features and 3 classes" in shown
    assert "L∞ radius 0.05" in shown
    assert report.summary.accuracy.min() >= 0.8
    assert len(Path("outputs/audit/rows.csv").read_text().splitlines()) == 179
    assert load_results("audit").run_name.tolist() == ["wine.csv", "1-NN", "1-NN, pruned"]
    assert len(list(Path("mlruns/artifacts", report.run_id).rglob("astuteness.png"))) == 1


def test_a_missing_file_is_one_line():
    with pytest.raises(SystemExit, match=r"^error: .*No such file.*nothing\.csv'$"):
        run(main, ["nothing.csv", "--label", "a"])
