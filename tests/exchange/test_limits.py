"""Small files that ask for any amount of memory are refused before they get it."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node

from lightning_robust import load_onnx
from lightning_robust.core.errors import UnsupportedOperation
from lightning_robust.exchange import values
from lightning_robust.exchange.vnnlib import parse_vnnlib
from tests.exchange.files import box, declarations, written

SIDE = 10**6
ONE = np.ones((1, 1, 1), np.float32)
# The input is (1, 1, SIDE), and "column" is its transpose. Each result takes terabytes.
GROWING = [
    make_node("Add", ["x", "column"], ["y"]),
    make_node("MatMul", ["column", "x"], ["y"]),
    make_node("MatMul", ["column", "row"], ["y"]),
    make_node("Einsum", ["column", "x"], ["y"], equation="bij,bjk->bik"),
    make_node("Expand", ["x", "square"], ["y"]),
    make_node("Gather", ["x", "zeros"], ["y"], axis=1),
    make_node("Conv", ["x", "one"], ["y"], pads=[SIDE**2, 0]),
    make_node("Conv", ["x", "filters"], ["y"]),
    make_node("ConvTranspose", ["x", "one"], ["y"], strides=[SIDE]),
    make_node("MaxPool", ["x"], ["y"], kernel_shape=[1], pads=[SIDE**2, 0]),
]


@pytest.mark.parametrize("node", GROWING, ids=lambda node: node.op_type)
def test_a_node_that_makes_too_much_is_refused_by_name(node):
    shapes = {"square": (1, SIDE, SIDE), "flat": (1, SIDE), "tall": (SIDE, 1, 1), "long": (SIDE,)}
    zero = onnx.numpy_helper.from_array(np.zeros(1, np.int64))
    nodes = [
        make_node("Transpose", ["x"], ["column"], perm=[0, 2, 1]),
        make_node("ConstantOfShape", ["flat"], ["row"]),
        make_node("ConstantOfShape", ["tall"], ["filters"]),
        make_node("ConstantOfShape", ["long"], ["zeros"], value=zero),
        node,
    ]
    constants = {name: np.array(shape) for name, shape in shapes.items()} | {"one": ONE}
    with pytest.raises(UnsupportedOperation, match=f"values at once.*{node.op_type} 'y'"):
        load_onnx(written(nodes, [1, 1, SIDE], constants))


def test_only_the_tensors_that_are_held_at_once_count(monkeypatch):
    monkeypatch.setattr(values, "MAX_VALUES", 250)
    chain = [make_node("Neg", [one], [other]) for one, other in zip("xabc", "abcd", strict=True)]
    load_onnx(written([*chain, make_node("Neg", ["d"], ["y"])], [1, 100]))
    with pytest.raises(UnsupportedOperation, match=r"limit of 250 values at once.*Neg 'c'"):
        load_onnx(written([*chain, make_node("Sum", list("abcd"), ["y"])], [1, 100]))


def test_nested_functions_are_counted_before_they_are_written_out():
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("own", 1)]
    model = onnx.load(written([make_node("f16", ["x"], ["y"], domain="own")], [1, 1]))
    model.opset_import.append(opsets[1])
    operator = {"op_type": "Neg"}
    for level in range(17):
        twice = [make_node(inputs=[a], outputs=[b], **operator) for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("own", f"f{level}", "a", "c", twice, opsets))
        operator = {"op_type": f"f{level}", "domain": "own"}
    onnx.save(model, "net.onnx")
    with pytest.raises(ValueError, match="limit of 100,000 nodes"):
        load_onnx("net.onnx")


@pytest.mark.parametrize(
    ("inputs", "choice", "message"),
    [
        (1, "(or (<= Y_0 {0}) (<= Y_1 {0}))", "a box has more than 100,000 inequalities"),
        (2049, "(or (<= X_{0} 0.4) (>= X_{0} 0.6))", "more than 16,777,216 numbers"),
    ],
)
def test_a_product_of_disjunctions_is_refused(inputs, choice, message):
    formulas = [box([0] * inputs, [1] * inputs), "(<= Y_0 0)", *map(choice.format, range(13))]
    with pytest.raises(ValueError, match=message):
        parse_vnnlib(declarations(inputs, 2) + "".join(f"(assert {each})" for each in formulas))
