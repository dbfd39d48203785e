"""Reading an ONNX file. No code in it runs, and no file outside its folder is opened."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_robust.core.errors import UnsupportedOperation
from lightning_robust.core.extras import import_extra
from lightning_robust.exchange.arithmetic import DTYPES
from lightning_robust.exchange.files import read_bytes
from lightning_robust.exchange.program import OPERATORS, Program
from lightning_robust.exchange.values import Node

MAX_BYTES = 2**31 - 2**20  # What protobuf can hold in one message, less some room.
MAX_NODES = 100_000
NEWEST_OPSET = 29  # A later one may give an operator settings that we would ignore.
_OWN_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class Input:
    """The graph's input. A side that the file leaves open is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class OnnxFile:
    """What a file holds.

    Attributes:
        output_shape: As the file declares it.
        content: The model for onnxruntime, which also returns what goes into a last softmax.
    """

    program: Program
    constants: dict[str, np.ndarray]
    input: Input
    output_shape: tuple[int | None, ...]
    content: bytes


def read_onnx(path: Path, output: str | None) -> OnnxFile:
    """Raises ValueError with a clause that follows the file's name."""
    onnx = import_extra("onnx")
    import_extra("onnxruntime", "onnx")
    model = _parsed(path)
    graph = model.graph
    chosen = _output(graph, output)
    opset = _opset(model)
    _require_known_operators(graph)
    _load_external_weights(graph, path)
    constants = {each.name: _array(each) for each in graph.initializer}
    nodes = []
    for each in graph.node:
        attributes = {a.name: _plain(onnx.helper.get_attribute_value(a)) for a in each.attribute}
        if each.op_type == "Constant":
            [(kind, value)] = attributes.items()
            constants[each.output[0]] = np.asarray(value, np.float32 if "float" in kind else None)
        else:
            name = each.name or each.output[0]
            nodes.append(
                Node(each.op_type, name, tuple(each.input), tuple(each.output), attributes)
            )
    source = _input(graph, constants)
    _require_order(nodes, {"", source.name, *constants}, chosen.name)
    program = Program(nodes, chosen.name, opset).fused(constants)
    program.require_readable(constants)
    used = {name for node in program.nodes for name in node.inputs}
    output_shape = _shape(chosen)
    body, _ = program.parted()
    if body.output not in [each.name for each in graph.output]:
        graph.output.add().name = body.output
    constants = {name: values for name, values in constants.items() if name in used}
    return OnnxFile(program, constants, source, output_shape, model.SerializeToString())


def _parsed(path: Path) -> Any:
    onnx = import_extra("onnx")
    try:
        model = onnx.load_model_from_string(read_bytes(path, MAX_BYTES))
    except import_extra("google.protobuf.message", "onnx").DecodeError as error:
        raise ValueError("it is truncated, damaged or not an ONNX file.") from error
    has_opset = any(each.domain in _OWN_DOMAINS for each in model.opset_import)
    if not (model.graph.output and model.opset_import):
        raise ValueError("it holds no whole graph, so it is damaged or not an ONNX file.")
    if _node_count(model) > MAX_NODES:
        raise ValueError(f"it has more than the limit of {MAX_NODES:,} nodes.")
    if model.functions:
        model = _inlined(model)
    if not has_opset:
        _require_known_operators(model.graph)
    if model.graph.sparse_initializer:
        raise ValueError("it holds sparse weights. Save them as dense ones.")
    return model


def _node_count(model: Any) -> int:
    """With its functions written out, which a few nested ones can make any number."""
    bodies = {(each.domain, each.name): each.node for each in model.functions}

    @cache
    def of_operator(domain: str, name: str) -> int:
        return of_nodes(bodies[domain, name]) if (domain, name) in bodies else 1

    def of_nodes(nodes: Any) -> int:
        return sum(of_operator(node.domain, node.op_type) for node in nodes)

    return of_nodes(model.graph.node)


def _opset(model: Any) -> int:
    """If the file names several, onnxruntime takes the last."""
    *_, opset = (each.version for each in model.opset_import if each.domain in _OWN_DOMAINS)
    if opset > NEWEST_OPSET:
        raise UnsupportedOperation(
            f"it has opset {opset}, and we read up to {NEWEST_OPSET}. Export it with an older one."
        )
    return opset


