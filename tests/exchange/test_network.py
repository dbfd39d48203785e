import copy
import gzip
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from torch import nn

from lightning_robust import (
    NoProofWarning,
    OutputRange,
    SmoothedModule,
    Threat,
    UnsupportedOperation,
    certify_network,
    load_onnx,
    verify,
)
from lightning_robust.exchange import arithmetic
from lightning_robust.exchange.program import OPERATORS
from tests.exchange.files import exported, in_onnxruntime, written
from tests.networks.verification.parts import HEADS, LAYERS, Function, conv

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.NoProofWarning")
X = torch.rand(12, 2, 4, 4, generator=torch.Generator().manual_seed(0))
# Torch's exporter refuses these, or writes another function.
NOT_EXPORTED = ("adaptive pools", "negative divisor", "rms norm", "sync batch norm")
NEW_EXPORTER = pytest.mark.skipif(torch.__version__ < "2.9", reason="not yet its default exporter")
OPEN_BATCH = {"dynamic_axes": {"x": {0: "batch"}}}


def small(*middle, head=0):
    torch.manual_seed(0)
    net = nn.Sequential(conv(), *(layer() for layer in middle), HEADS[head]()).eval()
    net[0].weight.data *= 4
    *_, bias = net.parameters()
    bias.data -= net(X).mean(0)  # So that the classes compete.
    return net


def require_same_verdicts(net, loaded, x=X):
    y = net(x).argmax(1)
    threat = Threat("linf", 0.01, (0, 1))
    ours, original = (verify(each, x, y, threat, progress=False) for each in (loaded, net))
    assert torch.equal(ours.proved, original.proved)
    assert torch.equal(ours.refuted, original.refuted)
    return ours


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in NOT_EXPORTED])
def test_each_exported_operation_is_read_and_can_be_proved(name):
    net = small(LAYERS[name])
    loaded = load_onnx(exported(net, X[:1]))
    torch.testing.assert_close(loaded(X), net(X), rtol=1e-4, atol=1e-5)
    wanted = OutputRange(net(X[:2]) - 0.1, net(X[:2]) + 0.1)
    threat = Threat("linf", 1e-5)
    assert certify_network(loaded, (X[:2], wanted), threat, method="intervals").empirical == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "options", "head"),
    [
        (1, {}, 0),
        (5, {}, 2),
        (2, OPEN_BATCH, 2),
        (1, {"opset_version": 11}, 1),
        pytest.param(
            2, {"dynamo": True, "verbose": False}, 2, marks=[pytest.mark.slow, NEW_EXPORTER]
        ),
    ],
)
def test_an_exported_network_gets_the_same_verdicts(batch, options, head, device):
    middle = (LAYERS[name] for name in ("batch norm", "ReLU", "softplus", "residual"))
    net = small(*middle, head=head)
    loaded = load_onnx(exported(net, X[:batch], **options)).to(device)
    verdicts = require_same_verdicts(net.to(device), loaded, X.to(device))
    assert verdicts.proved.any()
    assert verdicts.refuted.any()


@pytest.mark.parametrize("tail", [nn.Sigmoid(), Function(lambda z: z.softmax(1).log())])
def test_a_last_squashing_is_seen_through(tail):
    net = small(nn.ReLU).append(tail)
    assert require_same_verdicts(net, load_onnx(exported(net, X[:1]))).proved.any()


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Function(lambda x, layer: layer(x)[0][:, -1], nn.LSTM(4, 3, batch_first=True)),
        lambda: Function(
            lambda x, layer: layer(x)[0].mean(1), nn.GRU(4, 3, batch_first=True, bidirectional=True)
        ),
        lambda: Function(
            lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(4, 2, batch_first=True)
        ),
    ],
)
def test_sequence_layers_are_read(make, batch):
    torch.manual_seed(0)
    net = make()
    x = X[:, 0]
    loaded = load_onnx(exported(net, x[:batch]))
    torch.testing.assert_close(loaded(x), net(x).flatten(1), rtol=1e-4, atol=1e-5)


