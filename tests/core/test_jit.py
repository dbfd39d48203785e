import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNEL = """
from kernels.parts import step
from lightning_robust.core.jit import jit

@jit()
def twice(x):
    return step(step(x))
"""
PART = """
from kernels import sizes
from lightning_robust.core.jit import jit

@jit()
def step(x):
    return x + sizes.STEP
"""


def run():
    script = "from kernels.main import twice; print(twice(0), sum(twice.stats.cache_hits.values()))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.check_output([sys.executable, "-Bc", script], env=environment).split()


@pytest.mark.slow
def test_a_kernel_is_cached_until_a_file_that_it_draws_on_changes():
    Path("kernels").mkdir()
    for name, text in {"__init__": "", "main": KERNEL, "parts": PART, "sizes": "STEP = 1"}.items():
        Path("kernels", f"{name}.py").write_text(text)
    assert run() == [b"2", b"0"]
    assert run() == [b"2", b"1"]
    Path("kernels/sizes.py").write_text("STEP = 5")
    assert run() == [b"10", b"0"]
