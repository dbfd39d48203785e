"""The attacks that a callback is given."""

import copy
from typing import Any

from lightning_robust.attacks.base import Attack
from lightning_robust.attacks.torchattack import adopt, is_torchattack
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization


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
