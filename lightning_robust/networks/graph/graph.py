"""A recorded forward as a graph of nodes, and the checks that it is the whole truth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_robust.networks.graph import curves, rules
from lightning_robust.networks.graph.nodes import (
    Activation,
    Blend,
    LogSoftmax,
    Lookup,
    Move,
    Multiply,
    Node,
    Scale,
    Softmax,
    ordered,
)
from lightning_robust.networks.graph.precision import ieee, spacing
from lightning_robust.networks.graph.tracing import Tape, record, refusal
from lightning_robust.networks.graph.translation import Translation, UnsupportedArguments

Net = Callable[[Tensor], Tensor]
_SATURATING = tuple(curves.SMOOTH[name] for name in ("sigmoid", "tanh", "erf"))
_SATURATED_UNITS = 8


@dataclass(frozen=True)
class Graph:
    """What a network did to one batch.

    Attributes:
        tape: The recording.
        source: The node of the input.
        result: The node of the network's output.
        output: A node with the same margins as `result`, which is the one to bound.
        precision: The coarsest precision that the input is rounded to before any arithmetic.
        coarsest: The lowest precision in which the real forward held a value.
    """

    tape: Tape
    source: Node
    result: Node
    output: Node
    precision: torch.dtype
    coarsest: torch.dtype

    @property
    def logits(self) -> Tensor:
        """What the real forward returned."""
        return self.tape.output.tensor

    @cached_property
    def resolution(self) -> Tensor | float:
        """The least margin that the real outputs are sure to show, if they can saturate, or 0.

        Far out on a tanh, outputs that differ in exact arithmetic are the same in the network's.
        """
        return _SATURATED_UNITS * spacing(self.coarsest) * _saturated_size(self.output)

    def as_it_is(self) -> "Graph":
        """For a specification that does more than compare the outputs with each other."""
        return replace(self, output=self.result)


def trace(net: Net, x: Tensor, like: Tensor, *, training: bool = False) -> Graph:
    """The graph of one unguarded run, with constants of `like`'s dtype and device."""
    tape = record(net, x, rules.RULES, guard=False)
    with torch.autocast(like.device.type, enabled=False):
        return _translate(tape, like, training)


def trace_for_proof(net: Net, x: Tensor, like: Tensor) -> Graph:
    """The graph of a forward that is shown to depend on the input through its calls alone."""
    with torch.inference_mode(False), torch.no_grad(), ieee():
        tape = record(net, x, rules.RULES, guard=True)
        graph = _translate(tape, like, training=False)
        # Whatever is random, keeps state or leaves torch unseen gives other constants here.
        other = record(net, _elsewhere(x, graph), rules.RULES, guard=True)
    if not tape.same_as(other):
        raise refusal(
            "forward",
            "the network",
            "a second call ran other operations or constants, and so gives other logits. Look "
            "for randomness, or for state that changes between calls",
        )
    return graph


def _elsewhere(x: Tensor, graph: Graph) -> Tensor:
    """Other inputs, on which the index of any table stays as valid as it was."""
    other = x.flip(0)
    moved = other * 0.75 + 0.125
    found = ordered(graph.result)
    if not any(isinstance(node, Lookup) for node in found):
        return moved
    used = (node.curve for node in found if isinstance(node, Activation))
    if any(isinstance(curve, curves.Staircase) and not curve.is_input for curve in used):
        return other
    return other.where(other == other.round(), moved)


def _translate(tape: Tape, like: Tensor, training: bool) -> Graph:
    source = Node(())
    translation = Translation(rules.RULES, like, training)
    translation.start(tape.source, source)
    precision = tape.source.tensor.dtype
    for call in tape.calls:
        try:
            translation.add(call)
        except UnsupportedArguments as error:
            raise call.refuse(str(error)) from error
        except (TypeError, AttributeError) as error:
            raise call.refuse("these arguments are not supported") from error
        if rules.RULES[call.function] in rules.COPYING and call.args[0] in translation.inputs:
            for result in call.results:
                if result.tensor.is_floating_point():
                    translation.inputs.add(result)
                    precision = max(precision, result.tensor.dtype, key=spacing)

    output = translation.nodes[tape.output]
    logits = tape.output.tensor
    if output is None or logits.ndim != 2 or len(logits) != len(tape.source.tensor):
        reason = f"it must return logits of shape (examples, classes), not {tuple(logits.shape)}"
        raise refusal("forward", "the network", reason)
    # Margins do not change under a last log_softmax.
    bounded = output.inputs[0] if type(output) is LogSoftmax else output
    return Graph(tape, source, output, bounded, precision, translation.coarsest)


def _saturated_size(node: Node) -> Tensor | float:
    """How large a node's values get, if they are a moved or scaled sigmoid, tanh or softmax.

    Written by hand, those end in an exponential, a logarithm or a quotient. Gates saturate too.
    """
    if isinstance(node, Softmax):
        return 1.0
    if isinstance(node, Activation):
        is_bent = isinstance(node.curve, curves.Bent)
        return float(is_bent or any(node.curve is curve for curve in _SATURATING))
    if isinstance(node, Multiply | Blend):
        return float(any(_saturated_size(x) for x in node.inputs if isinstance(x, Activation)))
    if isinstance(node, Move):
        return sum(_saturated_size(part) for part in node.inputs)
    if isinstance(node, Scale):
        size = _saturated_size(node.inputs[0])
        if isinstance(size, Tensor) or size:
            return size * node.scale.abs().max() + node.shift.abs().max()
    return 0.0
