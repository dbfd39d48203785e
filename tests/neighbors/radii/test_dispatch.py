import numpy as np
import pytest
import torch

from lightning_robust import HistogramModule, KernelModule, KNNModule
from tests.neighbors.oracles import ORDERS, check_witnesses, sample

MODELS = {
    "1-NN": KNNModule,
    "3-NN": lambda: KNNModule(3),
    "3-NN in L∞": lambda: KNNModule(3, "linf"),
    "kernel": lambda: KernelModule(0.1),
    "histogram": lambda: HistogramModule(4),
}
every_model = pytest.mark.parametrize("name", MODELS)


@every_model
@pytest.mark.parametrize("d", [2, 5])
def test_max_radius_decides_as_the_full_bracket_does(name, d):
    points, labels, x = sample(0, 60, d, queries=12)
    model = MODELS[name]().fit(points, labels)
    y = model.predict(x)
    full = model.robust_radii(x, y)
    radius = full.upper.quantile(0.5).item()
    quick = model.robust_radii(x, y, max_radius=radius)
    check_witnesses(model, x, y, quick)
    assert torch.equal(quick.proved(radius), full.proved(radius))
    assert torch.equal(quick.refuted(radius), full.refuted(radius))


@every_model
@pytest.mark.parametrize("d", [2, 5])
def test_results_do_not_depend_on_the_batch(name, d):
    points, labels, x = sample(1, 60, d, queries=4)
    model = MODELS[name]().fit(points, labels)
    y = model.predict(x)
    together, alone = model.robust_radii(x, y), model.robust_radii(x[3:], y[3:])
    torch.testing.assert_close(together.lower[3:], alone.lower)
    torch.testing.assert_close(together.upper[3:], alone.upper)


@every_model
def test_errors_have_radius_zero_and_one_class_is_safe_everywhere(name):
    points, _, x = sample(0, 20, 2, queries=2)
    model = MODELS[name]().fit(points, np.zeros(20))
    radii = model.robust_radii(x, [0, 7])
    check_witnesses(model, x, [0, 7], radii)
    assert radii.lower.tolist() == radii.upper.tolist() == [np.inf, 0]
    assert radii.lower.dtype == radii.witness.dtype == torch.float64
    assert len(model.robust_radii(x[:0], [])) == 0


@pytest.mark.parametrize("norm", ORDERS)
def test_the_ball_is_closed(norm):
    # The boundary is exactly 1 away. Whether it is an error depends on who wins the tie.
    loses = KNNModule().fit([2, 0], [1, 0]).robust_radii([0], [0], norm, max_radius=1)
    wins = KNNModule().fit([0, 2], [0, 1]).robust_radii([0], [0], norm, max_radius=1)
    assert (loses.proved(1).item(), loses.refuted(1).item()) == (False, True)
    assert (wins.proved(1).item(), wins.refuted(1).item()) == (False, False)
    assert KNNModule().fit([0, 2], [0, 1]).robust_radii([0], [0], norm, max_radius=0).lower > 0


@pytest.mark.slow
@pytest.mark.parametrize("metric", ORDERS)
@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("kernel", [False, True])
def test_closed_form_bounds_stay_below_witnesses_in_many_dimensions(metric, norm, kernel):
    rng = np.random.default_rng(0)
    labels = np.arange(33) % 3
    points = labels[:, None] + rng.normal(0, 0.01, (33, 12))
    model = KernelModule(0.3, metric=metric) if kernel else KNNModule(3, metric)
    model.fit(points[3:], labels[3:])
    radii = model.robust_radii(points[:3], labels[:3], norm)
    check_witnesses(model, points[:3], labels[:3], radii)
    assert (radii.lower > 0.3).all()
    assert (radii.lower < radii.witness_distance).all()
    if metric == norm:  # the triangle inequality is then nearly tight
        assert (radii.upper < 1.1 * radii.lower).all()


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("bounds", [None, (0, 1)])
def test_the_attack_on_a_narrow_kernel_nears_the_exact_radius_of_one_neighbour(norm, bounds):
    points, labels, x = sample(0, 100, 20, queries=10)
    nearest = KNNModule().fit(points, labels)
    y = nearest.predict(x)
    exact = nearest.robust_radii(x, y, norm, bounds)
    radii = KernelModule(1e-4).fit(points, labels).robust_radii(x, y, norm, bounds)
    assert (radii.lower <= exact.upper + 1e-6).all()
    assert radii.upper.mean() < (1.15 if norm == "l1" else 1.05) * exact.upper.mean()


def test_a_time_budget_narrows_a_kernels_bracket():
    points, labels, x = sample(0, 40, 4, queries=2)
    model = KernelModule(0.1).fit(points, labels)
    quick = model.robust_radii(x, model.predict(x))
    patient = model.robust_radii(x, model.predict(x), time_budget=300, tolerance=1e-3)
    assert (quick.upper - quick.lower).max() > 1e-2
    assert (patient.upper - patient.lower).max() <= 1e-3


def test_a_users_kernel_has_no_lower_bound_without_the_promise():
    model = KernelModule(1.0, lambda u: 1 / (1 + u)).fit([0, 2], [0, 1])
    with pytest.warns(UserWarning, match="non_increasing=True"):
        radii = model.robust_radii([0], [0])
    assert radii.lower.item() == 0
    assert radii.upper.item() == pytest.approx(1, abs=1e-3)


def test_float32_inputs_on_the_edge_of_the_box_are_accepted():
    model = KNNModule().fit([0, 0.1], [0, 1])
    for x in (torch.tensor([0.1]), np.float32([0.1])):
        assert model.robust_radii(x, [1], bounds=(0, 0.1)).upper.item() == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"norm": "l0"}, "norm must be"),
        ({"bounds": (1, 2)}, "the threat's bounds are"),
        ({"max_radius": -1}, "max_radius"),
        ({"max_radius": np.nan}, "max_radius"),
        ({"time_budget": np.inf}, "time_budget"),
        ({"tolerance": 0}, "tolerance"),
        ({"x": [[np.nan]]}, "NaN"),
        ({"x": [[0, 0]]}, "dimension 1"),
        ({"y": [0, 1]}, "one class index for each"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        KNNModule().fit([0, 1], [0, 1]).robust_radii(**{"x": [[0]], "y": [0]} | arguments)
