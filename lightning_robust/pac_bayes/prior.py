"""Step 1 of Algorithm 1: learn the prior on S′, and pick its epoch on S."""

import json
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.core.checks import check_count
from lightning_robust.core.seeds import seeded, stream
from lightning_robust.data.seen import history_of, remember
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.calling.margins import voter_loss
from lightning_robust.networks.training.interval_training import IntervalTraining, scheduled
from lightning_robust.networks.training.losses import interval_loss, margin_loss
from lightning_robust.pac_bayes.ledger import digest
from lightning_robust.pac_bayes.preconditions import check_stage
from lightning_robust.pac_bayes.split import Split
from lightning_robust.pac_bayes.stage import (
    OptimizerFactory,
    StageModule,
    as_defense,
    defense_to_dict,
    gaussian_over,
    is_fitting,
)
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization
from lightning_robust.votes.drawn_margins import drawn_margins
from lightning_robust.votes.gaussian import GaussianNetwork
from lightning_robust.votes.perturbations import chunk_size, in_units

# Among epochs with equally many errors on S, the lower soft loss wins.
_TIE_BREAK = 1e-4


class PriorModule(StageModule):
    """A Gaussian prior over the weights of a copy of `net`. Fit it on a `PacBayesDataModule`.

    Each planned epoch and each variance is a candidate, counted in T. The one with the lowest
    loss on S is kept. Calling the module gives the logits of its mean network.

    Args:
        net: Any classifier. It is left unchanged, and must not have been trained on S.
            Parameters that do not require gradients stay deterministic.
        variance: λ, or several to search. Training draws its networks with the smallest.
        defense: An attack to train on; a `Threat` or an `IntervalTraining` for certified
            training; or None.
        loss: "cross_entropy", or the paper's "linear".
        optimizer: A function from parameters to an optimizer. The default is Adam.
        learning_rate: Adam's rate. The default is 0.003.
        decay: Lower the learning rate to 0 along a cosine.
        pick_last: Only this many final epochs are candidates, which lowers T.
        tried: How many such priors you compare on S, all fixed in advance. It multiplies T.
        seed: It decides the drawn networks, the attack's randomness and dropout.
        frozen: The names of the deterministic parameters. Checkpoints fill it in.
        outputs: "logits" or "probabilities", where the network leaves that open.
        normalized: (mean, std), if the data is normalised and threats are in raw units. The
            posterior, its attacks, `certify` and `evaluate_vote` take it over.
    """

    _name = "prior"
    trains_on = "prior"

    def __init__(
        self,
        net: nn.Module,
        variance: float | Sequence[float] = 1e-6,
        defense: Attack | IntervalTraining | Threat | dict[str, Any] | None = None,
        *,
        loss: Literal["cross_entropy", "linear"] = "cross_entropy",
        optimizer: OptimizerFactory | None = None,
        learning_rate: float | None = None,
        decay: bool = True,
        pick_last: int | None = None,
        tried: int = 1,
        seed: int = 0,
        frozen: list[str] | None = None,
        outputs: str | None = None,
        normalized: Normalization | None = None,
    ) -> None:
        super().__init__(optimizer)
        variances = np.asarray(variance, float).reshape(-1)
        if len(variances) == 0 or not (np.isfinite(variances) & (variances > 0)).all():
            raise ValueError(f"variance must be one or more positive numbers, not {variance}.")
        if loss not in ("cross_entropy", "linear"):
            raise ValueError(f"loss must be 'cross_entropy' or 'linear', not {loss!r}.")
        self.defense = as_defense(defense)
        if normalized is None and isinstance(self.defense, Attack):
            normalized = self.defense.normalized
        self.gaussian, frozen = gaussian_over(net, variances.min(), frozen, outputs, normalized)
        normalized = self.gaussian.normalized
        if isinstance(self.defense, Attack):
            self.defense = in_units(self.defense, normalized)
        # The picked prior is kept apart, so that training never continues from a choice made on S.
        self.picked = self.gaussian.clone(trainable=False)
        self.threat = self.defense.threat if self.defense else None
        # Layers that the user put in eval mode stay there, unless the whole network was.
        layers = dict(self.gaussian.net.named_modules())
        self._eval_layers = {n for n, m in layers.items() if net.training and not m.training}
        self._keep_settings(
            variance=variances.tolist(),
            defense=defense_to_dict(self.defense),
            loss=loss,
            learning_rate=learning_rate,
            decay=bool(decay),
            pick_last=None if pick_last is None else check_count("pick_last", pick_last),
            tried=check_count("tried", tried),
            seed=int(seed),
            frozen=frozen,
            **({"outputs": outputs} if outputs else {}),
            **({"normalized": normalized} if normalized else {}),
        )
        self.ledger.tried = self.hparams["tried"]
        self.ledger.variances = variances.tolist()
        self.ledger.history = history_of(self.gaussian.net)

    def forward(self, x: Tensor) -> Tensor:
        """The mean network's logits: the current one during `fit`, the picked one after."""
        network = self._mean()
        return network.logits(network.prepare(x))

    def _mean(self) -> GaussianNetwork:
        current = is_fitting(self) or self.ledger.picked_epoch is None
        return self.gaussian if current else self.picked.eval()

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        self._remember()

    def _admit(self, split: Split) -> None:
        check_stage(self, split)
        if self.ledger.split is None:  # Once training has begun, the split cannot change.
            self.ledger.count_selection(split.check_unseen(self.ledger.history))
        self.ledger.history |= split.history("prior")

    def _remember(self) -> None:
        ledger = self.ledger
        remember(self.picked.net, ledger.history_of_mean())
        # Training may have been stopped on a figure from S, at any planned epoch.
        stops = max(ledger.planned_epochs * ledger.branches * ledger.tried, ledger.priors)
        remember(self.gaussian.net, ledger.history_of_mean(stops))

    def _default_learning_rate(self) -> float:
        return 3e-3

    def _set_modes(self) -> None:
        self.picked.eval()
        self.gaussian.train()
        for name in self._eval_layers:
            self.gaussian.net.get_submodule(name).training = False

    def on_train_start(self) -> None:
        super().on_train_start()
        self._count_candidates()
        self._remember()

    def _count_candidates(self) -> None:
        trainer = self.trainer
        ledger = self.ledger
        if trainer.max_epochs is None or trainer.max_epochs < 1:
            raise ValueError("T counts the prior's planned epochs, so Trainer needs max_epochs.")
        if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
            raise ValueError(
                "a scheduler that watches a metric could let the prior learn from S. "
                "Use a schedule that is fixed in advance."
            )
        if ledger.planned_epochs and self.current_epoch == 0 and trainer.ckpt_path is None:
            raise ValueError(
                "this prior was already trained and picked on S. Build a new PriorModule, or "
                "resume with trainer.fit(..., ckpt_path=...)."
            )
        settings = json.dumps(dict(self.hparams), sort_keys=True)
        if ledger.settings not in (None, settings):
            raise ValueError(f"resume a prior with the settings it began with: {ledger.settings}")
        if ledger.planned_epochs not in (0, trainer.max_epochs):
            warnings.warn(
                f"max_epochs went from {ledger.planned_epochs} to {trainer.max_epochs}. T counts "
                "both plans, but the bound assumes that figures from S did not prompt the change.",
                stacklevel=2,
            )
        ledger.settings = settings
        ledger.plan(trainer.max_epochs, self.current_epoch, self.hparams["pick_last"])

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x = self.gaussian.prepare(batch[0])
        y = batch[1]
        seed = self._step_seed(batch_idx)
        kind = self.hparams["loss"]
        with seeded(seed, device=self.device):
            if isinstance(self.defense, Attack):
                x = self.defense(self.gaussian.voter(), x, y, seed=seed)
            if isinstance(self.defense, IntervalTraining):
                threat, clean = scheduled(self.defense, self._progress(batch_idx))
                loss = interval_loss(*drawn_margins(self.gaussian, x, y, threat), clean, kind)
            else:
                loss = margin_loss(drawn_margins(self.gaussian, x, y)[0], kind)
        self._log_epoch("loss", loss, len(y))
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Not on_train_epoch_end, which also runs where a figure from S cut an epoch short.
        to_go = self.ledger.planned_epochs - self.current_epoch
        whole = batch_idx + 1 == self.trainer.num_training_batches
        if whole and to_go <= (self.hparams["pick_last"] or to_go):
            self._pick()

    @torch.no_grad()
    def _pick(self) -> None:
        candidate = self.gaussian.clone(trainable=False)
        share = self.trainer.strategy.broadcast
        for buffer in candidate.buffers():  # Each rank keeps BatchNorm statistics of its own.
            buffer.copy_(share(buffer.cpu()))
        losses = {}
        for variance in self.hparams["variance"]:
            candidate.variance = variance
            losses[variance] = share(self._loss_on_s(candidate))
        candidate.variance = min(losses, key=losses.__getitem__)
        ledger = self.ledger
        loss = losses[candidate.variance]
        self._log_epoch("selection_loss", loss, 1)
        if ledger.picked_loss is None or loss < ledger.picked_loss:
            self.picked = candidate
            ledger.picked_epoch = self.current_epoch
            ledger.picked_loss = loss
            ledger.picked_digest = digest(candidate)
            self._remember()

    def _loss_on_s(self, candidate: GaussianNetwork) -> float:
        """Under the defense, with a network drawn for each chunk."""
        inputs, labels = self._split().bound_tensors()
        threat = self.threat if isinstance(self.defense, IntervalTraining) else None
        generator = stream("pick", self.hparams["seed"])
        size = chunk_size(inputs)
        hard = soft = 0.0
        for x, y in zip(inputs.split(size), labels.split(size), strict=True):
            x = candidate.prepare(x)
            y = y.to(self.device)
            if isinstance(self.defense, Attack):
                x = self.defense(candidate.voter(generator), x, y)
            found = drawn_margins(candidate, x, y, threat, generator)[1]
            hard += voter_loss(found, "hard").sum().item() / len(labels)
            soft += voter_loss(found, "soft").sum().item() / len(labels)
        return soft if self.hparams["loss"] == "linear" else hard + _TIE_BREAK * soft
