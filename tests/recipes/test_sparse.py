"""Sparse weights in the recipe for certified training."""

import math

import certified_training
import pytest
import torch
from _classifier import batch_norm_cnn
from _cli import run
from _sparse import fold, make_sparse


def sparse_cnn(spread):
    torch.manual_seed(0)
    net = batch_norm_cnn((12, 32), 64, gray_kernel=3)
    make_sparse(net, spread)
    return net


@pytest.mark.parametrize("spread", [0.01, 0.5])
def test_each_unit_starts_as_a_copy_of_one_input(spread):
    net = sparse_cnn(spread)
    for layer in (net[3], net[7]):
        sizes = layer.weight.flatten(1).abs()
        assert (sizes == 1).sum(1).eq(1).all()
        assert sizes.sum(1).mean().item() - 1 == pytest.approx(spread, rel=0.1)


def test_the_first_layer_overlooks_no_pixel():
    first = sparse_cnn(1e-6)[0]
    dots = torch.eye(28 * 28).view(-1, 1, 28, 28)
    assert first(dots).flatten(1).amax(1).min() > 0.99


def test_folding_leaves_an_ordinary_network_with_the_same_answers():
    net, x = sparse_cnn(0.5).eval(), torch.rand(8, 1, 28, 28)
    before = net(x)
    fold(net)
    ordinary = batch_norm_cnn((12, 32), 64, gray_kernel=3).eval()
    ordinary.load_state_dict(net.state_dict())
    assert torch.equal(ordinary(x), before)


@pytest.mark.parametrize("spread", [0, -1, math.inf, math.nan])
def test_a_spread_that_cannot_train_is_refused(spread):
    with pytest.raises(ValueError, match="spread must be positive"):
        sparse_cnn(spread)


@pytest.mark.slow
def test_a_finished_checkpoint_gives_the_same_proofs(bars):
    flags = f"{bars} --sparse true --channels [4,8] --hidden 16 --epochs 3 --batch-size 32 "
    flags += "--learning-rate 0.02 --averaged-epochs 1 --split test --checkpoint saved/net.ckpt"
    first = run(certified_training.main, flags.split())
    # Another seed starts from other weights, which the checkpoint must replace.
    second = run(certified_training.main, [*flags.split(), "--seed", "1"])
    assert torch.allclose(second.margin, first.margin, equal_nan=True)
    assert first.lower > 0.5
