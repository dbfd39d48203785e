import math

import numpy as np
import pytest
import torch

from lightning_robust import Threat
from lightning_robust.threat import check_inputs, threat_to_dict


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("l3", 0.1), "norm"),
        (("l2", -0.1), "radius"),
        (("l2", math.nan), "radius"),
        (("l2", math.inf), "radius"),
        (("l2", 0.1, (1, 0)), "bounds"),
        (("l2", 0.1, (0, 1, 2)), "bounds"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Threat(*arguments)


def test_it_holds_plain_floats_and_round_trips():
    threat = Threat("linf", np.float32(0.5), [np.int64(0), 1])
    assert {type(value) for value in (threat.radius, *threat.bounds)} == {float}
    assert Threat(**threat_to_dict(threat)) == threat


def test_inputs_on_the_boxs_edge_pass_and_others_do_not():
    threat = Threat("linf", 0.01, (0, 0.1))
    check_inputs(torch.tensor([0.0, 0.1]), threat)
    with pytest.raises(ValueError, match=r"range from -0\.42 to 0\.1"):
        check_inputs(torch.tensor([-0.42, 0.1]), threat)
    with pytest.raises(ValueError, match="NaN"):
        check_inputs(torch.tensor([0.0, math.nan]))
