"""Attacks as plain values, for checkpoints and certificates."""

import json
from importlib import import_module
from typing import Any

from lightning_robust.networks.attacks.base import Attack
from lightning_robust.threat import Threat, threat_to_dict

# A stored name is looked up here and never imported, so that a file cannot run code.
MODULES = {
    "PGD": "gradient",
    "IFGSM": "gradient",
    "Uniform": "uniform",
    "MarginAttack": "margin",
    "TorchAttack": "torchattack",
}


def attack_to_dict(attack: Attack) -> dict[str, Any]:
    """The attack's "name", its "threat" and its other arguments, as JSON values."""
    if not isinstance(attack, Attack):
        raise TypeError(
            f"expected an attack such as PGD(threat), not {type(attack).__name__}. "
            "Wrap a torchattacks object as TorchAttack(threat, attack)."
        )
    kind = type(attack)
    ours = kind.__module__.startswith(f"{__package__}.")
    name = kind.__name__ if ours else f"{kind.__module__}.{kind.__qualname__}"
    values = {**attack.settings(), "name": name, "threat": threat_to_dict(attack.threat)}
    return json.loads(json.dumps(values, default=repr))


def attack_from_dict(values: dict[str, Any]) -> Attack:
    """Rebuild one of this package's attacks from `attack_to_dict`."""
    settings = dict(values)
    name, threat = settings.pop("name"), Threat(**settings.pop("threat"))
    if name not in MODULES:
        raise ValueError(
            f"the attack {name} is not one of {', '.join(MODULES)}, so it cannot be rebuilt from "
            "its name. Pass the attack itself again."
        )
    return getattr(import_module(f"{__package__}.{MODULES[name]}"), name)(threat, **settings)
