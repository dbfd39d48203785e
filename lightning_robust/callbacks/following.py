"""Finding the inputs that a training step gives its network, among all the calls that it makes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lightning_robust.callbacks.base import overrides
from lightning_robust.callbacks.interception import Argument, Call, Function, calls_of, probing
from lightning_robust.trainer.batches import Forward, Key, entry

ADVICE = (
    "Let training_step call self(x) on the inputs, augmented or not. Or pass the way from the "
    "inputs to the class scores as forward=lambda module, x, batch: ..."
)


class UnfollowableStep(ValueError):
    """The step does something that hides the network's inputs or labels."""


@dataclass(frozen=True)
class Inputs:
    """What the step gave the network in one pass.

    Attributes:
        changed: Whether x differs from the batch's inputs.
        network: The way from inputs like x to the class scores.
        answer: What the pass's last call would have returned for inputs like x.
    """

    x: Tensor
    changed: bool
    network: Function
    answer: Function


@dataclass(frozen=True)
class _Route:
    """The parts that the network calls, and whether it changes the inputs before the first."""

    parts: list[nn.Module]
    prepares: bool


class Follower:
    """Follows a module's training steps. The network is `forward`, or else the module's own.

    A step may call the module, or call the parts that the network would. Without either kind of
    forward, the network is the first part that the step calls.
    """

    def __init__(self, module: Any, forward: Forward | None, input_key: Key) -> None:
        self._module = module
        self._forward = forward
        self._input_key = input_key
        self._route: _Route | None = None

    def begin(self, batch: Any, x: Tensor, is_defended: bool) -> None:
        """Start a step. `is_defended` says that x, the batch's inputs, needs no further defense."""
        self._batch = batch
        self._x = x
        self._is_defended = is_defended
        self._called: set[nn.Module] = set()
        self._learned = False
        self._found = False
        self._under_way: list[tuple[Inputs, Any]] = []

    def follow(self, call: Call) -> tuple[Inputs | None, Any]:
        """The inputs to defend, if the call ends a pass. Otherwise None, and the call's result."""
        self._learned |= call.learns
        inputs, ends = self._passing(call)
        self._called.add(call.part)
        if inputs is not None and ends and torch.is_grad_enabled():
            self._found = True
            return inputs, None
        result = call.run()
        if inputs is not None and not ends:
            self._under_way.append((inputs, result))
        return None, result

    def end(self, skipped: bool) -> None:
        """Refuse a step that trained on inputs which were not defended."""
        is_fine = self._found or skipped or (self._is_defended and not self._learned)
        self._under_way = []
        if not is_fine:
            raise UnfollowableStep("a step ended, and it had not called the network on inputs")

    def _passing(self, call: Call) -> tuple[Inputs | None, bool]:
        """The inputs of a pass that this call begins or ends, and whether it ends it."""
        given = call.argument(self._x)
        is_batch = self._holds_batch(call) if given is None else not given.changed
        if is_batch and self._is_defended:
            self._found = True
            return None, False
        if given is not None and self._is_network(call, is_batch):
            return self._through(given, given), True
        route = self._known_route()
        if self._under_way and call.part is route.parts[-1]:
            return self._ending(call), True
        if route.parts and call.part is route.parts[0]:
            return self._beginning(call, given, is_batch, route), len(route.parts) == 1
        if given is None or call.part in route.parts or not call.learns:
            return None, False
        if call.part is self._module:
            return self._through(given, self._network), True
        # Features that were learned require gradients, and inputs do not.
        if given.changed and given.alike and not given.value.requires_grad:
            if not route.parts and self._called <= {call.part}:
                return self._through(given, given), True
            raise UnfollowableStep(
                f"the step calls a {type(call.part).__name__} on changed inputs, and that is not "
                "how the module's forward, or forward=, begins"
            )
        return None, False

    def _is_network(self, call: Call, is_batch: bool) -> bool:
        """Without `forward`, the module is one, and so is any part that learns from the batch."""
        return self._forward is None and (call.part is self._module or (is_batch and call.learns))

    def _beginning(
        self, call: Call, given: Argument | None, is_batch: bool, route: _Route
    ) -> Inputs | None:
        if route.prepares or given is None:
            if not (is_batch or self._is_prepared_batch(call)):
                raise UnfollowableStep(
                    "the step both changes the inputs and prepares them for the first layer, so "
                    "the network's own inputs cannot be seen"
                )
            if self._is_defended:
                self._found = True
                return None
            given = None
        if len(route.parts) > 1 and self._forward is None:
            raise UnfollowableStep("the step passes one part's output on to more layers")
        if given is None:
            return Inputs(self._x, False, self._network, self._last_result)
        if len(route.parts) == 1:
            return self._through(given, given if self._forward is None else self._network)
        return Inputs(self._rows(given), given.changed, self._network, self._last_result)

    def _ending(self, call: Call) -> Inputs | None:
        if not torch.is_grad_enabled():
            self._under_way.pop()
            return None
        sources = [inputs for inputs, result in self._under_way if call.depends_on(result)]
        if not sources:  # A frozen first part leaves no trace in the gradients.
            sources = [inputs for inputs, result in self._under_way if not _has_gradient(result)]
            self._under_way = [each for each in self._under_way if _has_gradient(each[1])]
        if not sources and self._is_defended:  # It is the pass of the batch's own inputs.
            return None
        if len(sources) != 1:
            raise UnfollowableStep("the last layer's features do not come from one call's inputs")
        return sources[0]

    def _through(self, given: Argument, network: Function) -> Inputs:
        is_own_shape = given.changed and given.call.part is self._module and network is given
        x = given.value.detach().clone() if is_own_shape else self._rows(given)
        return Inputs(x, given.changed, network, given)

    def _rows(self, given: Argument) -> Tensor:
        """A copy of the argument, with the shape of the batch's rows if it was only reshaped."""
        if not given.changed and self._x.is_floating_point():
            return self._x
        x = given.value.detach().clone()
        shape = self._x.shape[1:]
        is_reshaped = x.ndim != self._x.ndim and x.shape[1:].numel() == shape.numel()
        return x.reshape(-1, *shape) if is_reshaped else x

    def _holds_batch(self, call: Call) -> bool:
        """Whether the call gets the whole batch, as an object with its inputs untouched."""
        if not any(leaf is self._batch for leaf in call.leaves):
            return False
        return torch.equal(torch.as_tensor(entry(self._batch, self._input_key)), self._x)

    def _is_prepared_batch(self, call: Call) -> bool:
        with probing(self._module, self._x):
            expected = calls_of(self._module, self._network, self._x.clone())[0][0]
        ours = expected.argument(self._x)
        theirs = None if ours is None else call.argument(ours.value)
        if ours is None or theirs is None or ours.value.shape != theirs.value.shape:
            return False
        return torch.allclose(ours.value, theirs.value.to(ours.value), atol=1e-6)

    def _network(self, x: Tensor) -> Any:
        if self._forward is None:
            return type(self._module).forward(self._module, x)
        return self._forward(self._module, x, self._batch)

    def _last_result(self, x: Tensor) -> Any:
        return calls_of(self._module, self._network, x)[-1][1]

    def _known_route(self) -> _Route:
        if self._route is None:
            calls = []
            try:
                if self._forward is not None or overrides(self._module, "forward"):
                    with probing(self._module, self._x):
                        calls = calls_of(self._module, self._network, self._x.clone())
            except Exception:  # A module's own forward need not be made for its training batches.
                if self._forward is not None:
                    raise
            first = calls[0][0].argument(self._x) if calls else None
            self._route = _Route([call.part for call, _ in calls], first is None or first.changed)
        return self._route


def _has_gradient(result: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(result))
