import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.public_api import PIN, REFERENCE, breaks, reference, surface


def test_every_name_and_argument_is_pinned_and_every_pinned_call_still_works():
    pinned = json.loads(PIN.read_text())
    assert breaks(pinned, surface()) == []
    assert pinned == surface(), "run `make api`"


@pytest.mark.parametrize(
    ("new", "works"),
    [
        (["x", "y=None", "*", "n=1", "more=2"], True),
        (["y", "x", "*", "n=1"], False),
        (["x", "y", "*", "n=2"], False),
        (["x", "y"], False),
        (["x", "y", "*", "n=1", "needed"], False),
        (["x", "*", "y", "n=1"], False),
    ],
)
def test_the_pin_notices_what_breaks_a_call(new, works):
    assert breaks({"f": ["x", "y", "*", "n=1"]}, {"f": new}) == ([] if works else ["f"])


def test_the_reference_is_current():
    assert REFERENCE.read_text() == reference(), "run `make api`"


@pytest.mark.slow
def test_importing_loads_nothing_heavy_and_writes_nothing():
    script = """
import sys, pytorch_lightning
before = set(sys.modules)
from lightning_robust import AttackCallback, KNNModule, Threat, fit_and_certify, mlflow_logger
heavy = {"mlflow", "matplotlib", "pandas", "numba", "faiss", "torchattacks"}
print(*heavy & set(sys.modules) - before)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip(), list(Path().iterdir())) == (0, "", [])
