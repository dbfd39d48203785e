"""Robustness figures for any LightningModule, in validation and test."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_robust.adapt import adapt
from lightning_robust.callbacks.attacking import Trial, trials_of
from lightning_robust.callbacks.base import BatchCallback, overrides
from lightning_robust.callbacks.evaluation import Evaluation, Examples, Plan, rehearse
from lightning_robust.callbacks.precision import forward_in_half, trainers_precision
from lightning_robust.callbacks.reports import Reporter
from lightning_robust.callbacks.tally import Tally
from lightning_robust.core.checks import check_count, check_seconds
from lightning_robust.core.errors import NoProofError
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel
from lightning_robust.threat import Threat, require_network_norm
from lightning_robust.threat.question import Wanted, check_wanted
from lightning_robust.threat.region import Normalization
from lightning_robust.tracking.data_tag import tag_data
from lightning_robust.tracking.shared_logger import SharedLogger
from lightning_robust.trainer.batches import Forward, Key, on_batch, unpack
from lightning_robust.trainer.lightning_state import (
    evaluation_loaders,
    has_validation_data,
    loader_suffix,
)

_OUR_SHARES = re.compile(r"val/(.+/)?(astuteness|in_range|never_class|specification)_")


class AttackCallback(BatchCallback):
    """Attack each validation and test batch, and log how many examples withstand it.

    Under `val/` and `test/` it logs `accuracy` and `astuteness_upper`, the share of examples
    on which no attack found an error: an upper bound on the true astuteness. Named attacks log
    `<name>/astuteness_upper`; the unnamed key is then each example's worst case, if all share one
    threat. Where there are proofs, `astuteness_lower` is the share that is proved. A smoothed
    module, or one without gradients, is measured by its own search, which always gives both ends.
    The module, its gradients and the global random state stay untouched.

    Args:
        attack: A Threat for the default attack, an attack, or a dict that names several of these.
        specification: What must hold, if not that the label is kept: `NeverClass` or
            `OutputRange`, or a function of the batch's targets, such as
            `lambda y: OutputRange(y - 5, y + 5)`. The keys are then `in_range_clean`, `_upper` and
            `_lower`, or `never_class_3_clean` and so on.
        verify: How to prove a network astute: "intervals", "linear" or "branch". True is "linear".
            A network that cannot be proved is refused on the first batch, before any training.
        time_budget: Seconds for each evaluation. What is open by then stays undecided.
        curve: Also bracket each example's radius, and log the astuteness curve. During `fit`,
            that is done in the last epoch only.
        every_n_epochs: During `fit`, attack only in every n-th epoch.
        max_examples: Measure only the first so many examples of each dataloader, over all ranks.
        input_key: The index or key of the inputs in a batch, or a path such as (0, 0).
        target_key: The same for the labels.
        forward: `forward(module, x, batch)` returns the logits. The default is `module(x)`.
            `batch` holds the same examples as x, which may be fewer than the loader's batch.
        normalized: (mean, std), each a number or one per channel. It says that the batch is
            already normalised, while the threat is in raw units.
        outputs: "logits" or "probabilities", for a module whose output could be either.

    Attributes:
        verdicts: The last evaluation's `Verdicts`, in the loader's order and on every rank, for the
            first dataloader and threat. Its `witness` is None if the inputs exceed 256 MiB, or
            differ in shape.
        radii: The same for its `Radii`, without witnesses, if it has a curve.
    """

    def __init__(
        self,
        # jsonargparse alters a YAML value while it tries each type. This order survives that.
        attack: Attack | Mapping[str, Attack] | Threat | Mapping[str, Attack | Threat],
        *,
        specification: Wanted | None = None,
        verify: bool | str = False,
        time_budget: float | None = None,
        curve: bool = False,
        every_n_epochs: int = 1,
        max_examples: int | None = None,
        input_key: Key = 0,
        target_key: Key = 1,
        forward: Forward | None = None,
        normalized: Normalization | None = None,
        outputs: str | None = None,
    ) -> None:
        super().__init__(input_key, target_key, forward, normalized, outputs)
        self._trials = trials_of(attack, self.normalized)
        self.specification = check_wanted(specification)
        self.verify = verify
        self.time_budget = check_seconds(time_budget)
        self.curve = curve
        self._verifier = None if verify in (False, None) else resolve_verifier(verify)
        self.every_n_epochs = check_count("every_n_epochs", every_n_epochs)
        self.max_examples = max_examples
        if max_examples is not None:
            check_count("max_examples", max_examples)
        self.verdicts: Verdicts | None = None
        self.radii: Radii | None = None
        self._rehearsed = False
        self._running: Evaluation | None = None
        self._verdicts: dict[tuple[int, int], Verdicts] = {}
        self._to_draw: dict[tuple[str, int], Tally] = {}

    def verdicts_of(self, name: str = "", dataloader_idx: int = 0) -> Verdicts:
        """The last evaluation's verdicts on one dataloader, under the named attack's threat."""
        for index, trial in enumerate(self._trials):
            named = name in trial.attacks or (not name and len(self._trials) == 1)
            if named and (dataloader_idx, index) in self._verdicts:
                return self._verdicts[dataloader_idx, index]
        names = [name for trial in self._trials for name in trial.attacks]
        raise ValueError(
            f"the last evaluation has no verdicts for {name!r} on dataloader {dataloader_idx}. "
            f"The attacks are named {names}, and trainer.validate or trainer.test must run first."
        )

    def settings(self) -> dict[str, Any]:
        names = ("time_budget", "curve", "every_n_epochs", "max_examples")
        attacks = {name: each for trial in self._trials for name, each in trial.attacks.items()}
        verifier = self._verifier.name if self._verifier else False
        own: dict[str, Any] = {"attack": attacks, "verify": verifier}
        if self.specification is not None:
            own["specification"] = self.specification
        return super().settings() | own | {name: getattr(self, name) for name in names}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "predict":
            return
        if sum(isinstance(other, AttackCallback) for other in trainer.callbacks) > 1:
            raise ValueError(
                "two AttackCallbacks would log the same keys. Give one a dict of named attacks."
            )
        if stage == "fit":
            _require_validation_step(trainer, pl_module)
            _require_rising_monitors(trainer)
        for trial in self._trials:  # Refuse what does not fit this kind of model now.
            if self._model(trainer, pl_module, trial).takes_attacks:
                self._require_forward(pl_module)
                require_network_norm(trial.threat)
        super().setup(trainer, pl_module, stage)
        self._rehearsed = False
        self._to_draw = {}
        Reporter(trainer, pl_module, self._trials).log_tags()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        """Without a sanity check, a training batch shows whether the network can be proved."""
        if self._rehearsed or self._verifier is None:
            return
        self._rehearsed = True
        try:
            with warnings.catch_warnings(action="ignore"):
                examples = self._examples(trainer, pl_module, batch)
                with self._calling(trainer, pl_module, examples):
                    rehearse(self._plan(trainer), examples)
        except NoProofError:
            raise
        except (ValueError, TypeError, RuntimeError):
            pass  # Training batches need not be like those that are measured.

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._running = Evaluation(trainer, self._plan(trainer)) if self._is_due(trainer) else None

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._running is None and not (trainer.sanity_checking and batch_idx == 0):
            return
        examples = self._examples(trainer, pl_module, batch)
        with self._calling(trainer, pl_module, examples):
            if self._running is None or (self._verifier is not None and not self._rehearsed):
                rehearse(self._plan(trainer), examples)
                self._rehearsed = True
            if self._running is not None:
                self._running.add(dataloader_idx, batch_idx, examples)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._running is None:
            return
        tallies = self._running.finish()
        self._running = None
        self._verdicts = {key: tally.verdicts() for key, tally in tallies.items()}
        self.verdicts = next(iter(self._verdicts.values()), None)
        self.radii = next((tally.radii() for tally in tallies.values()), None)
        stage = "test" if trainer.testing else "val"
        several = len(evaluation_loaders(trainer)) > 1
        reporter = Reporter(trainer, pl_module, self._trials)
        trials = range(len(self._trials))
        # By what was asked for, so that a monitored key stays when the time runs out.
        proves = self._verifier is not None or not adapt(pl_module).takes_verifier
        for loader in sorted({loader for loader, _ in tallies}):
            suffix = loader_suffix(loader if several else None)
            verdicts = [self._verdicts[loader, index] for index in trials]
            reporter.log_shares(stage, suffix, verdicts, proves)
            for index in trials:
                self._to_draw[stage + suffix, index] = replace(tallies[loader, index], batches=[])

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Only the last evaluation is drawn, since a picture costs more than a small epoch.
        reporter = Reporter(trainer, pl_module, self._trials)
        for (folder, index), tally in self._to_draw.items():
            reporter.log_pictures(folder, self._trials[index], tally)
        self._to_draw = {}
        for logger in trainer.loggers:
            if not isinstance(logger, SharedLogger):  # That one tags every stage itself.
                tag_data(logger, trainer)

    def _examples(self, trainer: Any, module: Any, batch: Any) -> Examples:
        x, y = unpack(batch, self.input_key, self.target_key, text_labels=True)
        forward = None
        if self.forward is not None:
            withhold = self.input_key if self._verifier else None
            forward = on_batch(self.forward, module, batch, len(x), withhold)

        def model_for(trial: Trial, rows: Tensor) -> RobustModel:
            if forward is None or len(rows) == len(x):
                return self._model(trainer, module, trial, forward)
            return self._model(trainer, module, trial, forward.on_rows(rows.to(x.device)))

        return Examples(x, y, model_for)

    @contextmanager
    def _calling(self, trainer: Any, module: Any, examples: Examples) -> Iterator[None]:
        with self._undisturbed(module, examples.x), trainers_precision(trainer, module):
            yield

    def _model(self, trainer: Any, module: Any, trial: Trial, forward: Any = None) -> RobustModel:
        forward = forward_in_half(trainer, module, forward or self.forward)
        return adapt(module, forward=forward, normalized=trial.normalized, outputs=self.outputs)

    def _plan(self, trainer: Any) -> Plan:
        ends = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        ends |= trainer.state.fn != "fit" or 0 <= trainer.max_steps <= trainer.global_step
        return Plan(
            trials=self._trials,
            wanted=self.specification,
            verifier=self._verifier,
            time_budget=self.time_budget,
            max_examples=self.max_examples,
            curve=self.curve and ends,
            progress=trainer.progress_bar_callback is not None and trainer.is_global_zero,
        )

    def _is_due(self, trainer: Any) -> bool:
        if trainer.sanity_checking:
            return False
        if trainer.state.fn != "fit" or (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            return True
        # ModelCheckpoint and EarlyStopping fail on a key that has no value yet.
        return any(
            key.startswith("val/accuracy") or _OUR_SHARES.match(key)
            for key, _ in _monitors(trainer)
            if key not in trainer.callback_metrics
        )


def _monitors(trainer: Any) -> list[tuple[str, Any]]:
    """Each key that a callback watches, with that callback."""
    watched = ((getattr(callback, "monitor", None), callback) for callback in trainer.callbacks)
    return [(key, callback) for key, callback in watched if isinstance(key, str)]


def _require_rising_monitors(trainer: Any) -> None:
    """Lightning's default mode would keep the least robust epoch, and delete the others."""
    for key, callback in _monitors(trainer):
        if _OUR_SHARES.match(key) and getattr(callback, "mode", None) == "min":
            raise ValueError(
                f"{type(callback).__name__} takes the lowest {key} for the best, but more of it is "
                "better. Give it mode='max'."
            )


def _require_validation_step(trainer: Any, module: Any) -> None:
    is_for_a_later_test = overrides(module, "test_step") and not has_validation_data(trainer)
    if not (overrides(module, "validation_step") or is_for_a_later_test):
        raise ValueError(
            f"{type(module).__name__} has no validation_step, so Lightning never runs "
            "AttackCallback during fit. Add one; it may be empty: "
            "def validation_step(self, batch, batch_idx): pass"
        )
