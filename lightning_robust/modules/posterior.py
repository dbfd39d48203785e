"""Step 2 of Algorithm 1: learn the posterior on S by descending the bound."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from lightning_robust.attacks.base import Attack
from lightning_robust.attacks.spec import attack_from_dict
from lightning_robust.bounds.objectives import theorem6_objective, theorem7_objective
from lightning_robust.bounds.theorems import check_delta
from lightning_robust.certification.losses import Margins
from lightning_robust.certification.pac_bayes import check_risk
from lightning_robust.certification.perturbations import check_attack, paper_attack
from lightning_robust.checks import check_count
from lightning_robust.data.pac_bayes import PacBayesDataModule
from lightning_robust.modules.ledger import Ledger, digest
from lightning_robust.modules.prior import PriorModule
from lightning_robust.modules.stage import (
    OptimizerFactory,
    StageModule,
    defense_to_dict,
    gaussian_over,
)
from lightning_robust.networks.copies import copy_network
from lightning_robust.networks.margins import voter_loss
from lightning_robust.seeds import stream
from lightning_robust.stochastic.gaussian import GaussianNetwork
from lightning_robust.stochastic.votes import vote, vote_scores
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.training.interval_training import IntervalTraining, scheduled

PICKED_AMONG = "_lightning_robust_picked_among"
MAX_VOTE_SIZE = 100_000
_INITIAL_C = 0.05
_C_LEARNING_RATE = 0.05


class PosteriorModule(StageModule):
    """A Gaussian posterior that starts at a copy of the picked prior. Calling it gives the vote.

    Its network always runs in eval mode, so that nothing outside the KL learns from S.

    Args:
        prior: A trained `PriorModule`, or the path of its checkpoint together with `net`.
        objective: The risk whose bound is minimised: "averaged" (Theorem 6), "averaged_max"
            (Theorem 7) or "worst_case".
        voters: "hard" voters cast their arg-max, "soft" ones their softmax.
        attack: The attack to train on. The default is the prior's, else PGD_U for the threat.
        threat: The default is that of the attack, else of the prior's defense.
        variance: One of the prior's variances, in place of the picked one. T counts them all.
        data_free: Accept a prior that was never trained.
        optimizer: A function from parameters to an optimizer. The default is Adam.
        learning_rate: Adam's rate. The default is in scale with the prior's spread, so that one
            step costs at most half a nat of KL.
        decay: Lower the learning rate to 0 along a cosine.
        delta: The confidence in the training objective. `certify` takes its own.
        vote_size: The number of drawn networks in the vote.
        seed: It decides those networks, and the randomness of training.
        net: The architecture, when loading from a checkpoint.
    """

    _name, _trains_on = "posterior", "bound"
    returns_shares = True

    def __init__(
        self,
        prior: PriorModule | str | Path | dict[str, Any],
        objective: Literal["averaged", "averaged_max", "worst_case"] = "averaged",
        voters: Literal["hard", "soft"] = "hard",
        *,
        attack: Attack | dict[str, Any] | None = None,
        threat: Threat | dict[str, Any] | None = None,
        variance: float | None = None,
        data_free: bool = False,
        optimizer: OptimizerFactory | None = None,
        learning_rate: float | None = None,
        decay: bool = True,
        delta: float = 0.05,
        vote_size: int = 25,
        seed: int = 0,
        net: nn.Module | None = None,
    ) -> None:
        super().__init__(optimizer)
        check_risk(objective)
        check_delta(delta)
        if voters not in ("hard", "soft"):
            raise ValueError(f"voters must be 'hard' or 'soft', not {voters!r}.")
        if check_count("vote_size", vote_size) > MAX_VOTE_SIZE:
            raise ValueError(f"vote_size is {vote_size:,}, above the limit of {MAX_VOTE_SIZE:,}.")
        attack = attack_from_dict(attack) if isinstance(attack, dict) else attack
        threat = Threat(**threat) if isinstance(threat, dict) else threat

        if isinstance(prior, str | Path | dict) and net is None:
            raise ValueError("a checkpoint holds no architecture. Pass it as net=.")
        if isinstance(prior, str | Path):
            prior = PriorModule.load_from_checkpoint(prior, net=net)
        if isinstance(prior, dict) and net is not None:
            # Our own checkpoint, whose state fills in the weights, the variance and the ledger.
            source, frozen = gaussian_over(net, 1.0, prior["frozen"])
        elif isinstance(prior, PriorModule):
            source, self._ledger = _take_prior(prior, variance, data_free)
            frozen = prior.hparams["frozen"]
            if attack is None and threat in (None, prior._threat):
                attack = prior._defense if isinstance(prior._defense, Attack) else None
                threat = prior._threat
        else:
            raise TypeError(f"prior must be a PriorModule, not a {type(prior).__name__}.")

        self.prior, self.gaussian = source.clone(trainable=False), source.clone(trainable=True)
        self._attack, self._threat = resolve_attack(attack, threat)
        if objective == "worst_case":
            if self._threat is None:
                raise ValueError("objective='worst_case' needs threat=, as the prior has none.")
            Margins(self.gaussian.net, self._threat)  # Refuses an unsupported network at once.
        if objective != "averaged_max":
            self.log_c = nn.Parameter(source.prepare(torch.tensor(math.log(_INITIAL_C))))
        self._keep_settings(
            prior={"frozen": list(frozen)},
            objective=objective,
            voters=voters,
            attack=defense_to_dict(self._attack),
            threat=self._threat and threat_to_dict(self._threat),
            learning_rate=learning_rate,
            decay=bool(decay),
            delta=float(delta),
            vote_size=int(vote_size),
            seed=int(seed),
        )

    def forward(self, x: Tensor) -> Tensor:
        """The vote's shares, (N, C). The gradients are those of the soft vote."""
        return self._vote(x)[0]

    def scores(self, x: Tensor) -> Tensor:
        """Logits with the vote's arg-max, and gradients that do not saturate. Attack these."""
        return vote_scores(*self._vote(x))

    def prior_network(self) -> nn.Module:
        """A copy of the prior's mean: the deterministic network of `Certificate.baseline`.

        The copy remembers among how many epochs it was picked, and `certify_network` counts them.
        """
        net = copy_network(self.prior.net).eval()
        setattr(net, PICKED_AMONG, self._ledger.priors // len(self._ledger.variances))
        return net

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self._set_modes()
        return self

    def _set_modes(self) -> None:
        self.prior.eval()
        self.gaussian.eval()

    def _vote(self, x: Tensor) -> tuple[Tensor, Tensor]:
        self._set_modes()
        generator = stream("vote", self.hparams["seed"])
        networks = self.gaussian.voters(self.hparams["vote_size"], generator)
        return vote(networks, self.gaussian.prepare(x), self.hparams["voters"])

    def _default_learning_rate(self) -> float:
        return math.sqrt(self.gaussian.variance) * min(0.05, self.gaussian.size**-0.5)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = super().configure_optimizers()
        if self.hparams["objective"] != "averaged_max":
            # At the weights' rate, which is in scale with their spread, C would never move.
            optimizer.add_param_group({"params": [self.log_c], "lr": _C_LEARNING_RATE})
        return optimizer

    def _check_data(self, data: PacBayesDataModule) -> None:
        self._set_modes()
        super()._check_data(data)
        self._ledger.check_prior(self.prior)
        own, priors = self.gaussian.constants(), self.prior.constants()
        moved = [name for name, value in own.items() if not torch.equal(value, priors[name])]
        if moved or self.gaussian.variance != self.prior.variance:
            raise ValueError(
                f"the posterior's {moved[0] if moved else 'variance'} differs from the prior's "
                "but is outside the KL, which voids the bound. Frozen weights and BatchNorm "
                "statistics must not change."
            )

    def on_train_start(self) -> None:
        super().on_train_start()
        worst_case = self.hparams["objective"] == "worst_case"
        self._margins = Margins(self.gaussian.net, self._threat if worst_case else None)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        x, y = self.gaussian.prepare(batch[0]), batch[1]
        seed = self._step_seed(batch_idx)
        with self._seeded(seed):
            if self._attack is not None and self.hparams["objective"] != "worst_case":
                x = self._attack(self.prior.voter(), x, y, seed=seed)
            margins = self._margins(self.gaussian.draw(), x, y, self._grown_threat(batch_idx))
        objective = self._objective(voter_loss(margins, "soft").mean())
        self._log_epoch("objective", objective, len(y))
        return {"loss": objective, "losses": voter_loss(margins.detach(), self.hparams["voters"])}

    def _grown_threat(self, batch_idx: int) -> Threat | None:
        """At full radius an untrained prior's interval loss is flat, so the radius has to grow."""
        if self._threat is None or self._ledger.picked_epoch is not None:
            return None
        return scheduled(IntervalTraining(self._threat, 1.0), self._progress(batch_idx))[0]

    def _objective(self, loss: Tensor) -> Tensor:
        kl = self.gaussian.kl(self.prior).to(loss.dtype)
        counts = len(self._data().bound_set), self.hparams["delta"], self._ledger.priors
        if self.hparams["objective"] == "averaged_max":
            return theorem7_objective(loss, kl, *counts)
        return theorem6_objective(loss, kl, self.log_c.exp(), *counts)


def resolve_attack(
    attack: Attack | None, threat: Threat | None
) -> tuple[Attack | None, Threat | None]:
    """Fill in each from the other."""
    if attack is None:
        return paper_attack(threat) if threat else None, threat
    check_attack(attack)
    if threat not in (None, attack.threat):
        raise ValueError(f"the attack is for {attack.threat}, but threat= is {threat}.")
    return attack, attack.threat


def _take_prior(
    prior: PriorModule, variance: float | None, data_free: bool
) -> tuple[GaussianNetwork, Ledger]:
    ledger = replace(prior._ledger)
    if (ledger.variances, ledger.tried) != (prior.hparams["variance"], prior.hparams["tried"]):
        raise ValueError(
            f"the prior's T was counted for variance={ledger.variances} and tried={ledger.tried}, "
            "so it cannot be loaded with others. Pass a further search to certify, as tried=."
        )
    if ledger.picked_epoch is not None:
        ledger.check_prior(prior.picked)
        source = prior.picked.clone(trainable=False)
    elif ledger.planned_epochs:
        raise ValueError("the prior's training stopped before the end of any candidate epoch.")
    elif data_free:
        source, ledger.priors = prior.gaussian.clone(trainable=False), prior._per_epoch()
    else:
        raise ValueError(
            "the prior is untrained. Call Trainer(max_epochs=...).fit(prior, data) first or, for "
            "a prior that is meant to see no data, pass data_free=True."
        )
    if variance is not None:
        if variance not in prior.hparams["variance"]:
            raise ValueError(
                f"variance={variance} was not counted in T. The prior's are "
                f"{prior.hparams['variance']}."
            )
        source.variance = float(variance)
    ledger.picked_digest = digest(source)
    return source, ledger
