import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.nn.functional import cross_entropy

from lightning_robust import Threat, margin_bounds
from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.training.initialization import initialize_for_intervals
from lightning_robust.networks.training.losses import (
    consistency_loss,
    log_probabilities,
    with_cross_entropy,
)
from lightning_robust.networks.training.shrinking import shrunk
from lightning_robust.threat.region import Region

seeds = st.integers(0, 10**6)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_margin_bounds_and_their_gradients_are_exact_on_a_linear_model(norm, dual):
    torch.manual_seed(0)
    net, x, y = nn.Linear(5, 3), torch.randn(6, 5), torch.arange(6) % 3
    lengths = (net.weight[y][:, None] - net.weight).norm(dual, dim=-1)
    exact = net(x).gather(1, y[:, None]) - net(x) - 0.3 * lengths
    bounds = margin_bounds(net, x, y, Threat(norm, 0.3))
    torch.testing.assert_close(bounds, exact)
    ours, theirs = (torch.autograd.grad(cross_entropy(-m, y), net.weight) for m in (bounds, exact))
    torch.testing.assert_close(ours, theirs)


@given(seeds)
def test_margin_bounds_lie_below_the_margins_on_a_grid(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(2, 6), nn.ReLU(), nn.Linear(6, 3))
    x, y = torch.randn(1, 2), torch.tensor([seed % 3])
    steps = torch.linspace(-0.2, 0.2, 9)
    logits = net(x + torch.cartesian_prod(steps, steps))
    least = (logits[:, y] - logits).amin(0)
    assert (margin_bounds(net, x, y, Threat("linf", 0.2)) <= least + 1e-6).all()


def test_batch_norm_bounds_the_box_with_the_clean_statistics_and_gradients_through_them():
    torch.manual_seed(0)
    first, norm, last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
    x, y = 5 + torch.randn(8, 3), torch.arange(8) % 2
    bounds = margin_bounds(nn.Sequential(first, norm, nn.ReLU(), last), x, y, Threat("linf", 0.1))

    z = first(x)
    scale = (z.var(0, correction=0) + norm.eps).rsqrt()
    middle, spread = (z - z.mean(0)) * scale, 0.1 * first.weight.abs().sum(1) * scale
    low, high = (middle - spread).relu()[:, None], (middle + spread).relu()[:, None]
    gaps = last.weight[y][:, None] - last.weight
    expected = (gaps * torch.where(gaps > 0, low, high)).sum(-1) + last.bias[y, None] - last.bias
    torch.testing.assert_close(bounds, expected, atol=1e-4, rtol=0)
    ours, theirs = (torch.autograd.grad(m.sum(), first.weight) for m in (bounds, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert norm.num_batches_tracked == 1


@given(seeds)
def test_the_consistency_loss_is_the_papers(seed):
    torch.manual_seed(seed)
    logits, y = 3 * torch.randn(2, 5, 4), torch.randint(4, (5,))
    mean = Categorical(logits.softmax(-1).mean(0))
    each = [
        cross_entropy(copy, y, reduction="none") + 5 * kl_divergence(mean, Categorical(logits=copy))
        for copy in logits
    ]
    found = consistency_loss(torch.stack([margins_of(copy, y) for copy in logits]), 5, 0.5)
    torch.testing.assert_close(found, sum(each) / 2 + 0.5 * mean.entropy(), atol=1e-4, rtol=1e-4)


def test_any_loss_passes_through_a_cross_entropy_with_its_gradient():
    torch.manual_seed(0)
    loss = torch.tensor([1e-4, 0.3, 5.0, 400.0], requires_grad=True)
    logits, y = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, 2, 0])
    scores = log_probabilities(with_cross_entropy(margins_of(logits, y), loss))
    found = cross_entropy(scores, y, reduction="none")
    found.sum().backward()
    torch.testing.assert_close(found, loss)
    torch.testing.assert_close(loss.grad, torch.ones(4), atol=1e-2, rtol=0)
    torch.testing.assert_close(logits.grad, torch.zeros(4, 3))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_shrunk_region_has_its_share_of_the_size_and_touches_the_anchor(norm):
    x, anchor = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.9, 0.5]])
    part = shrunk(Region(x, Threat(norm, 0.4)).enclosure(), anchor, 0.25)
    expected = [[0.7, 0.4], [0.9, 0.6], *([[0.8, 0.5], [0.1, 0.1]] if norm == "l2" else [])]
    found = [*itertools.chain(*(values[0].tolist() for values in part if values is not None))]
    assert found == pytest.approx([*itertools.chain(*expected)], abs=1e-6)


def test_the_initialisation_keeps_intervals_from_growing_and_spares_frozen_layers():
    net = nn.Sequential(nn.Conv2d(20, 40, 3), nn.Linear(500, 50), nn.Linear(4, 4))
    frozen = net[2].requires_grad_(False).weight.clone()
    initialize_for_intervals(net, torch.Generator().manual_seed(0))
    for layer in net[:2]:
        assert layer.weight.flatten(1).abs().sum(1).mean().item() == pytest.approx(2, rel=0.05)
    assert torch.equal(net[2].weight, frozen)


def test_the_initialisation_names_the_layers_whose_weights_it_cannot_draw():
    net = nn.Sequential(nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    with pytest.warns(UserWarning, match=r"leaves the layers \['1'\] as they are"):
        initialize_for_intervals(net, torch.Generator().manual_seed(0))
