import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.stats import binomtest
from torchmetrics import MetricCollection

from lightning_robust.metrics import functional as F
from lightning_robust.metrics.astuteness import Astuteness, AstutenessCurve, MeanRobustRadius
from lightning_robust.metrics.risks import AdversarialAccuracy, AveragedMaxRisk, AveragedRisk


def cases(seed=0):
    """(metric, function, arguments, the answer by NumPy) for every metric."""
    random = np.random.default_rng(seed)
    radii = random.integers(0, 5, 23) / 4
    y = random.integers(0, 3, 23)
    preds = np.where(random.random((23, 4)) < 0.8, y[:, None], 2)
    wrong, grid = preds != y[:, None], [0.5, 0.0, 0.8]
    r, p = (torch.tensor(radii),), (torch.tensor(preds), torch.tensor(y))
    return [
        (Astuteness(0.5), lambda r: F.astuteness(r, 0.5), r, np.mean(radii > 0.5)),
        (
            AstutenessCurve(grid),
            lambda r: F.astuteness_curve(r, grid),
            r,
            np.mean(radii[:, None] > grid, 0),
        ),
        (MeanRobustRadius(), F.mean_robust_radius, r, radii.mean()),
        (AdversarialAccuracy(), F.adversarial_accuracy, p, 1 - wrong.any(1).mean()),
        (AveragedRisk(), F.averaged_risk, p, wrong.mean()),
        (AveragedMaxRisk(), F.averaged_max_risk, p, wrong.any(1).mean()),
    ]


@given(seed=st.integers(0, 99), batch=st.integers(3, 23))
def test_classes_and_functions_equal_numpy(seed, batch):
    for metric, function, arguments, expected in cases(seed):
        with torch.inference_mode():
            metric.reset()
        for part in zip(*(a.split(batch) for a in arguments), strict=True):
            torch.testing.assert_close(metric(*part), function(*part))
        np.testing.assert_allclose(metric.compute(), expected)
        np.testing.assert_allclose(function(*arguments), expected)


def test_a_collection_keeps_apart_metrics_that_agree_on_the_first_batch():
    radii = MetricCollection({"small": Astuteness(0.1), "large": Astuteness(0.2)})
    for batch in ([0.0, 0.5], [0.15, 0.15]):
        radii.update(torch.tensor(batch))
    assert radii.compute() == {"small": 0.75, "large": 0.25}
    risks = MetricCollection([AdversarialAccuracy(), AveragedMaxRisk(), AveragedRisk()])
    for batch in ([[0, 0], [1, 1]], [[0, 1], [0, 1]]):
        risks.update(torch.tensor(batch), torch.tensor([0, 0]))
    assert risks.compute() == {
        "AdversarialAccuracy": 0.25,
        "AveragedMaxRisk": 0.75,
        "AveragedRisk": 0.5,
    }


def test_a_module_cast_to_bfloat16_does_not_round_the_sum():
    metric = MeanRobustRadius().to(torch.bfloat16)
    metric.update(torch.tensor([0.123456], dtype=torch.float64))
    assert metric.compute().item() == 0.123456


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_the_interval_is_scipys(hits):
    metric, curve = Astuteness(0.5), AstutenessCurve([0.5, 2])
    for m in (metric, curve):
        m.update((torch.arange(20) < hits).double())
    expected = binomtest(hits, 20).proportion_ci(0.9, "exact")
    np.testing.assert_allclose(metric.interval(0.1), expected, atol=1e-9)
    np.testing.assert_allclose([end[0] for end in curve.interval(0.1)], expected, atol=1e-9)


def test_the_curve_is_plotted_against_the_radius():
    curve = AstutenessCurve([0.2, 0.0])
    curve.update(torch.tensor([0.1, math.inf]))
    _, axes = curve.plot(ax=Figure().subplots())
    assert axes.lines[0].get_xydata().tolist() == [[0.0, 1.0], [0.2, 0.5]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Astuteness(-1), "not negative"),
        (lambda: F.astuteness(torch.tensor([math.nan]), 0.1), "NaN"),
        (lambda: F.astuteness(torch.ones(2, 2), 0.1), "shape"),
        (lambda: F.averaged_risk(torch.ones(2, 2), torch.tensor([0, 1])), "argmax"),
        (lambda: F.averaged_risk(torch.tensor([0]), torch.tensor([0, 1])), "shape"),
        (lambda: Astuteness(0.1).interval(1.0), "delta"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
