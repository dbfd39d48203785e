"""ONNX's operators on single entries, its reductions and its products."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.exchange.values import Call, Value, limit, shaped

# By their numbers in ONNX's TensorProto.
DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
}


def _entrywise(function: Callable[..., Tensor], **defaults: Any) -> Callable[[Call], Value]:
    """`function` gets the node's attributes of these names, in this order."""

    def operator(call: Call) -> Value:
        settings = [call.setting(name, default) for name, default in defaults.items()]
        return call[0].holding(function(call[0].tensor, *settings))

    return operator


def broadcast(function: Callable[..., Tensor], *values: Value) -> Value:
    shape = np.broadcast_shapes(*(value.shape for value in values))
    limit(shape)
    rank = len(shape)
    runs = next((value.runs for value in values if value.varies), None)

    def fits_a_batch(value: Value) -> bool:
        if value.varies:
            return rank > 0 and value.rank == rank and value.shape[0] == shape[0]
        return runs is None or value.rank < rank or value.shape[:1] == (1,)

    if all(map(fits_a_batch, values)):
        tensors = [
            each.merged() if each.varies else shaped(each.tensor, each.shape) for each in values
        ]
    else:
        tensors = [each.stacked(rank) for each in values]
    device = next((t.device for t in tensors if t.device.type != "cpu"), None)
    if device is not None:  # Whole numbers are kept on the CPU.
        tensors = [tensor if tensor.device == device else tensor.to(device) for tensor in tensors]
    return Value(function(*tensors), shape, runs)


def _pairwise(function: Callable[..., Tensor]) -> Callable[[Call], Value]:
    def operator(call: Call) -> Value:
        call.require("axis" not in call.node.attributes, "it broadcasts as opsets before 7 did")
        return reduce(partial(broadcast, function), call.given)

    return operator


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _power(call: Call) -> Value:
    base = call[0]
    if call[1].varies or math.prod(call[1].shape) > 1 or call[1].rank > base.rank:
        return broadcast(lambda x, exponent: x.pow(exponent).to(x.dtype), base, call[1])
    return base.holding(base.tensor.pow(call.constant(1).item()).to(base.tensor.dtype))


def _clip(call: Call) -> Value:
    ends = [call.setting("min", place=1), call.setting("max", place=2)]
    low, high = (end[0] if isinstance(end, list) else end for end in ends)
    if low is None and high is None:
        return call[0]
    return call[0].holding(call[0].tensor.clamp(low, high))


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    if np.float32(alpha) == np.float32(1 / 6) and beta == 0.5:
        return functional.hardsigmoid(x)
    return (alpha * x + beta).clamp(0, 1)


def _prelu(call: Call) -> Value:
    x = call[0]
    slope = call.constant(1)
    sides = (1,) * (x.rank - slope.ndim) + tuple(slope.shape)
    if x.rank > 1 and slope.numel() == sides[1]:
        return x.holding(functional.prelu(x.merged(), slope.flatten()))
    return broadcast(lambda z, s: z.relu() - s * (-z).relu(), x, call[1])


def _cast(call: Call) -> Value:
    wanted = call.setting("to")
    call.require(wanted in DTYPES, f"it casts to ONNX's type {wanted}")
    dtype = torch.float64 if wanted == 1 and call.is_widened else DTYPES[wanted]
    return _as_type(call[0], dtype, call)


def _as_type(value: Value, dtype: torch.dtype, call: Call) -> Value:
    if value.tensor.dtype == dtype:
        return value
    tensor = value.tensor.long() if dtype == torch.int64 else value.tensor.to(dtype)
    if not value.varies and dtype.is_floating_point:
        tensor = tensor.to(call.like.device)
    return value.holding(tensor)


def _dropout(call: Call) -> Value:
    call.require(not call.setting("training_mode", place=2), "it is random. Export in eval mode")
    return call[0]


def _modulo(call: Call) -> Value:
    return broadcast(torch.fmod if call.setting("fmod") else torch.remainder, call[0], call[1])


