"""Robustness figures for any LightningModule, in validation and test."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from lightning_robust.attacks.base import Attack
from lightning_robust.attacks.margin import MarginAttack
from lightning_robust.callbacks import reports
from lightning_robust.callbacks.attacking import accept
from lightning_robust.callbacks.base import BatchCallback, Forward, overrides
from lightning_robust.callbacks.batches import Key, select_rows, unpack
from lightning_robust.callbacks.tally import UNNAMED, Tally, sum_over_ranks
from lightning_robust.callbacks.verdicts import Prover, by_attack, by_geometry, check_batch
from lightning_robust.checks import check_count
from lightning_robust.modules.lightning_state import evaluation_loaders, has_validation_data
from lightning_robust.modules.shards import real_examples
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization

# What MLflow keeps of a key. Lightning would drop other characters without a word.
_NAME = re.compile(r"\w[\w.\- ]*(/\w[\w.\- ]*)*", re.ASCII)


class AttackCallback(BatchCallback):
    """Attack each validation and test batch, and log how many examples withstand it.

    Under `val/` and `test/` it logs `accuracy` and `astuteness_upper`, the share of examples
    on which no attack found an error: an upper bound on the true astuteness. Named attacks log
    `<name>/astuteness_upper`; the unnamed key is then each example's worst case, if all share one
    threat. A module with `robust_radii` is measured by its geometry instead, which also gives
    `astuteness_lower`. The module, its gradients and the global random state stay untouched.

    Args:
        attack: A Threat for the default attack, an attack, or a dict that names several of these.
        verify: Also log `astuteness_lower`, the share that interval bounds prove astute.
        every_n_epochs: During `fit`, attack only in every n-th epoch.
        max_examples: Measure only the first so many examples of each dataloader, over all ranks.
        input_key: The index or key of the inputs in a batch.
        target_key: The index or key of the labels, which are class indices.
        forward: `forward(module, x, batch)` returns the logits. The default is `module(x)`.
            `batch` holds the same examples as x, which may be fewer than the loader's batch.
        normalized: (mean, std), each a number or one per channel. It says that the batch is
            already normalised, while the threat is in raw units.
    """

    def __init__(
        self,
        # jsonargparse alters a YAML value while it tries each type. This order survives that.
        attack: Attack | Mapping[str, Attack] | Threat | Mapping[str, Attack | Threat],
        *,
        verify: bool = False,
        every_n_epochs: int = 1,
        max_examples: int | None = None,
        input_key: Key = 0,
        target_key: Key = 1,
        forward: Forward | None = None,
        normalized: Normalization | None = None,
    ) -> None:
        super().__init__(input_key, target_key, forward, normalized, None)
        named = _check_names(attack) if isinstance(attack, Mapping) else {UNNAMED: attack}
        self._given = {name: accept(value, self.normalized) for name, value in named.items()}
        self._threats = {
            name: value if isinstance(value, Threat) else value.threat
            for name, value in self._given.items()
        }
        threats = set(self._threats.values())
        self._shared_threat = threats.pop() if len(threats) == 1 else None
        self.verify, self.every_n_epochs = verify, check_count("every_n_epochs", every_n_epochs)
        self.max_examples = max_examples
        if max_examples is not None:
            check_count("max_examples", max_examples)
        self._attacks: dict[str, Attack] = {}
        self._prover: Prover | None = None
        self._tallies: dict[int, Tally] | None = None  # None while no evaluation is measured.
        self._seen: Counter[int] = Counter()
        self._latest: dict[str, Tally] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "predict":
            return
        if sum(isinstance(other, AttackCallback) for other in trainer.callbacks) > 1:
            raise ValueError(
                "two AttackCallbacks would log the same keys. Give one a dict of named attacks."
            )
        if stage == "fit":
            _require_validation_step(trainer, pl_module)
        self._attacks, self._latest = {}, {}
        if not hasattr(pl_module, "robust_radii"):
            self._attacks = {
                name: MarginAttack(a, normalized=self.normalized) if isinstance(a, Threat) else a
                for name, a in self._given.items()
            }
        elif self.forward or self.normalized:
            raise ValueError(
                f"{type(pl_module).__name__} is measured in the space that it was fitted in, so "
                "forward= and normalized= do not apply. State the threat in its inputs' units."
            )
        reports.log_tags(trainer, pl_module, self._shared_threat)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._trace(pl_module)  # Refuse an unsupported network now, not after the first epoch.

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._tallies = {} if self._is_due(trainer) else None
        self._seen.clear()
        if self._tallies is not None:
            self._prover = self._trace(pl_module)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.sanity_checking:  # Nothing is counted, but a bad batch is refused early.
            check_batch(*unpack(batch, self.input_key, self.target_key), self._attacks)
        if self._tallies is None:
            return
        x, y = unpack(batch, self.input_key, self.target_key)
        count = int(min(len(x), self._quota(trainer, dataloader_idx) - self._seen[dataloader_idx]))
        self._seen[dataloader_idx] += len(x)
        if count <= 0:
            return
        if count < len(x):
            if self.forward is not None:
                batch = select_rows(batch, torch.arange(count), len(x))
            x, y = x[:count], y[:count]
        if hasattr(pl_module, "robust_radii"):
            right, verdicts = by_geometry(pl_module, x, y, self._threats)
        else:
            with self._undisturbed(pl_module, x):
                net = self._network(trainer, pl_module, batch, len(x))
                right, verdicts = by_attack(net, x, y, self._attacks)
                if self._prover is not None:
                    for name, a in self._attacks.items():
                        verdicts[name].lower = self._prover.proves(x, y, a.threat, a.normalized)
        tally = self._tallies.setdefault(dataloader_idx, Tally())
        tally.add(right, verdicts, one_threat=self._shared_threat is not None)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._tallies is None:
            return
        stage, several = "test" if trainer.testing else "val", len(evaluation_loaders(trainer)) > 1
        for index, tally in sum_over_ranks(self._tallies, trainer.world_size).items():
            suffix = reports.suffix_of(index) if several else ""
            reports.log_shares(trainer, pl_module, stage, suffix, tally)
            self._latest[stage + suffix] = tally
        self._tallies = self._prover = None

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Only the last evaluation is drawn, since a picture costs more than a small epoch.
        for folder, tally in self._latest.items():
            reports.log_pictures(trainer, pl_module, folder, tally, self._threats)
        self._latest = {}

    def _is_due(self, trainer: Any) -> bool:
        if trainer.sanity_checking:
            return False
        if trainer.state.fn != "fit" or (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            return True
        # ModelCheckpoint and EarlyStopping fail on a key that has no value yet.
        watched = (getattr(callback, "monitor", None) for callback in trainer.callbacks)
        ours = re.compile(r"val/(accuracy|(.+/)?astuteness_)")
        return any(
            isinstance(key, str) and ours.match(key) and key not in trainer.callback_metrics
            for key in watched
        )

    def _quota(self, trainer: Any, dataloader_idx: int) -> float:
        """How many of this rank's examples count. DDP deals them out in turn, then pads."""
        quota = math.inf
        if self.max_examples is not None:
            quota = len(range(trainer.global_rank, self.max_examples, trainer.world_size))
        if trainer.world_size > 1:
            quota = min(quota, real_examples(evaluation_loaders(trainer)[dataloader_idx]))
        return quota

    def _trace(self, module: Any) -> Prover | None:
        if not self.verify or hasattr(module, "robust_radii"):
            return None
        if getattr(module, "returns_shares", False):
            raise ValueError(
                "verify=True is for deterministic networks. For a vote, call "
                "certify(posterior, data, threat=threat, risk='worst_case')."
            )
        return Prover(module, self.forward)


def _check_names(attacks: Mapping[str, Any]) -> Mapping[str, Any]:
    if not attacks:
        raise ValueError("the dict of attacks is empty.")
    for name in attacks:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f"the attack's name {name!r} cannot be part of a logged key. Start it with a "
                "letter or digit, and use only those, spaces and _ - . /"
            )
    return attacks


def _require_validation_step(trainer: Any, module: Any) -> None:
    if overrides(module, "validation_step"):
        return
    problem = (
        f"{type(module).__name__} has no validation_step, so Lightning never runs AttackCallback "
        "during fit. Add one; it may be empty: def validation_step(self, batch, batch_idx): pass"
    )
    if has_validation_data(trainer) or not overrides(module, "test_step"):
        raise ValueError(problem)
    warnings.warn(problem, stacklevel=2)  # The callback is here for a later test.
