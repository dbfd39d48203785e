"""Step 2 of Algorithm 1: learn the posterior on S by descending the bound."""

import math
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.bounds.forms import check_risk
from lightning_robust.bounds.objectives import theorem6_objective, theorem7_objective
from lightning_robust.bounds.theorems import check_budget, check_delta
from lightning_robust.core.checks import check_count
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.seeds import seeded
from lightning_robust.data.seen import remember
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.calling.copies import copy_network
from lightning_robust.networks.calling.margins import voter_loss
from lightning_robust.networks.training.interval_training import IntervalTraining, scheduled
from lightning_robust.pac_bayes.drawn_vote import DeclaredVote
from lightning_robust.pac_bayes.handover import take_over
from lightning_robust.pac_bayes.ledger import Ledger, digest
from lightning_robust.pac_bayes.preconditions import check_posterior
from lightning_robust.pac_bayes.prior import PriorModule
from lightning_robust.pac_bayes.split import Split
from lightning_robust.pac_bayes.stage import (
    OptimizerFactory,
    StageModule,
    defense_to_dict,
    is_fitting,
)
from lightning_robust.pac_bayes.vote_record import VoteRecord
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.votes.drawn_margins import drawn_margins
from lightning_robust.votes.vote import DrawnVote, Networks
from lightning_robust.votes.voters import SeededVoters

MAX_VOTE_SIZE = 100_000
_INITIAL_C = 0.05
_C_LEARNING_RATE = 0.05
_STEPS_ACROSS_THE_BUDGET = 10
_DECLARED = ("seed", "vote_size", "voters", "kl_budget")
_IN_FIT: "WeakSet[PosteriorModule]" = WeakSet()


class PosteriorModule(StageModule):
    """A Gaussian posterior that starts at a copy of the picked prior. Calling it gives the vote.

    Its network always runs in eval mode, so that nothing outside the KL learns from S. During
    `fit` the vote has other voters, so that nothing chosen there depends on the certified ones.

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
        kl_budget: A limit on the KL, summed over the voters, that training stays within. Choose it
            without S. It lets `certify` come close to a hold-out bound.
    """

    _name = "posterior"
    trains_on = "bound"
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
        kl_budget: float | None = None,
    ) -> None:
        super().__init__(optimizer)
        check_risk(objective)
        check_delta(delta)
        if voters not in ("hard", "soft"):
            raise ValueError(f"voters must be 'hard' or 'soft', not {voters!r}.")
        if check_count("vote_size", vote_size) > MAX_VOTE_SIZE:
            raise ValueError(f"vote_size is {vote_size:,}, above the limit of {MAX_VOTE_SIZE:,}.")
        start = take_over(prior, net, variance, data_free)
        self.ledger = start.ledger
        self.prior = start.gaussian.clone(trainable=False)
        self.gaussian = start.gaussian.clone(trainable=True)
        self.attack, self.threat = start.setting(attack, threat)
        if objective == "worst_case" and self.threat is None:
            raise ValueError("objective='worst_case' needs threat=, as the prior has none.")
        self._learns_c = objective != "averaged_max" and kl_budget is None
        if self._learns_c:
            self.log_c = nn.Parameter(self.prior.prepare(torch.tensor(math.log(_INITIAL_C))))
        self._keep_settings(
            prior=start.architecture,
            objective=objective,
            voters=voters,
            attack=defense_to_dict(self.attack),
            threat=self.threat and threat_to_dict(self.threat),
            learning_rate=learning_rate,
            decay=bool(decay),
            delta=float(delta),
            vote_size=int(vote_size),
            seed=int(seed),
            kl_budget=check_budget(kl_budget),
        )
        self.ledger.vote = VoteRecord(_declared(self))
        self._remember()

    def forward(self, x: Tensor) -> Tensor:
        """The vote's shares, (N, C). The gradients are those of the soft vote."""
        return self._vote(voters_of(self))(x)

    def scores(self, x: Tensor) -> Tensor:
        """Logits with the vote's arg-max, and gradients that do not saturate. Attack these."""
        return self._vote(voters_of(self)).scores(x)

    def export(self) -> DrawnVote:
        """The drawn vote as a plain `nn.Module`, which holds a copy of the network for each voter.

        It predicts exactly as `posterior(x)` does now, and needs neither Lightning nor a seed.
        """
        if is_hidden(self):
            raise ValueError("the certified vote is hidden during fit. Export it afterwards.")
        vote = self._vote(nn.ModuleList(voter.standalone() for voter in voters_of(self)))
        remember(vote, self.ledger.history_of_mean() | self.ledger.learned)
        return vote.eval()

    def drawn_vote(self) -> DrawnVote:
        """The vote of `posterior(x)`, drawn once for many calls. It shares the module's network."""
        return self._vote(voters_of(self).kept())

    def redraw(self) -> None:
        """Give a posterior from an earlier release new voters, which S has never influenced."""
        if self.ledger.vote.declared is not None:
            raise ValueError(
                "only a posterior from an earlier release is redrawn, and only once. Picking among "
                "draws would void the bound."
            )
        self.ledger.vote = VoteRecord(_declared(self), stream="redrawn vote")

    def prior_network(self) -> nn.Module:
        """A copy of the prior's mean: the deterministic network of `Certificate.baseline`.

        The copy remembers the rows that it was trained on, which cannot certify it, and among how
        many epochs it was picked, which `certify_network` counts.
        """
        return copy_network(self.prior.net).eval()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self._set_modes()
        return self

    def set_extra_state(self, state: Tensor) -> None:
        earlier = self.ledger.vote
        Ledger.from_tensor(state).vote.check_loaded(_declared(self))
        super().set_extra_state(state)
        self.ledger.vote.inherit(earlier)
        self._remember()

    def _remember(self) -> None:
        remember(self.prior.net, self.ledger.history_of_mean())
        remember(self.gaussian.net, self.ledger.history_of_mean() | self.ledger.learned)

    def _set_modes(self) -> None:
        self.prior.eval()
        self.gaussian.eval()

    def _vote(self, networks: Networks) -> DrawnVote:
        return DrawnVote(networks, self.hparams["voters"], self.prior.prepare(torch.empty(0)))

    def _default_learning_rate(self) -> float:
        step = min(0.05, self.gaussian.size**-0.5)
        budget = self.hparams["kl_budget"]
        if budget is not None:
            reach = math.sqrt(2 * budget / self.hparams["vote_size"] / self.gaussian.size)
            step = min(step, reach / _STEPS_ACROSS_THE_BUDGET)
        return math.sqrt(self.gaussian.variance) * step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = super().configure_optimizers()
        if self._learns_c:
            # At the weights' rate, which is in scale with their spread, C would never move.
            optimizer.add_param_group({"params": [self.log_c], "lr": _C_LEARNING_RATE})
        return optimizer

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        budget = self.hparams["kl_budget"]
        if budget is not None:
            self.gaussian.project(self.prior, budget / self.hparams["vote_size"])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            _IN_FIT.add(self)

    def teardown(self, stage: str) -> None:
        # Every callback is done, and a logger is about to store the model that is deployed.
        _IN_FIT.discard(self)

    def _admit(self, split: Split) -> None:
        check_posterior(self, split)
        self.ledger.learned |= split.history("bound")
        self._remember()

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        x = self.gaussian.prepare(batch[0])
        y = batch[1]
        seed = self._step_seed(batch_idx)
        threat = self._proved_threat(batch_idx)
        with seeded(seed, device=self.device):
            if self.attack is not None and threat is None:
                x = self.attack(self.prior.voter(), x, y, seed=seed)
            _, margins = drawn_margins(self.gaussian, x, y, threat)
        objective = self._objective(voter_loss(margins, "soft").mean())
        self._log_epoch("objective", objective, len(y))
        return {"loss": objective, "losses": voter_loss(margins.detach(), self.hparams["voters"])}

    def _proved_threat(self, batch_idx: int) -> Threat | None:
        if self.threat is None or self.hparams["objective"] != "worst_case":
            return None
        if self.ledger.picked_epoch is not None:
            return self.threat
        # At full radius an untrained prior's interval loss is flat, so the radius has to grow.
        return scheduled(IntervalTraining(self.threat, 1.0), self._progress(batch_idx))[0]

    def _objective(self, loss: Tensor) -> Tensor:
        if self.hparams["kl_budget"] is not None:
            return loss  # Within the budget, the KL costs nothing.
        kl = self.gaussian.kl(self.prior).to(loss.dtype)
        counts = len(self._split().rows["bound"]), self.hparams["delta"], self.ledger.candidates
        if self._learns_c:
            return theorem6_objective(loss, kl, self.log_c.exp(), *counts)
        return theorem7_objective(loss, kl, *counts)


