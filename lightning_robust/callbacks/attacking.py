"""The attacks that a callback is given."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.margin import MarginAttack
from lightning_robust.networks.attacks.torchattack import adopt, is_torchattack
from lightning_robust.search.model import RobustModel
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization

UNNAMED = ""
# What MLflow allows in a key.
_NAME = re.compile(r"\w[\w.\- ]*(/\w[\w.\- ]*)*")


def accept(attack: Any, normalized: Normalization | None) -> Threat | Attack:
    """A threat as it is, or an attack that knows of the callback's normalisation."""
    if isinstance(attack, Threat):
        return attack
    if is_torchattack(attack):
        attack = adopt(attack)
    if not isinstance(attack, Attack):
        raise TypeError(
            "the callback needs a Threat, such as Threat('linf', 0.1), or an attack, such as "
            f"PGD(threat), but got {attack!r}."
        )
    if normalized is None or attack.normalized == normalized:
        return attack
    if attack.normalized is not None:
        raise ValueError("the attack and the callback have different normalized=. Give one.")
    attack = copy.copy(attack)
    attack.normalized = normalized
    return attack


@dataclass
class Trial:
    """The named attacks that share a threat, and so share each example's verdict.

    A Threat among the attacks stands for the default one.
    """

    threat: Threat
    normalized: Normalization | None
    attacks: dict[str, Threat | Attack]

    def under(self, threat: Threat) -> "Trial":
        """The same attacks under a threat with other boxes."""
        if threat is self.threat:
            return self
        attacks: dict[str, Threat | Attack] = dict.fromkeys(self.attacks, threat)
        for name, each in self.attacks.items():
            if isinstance(each, Attack):
                attack = copy.copy(each)
                attack.threat = threat
                attacks[name] = attack
        return Trial(threat, self.normalized, attacks)

    def attacks_on(self, model: RobustModel) -> dict[str, Attack]:
        """Those to hand to the model. With none, it picks its own or needs none."""
        given = self.attacks.items()
        if not model.takes_attacks or [*self.attacks.values()] == [self.threat]:
            return {}
        default = MarginAttack(self.threat, normalized=self.normalized)
        return {name: default if isinstance(each, Threat) else each for name, each in given}


def trials_of(attacks: Any, normalized: Normalization | None) -> list[Trial]:
    """Sort a threat, an attack, or a dict that names several, by threat."""
    named = _check_names(attacks) if isinstance(attacks, Mapping) else {UNNAMED: attacks}
    trials: list[Trial] = []
    for name, given in named.items():
        each = accept(given, normalized)
        region = (each, normalized) if isinstance(each, Threat) else (each.threat, each.normalized)
        same = next((trial for trial in trials if (trial.threat, trial.normalized) == region), None)
        if same is None:
            same = Trial(*region, attacks={})
            trials.append(same)
        same.attacks[name] = each
    return trials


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
