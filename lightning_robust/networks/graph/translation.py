"""From recorded calls to nodes: what a rule is given, and how it can lean on other rules."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.idioms import Idioms, Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.precision import spacing
from lightning_robust.networks.graph.tracing import Call, Varying, leaves, map_leaves, record_part

# It is called with a `Site` and the call's arguments, and gives a node for each result.
Rule = Callable[..., Any]


class UnsupportedArguments(ValueError):
    """The function has a rule, but not for these arguments."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedArguments(reason)


def require_constant(*values: Any) -> None:
    if any(isinstance(value, Value) for value in leaves(values)):
        raise UnsupportedArguments("only its first argument may depend on the input")


def moved(x: Node, function: Callable[[Tensor], Tensor]) -> Node:
    """A rearrangement that repeats no value."""
    return nodes.Move((x,), function, repeats=False)


class Translation:
    """The nodes of the calls so far. `like` has the dtype and device that bounds are in.

    Attributes:
        nodes: That of each recorded tensor, or None for the place of a maximum.
        shapes: Those of these nodes.
        inputs: The tensors that only hold values of the network's input.
        coarsest: The lowest precision in which the real network has held a value so far.
        as_computed: For each precision, the nodes' copies that allow for its rounding.
    """

    def __init__(self, rules: Mapping[Any, Rule], like: Tensor, training: bool) -> None:
        self.like = like
        self.training = training
        self.nodes: dict[Varying, Node | None] = {}
        self.shapes: dict[Node, torch.Size] = {}
        self.inputs: set[Varying] = set()
        self.coarsest = torch.float64
        self.as_computed: dict[torch.dtype, dict[Node, Node]] = defaultdict(dict)
        self.idioms = Idioms()
        self._rules = rules

    def start(self, source: Varying, node: Node) -> None:
        self._store(source, node)
        self.inputs.add(source)
        self.input_dtype = source.tensor.dtype

    def add(self, call: Call, dtype: torch.dtype | None = None) -> None:
        """`dtype` is the real network's, for a call that only stands for a part of a real one."""
        rule = self._rules.get(call.function)
        if rule is None:
            raise UnsupportedArguments("it is not supported")
        args, kwargs = map_leaves(self._convert, (call.args, call.kwargs))
        kwargs.pop("inplace", None)
        result = rule(Site(call, self, dtype or call.results[0].tensor.dtype), *args, **kwargs)
        results = result if isinstance(result, list) else [result]
        for value, node in zip(call.results, results, strict=True):
            self._store(value, node)

    def expand(
        self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], dtype: torch.dtype
    ) -> list[Node]:
        """The nodes of a function of ours, which is written in torch's simpler functions."""
        values = [value for value in leaves((args, kwargs)) if isinstance(value, Value)]
        samples = {id(value): value.sample.detach().to(self.like, copy=True) for value in values}
        args, kwargs = map_leaves(lambda value: samples.get(id(value), value), (args, kwargs))
        sources, calls, results = record_part(
            lambda: function(*args, **kwargs), [*samples.values()]
        )
        by_identity = {id(value): value.node for value in values}
        for source, node in zip(sources, by_identity.values(), strict=True):
            self._store(source, node)
        for call in calls:
            self.add(call, dtype)
        return [self._convert(result).node for result in results]

    def _store(self, value: Varying, node: Node | None) -> None:
        self.nodes[value] = node
        if value.tensor.is_floating_point():
            self.coarsest = max(self.coarsest, value.tensor.dtype, key=spacing)
        if node is not None:
            self.shapes[node] = value.tensor.shape

    def _convert(self, value: Any) -> Any:
        if isinstance(value, Varying):
            node = self.nodes[value]
            if node is None:
                raise UnsupportedArguments("it reads the place of a maximum")
            return Value(node, value.tensor)
        if isinstance(value, Tensor):
            return value.to(self.like if value.is_floating_point() else self.like.device)
        return value


@dataclass(frozen=True)
class Site:
    """The call that a rule translates. The real network holds its result in `dtype`."""

    call: Call
    translation: Translation
    dtype: torch.dtype

    @property
    def like(self) -> Tensor:
        return self.translation.like

    @property
    def training(self) -> bool:
        return self.translation.training

    @property
    def idioms(self) -> Idioms:
        return self.translation.idioms

    @property
    def result(self) -> Tensor:
        return self.call.results[0].tensor

    def constant(self, value: Any) -> Tensor:
        return torch.as_tensor(value, dtype=self.like.dtype, device=self.like.device)

    def varying(self, value: Any) -> Value:
        """A constant as a node, so that what is computed from it has its rounding allowed for."""
        if isinstance(value, Value):
            return value
        tensor = self.constant(value)
        return Value(nodes.Constant((), tensor), tensor)

    def scaled(self, x: Node, scale: Any = None, shift: Any = None) -> nodes.Scale:
        given = (1.0 if scale is None else scale, 0.0 if shift is None else shift)
        require_constant(given)
        return nodes.Scale((x,), *map(self.constant, given))

    def on_first(self, *args: Any, **kwargs: Any) -> Callable[[Tensor], Any]:
        """The called function, with all its arguments fixed but the first."""
        require_constant(args, kwargs)
        function = self.call.function
        return lambda x: function(x, *args, **kwargs)

    def expand(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Node]:
        return self.translation.expand(function, args, kwargs, self.dtype)


def written_as(function: Callable[..., Any], operands: Collection[int] = ()) -> Rule:
    """The rule of a function that equals this one of ours, which takes the same arguments.

    The arguments at the places `operands` become nodes even where they are constant.
    """

    def rule(site: Site, *args: Any, **kwargs: Any) -> list[Node]:
        given = [
            map_leaves(site.varying, value) if place in operands else value
            for place, value in enumerate(args)
        ]
        return site.expand(function, *given, **kwargs)

    return rule
