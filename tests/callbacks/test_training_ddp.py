import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.callbacks import training_ranks as two_ranks


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, to save their imports")
def test_two_ranks_train_and_smooth_like_one():
    settings = {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, two_ranks.__file__]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)
    for name in ("sabr", "noise", "ibp"):
        first, second = (torch.load(f"{name}-2-{rank}.pt") for rank in range(2))
        assert torch.equal(first["weights"], second["weights"])

    two_ranks.train("ibp")
    alone = torch.load("ibp-1-0.pt")
    torch.testing.assert_close(first["weights"], alone["weights"])
    assert alone["proved"].any()
    assert torch.equal(first["proved"], alone["proved"])
    assert max(first["passes"], second["passes"]) < 0.8 * alone["passes"]
