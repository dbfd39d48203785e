import json
import subprocess
import sys
from pathlib import Path

from tests.public_api import PIN, REFERENCE, reference, surface


def positional(words):
    return words[: next((i for i, word in enumerate(words) if word[0] == "*"), len(words))]


def test_every_released_call_still_works_and_nothing_is_exported_unpinned():
    released, current = json.loads(PIN.read_text()), surface()
    assert current.keys() == released.keys(), "names may only be added; then run `make api`"
    for name, words in released.items():
        assert positional(current[name])[: len(positional(words))] == positional(words), name
        assert set(words) <= set(current[name]), name
        assert all("=" in new or new[0] == "*" for new in set(current[name]) - set(words)), name


def test_the_reference_is_current():
    assert REFERENCE.read_text() == reference(), "run `make api`"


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
