"""Corners of the format, in which a misreading would show only at a few inputs."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

from lightning_robust import OutputRange, Threat, UnsupportedOperation, load_onnx, verify
from lightning_robust.exchange import program, reading
from lightning_robust.exchange.kernels import drops_padding_before
from tests.exchange.files import in_onnxruntime, written

X = 3 * torch.randn(6, 1, 6, 7, generator=torch.Generator().manual_seed(0))
NONE = np.zeros(0, np.float32)


def parsed(graph, functions="", opsets='"": 18, "own": 1'):
    text = f"<ir_version: 9, opset_import: [{opsets}]> g {graph} {functions}"
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    return "net.onnx"


def function(text, domain="own"):
    return f'<domain: "{domain}", opset_import: ["": 18, "own": 1]> {text} '


def calling(name):
    return f"(float[1, 1] x) => (float[1, 1] y) {{ y = {name}(x) }}"


LEAKY = function("Leaky <slope: float = 0.5> (u) => (v) { v = LeakyRelu<alpha: float=@slope>(u) }")
PASSING = function("Passing <given> (u) => (v) { v = own.Leaky<slope: float = @given>(u) }")
PLAIN = function("Plain (u) => (v) { v = own.Leaky(u) }")


@pytest.mark.parametrize("name", ["Leaky", "Plain", "Passing<given = 0.5>"])
def test_a_functions_default_attributes_count(name):
    path = parsed(calling(f"own.{name}"), LEAKY + PASSING + PLAIN)
    x = torch.zeros(1, 1)
    assert in_onnxruntime(path, x - 1).item() == -0.5
    found = verify(load_onnx(path), x, OutputRange(-0.1, 2), Threat("linf", 1), progress=False)
    assert found.refuted.all()


def test_functions_that_could_be_read_in_two_ways_are_refused():
    with pytest.raises(UnsupportedOperation, match="Passing passes an attribute that is not set"):
        load_onnx(parsed(calling("own.Passing"), LEAKY + PASSING))
    with pytest.raises(UnsupportedOperation, match="Relu is named like an operator"):
        load_onnx(parsed(calling("Relu"), function("Relu (u) => (v) { v = Abs(u) }", "")))


@pytest.mark.parametrize("opsets", ['"": 13, "": 11', '"": 11, "ai.onnx": 13'])
def test_of_several_opsets_the_last_counts(opsets):
    path = parsed("(float[1, 6, 7] x) => (float[1, 6, 7] y) { y = Softmax(x) }", opsets=opsets)
    torch.testing.assert_close(load_onnx(path)(X), in_onnxruntime(path, X))


def test_an_opset_that_we_have_not_read_is_refused():
    path = written([make_node("Relu", ["x"], ["y"])], [1, 2], opset=reading.NEWEST_OPSET + 1)
    with pytest.raises(UnsupportedOperation, match=f"we read up to {reading.NEWEST_OPSET}"):
        load_onnx(path)


def scales(*sides):
    return np.array([1, 1, *sides], np.float32)


def one_node(operator, constants, attributes, opset, *after):
    named = {f"c{place}": np.array(value) for place, value in enumerate(constants)}
    nodes = [make_node(operator, ["x", *named], ["t"], **attributes), *after]
    nodes.append(make_node("Identity", nodes[-1].output, ["y"]))
    return written(nodes, [1, *X.shape[1:]], named, opset)


SAME = {"auto_pad": "SAME_UPPER"}
LINEAR = {"mode": "linear"}
TORCHS = LINEAR | {"coordinate_transformation_mode": "pytorch_half_pixel"}
NO_AXES = {"noop_with_empty_axes": 1}


@pytest.mark.parametrize(
    ("operator", "constants", "attributes", "opset"),
    [
        ("Conv", [np.ones((1, 1, 1, 1), np.float32)], SAME | {"strides": [6, 1]}, 13),
        ("AveragePool", [], SAME | {"kernel_shape": [1, 1], "strides": [3, 1]}, 13),
        ("MaxPool", [], SAME | {"kernel_shape": [1, 3], "dilations": [1, 2]}, 13),
        ("MaxPool", [], {"kernel_shape": [2, 2], "pads": [1] * 4, "auto_pad": "VALID"}, 13),
        ("Resize", [NONE, scales(1.1, 2)], LINEAR, 13),
        ("Resize", [NONE, NONE, [1, 1, 1, 7]], TORCHS, 13),
        ("ReduceL1", [], NO_AXES, 18),
        ("ReduceL2", [], NO_AXES, 18),
        ("ReduceSumSquare", [], NO_AXES, 18),
        ("Slice", [[-1], [2**63 - 1], [3], [-1]], {}, 13),
        ("Pad", [[0, 0, 0, 2, 0, 0, 0, -5]], {"mode": "reflect"}, 19),
    ],
)
def test_a_disputed_node_is_refused_though_the_output_hides_it(
    operator, constants, attributes, opset
):
    hidden = [make_node("Neg", ["t"], ["negative"]), make_node("Relu", ["negative"], ["off"])]
    with pytest.raises(UnsupportedOperation, match=f"cannot read the {operator} 't'"):
        load_onnx(one_node(operator, constants, attributes, opset, *hidden))


@pytest.mark.parametrize(
    ("operator", "constants", "attributes", "opset"),
    [
        ("Resize", [scales(0.6, 0.7)], {}, 10),
        ("Resize", [NONE, scales(1.5, 0.5)], LINEAR, 11),
        ("Upsample", [], {"scales": [1.0, 1.0, 2.0, 1.5]}, 7),
        ("Conv", [np.ones((1, 1, 1, 1), np.float32)], SAME | {"strides": [2, 2]}, 13),
        ("ReduceSum", [NONE.astype(np.int64)], NO_AXES, 18),
    ],
)
def test_their_neighbours_are_read(operator, constants, attributes, opset):
    path = one_node(operator, constants, attributes, opset)
    torch.testing.assert_close(load_onnx(path)(X), in_onnxruntime(path, X))


def test_a_power_keeps_the_type_of_its_base():
    body = "i = Cast<to = 7>(x) p = Pow(i, e) y = Cast<to = 1>(p)"
    path = parsed(f"(float[1, 2] x) => (float[1, 2] y) <float[2] e = {{0.5, 1.5}}> {{ {body} }}")
    assert load_onnx(path)(torch.tensor([[3.0, 3.0]])).tolist() == [[1, 5]]


def test_a_second_output_is_refused_by_name():
    nodes = [
        make_node("MaxPool", ["x"], ["greatest", "places"], kernel_shape=[2]),
        make_node("Cast", ["places"], ["y"], to=1),
    ]
    with pytest.raises(UnsupportedOperation, match="first output of the MaxPool"):
        load_onnx(written(nodes, [1, 1, 4]))


def padded_pool(first, pool="MaxPool"):
    nodes = [
        make_node(first, ["x"], ["z"]),
        make_node("Pad", ["z", "pads"], ["padded"]),
        make_node(pool, ["padded"], ["y"], kernel_shape=[2, 2], pads=[0] * 4),
    ]
    return written(nodes, [1, *X.shape[1:]], {"pads": np.array([0, 0, 1, 1] * 2)})


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_we_know_whether_this_onnxruntime_drops_a_pools_zeros(pool):
    corner = in_onnxruntime(padded_pool("Tanh", pool), torch.full_like(X, -20))[0, 0]
    assert drops_padding_before(pool, 13) == (corner.item() < -0.9)


def test_one_that_does_is_refused_where_the_zeros_matter(monkeypatch):
    monkeypatch.setattr(program, "drops_padding_before", lambda *_: True)
    with pytest.raises(UnsupportedOperation, match="merges a Pad into the MaxPool"):
        load_onnx(padded_pool("Tanh"))
    path = padded_pool("Relu")
    torch.testing.assert_close(load_onnx(path)(X), in_onnxruntime(path, X))
