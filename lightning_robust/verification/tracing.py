"""Trace a user's `forward`, and refuse any graph that the interval rules do not cover."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from lightning_robust.verification import interval_rules as rules

# Their forward branches on the input's shape, so they cannot be traced through.
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_AUGMENTED = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


class UnsupportedOperation(ValueError):
    """Intervals cannot be propagated through this network."""


def _recorder(op: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", op, (self, other), {})


class _Proxy(fx.Proxy):
    """fx records `x += y` as `x + y`, which hides that x was overwritten."""

    __iadd__, __isub__, __imul__, __itruediv__ = map(_recorder, _AUGMENTED)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # fx would drop the assignment without a word.
            raise TypeError("it assigns to a tensor's .data")
        super().__setattr__(name, value)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        hooked = m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m)
        return type(m) in BATCH_NORMS and m.running_mean is not None and not hooked

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def operation_name(node: fx.Node) -> str:
    """The key of the node's rule. Functions from outside torch get a name that has none."""
    if isinstance(node.target, str):
        return "batch_norm_layer" if node.op == "call_module" else node.target.removesuffix("_")
    module = getattr(node.target, "__module__", None) or ""
    name = node.target.__name__.removesuffix("_")
    trusted = module.partition(".")[0] in ("torch", "_operator", "builtins")
    return name if trusted else f"{module}.{name}"


def reads_shape(node: fx.Node) -> bool:
    """Whether the node looks at a tensor's layout and not at its values."""
    if operation_name(node) == "getattr":
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return operation_name(node) in ("size", "dim")


def refuse(node: fx.Node, reason: str) -> UnsupportedOperation:
    return _refusal(f"'{operation_name(node)}'", node.meta.get("nn_module_stack", {}), reason)


def _refusal(what: str, stack: dict[str, Any], reason: str) -> UnsupportedOperation:
    path, kind = [("", nn.Module), *stack.values()][-1]
    where = f"{kind.__name__} '{path.removeprefix('net.')}'" if "." in path else kind.__name__
    return UnsupportedOperation(
        f"intervals cannot be propagated through {what} in {where}: {reason}. "
        "docs/certificates.md lists the supported operations."
    )


def trace(root: nn.Module) -> fx.Graph:
    """The graph of `root.forward(x)`, in which every operation on the input has a rule."""
    tracer, attributes = _Tracer(), [(part, dict(vars(part))) for part in root.modules()][1:]
    try:
        graph = tracer.trace(root)
    except Exception as error:  # Users' code can raise anything when it meets a proxy.
        hint = "write x.size(0) for len(x)" if "'len'" in str(error) else error
        reason = f"torch.fx cannot trace it ({hint})"
        raise _refusal("forward", tracer.module_stack, reason) from error
    finally:
        for part, before in attributes:  # A forward that keeps a tensor has kept a proxy.
            vars(part).clear()
            vars(part).update(before)
    # Margins do not change under a last log_softmax.
    output = graph.output_node()
    last = output.args[0]
    if not isinstance(last, fx.Node):
        raise refuse(output, "the network must return one tensor of logits")
    if operation_name(last) == "log_softmax" and _dimension(last) in (1, -1, None):
        output.args = last.args[:1]
        graph.erase_node(last)

    varying = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if node is output or reads_shape(node) or varying.isdisjoint(node.all_input_nodes):
            continue
        if node.op != "call_module" and operation_name(node) not in rules.RULES:
            raise refuse(node, "it is not supported")
        if node.kwargs.get("out") is not None:
            raise refuse(node, "it writes to out=")
        if _in_place(node) and (node.args[0] not in varying or _read_again(node)):
            raise refuse(node, "it overwrites a tensor that is read again; do not work in place")
        varying.add(node)
    return graph


def _dimension(node: fx.Node) -> Any:
    return node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")


def _in_place(node: fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else node.target.__name__
    suffixed = node.op != "call_module" and name.endswith("_")
    return suffixed or node.target in _AUGMENTED or bool(node.kwargs.get("inplace"))


def _shares_memory(node: fx.Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    name = operation_name(node)
    views = rules.RULES.get(name) in (rules.rearrange, rules.dropout) or name == "getitem"
    return views or _in_place(node)


def _read_again(write: fx.Node) -> bool:
    """Whether the memory that `write` changes is later read under an earlier name."""
    owner = write
    while _shares_memory(owner):
        owner = owner.all_input_nodes[0]
    aliases = [owner]
    for alias in aliases:
        readers = [user for user in alias.users if not reads_shape(user)]
        if any(user > write for user in readers):
            return True
        earlier = [user for user in readers if user < write and _shares_memory(user)]
        aliases += [user for user in earlier if user.all_input_nodes[0] is alias]
    return False
