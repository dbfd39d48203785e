import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_robust import Certificate
from tests.ranks import on_two_ranks
from tests.workflows import jobs


def start(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", jobs.__name__, *arguments]
    return subprocess.run(command, env=environment, timeout=240, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize(("stage", "workers"), [("prior", 1), ("posterior", 0)])
def test_a_killed_run_resumes_to_the_uninterrupted_certificate(stage, workers):
    killed = start("resumable", stage)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert Path(stage, "last.ckpt").exists()
    resumed = jobs.resumable(workers=workers)
    assert resumed == jobs.resumable(folder="uninterrupted")
    assert resumed.priors == 8


@pytest.mark.slow
def test_two_ranks_give_the_certificate_of_one_and_count_each_example_once():
    assert on_two_ranks(jobs.certify_together) == [0, 0]
    certificates = [Certificate.load(path) for path in Path().glob("*.json")]
    assert certificates == [certificates[0]] * 4
    assert (certificates[0].m, certificates[0].priors) == (451, 2)
    assert len({path.read_text() for path in Path().glob("*.txt")}) == 1
