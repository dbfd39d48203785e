"""What a posterior takes over from its prior."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.spec import attack_from_dict
from lightning_robust.pac_bayes.ledger import Ledger, digest
from lightning_robust.pac_bayes.prior import PriorModule
from lightning_robust.pac_bayes.stage import Defense, gaussian_over
from lightning_robust.threat import Threat
from lightning_robust.votes.gaussian import GaussianNetwork
from lightning_robust.votes.perturbations import resolve_attack


@dataclass(frozen=True)
class Handover:
    """The picked prior, its ledger, its defense, and what a checkpoint needs to rebuild it."""

    gaussian: GaussianNetwork
    ledger: Ledger
    defense: Defense | None
    architecture: dict[str, Any]

    def setting(
        self, attack: Attack | dict[str, Any] | None, threat: Threat | dict[str, Any] | None
    ) -> tuple[Attack | None, Threat | None]:
        """The posterior's attack and threat. The prior's fill in what is not given."""
        attack = attack_from_dict(attack) if isinstance(attack, dict) else attack
        threat = Threat(**threat) if isinstance(threat, dict) else threat
        if self.defense is not None and attack is None and threat in (None, self.defense.threat):
            attack = self.defense if isinstance(self.defense, Attack) else None
            threat = self.defense.threat
        return resolve_attack(attack, threat, self.gaussian.normalized)


def take_over(
    prior: PriorModule | str | Path | dict[str, Any],
    net: nn.Module | None,
    variance: float | None,
    data_free: bool,
) -> Handover:
    """From a prior, from its checkpoint, or from the `architecture` in a posterior's own."""
    if isinstance(prior, str | Path | dict):
        if net is None:
            raise ValueError("a checkpoint holds no architecture. Pass it as net=.")
        if isinstance(prior, dict):
            # The checkpoint's state fills in the weights, the variance and the ledger.
            gaussian, frozen = gaussian_over(
                net, 1.0, prior["frozen"], prior.get("outputs"), prior.get("normalized")
            )
            return Handover(gaussian, Ledger(), None, prior | {"frozen": frozen})
        prior = PriorModule.load_from_checkpoint(prior, net=net)
    if not isinstance(prior, PriorModule):
        raise TypeError(f"prior must be a PriorModule, not a {type(prior).__name__}.")
    architecture = {
        key: prior.hparams[key]
        for key in ("frozen", "outputs", "normalized")
        if key in prior.hparams
    }
    return Handover(*_picked(prior, variance, data_free), prior.defense, architecture)


def _picked(
    prior: PriorModule, variance: float | None, data_free: bool
) -> tuple[GaussianNetwork, Ledger]:
    ledger = copy.deepcopy(prior.ledger)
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
        source = prior.gaussian.clone(trainable=False)
        ledger.priors = ledger.per_epoch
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
