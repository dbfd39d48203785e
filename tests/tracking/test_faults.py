import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_robust.tracking.store import existing_store
from tests.tracking.faults import STEPS, WRITERS


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends POSIX signals")
def test_processes_that_crowd_a_new_store_or_are_interrupted():
    done = subprocess.run(
        [sys.executable, "-m", "tests.tracking.faults"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    client = existing_store("mlruns")

    def runs(experiment):
        found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        return {run.info.run_name: run.info for run in found}

    crowd = runs("crowd")
    assert len(crowd) == WRITERS, done.stderr
    for name, run in crowd.items():
        values = sorted(point.value for point in client.get_metric_history(run.run_id, "value"))
        assert values == [int(name) * 100 + step for step in range(STEPS)]
        assert Path(client.download_artifacts(run.run_id, "number.txt", ".")).read_text() == name
        assert run.status == "FINISHED"

    # A process that dies at once cannot write, so its run stays RUNNING.
    assert {name: run.status for name, run in runs("signals").items()} == {
        "SIGINT fit": "KILLED",
        "SIGINT block": "KILLED",
        "SIGTERM fit": "KILLED",
        "SIGTERM block": "RUNNING",
        "SIGKILL fit": "RUNNING",
        "SIGKILL block": "RUNNING",
    }
