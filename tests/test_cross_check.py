import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lightning_robust import SmoothedModule, robust_radii, verify
from tests import cross_check
from tests.cross_check import MODELS, THREATS, by_the_callback, case, predict, threat_and_steps

ACCEPTED = [(name, kind) for name, (_, kinds, _) in MODELS.items() for kind in kinds]
REFUSED = [(name, kind) for name in MODELS for kind in THREATS if (name, kind) not in ACCEPTED]


@pytest.mark.parametrize(("name", "kind"), ACCEPTED)
@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers(0, 10**6), radius=st.sampled_from([0.1, 0.04, 0.25]))
def test_proved_then_brute_force_then_attacked(name, kind, seed, radius):
    (model, x, y), (threat, steps), method = (
        case(name, seed),
        threat_and_steps(kind, radius),
        MODELS[name][2],
    )
    grid = (x[:, None] + steps * (1 - 1e-9)).flatten(0, 1)
    broken = (predict(model, grid).view(len(x), -1) != y[:, None]).any(1)
    verdicts = verify(model, x, y, threat, method=method)
    logged = by_the_callback(model, x, y, threat, method)
    radii = robust_radii(model, x, y, threat, method=method, tolerance=threat.radius / 2)

    proved = torch.stack([verdicts.proved, logged.proved, radii.proved(threat.radius)])
    refuted = torch.stack([verdicts.refuted, logged.refuted, radii.refuted(threat.radius)])
    assert not (proved.any(0) & (broken | refuted.any(0))).any()
    assert torch.equal(verdicts.proved, logged.proved)
    if not isinstance(model, SmoothedModule):  # Its tests at one radius and for radii differ.
        assert refuted[:, 0].all()
        assert torch.equal(proved[0], proved[2])
    if name not in ("smoothed", "anything else", "network, intervals") and radius <= 0.1:
        assert verdicts.undecided.sum() <= 3

    for found in (verdicts, logged):
        witness = torch.as_tensor(found.witness)
        assert (predict(model, witness) != y)[found.refuted].all()
        change = witness - x
        assert ((steps.amin(0) - 1e-12 <= change) & (change <= steps.amax(0) + 1e-12)).all()
        if kind in ("l1", "l2"):
            assert (change.norm(int(kind[1]), dim=1) <= radius + 1e-12).all()


@pytest.mark.parametrize(("name", "kind"), REFUSED)
def test_every_other_threat_is_refused_by_name(name, kind):
    with pytest.raises(ValueError, match="budgets" if kind == "budgets" else "L1"):
        verify(*case(name, 0), threat_and_steps(kind, 0.1)[0])


def test_two_ranks_agree_with_one():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, cross_check.__file__], env=environment, check=True, timeout=600)
    assert torch.load("0.pt") == torch.load("1.pt") == cross_check.everything()