def is_hidden(posterior: PosteriorModule) -> bool:
    """Whether a `fit` runs that must not see this vote: its own, or that of a copy's original."""

    def identity(module: PosteriorModule) -> tuple[Any, ...]:
        return module.hparams["seed"], module.ledger.picked_digest

    return any(is_fitting(other) and identity(other) == identity(posterior) for other in _IN_FIT)


def voters_of(posterior: PosteriorModule) -> SeededVoters:
    """The voters of `posterior(x)`. This is the only way to them, and it goes on the record."""
    record = posterior.ledger.vote
    name = "stand-in vote"
    size = posterior.hparams["vote_size"]
    seed = posterior.hparams["seed"]
    if not is_hidden(posterior):
        record.reveal(f"{digest(posterior.gaussian)}/{size}/{seed}")
        name = record.stream
    return SeededVoters(posterior.gaussian, posterior.prior.eval(), size, (name, seed))


def certifiable_vote(posterior: PosteriorModule) -> DeclaredVote:
    """The vote for a certificate, unless S may have influenced its noise."""
    if is_hidden(posterior):
        raise ValueError("the certified vote is hidden during fit. Certify it afterwards.")
    record = posterior.ledger.vote
    settings = _declared(posterior)
    record.check_declared(settings)
    voters = voters_of(posterior)
    record.check_unspoiled()
    prints = [fingerprint(*voter.weights.values()) for voter in voters]
    name = fingerprint(np.array(prints), *posterior.prior.constants().values())
    return DeclaredVote(voters, settings["voters"], settings["kl_budget"], name)


def _declared(posterior: PosteriorModule) -> dict[str, Any]:
    return {name: posterior.hparams[name] for name in _DECLARED}
