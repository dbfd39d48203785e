import pytest
import torch

from tests.callbacks import training_ranks as two_ranks
from tests.ranks import on_two_ranks


@pytest.mark.slow
def test_two_ranks_train_and_smooth_like_one():
    assert on_two_ranks(two_ranks.train_each) == [0, 0]
    for name in ("sabr", "noise", "ibp"):
        first, second = (torch.load(f"{name}-2-{rank}.pt") for rank in range(2))
        assert torch.equal(first["weights"], second["weights"])

    two_ranks.train("ibp")
    alone = torch.load("ibp-1-0.pt")
    torch.testing.assert_close(first["weights"], alone["weights"])
    assert alone["proved"].any()
    assert torch.equal(first["proved"], alone["proved"])
    assert max(first["passes"], second["passes"]) < 0.8 * alone["passes"]