def _inlined(model: Any) -> Any:
    """The inliner forgets a function's default attributes, so each call gets them first.

    onnxruntime is given the result, so no check of the copy would show a fault here.
    """
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    has_defaults = any(each.attribute_proto for each in model.functions)

    def called(node: Any) -> Any:
        return functions.get((node.domain, node.op_type, node.overload))

    for node in (node for body in (model.graph, *model.functions) for node in body.node):
        function = called(node)
        if function is None:
            continue
        is_operator = import_extra("onnx").defs.has(node.op_type, node.domain)
        if is_operator or node.domain == "com.microsoft":
            raise UnsupportedOperation(
                f"its function {node.op_type} is named like an operator, which onnxruntime would "
                "run in its place. Give it a domain of its own."
            )
        given = {each.name for each in node.attribute}
        node.attribute.extend(each for each in function.attribute_proto if each.name not in given)
        unset = set(function.attribute) - given
        passed_on = (each for inner in filter(called, function.node) for each in inner.attribute)
        if has_defaults and any(each.ref_attr_name in unset for each in passed_on):
            raise UnsupportedOperation(
                f"its function {node.op_type} passes an attribute that is not set on to another. "
                "Export it without functions."
            )
    return import_extra("onnx.inliner").inline_local_functions(model)


def _require_known_operators(graph: Any) -> None:
    unknown = {
        f"{node.domain}.{node.op_type}".lstrip("."): node.name
        for node in graph.node
        if node.domain not in _OWN_DOMAINS or node.op_type not in {"Constant", *OPERATORS}
    }
    if not unknown:
        return
    listed = ", ".join(
        f"{kind} (node '{name}')" if name else kind for kind, name in unknown.items()
    )
    advice = "If the network is in torch, pass the module itself."
    if any(kind.startswith("ai.onnx.ml") for kind in unknown):
        advice = "Only networks are read from ONNX. Pass the fitted estimator itself."
    raise UnsupportedOperation(f"it uses operators that we cannot read: {listed}. {advice}")


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("sparse_tensor") or attribute.HasField("g"):
                raise ValueError(f"its {node.op_type} holds a sparse tensor or a graph.")
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _load_external_weights(graph: Any, path: Path) -> None:
    """Put them inside the model, so that onnxruntime opens no file."""
    onnx = import_extra("onnx")
    folder = path.parent.resolve()
    size = path.stat().st_size
    for tensor in _tensors(graph):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        source = (folder / location).resolve()
        if not source.is_relative_to(folder):
            raise ValueError(
                f"its external weights '{location}' lie outside its folder, where we do not read. "
                "Save the model with its weights beside it."
            )
        if not source.is_file():
            raise ValueError(f"its external weights '{location}' are missing. Copy them beside it.")
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", source.stat().st_size - offset))
        if not 0 <= offset <= offset + length <= source.stat().st_size:
            raise ValueError(f"its external weights '{location}' are truncated.")
        size += length
        if size > MAX_BYTES:
            raise ValueError(f"with its weights it is over the limit of {MAX_BYTES:,} bytes.")
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _array(tensor: Any) -> np.ndarray:
    if tensor.data_type not in DTYPES:
        raise ValueError(
            f"its tensor '{tensor.name}' has ONNX's type {tensor.data_type}, which we do not read."
        )
    return import_extra("onnx").numpy_helper.to_array(tensor)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return value.decode()
    return _array(value) if isinstance(value, import_extra("onnx").TensorProto) else value


def _shape(declared: Any) -> tuple[int | None, ...]:
    sides = declared.type.tensor_type.shape.dim
    return tuple(side.dim_value if side.dim_value > 0 else None for side in sides)


def _input(graph: Any, constants: dict[str, np.ndarray]) -> Input:
    """Older files list their weights among the inputs."""
    inputs = [each for each in graph.input if each.name not in constants]
    if len(inputs) != 1:
        raise ValueError(
            f"it has the inputs {[each.name for each in inputs]}, and we need exactly one. Export "
            "a module that takes one tensor."
        )
    [only] = inputs
    dtype = DTYPES.get(only.type.tensor_type.elem_type)
    if dtype is None or not _shape(only):
        raise ValueError(f"its input '{only.name}' is not a tensor of numbers with a known rank.")
    return Input(only.name, _shape(only), dtype)


def _output(graph: Any, wanted: str | None) -> Any:
    outputs = {each.name: each for each in graph.output}
    if wanted is None and len(outputs) == 1:
        return graph.output[0]
    if wanted not in outputs:
        raise ValueError(
            f"it has the outputs {list(outputs)}. Name one: load_onnx(path, output=...)."
        )
    return outputs[wanted]


def _require_order(nodes: list[Node], known: set[str], output: str) -> None:
    for node in nodes:
        missing = [name for name in node.inputs if name not in known]
        if missing or any(name in known for name in node.outputs if name):
            raise ValueError(
                f"it is damaged: the node '{node.name}' is out of order, or lacks an input."
            )
        known.update(node.outputs)
    if output not in known:
        raise ValueError(f"it is damaged: no node makes its output '{output}'.")
