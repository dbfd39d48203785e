"""A recorded forward as a graph of nodes, and the checks that it is the whole truth."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.graph import rules
from lightning_robust.networks.graph.nodes import LogSoftmax, Node
from lightning_robust.networks.graph.precision import ieee
from lightning_robust.networks.graph.tracing import Tape, Varying, map_leaves, record, refusal

Net = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Graph:
    """What a network did to one batch.

    Attributes:
        tape: The recording.
        source: The node of the input.
        output: A node with the margins of the network's output.
        precision: The coarsest precision that the input is rounded to before any arithmetic.
    """

    tape: Tape
    source: Node
    output: Node
    precision: torch.dtype

    @property
    def logits(self) -> Tensor:
        """What the real forward returned."""
        return self.tape.output.tensor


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
        other = record(net, x.flip(0) * 0.75 + 0.125, rules.RULES, guard=True)
    if not tape.same_as(other):
        raise refusal(
            "forward",
            "the network",
            "a second call ran other operations or constants, and so gives other logits. Look "
            "for randomness, or for state that changes between calls",
        )
    return graph


def _translate(tape: Tape, like: Tensor, training: bool) -> Graph:
    source = Node(())
    found: dict[Varying, Node | None] = {tape.source: source}
    unchanged, precision = {tape.source}, tape.source.tensor.dtype

    def convert(value: Any) -> Any:
        if isinstance(value, Varying):
            if (node := found[value]) is None:
                raise rules.UnsupportedArguments("it reads the place of a maximum")
            return rules.Value(node, value.tensor)
        if isinstance(value, Tensor):
            return value.to(like if value.is_floating_point() else like.device)
        return value

    for call in tape.calls:
        if (rule := rules.RULES.get(call.function)) is None:
            raise call.refuse("it is not supported")
        try:
            args, kwargs = map_leaves(convert, (call.args, call.kwargs))
            kwargs.pop("inplace", None)
            result = rule(rules.Site(call, like, training), *args, **kwargs)
        except rules.UnsupportedArguments as error:
            raise call.refuse(str(error)) from error
        except (TypeError, AttributeError) as error:
            raise call.refuse("these arguments are not supported") from error
        found |= zip(call.results, result if isinstance(result, list) else [result], strict=True)
        moves = rule in (rules.cast, rules.reshape, rules.permute, rules.copy)
        if moves and call.args[0] in unchanged:
            unchanged.add(call.results[0])
            dtypes = (precision, call.results[0].tensor.dtype)
            precision = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    output, logits = found[tape.output], tape.output.tensor
    if output is None or logits.ndim != 2 or len(logits) != len(tape.source.tensor):
        reason = f"it must return logits of shape (examples, classes), not {tuple(logits.shape)}"
        raise refusal("forward", "the network", reason)
    # Margins do not change under a last log_softmax.
    return Graph(
        tape, source, output.inputs[0] if type(output) is LogSoftmax else output, precision
    )
