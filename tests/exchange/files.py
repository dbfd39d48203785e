"""ONNX and VNN-LIB files for the tests, and onnxruntime's own answers."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper


def exported(net, x, path="net.onnx", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"dynamo": False, "input_names": ["x"]} | options
        torch.onnx.export(net.eval(), (x,), path, **options)
    return Path(path)


def written(nodes, shape, constants=None, opset=13, path="net.onnx"):
    """A graph from "x" to "y"."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return Path(path)


def in_onnxruntime(path, x):
    """(N, C), from a file that takes one example a run."""
    session = onnxruntime.InferenceSession(str(path))
    [source] = session.get_inputs()
    runs = np.asarray(x, np.float32).reshape(len(x), *source.shape)
    return torch.tensor(np.stack([session.run(None, {source.name: r})[0].ravel() for r in runs]))


def declarations(inputs, outputs):
    names = [*(f"X_{i}" for i in range(inputs)), *(f"Y_{i}" for i in range(outputs))]
    return "".join(f"(declare-const {name} Real)\n" for name in names)


def box(low, high):
    ends = enumerate(zip(low, high, strict=True))
    return "(and {})".format(" ".join(f"(>= X_{i} {a}) (<= X_{i} {b})" for i, (a, b) in ends))


def stated(inputs, outputs, *formulas, path="prop.vnnlib"):
    assertions = "".join(f"(assert {formula})\n" for formula in formulas)
    Path(path).write_text(declarations(inputs, outputs) + assertions)
    return path
