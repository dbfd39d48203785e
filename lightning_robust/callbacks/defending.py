"""The base of the callbacks that defend the inputs which a training step gives its network."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.callbacks.following import ADVICE, Follower, Inputs, UnfollowableStep
from lightning_robust.callbacks.interception import Call, intercepted, probing
from lightning_robust.callbacks.relabelling import Relabelling
from lightning_robust.callbacks.replacing import ReplacingCallback
from lightning_robust.core.labels import class_indices
from lightning_robust.core.seeds import derive_seed
from lightning_robust.networks.calling.checks import check_logits
from lightning_robust.networks.calling.modes import eager
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.training.output_form import OutputForm
from lightning_robust.threat import Threat
from lightning_robust.threat.model import feature_bounds
from lightning_robust.threat.region import Region
from lightning_robust.trainer.batches import unpack, with_entry
from lightning_robust.trainer.lightning_state import TrainingPosition

# How far interpolating between values within the bounds may pass them, in units of rounding.
_INTERPOLATION_UNITS = 8


@dataclass(frozen=True)
class Pass:
    """The examples of one pass through the network. `place` names it, for its random numbers."""

    module: Any
    batch: Any
    x: Tensor
    y: Tensor
    place: tuple[int, ...]

    def seed(self, seed: int) -> int:
        """One for each pass and rank, so that a resumed run draws the same."""
        return derive_seed("training", seed, self.module.global_rank, *self.place)


class DefendingCallback(ReplacingCallback):
    """Makes the module's own `training_step` a robust one, whatever it does to its inputs first.

    A subclass implements `_perturbed`, for other inputs, or sets `_substitutes` and implements
    `_margins`, for other class scores. Inputs are perturbed in the batch, which suits any step
    that passes them on as they are. Once a step has changed them, the batches stay clean, and
    each pass through the network is perturbed instead.
    """

    _substitutes = False
    _needs_labels = True
    _joins_others = False
    _threat: Threat | None = None
    _in_step = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        learns = any(weight.requires_grad for weight in pl_module.parameters())
        if not learns and hasattr(pl_module, "as_robust_model"):
            raise ValueError(f"{type(pl_module).__name__} has no weights for a callback to train.")
        defenses = [other for other in trainer.callbacks if isinstance(other, DefendingCallback)]
        if sum(not other._joins_others for other in defenses) > 1:
            raise ValueError(
                "a Trainer takes one CertifiedTraining or NoiseTraining, since each decides what "
                "the network is trained for."
            )
        super().setup(trainer, pl_module, stage)
        self._is_alone = len(defenses) == 1
        self._in_step = False
        self._has_perturbed = False
        self._failure: Exception | None = None
        self._readers: dict[nn.Module, tuple[Logits, OutputForm]] = {}
        if self is max(defenses, key=lambda other: other._substitutes):
            # On the strategy, like the batches: the module stays fit to be copied and pickled.
            follower = Follower(pl_module, self.forward, self.input_key)
            step = trainer.strategy.training_step
            trainer.strategy.training_step = partial(self._step, pl_module, follower, step)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        vars(trainer.strategy).pop("training_step", None)
        self._readers = {}
        self._failure = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        return {"in_step": True} if self._in_step else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._in_step = state_dict.get("in_step", False)

    def _perturbed(self, examples: Pass) -> Tensor:
        """The inputs that the network gets in place of `examples.x`."""
        raise NotImplementedError

    def _margins(self, examples: Pass, net: Callable[[Tensor], Tensor]) -> Tensor:
        """(N, C): the margins of the class scores that the step gets. `net` gives logits."""
        raise NotImplementedError

    def _replace(self, trainer: Any, module: Any, batch: Any, position: TrainingPosition) -> Any:
        self._place = position.epoch, position.batch
        if self._substitutes or self._in_step:
            return batch
        x, y = self._examples(batch)
        try:
            perturbed = self._perturbed(Pass(module, batch, x, y, self._place))
        except (TypeError, ValueError, RuntimeError) as error:
            if self._has_perturbed or not self._is_alone:
                raise
            # The step may yet make inputs of this batch, as when it converts bytes or resizes.
            self._failure = error
            self._in_step = True
            return batch
        self._has_perturbed = True
        return with_entry(batch, self.input_key, perturbed)

    def _examples(self, batch: Any) -> tuple[Tensor, Tensor]:
        x, y = unpack(batch, self.input_key, self.target_key)
        return x, class_indices(y, allow_ties=True) if self._needs_labels else y

    def _step(
        self, module: Any, follower: Follower, training_step: Callable[..., Any], *args: Any
    ) -> Any:
        batch = args[0]
        x, y = self._examples(batch)
        # A copy, since the step may work on its inputs in place.
        follower.begin(batch, x.detach().clone(), not (self._substitutes or self._in_step))
        relabelling = Relabelling(type(self).__name__)
        passes = count()
        answers: list[Any] = []
        must_be_last = self._substitutes and self.forward is None

        def answer(call: Call) -> Any:
            if must_be_last and answers and call.learns and call.depends_on(answers):
                raise UnfollowableStep("the step passes its network's output on to more layers")
            inputs, result = follower.follow(call)
            if inputs is None:
                return result
            if inputs.changed and not self._is_alone:
                raise ValueError(
                    "two training callbacks cannot both defend inputs that the step changes. "
                    "Keep one, or augment in on_after_batch_transfer."
                )
            self._in_step = not self._substitutes
            number = next(passes)
            place = (*self._place, number) if number else self._place
            points = self._within_bounds(inputs.x) if inputs.changed else inputs.x

            def defended(labels: Tensor) -> Any:
                examples = Pass(module, batch, points, labels, place)
                answers.append(self._defended(call, inputs, examples))
                return answers[-1]

            if not (inputs.changed and self._needs_labels):
                return defended(y)
            # Further rows are most often further views of the batch.
            return relabelling.scores(defended, y[torch.arange(len(points)) % len(y)])

        try:
            with eager(), intercepted(module, answer) as relabelling.pause:
                result = training_step(*args)
            follower.end(skipped=result is None and module.automatic_optimization)
        except UnfollowableStep as cause:
            refusal = f"{type(self).__name__} cannot defend this training step: {cause}.\n{ADVICE}"
            raise self._failure or ValueError(refusal) from None
        finally:
            relabelling.pause = None
            answers.clear()
        self._failure = None
        return result

    def _defended(self, call: Call, inputs: Inputs, examples: Pass) -> Any:
        """What the call that ends a pass returns."""
        if not self._substitutes:
            return inputs.answer(self._perturbed(examples))
        if call.part not in self._readers:
            self._readers[call.part] = self._read(inputs, examples)
        logits, form = self._readers[call.part]
        net = Logits(lambda points: logits(points, inputs.network), "logits")
        return form.write(self._margins(examples, net))

    def _read(self, inputs: Inputs, examples: Pass) -> tuple[Logits, OutputForm]:
        """How to read the network's answers as logits, and how to write ours like them."""
        reader = Logits(lambda points, network: network(points), self.outputs)
        x = examples.x
        try:
            with probing(examples.module, x):
                logits = reader(x.clone(), inputs.network)
            with probing(examples.module, x):
                form = OutputForm(inputs.answer(x.clone()), logits)
        except ValueError as error:
            raise UnfollowableStep(str(error).rstrip(".")) from error
        check_logits(logits, examples.y)
        return reader, form

    def _within_bounds(self, x: Tensor) -> Tensor:
        """Undo the rounding by which an augmentation has left the threat's bounds."""
        if self._threat is None or self._threat.bounds is None or not x.isfinite().all():
            return x
        units = Region(x[:1], Threat("linf", 0.0), self.normalized, lazy=True)
        ends = feature_bounds(self._threat, x.shape[1:], len(x))
        low, high = (units.from_raw(torch.from_numpy(end)).to(x) for end in ends)
        inside = x.reshape(len(x), -1).clamp(low, high).reshape(x.shape)
        slack = _INTERPOLATION_UNITS * torch.finfo(x.dtype).eps * inside.abs()
        return torch.where((x - inside).abs() <= slack, inside, x)
