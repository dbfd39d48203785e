"""Plant one fault in a copy of the package, and see whether the tests notice."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Fault(NamedTuple):
    path: str
    original: str
    planted: str
    tests: str


def simulation(name):
    return (
        f"tests/validity/test_simulation.py::test_sharp_bounds_fail_at_most_as_delta_allows[{name}]"
    )


SHIFT = "bounds/theorems.py", "- math.sqrt(2 * budget)"
LINEAR = "tests/networks/verification/test_linear.py"
BRANCH = "tests/networks/verification/test_branch.py"
CUTS = f"{BRANCH}::test_cuts_keep_the_counterexample"
PLANES = f"{BRANCH}::test_planes_and_clipping_keep_the_counterexample"
FAULTS = {
    "half the shift": Fault(
        *SHIFT, "- math.sqrt(budget / 2)", simulation("a shift of 2 at the budget")
    ),
    "no shift": Fault(*SHIFT, "", simulation("a shift of 2 at the budget")),
    "no density ratio": Fault(
        "bounds/theorems.py", "max(log_ratio +", "max(", simulation("a shift of 8 without a budget")
    ),
    "no factor 2": Fault(
        "bounds/theorems.py",
        "VOTE_FACTOR = 2",
        "VOTE_FACTOR = 1",
        simulation("a bare majority errs"),
    ),
    "no KL": Fault(
        "votes/exact_vote.py",
        "posterior.kl(prior).item()",
        "0.0",
        simulation("a shift of 8, one voter of the exact vote"),
    ),
    "T = 1": Fault(
        "pac_bayes/certify.py",
        "posterior.ledger.candidates * tried",
        "1",
        simulation("the best of 20 rough voters"),
    ),
    "a prior trained on S": Fault(
        "pac_bayes/datamodule.py",
        "self.rows = split.rows[part]",
        "self.rows = split.rows['bound']",
        simulation("a prior that memorises"),
    ),
    "no Monte Carlo term": Fault(
        "bounds/theorems.py",
        "math.log(1 / delta) / terms",
        "0.0",
        "tests/validity/test_simulation.py::test_the_monte_carlo_bound_alone",
    ),
    "a flipped interval": Fault(
        "networks/verification/intervals.py",
        "- torch.cat(in_box)",
        "+ torch.cat(in_box)",
        simulation("a threshold's worst case"),
    ),
    "a tie counts as right": Fault(
        "networks/calling/margins.py",
        "(margins > 0)",
        "(margins >= 0)",
        simulation("every voter ties"),
    ),
    "half a relaxation's intercept": Fault(
        "networks/verification/linear/relaxations.py",
        "half_height = chord_height(z, chord) / 2\n    slope",
        "half_height = chord_height(z, chord) / 4\n    slope",
        LINEAR,
    ),
    "no room for float32": Fault(
        "networks/verification/linear/deviations.py", "float32).eps", "float64).eps", LINEAR
    ),
    "a pass's far end as its near one": Fault(
        "networks/verification/linear/deviations.py", "widest, alpha=2", "widest, alpha=0", LINEAR
    ),
    "a split's sign": Fault(
        "networks/verification/branch/tree.py", "2 * cell + 2]", "2 * cell + 1]", CUTS
    ),
    "a plane that cuts its ReLU": Fault(
        "networks/verification/branch/duality.py",
        ".maximum(lifted)",
        ".minimum(lifted) * 0.9",
        PLANES,
    ),
    "a cut that is too short": Fault(
        "networks/verification/branch/duality.py",
        "0.99 * proof.bounds",
        "30 * proof.bounds",
        CUTS,
    ),
    "a cut's sign": Fault(
        "networks/verification/branch/cuts.py",
        "(excluded > 0) * INACTIVE + (excluded < 0)",
        "(excluded < 0) * INACTIVE + (excluded > 0)",
        CUTS,
    ),
    "clipping too much": Fault(
        "networks/verification/branch/duality.py",
        "goals.floor + rows.floor @ weights",
        "goals.floor + (rows.floor + 0.1) @ weights",
        PLANES,
    ),
    "a tree's < as ≤": Fault(
        "estimators/from_xgboost.py",
        "in_float32(strict=True)",
        "in_float32(strict=False)",
        "tests/estimators/test_trees.py",
    ),
    "a laxer smoothing threshold": Fault(
        "smoothing/statistics.py",
        "-deviations * (1 + _SLACK)",
        "-deviations * 0.9",
        "tests/smoothing",
    ),
    "a kernel's chord too low": Fault(
        "neighbors/radii/kernel_margins.py",
        "total += weight - rise * up",
        "total += weight - 1.5 * rise * up",
        "tests/neighbors/radii/test_kernels.py",
    ),
}


def first_failure(fault):
    """The first of the fault's tests that fails once it is planted, or None."""
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("lightning_robust", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        shutil.copy(ROOT / "pyproject.toml", copy)
        source = Path(copy, "lightning_robust", fault.path)
        source.write_text(source.read_text().replace(fault.original, fault.planted))
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", fault.tests]
        result = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if result.returncode not in (0, 1):
        raise RuntimeError(result.stdout + result.stderr)
    failed = (line for line in result.stdout.splitlines() if line.startswith("FAILED"))
    return next((line.split("::")[1].split(" - ")[0] for line in failed), None)
