"""Single nodes in onnxruntime, for where its kernels depart from ONNX's text, or between releases.

A check of the whole network can miss that, since a ReLU that is off at the samples hides it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from lightning_robust.core.extras import import_extra
from lightning_robust.exchange.runtime import Runtime
from lightning_robust.exchange.values import Call, Node, Value

Operator = Callable[[Call], Value]

_MOST_PIXELS = 2**24  # Float32 holds every index up to here.
_TOLERANCE = 1e-3  # On values from 0 to 1. A resize works out its weights in float32.


@dataclass(frozen=True)
class Kernel:
    """A node on a first input of this shape. Its other inputs are a type and a row of numbers."""

    operator: str
    opset: int
    shape: tuple[int, ...]
    attributes: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[str, tuple[float, ...]] | None, ...] = ()

    @classmethod
    def of(cls, call: Call) -> "Kernel":
        def row(place: int) -> tuple[str, tuple[float, ...]] | None:
            tensor = call.constant(place)
            if tensor is None:
                return None
            return "float32" if tensor.is_floating_point() else "int64", tuple(tensor.tolist())

        attributes = tuple(
            (name, tuple(value) if isinstance(value, list) else value)
            for name, value in call.node.attributes.items()
        )
        constants = tuple(map(row, range(1, len(call.inputs))))
        return cls(call.node.operator, call.opset, call[0].shape, attributes, constants)

    def in_onnxruntime(self, x: np.ndarray) -> np.ndarray:
        arrays = self._arrays()
        names = ["" if array is None else f"c{place}" for place, array in enumerate(arrays)]
        make_node = import_extra("onnx").helper.make_node
        node = make_node(self.operator, ["x", *names], ["y"], **dict(self.attributes))
        given = zip(names, arrays, strict=True)
        return _run([node], self.opset, x, {name: row for name, row in given if row is not None})

    def in_torch(self, operator: Operator, x: np.ndarray) -> np.ndarray:
        attributes = {name: list(v) if isinstance(v, tuple) else v for name, v in self.attributes}
        node = Node(self.operator, "", (), (), attributes)
        inputs = [
            None if array is None else Value.constant(torch.from_numpy(array))
            for array in (x, *self._arrays())
        ]
        result = operator(Call(node, inputs, self.opset, torch.from_numpy(x)))
        return result.tensor.numpy().reshape(result.shape)

    def _arrays(self) -> list[np.ndarray | None]:
        return [None if row is None else np.array(row[1], row[0]) for row in self.constants]


def checked(operator: Operator) -> Operator:
    """The operator, for those nodes on which it takes the same entries as the real kernel."""

    def checked_operator(call: Call) -> Value:
        result = operator(call)
        call.require(
            _agrees(Kernel.of(call), operator),
            "onnxruntime takes other entries for these settings than we do. Spell its padding or "
            "its sizes out, or upgrade onnxruntime",
        )
        return result

    return checked_operator


@lru_cache(maxsize=1024)
def _agrees(kernel: Kernel, operator: Operator) -> bool:
    x = np.random.default_rng(0).random(kernel.shape, np.float32)
    ours = kernel.in_torch(operator, x)
    real = kernel.in_onnxruntime(x)
    return ours.shape == real.shape and np.allclose(ours, real, rtol=0, atol=_TOLERANCE)


@lru_cache(maxsize=64)
def nearest_sources(kernel: Kernel) -> np.ndarray:
    """For each entry of a nearest resize, the flat index of the entry that it copies.

    That index is rounded, so it is read from the real kernel and not worked out again.
    """
    count = math.prod(kernel.shape)
    if count > _MOST_PIXELS:
        raise ValueError(f"it resizes more than {_MOST_PIXELS:,} values")
    places = np.arange(count, dtype=np.float32).reshape(kernel.shape)
    return kernel.in_onnxruntime(places).astype(np.int64)


@cache
def drops_padding_before(pool: str, opset: int) -> bool:
    """Whether onnxruntime merges a Pad into this pool, which then ignores the zeros."""
    make_node = import_extra("onnx").helper.make_node
    pads = [0, 0, 1, 0, 0, 0]
    if opset < 11:
        pad = make_node("Pad", ["x"], ["padded"], pads=pads)
    else:
        pad = make_node("Pad", ["x", "pads"], ["padded"])
    nodes = [pad, make_node(pool, ["padded"], ["y"], kernel_shape=[2], pads=[0, 0])]
    x = np.full((1, 1, 2), -1, np.float32)
    return bool((_run(nodes, opset, x, {"pads": np.array(pads, np.int64)}) == -1).all())


def _run(
    nodes: list[Any], opset: int, x: np.ndarray, constants: dict[str, np.ndarray]
) -> np.ndarray:
    """A graph from "x" to "y"."""
    onnx = import_extra("onnx")
    helper = onnx.helper
    graph = helper.make_graph(
        nodes,
        "kernel",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    [y] = Runtime(model.SerializeToString()).run(["y"], "x", x)
    return y
