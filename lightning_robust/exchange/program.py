"""An ONNX graph as a list of nodes that torch can run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lightning_robust.core.errors import UnsupportedOperation
from lightning_robust.exchange import arithmetic, layers, layout
from lightning_robust.exchange.kernels import drops_padding_before
from lightning_robust.exchange.values import Call, Node, Value, limit

OPERATORS = arithmetic.OPERATORS | layout.OPERATORS | layers.OPERATORS
_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")
_KEEPING_ENTRIES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SEVERAL_OUTPUTS = ("Split", "LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class Program:
    """Nodes in an order that runs, the name of their result, and the version of their operators."""

    nodes: Sequence[Node]
    output: str
    opset: int

    def run(
        self, given: Mapping[str, Value], like: Tensor, file_batch: int, is_widened: bool
    ) -> Value:
        """`Call` explains the last three arguments."""
        values = dict(given)
        held: dict[str, int] = {}
        weights = sum(value.tensor.numel() for value in given.values() if not value.varies)
        last_readers = {name: node for node in self.nodes for name in node.inputs}
        for node in self.nodes:
            inputs = [values[name] if name else None for name in node.inputs]
            call = Call(node, inputs, self.opset, like, file_batch, is_widened)
            try:
                made = OPERATORS[node.operator](call)
                made = made if isinstance(made, list) else [made]
                for name, value in zip(node.outputs, made, strict=False):
                    values[name] = value
                    held[name] = math.prod(value.shape)
                limit([sum(held.values()) - weights])  # It may well hold each weight transposed.
            except Exception as error:
                error.add_note(f"This was in the ONNX file's {node.operator} '{node.name}'.")
                raise
            for name in node.inputs:
                if last_readers[name] is node:
                    values.pop(name, None)
                    held.pop(name, None)
        return values[self.output]

    def pruned(self) -> "Program":
        """Only the nodes that the result needs."""
        needed = {self.output}
        kept = []
        for node in reversed(self.nodes):
            if any(name in needed for name in node.outputs):
                kept.append(node)
                needed.update(filter(None, node.inputs))
        return replace(self, nodes=kept[::-1])

    def fused(self, constants: Mapping[str, np.ndarray]) -> "Program":
        """With the functions that an exporter spelled out put together, for tighter bounds."""
        makers = self._makers()
        return replace(
            self, nodes=[_fused(node, makers, constants) for node in self.nodes]
        ).pruned()

    def parted(self) -> tuple["Program", list[Node]]:
        """The program up to a last softmax or sigmoid, and the nodes from there that compute."""
        makers = self._makers()
        tail: list[Node] = []
        node = makers.get(self.output)
        while node is not None and node.inputs[0] in makers:
            if node.operator in _SQUASHING:
                return replace(self, output=node.inputs[0]).pruned(), [node, *tail]
            if node.operator in ("Log", "Exp"):
                tail.insert(0, node)
            elif node.operator not in _KEEPING_ENTRIES and not _casts_to_float(node):
                break
            node = makers[node.inputs[0]]
        return self, []

    def require_readable(self, constants: Mapping[str, np.ndarray]) -> None:
        """Refuse what depends on a node's neighbours. Each operator checks its own settings."""
        makers = self._makers()
        for name in (self.output, *(name for node in self.nodes for name in node.inputs)):
            node = makers.get(name) if name else None
            if node and name != node.outputs[0] and node.operator not in _SEVERAL_OUTPUTS:
                raise UnsupportedOperation(
                    f"we can only read the first output of the {node.operator} '{node.name}'."
                )
        for node in self.nodes:
            counts_zeros = _counts_padded_zeros(node, makers, constants)
            if counts_zeros and drops_padding_before(node.operator, self.opset):
                raise UnsupportedOperation(
                    f"this release of onnxruntime merges a Pad into the {node.operator} "
                    f"'{node.name}', which changes its results. Upgrade onnxruntime."
                )

    def _makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}


def _casts_to_float(node: Node) -> bool:
    return node.operator == "Cast" and node.attributes.get("to") in (1, 11)


def _counts_padded_zeros(
    node: Node, makers: Mapping[str, Node], constants: Mapping[str, np.ndarray]
) -> bool:
    """Whether it is a pool after zeros of a Pad, which it would ignore as its own padding."""
    if node.operator not in ("MaxPool", "AveragePool") or node.attributes.get("count_include_pad"):
        return False
    pad = makers.get(node.inputs[0])
    while pad is not None and pad.operator in ("Cast", "Identity", "Dropout"):
        pad = makers.get(pad.inputs[0])
    if pad is None or pad.operator != "Pad" or pad.attributes.get("mode", "constant") != "constant":
        return False
    filling = constants.get(pad.inputs[2], 0) if pad.inputs[2:] else pad.attributes.get("value", 0)
    source = makers.get(pad.inputs[0])
    is_never_negative = source is not None and source.operator == "Relu"
    return not np.any(filling) and not (node.operator == "MaxPool" and is_never_negative)


def _fused(node: Node, makers: Mapping[str, Node], constants: Mapping[str, np.ndarray]) -> Node:
    def inputs_of(name: str, operator: str) -> tuple[str, ...]:
        maker = makers.get(name)
        return maker.inputs if maker is not None and maker.operator == operator else ()

    def instead(operator: str, *inputs: str) -> Node:
        return replace(node, operator=operator, inputs=inputs, attributes={})

    if node.operator in ("Add", "Mul") and not node.attributes:
        for one, other in (node.inputs, node.inputs[::-1]):
            if node.operator == "Add" and other in constants and inputs_of(one, "MatMul"):
                return instead("Gemm", *inputs_of(one, "MatMul"), other)
            if node.operator == "Mul" and inputs_of(one, "Sigmoid") == (other,):
                return instead("Swish", other)
            inner = inputs_of(one, "Tanh")
            if node.operator == "Mul" and inner and inputs_of(inner[0], "Softplus") == (other,):
                return instead("Mish", other)
    if node.operator == "Where":
        test, chosen, otherwise = node.inputs
        # Attention guards against rows that are all masked. The check of the copy would show one.
        if inputs_of(test, "IsNaN") == (otherwise,) and inputs_of(otherwise, "Softmax"):
            return instead("Identity", otherwise)
        # Torch's softplus is x itself where βx is above 20, and so is ours.
        compared = inputs_of(test, "Greater")
        quotient = inputs_of(otherwise, "Div")
        softplus, *beta = quotient or (otherwise,)
        scaled = inputs_of(softplus, "Softplus")
        if scaled and compared[:1] == scaled and np.array_equal(constants.get(compared[1], 0), 20):
            operands = inputs_of(scaled[0], "Mul") if beta else scaled
            if operands == (chosen, *beta):
                return instead("Identity", otherwise)
    return node