def _reduction(function: Callable[..., Tensor]) -> Callable[[Call], Value]:
    def operator(call: Call) -> Value:
        x = call[0]
        given = call.setting("axes", [], place=1)
        given = given if isinstance(given, list) else [given]
        if x.rank == 0 or (not given and call.setting("noop_with_empty_axes")):
            is_norm = call.node.operator in ("ReduceL1", "ReduceL2", "ReduceSumSquare")
            call.require(not is_norm, "it reduces no axis, and runtimes differ on what that gives")
            return x
        axes = sorted(map(x.axis, given or range(x.rank)))
        tensor, shift = x.along(axes)
        dims = tuple(axis + shift for axis in axes)
        return x.rebuilt(
            function(tensor, dim=dims, keepdim=bool(call.setting("keepdims", 1))), shift
        )

    return operator


def _product(x: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
    for axis in reversed(dim):
        x = x.prod(axis, keepdim)
    return x


def _softmax(function: Callable[..., Tensor]) -> Callable[[Call], Value]:
    def operator(call: Call) -> Value:
        x = call[0]
        axis = x.axis(call.setting("axis", -1 if call.opset >= 13 else 1))
        if call.opset < 13:  # It covered all the axes from this one on.
            x = x.reshaped((*x.shape[:axis], math.prod(x.shape[axis:])))
        tensor, shift = x.along([axis])
        return call[0].holding(function(tensor, axis + shift))

    return operator


def _times_matrix(x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    """`weight` has a row for each output, as in torch."""
    shape = (*x.shape[:-1], len(weight))
    limit(shape)
    # A chain of dense layers then has no reshapes, whatever axes of length 1 the file gives it.
    is_row = math.prod(x.shape[:-1]) == 1
    tensor = shaped(x.tensor, (x.copies, x.shape[-1])) if is_row else x.merged()
    return Value(functional.linear(tensor, weight, bias), shape, x.runs)


def _matmul(a: Value, b: Value) -> Value:
    if b.rank == 1:
        product = _matmul(a, b.reshaped((*b.shape, 1)))
        return product.reshaped(product.shape[:-1])
    if b.rank == 2 and not b.varies:
        return _times_matrix(a, shaped(b.tensor, b.shape).T)
    if a.rank == 1:
        product = _matmul(a.reshaped((1, *a.shape)), b)
        return product.reshaped((*product.shape[:-2], product.shape[-1]))
    if a.rank == 2 and not a.varies:
        return _transposed(_times_matrix(_transposed(b), shaped(a.tensor, a.shape)))
    limit([*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]])
    rank = max(a.rank, b.rank)
    result = a.stacked(rank) @ b.stacked(rank)
    return (a if a.varies else b).rebuilt(result, 1)


def _transposed(x: Value) -> Value:
    if 1 in x.shape[-2:]:
        return x.reshaped((*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return x.rebuilt(x.stacked().transpose(-1, -2), 1)


def _gemm(call: Call) -> Value:
    """It also stands for a MatMul and the Add after it, whose inputs may have any rank."""
    a = _transposed(call[0]) if call.setting("transA") else call[0]
    b = call[1]
    c = call.optional(2)
    alpha = call.setting("alpha", 1.0)
    beta = call.setting("beta", 1.0)
    if b.rank == 2 and not b.varies:
        weight = call.constant(1) if call.setting("transB") else call.constant(1).T
        if alpha == beta == 1 and c is not None and not c.varies and c.shape == (len(weight),):
            return _times_matrix(a, weight, call.constant(2))
        product = _times_matrix(a, weight)
    else:
        product = _matmul(a, _transposed(b) if call.setting("transB") else b)
    if alpha != 1:
        product = product.holding(product.tensor * alpha)
    if c is None:
        return product
    return broadcast(torch.add, product, c if beta == 1 else c.holding(c.tensor * beta))


def _einsum(call: Call) -> Value:
    equation = call.setting("equation").replace(" ", "")
    call.require("->" in equation, "its equation does not name its output")
    operands, result = equation.split("->")
    run = next(letter for letter in "ZYXWVUTSRQPONMLKJIHGFEDCBA" if letter not in equation)
    pairs = list(zip(operands.split(","), call.given, strict=True))
    sides = dict(pair for term, value in pairs for pair in zip(term, value.shape, strict=False))
    if "." not in equation:
        limit(sides[letter] for letter in result)
    terms = ",".join(run + term if value.varies else term for term, value in pairs)
    tensors = [
        each.stacked() if each.varies else shaped(each.tensor, each.shape) for _, each in pairs
    ]
    if call.runs is None:
        return Value.constant(torch.einsum(equation, *tensors))
    found = torch.einsum(f"{terms}->{run}{result}", *tensors)
    return Value(found, tuple(found.shape[1:]), call.runs)


def _selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return functional.elu(x, alpha) * gamma


def _swish(x: Tensor, alpha: float) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "Abs": _entrywise(torch.abs),
    "Ceil": _entrywise(torch.ceil),
    "Celu": _entrywise(functional.celu, alpha=1.0),
    "Cos": _entrywise(torch.cos),
    "Elu": _entrywise(functional.elu, alpha=1.0),
    "Erf": _entrywise(torch.erf),
    "Exp": _entrywise(torch.exp),
    "Floor": _entrywise(torch.floor),
    "Gelu": _entrywise(lambda x, form: functional.gelu(x, approximate=form), approximate="none"),
    "HardSigmoid": _entrywise(_hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _entrywise(functional.hardswish),
    "IsNaN": _entrywise(torch.isnan),
    "LeakyRelu": _entrywise(functional.leaky_relu, alpha=0.01),
    "Log": _entrywise(torch.log),
    "Mish": _entrywise(functional.mish),
    "Neg": _entrywise(torch.neg),
    "Not": _entrywise(torch.logical_not),
    "Reciprocal": _entrywise(torch.reciprocal),
    "Relu": _entrywise(torch.relu),
    "Round": _entrywise(torch.round),
    "Selu": _entrywise(_selu, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875),
    "Sigmoid": _entrywise(torch.sigmoid),
    "Sign": _entrywise(torch.sign),
    "Sin": _entrywise(torch.sin),
    "Softplus": _entrywise(functional.softplus),
    "Softsign": _entrywise(functional.softsign),
    "Sqrt": _entrywise(torch.sqrt),
    "Swish": _entrywise(_swish, alpha=1.0),
    "Tanh": _entrywise(torch.tanh),
    "Add": _pairwise(torch.add),
    "And": _pairwise(torch.logical_and),
    "Div": _pairwise(_divide),
    "Equal": _pairwise(torch.eq),
    "Greater": _pairwise(torch.gt),
    "GreaterOrEqual": _pairwise(torch.ge),
    "Less": _pairwise(torch.lt),
    "LessOrEqual": _pairwise(torch.le),
    "Max": _pairwise(torch.maximum),
    "Min": _pairwise(torch.minimum),
    "Mul": _pairwise(torch.mul),
    "Or": _pairwise(torch.logical_or),
    "Sub": _pairwise(torch.sub),
    "Sum": _pairwise(torch.add),
    "Where": lambda call: broadcast(torch.where, call[0], call[1], call[2]),
    "Mod": _modulo,
    "Pow": _power,
    "Clip": _clip,
    "PRelu": _prelu,
    "Cast": _cast,
    "CastLike": lambda call: _as_type(call[0], call[1].tensor.dtype, call),
    "Dropout": _dropout,
    "Identity": lambda call: call[0],
    "ReduceL1": _reduction(lambda x, **where: x.abs().sum(**where)),
    "ReduceL2": _reduction(partial(torch.norm, p=2)),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, **where: x.pow(2).sum(**where)),
    "Softmax": _softmax(torch.softmax),
    "LogSoftmax": _softmax(torch.log_softmax),
    "MatMul": lambda call: _matmul(call[0], call[1]),
    "Gemm": _gemm,
    "Einsum": _einsum,
}
