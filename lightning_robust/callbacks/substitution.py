"""The base of the callbacks that change what a network answers in its own training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.callbacks.interception import Call, intercepted
from lightning_robust.callbacks.replacing import ReplacingCallback
from lightning_robust.core.labels import class_indices
from lightning_robust.core.seeds import derive_seed, seeded
from lightning_robust.networks.calling.checks import check_logits
from lightning_robust.networks.calling.modes import eager
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.training.output_form import OutputForm
from lightning_robust.trainer.batches import unpack
from lightning_robust.trainer.lightning_state import TrainingPosition

Function = Callable[[Tensor], Any]
_ADVICE = (
    "Let training_step call self(x), or one submodule, on the batch's inputs as they are. Or pass "
    "the way from the inputs to the class scores as forward=lambda module, x, batch: ..."
)


@dataclass(frozen=True)
class Step:
    """A training step's module, its network as a function to (N, C) logits, and its examples."""

    module: nn.Module
    net: Callable[[Tensor], Tensor]
    x: Tensor
    y: Tensor


class SubstitutingCallback(ReplacingCallback):
    """Gives the module's own `training_step` other class scores, so that its own loss is robust.

    A subclass implements `_margins`. The network is the outermost module that the step calls on
    the inputs. With `forward=`, it is that function, and the last module in it gives the answer.
    """

    _substitutes = True

    def __init__(self, *access: Any, seed: int) -> None:
        super().__init__(*access)
        self.seed = int(seed)
        self._batch_seed = 0

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"seed": self.seed}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        ours = [other for other in trainer.callbacks if isinstance(other, SubstitutingCallback)]
        if len(ours) > 1:
            raise ValueError(
                "a Trainer takes one CertifiedTraining or NoiseTraining, since each decides what "
                "the network is trained for."
            )
        learns = any(weight.requires_grad for weight in pl_module.parameters())
        if not learns and hasattr(pl_module, "as_robust_model"):
            raise ValueError(f"{type(pl_module).__name__} has no weights for a callback to train.")
        super().setup(trainer, pl_module, stage)
        self._readers: dict[nn.Module, tuple[Logits, OutputForm]] = {}
        self._last_part: nn.Module | None = None
        if self._substitutes:
            # On the strategy, like the batches: the module stays fit to be copied and pickled.
            step = trainer.strategy.training_step
            trainer.strategy.training_step = lambda *args: self._step(pl_module, step, args)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        vars(trainer.strategy).pop("training_step", None)
        self._readers = {}
        self._last_part = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _replace(self, trainer: Any, module: Any, batch: Any, position: TrainingPosition) -> Any:
        # One seed for each batch and rank, so that a resumed run draws the same.
        place = trainer.global_rank, position.epoch, position.batch
        self._batch_seed = derive_seed("training", self.seed, *place)
        return batch

    def _margins(self, step: Step) -> Tensor:
        """(N, C): the margins of the class scores that the step gets."""
        raise NotImplementedError

    def _step(self, module: Any, training_step: Callable[..., Any], args: tuple) -> Any:
        x, labels = unpack(args[0], self.input_key, self.target_key)
        # A copy, since the step may work on its inputs in place.
        x = x.detach().clone()
        y = class_indices(labels, allow_ties=True)
        given = self._given_function(module, args[0], x)
        answers: list[Tensor] = []

        def answer(call: Call) -> Any:
            if given is not None:
                function = given if call.part is self._last_part else None
            elif any(call.depends_on(earlier) for earlier in answers):
                raise self._refusal("the step passes its network's output on to more layers")
            else:
                function = call.as_function_of(x)
            if function is None or not torch.is_grad_enabled():
                return call.run()
            if call.part not in self._readers:
                self._readers[call.part] = self._read(module, function, x, y)
            logits, form = self._readers[call.part]
            step = Step(module, Logits(lambda points: logits(points, function), "logits"), x, y)
            returned, tensor = form.write(self._margins(step))
            answers.append(tensor)
            return returned

        with eager(), intercepted(module, answer):
            result = training_step(*args)
        skipped = result is None and module.automatic_optimization
        if not answers and not skipped:
            raise self._refusal("a training step ended, and it had not called one on the inputs")
        return result

    def _given_function(self, module: Any, batch: Any, x: Tensor) -> Function | None:
        forward = self.forward
        if forward is None:
            return None

        def function(points: Tensor) -> Any:
            return forward(module, points, batch)

        if self._last_part is None:
            with module.trainer.precision_plugin.forward_context():
                self._last_part = _last_call(module, function, x)[0]
        return function

    def _read(
        self, module: nn.Module, function: Function, x: Tensor, y: Tensor
    ) -> tuple[Logits, OutputForm]:
        """How to read the network's answers as logits, and how to write ours like them."""
        reader = Logits(lambda points, call: call(points), self.outputs)
        try:
            with _probing(module, x):
                logits = reader(x.clone(), function)
            if self.forward is None:
                with _probing(module, x):
                    returned = function(x.clone())
            else:
                returned = _last_call(module, function, x)[1]
            form = OutputForm(returned, logits)
        except ValueError as error:
            raise self._refusal(str(error).rstrip(".")) from error
        check_logits(logits, y)
        return reader, form

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{type(self).__name__} cannot stand in for the network: {cause}.\n{_ADVICE}"
        )


def _last_call(module: nn.Module, function: Function, x: Tensor) -> tuple[nn.Module, Any]:
    """The last module that `function` calls, and what it returns."""
    calls = []

    def record(call: Call) -> Any:
        calls.append((call.part, call.run()))
        return calls[-1][1]

    with _probing(module, x), intercepted(module, record):
        function(x.clone())
    if not calls:
        raise ValueError("forward= calls no part of the module that has trainable weights.")
    return calls[-1]


@contextmanager
def _probing(module: nn.Module, x: Tensor) -> Iterator[None]:
    """Calls in training mode that all see the same dropout, and leave no running statistics."""
    kept = [(buffer, buffer.clone()) for buffer in module.buffers()]
    # A cast cached here without its graph would cut the weights out of the training step.
    try:
        with torch.no_grad(), seeded("probe", device=x.device):
            yield
    finally:
        torch.clear_autocast_cache()
        for buffer, value in kept:
            buffer.data.copy_(value)
