"""The attacks of torchattacks, on inputs of any range and shape and any number of classes."""

import copy
import inspect
import math
from typing import Any, Self

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.attacks.base import SEARCH, Attack
from lightning_robust.networks.attacks.unit_cube import UnitCubeModel
from lightning_robust.networks.calling.checks import check_logits
from lightning_robust.networks.calling.target import Net, Target
from lightning_robust.threat import NORM_NAMES, Threat, require_ball
from lightning_robust.threat.randomness import Randomness
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.threat.specification import Specification

NORMS = {"linf": "Linf", "l2": "L2"}
# Arguments that are lengths in the inputs' units.
LENGTHS = ("alpha", "noise_sd")
MAX_TARGET_CLASSES = 10
# Arguments that some attacks keep under another name.
KEPT_AS = {
    "rho": lambda attack: attack.thr_decr,
    "n_classes": lambda attack: attack.n_target_classes + 1,
    "noise_sd": lambda attack: attack.noise_func.noise_sd,
    "noise_type": lambda attack: attack.noise_func.noise_type,
    "resc_schedule": lambda attack: attack.rescale_schedule,
}


class TorchAttack(Attack):
    """Any attack of torchattacks that has a radius: `TorchAttack(threat, "AutoAttack")`.

    The threat sets `eps` and `norm`, and the network `n_classes`. A step size `alpha` is in the
    threat's units; left out, it keeps its default ratio to the radius. Call it as
    `attack(net, x, y)`. torchattacks draws random numbers per batch, so results can depend on
    the batch size. When `ids` are passed, as `certify` does, each example is attacked alone.

    Args:
        threat: An L∞ or L2 threat, without budgets.
        attack: The name of a torchattacks class, or an object of one, whose settings are copied.
        noise: Uniform noise within ±noise on the result.
        seed: It seeds the attack's random numbers.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
        **options: Further arguments of the torchattacks class, such as `steps=`.
    """

    def __init__(
        self,
        threat: Threat,
        attack: Any = "AutoAttack",
        *,
        noise: float = 0.0,
        seed: int = 0,
        normalized: Normalization | None = None,
        **options: Any,
    ) -> None:
        self._kind = _find(attack)
        self.attack = self._kind.__name__
        parameters = self._parameters()
        if "eps" not in parameters:
            raise ValueError(
                f"torchattacks' {self.attack} has no radius, so it cannot attack within a threat. "
                "Choose one that takes eps, such as AutoAttack, APGD or PGD."
            )
        if unknown := sorted(set(options) - set(parameters)):
            raise TypeError(f"{self.attack} takes {', '.join(parameters)}, but not {unknown[0]}.")
        if not isinstance(attack, str | type):
            options = (
                _settings_of(attack, [name for name in parameters if name not in options]) | options
            )
            own_seed = options.pop("seed", None)
            seed, normalized = seed or own_seed or 0, normalized or _normalization_of(attack)
        super().__init__(threat, noise=noise, seed=seed, normalized=normalized)
        require_ball(threat, "torchattacks")

        wanted = NORMS[threat.norm]
        norm = options.pop("norm", wanted) if "norm" in parameters else _fixed_norm(self._kind)
        if norm != wanted:
            raise ValueError(
                f"this {self.attack} attacks in the norm {norm}, but the threat's norm is "
                f"{NORM_NAMES[threat.norm]}. Choose an attack of that norm, such as APGD."
            )
        if not math.isclose(eps := options.pop("eps", threat.radius), threat.radius, rel_tol=1e-6):
            raise ValueError(f"the attack's eps is {eps:g}, but the radius is {threat.radius:g}.")
        self.options, self._alone = options, False

    def before_noise(
        self,
        net: Net,
        x: Tensor,
        y: Tensor | Specification,
        *,
        seed: int | None = None,
        ids: Tensor | None = None,
        deadline: Deadline | None = None,
    ) -> Tensor:
        attack = copy.copy(self)
        attack._alone = ids is not None
        return Attack.before_noise(attack, net, x, y, seed=seed, ids=ids, deadline=deadline)

    def with_radius(self, radius: float) -> Self:
        """A copy of the attack for another radius, with its step size in proportion."""
        other = super().with_radius(radius)
        if "alpha" in self.options and self.threat.radius > 0:
            other.options = self.options | {
                "alpha": self.options["alpha"] * (radius / self.threat.radius)
            }
        return other

    def _search(self, target: Target, region: Region, randomness: Randomness) -> Tensor:
        logits = target.logits(region.center)
        check_logits(logits, target.y)
        if self.threat.radius == 0:
            return region.center
        target.rehearse(region.center)
        parts = [slice(i, i + 1) for i in range(len(region))] if self._alone else [slice(None)]
        return torch.cat(
            [self._run(target[p], region[p], randomness[p], logits.shape[1]) for p in parts]
        )

    def _run(self, target: Target, region: Region, randomness: Randomness, classes: int) -> Tensor:
        parameters, options = self._parameters(), dict(self.options)
        # The DLR loss reads the four highest logits.
        uses_dlr = "n_classes" in parameters or options.get("loss") == "dlr"
        model = UnitCubeModel(target, region, self.attack, max(0, 4 - classes) if uses_dlr else 0)
        if "alpha" in parameters:
            ratio = parameters["alpha"].default / parameters["eps"].default
            options.setdefault("alpha", ratio * self.threat.radius)
        options |= {name: options[name] / model.width for name in LENGTHS if name in options}
        seed = int(randomness[:1].uniform(SEARCH, 1).abs() * 2**23)
        ours = {
            "eps": self.threat.radius / model.width,
            "norm": NORMS[self.threat.norm],
            "n_classes": min(classes, options.get("n_classes", MAX_TARGET_CLASSES)),
            "seed": seed,
        }
        options |= {name: value for name, value in ours.items() if name in parameters}
        torch.manual_seed(seed)
        with torch.enable_grad():
            found = self._kind(model, **options)(model.clean.clone(), target.y.clone())
        return model.points(found.detach())

    def _parameters(self) -> dict[str, inspect.Parameter]:
        return {k: v for k, v in inspect.signature(self._kind).parameters.items() if k != "model"}

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        return settings.pop("options") | settings