def numbers(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


UNEVEN = {"kernel_shape": [2, 3], "pads": [0, 1, 1, 0], "strides": [1, 2]}


@pytest.mark.parametrize(
    ("operator", "constants", "attributes", "opset"),
    [
        ("Conv", [numbers(3, 2, 2, 2)], {"auto_pad": "SAME_UPPER"}, 13),
        ("Conv", [numbers(3, 2, 2, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}, 13),
        ("ConvTranspose", [numbers(2, 3, 2, 3)], UNEVEN, 13),
        ("MaxPool", [], UNEVEN, 13),
        ("AveragePool", [], UNEVEN, 13),
        ("AveragePool", [], UNEVEN | {"count_include_pad": 1}, 13),
        ("GlobalMaxPool", [], {}, 13),
        ("Transpose", [], {}, 13),
        ("Softmax", [], {"axis": 2}, 11),
        ("Pad", [], {"pads": [0, 0, 1, 0, 0, 1, 0, 2], "value": 0.5}, 9),
        ("Slice", [[-1], [-9], [3], [-2]], {}, 13),
        ("Gather", [[[-1, 0]]], {"axis": 2}, 13),
        ("Tile", [[2, 1, 1, 2]], {}, 13),
        ("Expand", [[3, 1, 1, 1, 1]], {}, 13),
        ("ReduceSum", [[0, -1]], {"keepdims": 0}, 13),
        ("ReduceMax", [], {}, 13),
        ("MatMul", [numbers(4)], {}, 13),
        ("MatMul", [numbers(2, 4, 3)], {}, 13),
        ("Sub", [numbers(3, 1, 1, 4)], {}, 13),
        ("PRelu", [numbers(4)], {}, 13),
        ("Einsum", [numbers(4, 2)], {"equation": "bchw,wc->bh"}, 13),
        ("Upsample", [np.array([1, 1, 1.5, 2], np.float32)], {}, 9),
    ],
)
def test_what_other_exporters_write_is_read_as_onnxruntime_does(
    operator, constants, attributes, opset
):
    named = {f"c{place}": np.array(value) for place, value in enumerate(constants)}
    node = make_node(operator, ["x", *named], ["y"], **attributes)
    path = written([node], [1, 2, 4, 4], named, opset)
    ours = load_onnx(path)(X - 0.5).reshape(len(X), -1)
    torch.testing.assert_close(ours, in_onnxruntime(path, X - 0.5))


def test_a_misreading_proves_nothing_and_witnesses_are_onnxruntimes(monkeypatch):
    net = small(nn.ReLU)
    loaded = load_onnx(exported(net, X[:1]))
    misread = arithmetic._entrywise(lambda z: 1.05 * z.relu())
    monkeypatch.setitem(OPERATORS, "Relu", misread)
    y = net(X).argmax(1)
    with pytest.warns(NoProofWarning):
        verdicts = verify(loaded, X, y, Threat("linf", 0.03), progress=False)
    assert not verdicts.proved.any()
    assert verdicts.refuted.any()
    wrong = in_onnxruntime("net.onnx", verdicts.witness).argmax(1) != y
    assert torch.equal(wrong, verdicts.refuted)


def test_a_smoothed_network_counts_onnxruntimes_votes(monkeypatch):
    net = small(nn.ReLU)
    loaded = load_onnx(exported(net, X[:2], **OPEN_BATCH))
    monkeypatch.setitem(OPERATORS, "Relu", arithmetic._entrywise(torch.neg))
    y = net(X).argmax(1)
    ours, original = (
        verify(SmoothedModule(each, 0.02, samples=200), X, y, Threat("l2", 0.01), progress=False)
        for each in (loaded, net)
    )
    assert original.proved.any()
    assert torch.equal(ours.proved, original.proved)


def test_once_it_is_trained_the_module_is_the_real_model():
    loaded = load_onnx(exported(small(nn.ReLU), X[:1]))
    before = loaded(X).argmax(1)
    for other in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        (-other(X)[:, 1].mean()).backward()
        torch.optim.SGD(other.parameters(), 1).step()
        assert (other(X).argmax(1) == 1).all()
        verdicts = verify(other, X, torch.ones_like(before), Threat("l2", 0.01), method="intervals")
        assert verdicts.proved.all()
    assert (before != 1).any()


def test_a_resume_file_tells_graphs_with_the_same_weights_apart():
    def run(operator):
        path = written([make_node(operator, ["x"], ["y"])], [1, 2, 4, 4])
        wanted = OutputRange(-1, 0.995)
        return verify(load_onnx(path), X, wanted, Threat("linf", 0.01), resume="run.pt")

    assert run("Tanh").proved.all()
    assert run("Tanh").proved.all()
    with pytest.raises(ValueError, match="another model"):
        run("Relu")


def test_examples_may_be_flat_and_a_file_compressed():
    net = small(nn.ReLU)
    Path("other.onnx.gz").write_bytes(gzip.compress(exported(net, X[:1]).read_bytes()))
    loaded = load_onnx("other.onnx")
    torch.testing.assert_close(loaded(X.flatten(1)), net(X))
    with pytest.raises(ValueError, match=r"takes examples of shape \(2, 4, 4\)"):
        loaded(X.permute(0, 2, 3, 1))


def test_an_unknown_operator_is_named():
    path = written([make_node("Det", ["x"], ["y"], name="last")], [1, 2, 2])
    with pytest.raises(UnsupportedOperation, match=r"net.onnx.*Det \(node 'last'\)"):
        load_onnx(path)


def test_external_weights_are_read_only_from_the_files_folder():
    net = small(nn.ReLU)
    model = onnx.load(exported(net, X[:1]))
    Path("inner").mkdir()
    options = {"location": "weights", "size_threshold": 0}
    onnx.save(model, "inner/net.onnx", save_as_external_data=True, **options)
    torch.testing.assert_close(load_onnx("inner/net.onnx")(X), net(X))
    Path("inner/weights").rename("weights")
    with pytest.raises(ValueError, match="'weights' are missing"):
        load_onnx("inner/net.onnx")
    Path("inner/weights").symlink_to(Path("weights").resolve())
    with pytest.raises(ValueError, match="outside its folder"):
        load_onnx("inner/net.onnx")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../weights"
    Path("inner/net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside its folder"):
        load_onnx("inner/net.onnx")


def test_a_damaged_file_is_refused_by_name_or_read_as_onnxruntime_does():
    content = exported(small(nn.ReLU), X[:1]).read_bytes()
    chance = random.Random(0)
    refusals = []
    for trial in range(150):
        damaged = bytearray(content[: chance.randrange(len(content))] if trial < 30 else content)
        if trial >= 30:
            damaged[chance.randrange(len(content))] = chance.randrange(128)
        Path("damaged.onnx").write_bytes(damaged)
        try:
            loaded = load_onnx("damaged.onnx")
        except ValueError as error:
            refusals.append(str(error))
            continue
        if loaded.example_shape == X.shape[1:] and trial % 10 == 0:
            real = in_onnxruntime("damaged.onnx", X)
            assert (loaded(X) - real).abs().max() <= 1e-4 * real.abs().max()
    assert len(refusals) > 40
    assert all(text.startswith("cannot load damaged.onnx: ") for text in refusals)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    path = exported(small(), X[:1])
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"needs onnxruntime: pip install .*\[onnx\]"):
        load_onnx(path)
