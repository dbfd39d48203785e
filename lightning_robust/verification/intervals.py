"""Interval bound propagation (Gowal et al., 2018) through a user's own network."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from lightning_robust.networks.margins import margins_of
from lightning_robust.networks.modes import eval_mode
from lightning_robust.threat import Threat, require_network_norm
from lightning_robust.verification import interval_rules as rules
from lightning_robust.verification.interval_rules import Interval
from lightning_robust.verification.tracing import (
    UnsupportedOperation,
    operation_name,
    reads_shape,
    refuse,
    trace,
)

Statistics = Tensor | Sequence[float] | float
_CHECKED_EXAMPLES = 64


class _Root(nn.Module):
    """Tracing hangs constants on its root and skips the root's hooks, so the root is ours."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class IntervalNetwork(nn.Module):
    """Proves margins of `net` over a ball. It reads the network's current weights at each call."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.root = _Root(net)
        with eval_mode(net):
            self.graph = trace(self.root)
        self._checked = False

    def margins(
        self,
        x: Tensor,
        y: Tensor,
        threat: Threat,
        normalized: tuple[Statistics, Statistics] | None = None,
    ) -> Tensor:
        """Lower bounds, over the threat, on logit y minus each logit: (N, C), infinite at y."""
        require_network_norm(threat)
        if not self._checked:
            self._check_against_forward(x[:_CHECKED_EXAMPLES], y[:_CHECKED_EXAMPLES])
        return self._propagate(_input_set(x, threat, normalized), y)

    forward = margins

    @torch.no_grad()
    def _check_against_forward(self, x: Tensor, y: Tensor) -> None:
        """A forward can act otherwise on a proxy, and its trace would then prove nothing."""
        traced = self._propagate(Interval(x, x), y)
        with eval_mode(self.root.net), torch.autocast(x.device.type, enabled=False):
            logits = self.root(x.clone())
        real, scale = margins_of(logits, y).to(traced), logits.abs().median().nan_to_num().item()
        if not torch.allclose(traced, real, rtol=1e-3, atol=1e-3 * scale + 1e-5, equal_nan=True):
            raise UnsupportedOperation(
                "the graph that torch.fx traced gives other logits than the network's forward. "
                "Look for randomness, isinstance() on a tensor, or weights that are read through "
                "parameters()."
            )
        self._checked = len(x) > 0

    def _propagate(self, inputs: Interval, y: Tensor) -> Tensor:
        last: Any = self.graph.output_node().args[0]
        values: dict[Any, Any] = {}
        # Half precision would round the bounds by more than a margin is worth.
        with torch.autocast(y.device.type, enabled=False):
            for node in self.graph.nodes:
                if node.op == "placeholder":
                    values[node] = inputs
                elif node.op != "output":
                    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                    if node is last and _is_dense_head(node, args, kwargs):
                        margins = _folded_margins(y, *args)
                        break
                    values[node] = self._run(node, args, kwargs)
            else:
                logits = values[last]
                margins = logits.low.gather(1, y[:, None]) - logits.high
        own = y[:, None] == torch.arange(margins.shape[1], device=y.device)
        return margins.masked_fill(own, torch.inf)

    def _run(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        if node.op in ("get_attr", "call_module"):
            op = operator.attrgetter(op)(self.root)
        if node.op == "get_attr":
            return op
        name = operation_name(node)
        flat: list[Any] = []
        fx.node.map_aggregate((args, kwargs), flat.append)
        if reads_shape(node) and isinstance(args[0], Interval):
            args = (args[0].low, *args[1:])
        elif any(isinstance(value, Interval) for value in flat):
            return _apply_rule(node, op, name, args, kwargs)
        return _call_method(op, *args, **kwargs) if isinstance(op, str) else op(*args, **kwargs)


def _call_method(name: str, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _apply_rule(node: fx.Node, op: Any, name: str, args: Any, kwargs: Any) -> Interval:
    if node.op == "call_module":
        return rules.batch_norm(op, *args)
    # Both ends of an interval are needed again, so the out-of-place twin runs.
    if node.op == "call_method":
        op = partial(_call_method, name)
    elif op.__name__.endswith("_"):
        op = getattr(nn.functional, name)
    kwargs = {key: value for key, value in kwargs.items() if key != "inplace"}
    try:
        return rules.RULES[name](op, *args, **kwargs)
    except (rules.UnsupportedArguments, TypeError) as error:
        raise refuse(node, str(error)) from error


def _input_set(
    x: Tensor, threat: Threat, normalized: tuple[Statistics, Statistics] | None
) -> Interval:
    if normalized is not None:
        shape = (-1, *[1] * (x.ndim - 2))
        mean, std = (torch.as_tensor(v, dtype=x.dtype).to(x).view(shape) for v in normalized)
        return rules.affine(_input_set(x * std + mean, threat, None), 1 / std, -mean / std)
    low, high = x - threat.radius, x + threat.radius
    if threat.bounds is not None:
        low, high = low.clamp(*threat.bounds), high.clamp(*threat.bounds)
    return Interval(low, high, x if threat.norm == "l2" else None, threat.radius)


def _is_dense_head(node: fx.Node, args: Any, kwargs: Any) -> bool:
    if operation_name(node) != "linear" or kwargs:
        return False
    x, *parameters = args
    constant = not any(isinstance(value, Interval) for value in parameters)
    return constant and isinstance(x, Interval) and x.low.ndim == 2


def _folded_margins(y: Tensor, x: Interval, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Bound the differences of the logits directly, which is tighter than bounding each."""

    def gaps(features: Tensor) -> Tensor:
        logits = nn.functional.linear(features, weight, bias)
        return logits.gather(1, y[:, None]) - logits

    rows = weight[y][:, None] - weight
    spread = torch.einsum("nch,nh->nc", rows.abs(), (x.high - x.low) / 2)
    margins = gaps((x.low + x.high) / 2) - spread
    if x.centre is None:
        return margins
    return torch.maximum(margins, gaps(x.centre) - x.reach * rows.norm(dim=2))
