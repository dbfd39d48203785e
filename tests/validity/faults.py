"""Plant one fault in a copy of the package, and count the tests that fail."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FAULTS = {
    "no factor 2": ("bounds/theorems.py", "VOTE_FACTOR = 2", "VOTE_FACTOR = 1"),
    "no KL": ("certification/exact_vote.py", "posterior.kl(prior).item()", "0.0"),
    "T = 1": ("workflows/pac_bayes/certify.py", "posterior.ledger.candidates * tried", "1"),
    "a prior trained on S": (
        "data/pac_bayes.py",
        "split.y, split.rows[part]",
        "split.y, split.rows['bound']",
    ),
    "no Monte Carlo term": ("bounds/theorems.py", "math.log(1 / delta) / terms", "0.0"),
    "a flipped interval": (
        "verification/interval_rules.py",
        "middle - spread, middle + spread",
        "middle + spread, middle - spread",
    ),
    "an open ball": ("networks/margins.py", "(margins > 0)", "(margins >= 0)"),
}
SUITES = [
    "tests/bounds/test_theorems.py",
    "tests/stochastic",
    "tests/data/test_pac_bayes.py",
    "tests/workflows/test_certify.py",
    "tests/validity",
]


def failing_tests(fault):
    """The tests that fail with this fault planted, or with none if it is None."""
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("lightning_robust", "tests"):
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / folder, Path(copy, folder), ignore=ignored)
        shutil.copy(ROOT / "pyproject.toml", copy)
        if fault is not None:
            path, original, planted = FAULTS[fault]
            source = Path(copy, "lightning_robust", path)
            source.write_text(source.read_text().replace(original, planted))
        options = ["-q", "--tb=no", "-k", "not its_place_in_the_source"]
        command = [sys.executable, "-m", "pytest", *options, *SUITES]
        result = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if result.returncode not in (0, 1):
        raise RuntimeError(result.stdout + result.stderr)
    return [line.split()[1] for line in result.stdout.splitlines() if line.startswith("FAILED")]
