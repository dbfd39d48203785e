import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_MODEL_CATALOG_URI="")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parents[1]


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def pytest_collectstart():
    seed()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":
        seed()


@pytest.fixture(autouse=True)
def seeded():
    """No test's draws depend on chance, or on the tests that its worker ran before it."""
    seed()


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Keep each test's runs and checkpoints out of the project and out of the user's store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture
def real_data():
    """MNIST and the LIBSVM tables, which are not part of the repository."""
    directory = Path(os.environ.get("LIGHTNING_ROBUST_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("set LIGHTNING_ROBUST_DATA to a folder with mnist/ and tabular/")
    return directory


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    """A test that takes this runs on the CPU, and on CUDA too where there is one."""
    return torch.device(request.param)
