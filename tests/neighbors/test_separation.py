import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from lightning_robust import Threat, prune
from lightning_robust.neighbors import separation as module
from lightning_robust.neighbors.conflicts import screen
from lightning_robust.neighbors.separation import separation
from tests.neighbors.test_pruning import METRICS, samples


@settings(max_examples=100)
@given(samples(st.integers(1, 150), st.integers(1, 7)))
def test_equals_brute_force(sample):
    x, y, threat = sample
    expected = cdist(x, x, METRICS[threat.norm])[y[:, None] != y].min(initial=math.inf)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screen, "BLOCK", 16)
        patch.setattr(module, "QUERIES_AT_ONCE", 16)
        assert separation(x, y, threat.norm) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("norm", METRICS)
@pytest.mark.parametrize("features", [2, 40])
def test_pruning_starts_at_half_of_it(norm, features):
    rng = np.random.default_rng(0)
    x, y = rng.random((200, features)), rng.integers(3, size=200)
    half = separation(x, y, norm) / 2
    assert prune(x, y, Threat(norm, half)).dropped == 1
    assert prune(x, y, Threat(norm, np.nextafter(half, 0))).dropped == 0


def test_an_unknown_norm_and_a_huge_job_are_refused():
    with pytest.raises(ValueError, match="norm must be"):
        separation([0, 1], [0, 1], "l3")
    with pytest.raises(ValueError, match="more than the limit"):
        separation(np.zeros((1_100_000, 10)), np.arange(1_100_000) % 2)