def is_torchattack(value: Any) -> bool:
    """Whether this is a ready-made torchattacks object. It does not import torchattacks."""
    return any(base.__module__ == "torchattacks.attack" for base in type(value).__mro__)


def adopt(attack: Any) -> TorchAttack:
    """Wrap a torchattacks object under the threat that it stands for, within [0, 1]."""
    norm = getattr(attack, "norm", None) or _fixed_norm(type(attack))
    return TorchAttack(Threat(norm.lower(), getattr(attack, "eps", 0.0), (0, 1)), attack)


def _find(attack: Any) -> type:
    import torchattacks

    if is_torchattack(attack):
        return type(attack)
    kinds = {name.lower(): getattr(torchattacks, name) for name in torchattacks.__all__}
    name = str(getattr(attack, "__name__", attack))
    if name.lower() not in kinds:
        usable = [k.__name__ for k in kinds.values() if "eps" in inspect.signature(k).parameters]
        raise ValueError(f"torchattacks has no attack {name!r}. Choose from {', '.join(usable)}.")
    return kinds[name.lower()]


def _fixed_norm(kind: type) -> str:
    return "L2" if any(base.__name__.endswith("L2") for base in kind.__mro__) else "Linf"


def _settings_of(attack: Any, parameters: list[str]) -> dict[str, Any]:
    if attack.targeted:
        raise ValueError("a targeted torchattacks object cannot be used: any wrong class counts.")
    settings = {}
    for name in parameters:
        try:
            kept = hasattr(attack, name) or name not in KEPT_AS
            settings[name] = getattr(attack, name) if kept else KEPT_AS[name](attack)
        except AttributeError:
            raise ValueError(
                f"this {type(attack).__name__} does not show its setting {name}, so it cannot be "
                f"copied. Give the attack's name instead, with {name}= and its other settings."
            ) from None
    return settings


def _normalization_of(attack: Any) -> Normalization | None:
    used = attack.normalization_used
    return (used["mean"].flatten(), used["std"].flatten()) if used else None
