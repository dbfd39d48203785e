import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ROWS = """
import os
from harness import Outcome, Row, gigabytes, seconds, speedup

def hungry(job):
    job.ours(lambda: b"x" * job.scaled(10**8))
    job.baseline(lambda: sum(range(1000)), extrapolate=1e12)
    return Outcome(f"{job.scaled(100)} MB", agrees=True)

def wrong(job):
    return Outcome("a|b", agrees=job.ours(lambda: 1) == 2)

ROWS = [
    Row("good-memory", "Hungry", hungry, [speedup(2), seconds(0), gigabytes(1000)]),
    Row("good-data", "Needy", wrong, [], needs=["mnist"]),
    Row("bad-answer", "Wrong", wrong, []),
    Row("bad-death", "Dying", lambda job: os._exit(1), []),
]
"""


@pytest.fixture
def bench(tmp_path):
    for name in ("run.py", "harness.py"):
        shutil.copy(BENCHMARKS / name, tmp_path)
    (tmp_path / "bench_toy.py").write_text(ROWS)

    def run(*args):
        command = [sys.executable, "run.py", "--data-dir", "nowhere", *args]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_targets_are_judged_at_full_size_and_missing_data_is_skipped(bench):
    result = bench("good")
    tenth, full, *skipped = result.stdout.splitlines()[2:]
    assert result.returncode == 0
    assert "| 10 MB |" in tenth
    assert "met" not in tenth
    assert "(extrapolated)" in full
    assert "2× faster: met; 0 s: MISSED" in full
    assert "1000 GB: met" in full
    assert ["skipped" in line and "mnist" in line for line in skipped] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(("row", "word"), [("bad-answer", "WRONG"), ("bad-death", "CRASHED")])
def test_a_failure_is_shown_and_the_other_rows_still_run(bench, row, word):
    result = bench(row, "good-memory")
    assert result.returncode == 1
    assert result.stdout.count(word) == result.stdout.count("agrees") == 2


def test_an_unknown_row_is_refused(bench):
    assert "no row's name begins with 'typo'" in bench("typo").stderr
