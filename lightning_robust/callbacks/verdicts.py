"""Which examples of one batch are astute, by attack, by intervals or by geometry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.attacks.base import Attack
from lightning_robust.attacks.network import Net, Target
from lightning_robust.callbacks.base import Forward
from lightning_robust.networks.checks import check_labels, is_correct
from lightning_robust.results.radii import Radii
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.verification.intervals import IntervalNetwork

# A randomised network is judged by its mean logits over this many calls.
JUDGING_DRAWS = 16
SHOWN_WITNESSES = 6


@dataclass
class Verdict:
    """One attack's findings on one batch. The masks have shape (N,).

    Args:
        upper: Where no misclassified point was found in the threat.
        lower: Where there is proved to be none, or None without a proof.
        witnesses: For a few broken images: (clean, adversarial, label, prediction), in raw units.
        radii: The geometry's brackets, where the verdict came from them.
    """

    upper: Tensor
    lower: Tensor | None = None
    witnesses: list[tuple[Tensor, Tensor, int, int]] = field(default_factory=list)
    radii: Radii | None = None


def check_batch(x: Tensor, y: Tensor, attacks: Mapping[str, Attack]) -> None:
    """Name bad inputs and labels before a network trips over them."""
    check_labels(y)
    for attack in attacks.values():
        Region(x, attack.threat, attack.normalized)


def by_attack(
    net: Net, x: Tensor, y: Tensor, attacks: Mapping[str, Attack]
) -> tuple[Tensor, dict[str, Verdict]]:
    """Where the clean input is right, and each attack's verdict, checked against the network."""
    check_batch(x, y, attacks)
    target = Target.of(net, x, y)
    logits, random = target.inspect(x)
    draws = JUDGING_DRAWS if random else 1
    right = is_correct(target.mean_logits(x, draws) if random else logits, target.y)
    verdicts = {}
    for name, attack in attacks.items():
        found = attack(net, x, y)
        logits = target.mean_logits(found, draws)
        verdict = verdicts[name] = Verdict(right & is_correct(logits, target.y))
        if len(rows := _shown_rows(x, right & ~verdict.upper)):
            region = Region(x[rows], attack.threat, attack.normalized)
            clean, attacked = (region.to_raw(p[rows].flatten(1)) for p in (x, found))
            verdict.witnesses = _witnesses(x, clean, attacked, y[rows], logits[rows].argmax(1))
    return right, verdicts


def by_geometry(
    module: Any, x: Tensor, y: Tensor, threats: Mapping[str, Threat]
) -> tuple[Tensor, dict[str, Verdict]]:
    """The same for a module with `robust_radii`, which also gives the lower end."""
    x, y = x.cpu(), y.cpu()
    check_labels(y)
    right = module.predict(x) == y
    verdicts = {}
    for threat in set(threats.values()):
        radius = threat.radius
        radii = module.robust_radii(x, y, threat.norm, bounds=threat.bounds, max_radius=radius)
        verdict = verdicts[threat] = Verdict(~radii.refuted(radius), radii.proved(radius))
        verdict.radii = radii
        if len(rows := _shown_rows(x, right & ~verdict.upper)):
            found = radii.witness[rows]
            verdict.witnesses = _witnesses(x, x[rows], found, y[rows], module.predict(found))
    return right, {name: verdicts[threat] for name, threat in threats.items()}


class Prover:
    """Interval bounds on a user's module, through the callback's `forward=` if there is one."""

    def __init__(self, module: nn.Module, forward: Forward | None) -> None:
        self._intervals = IntervalNetwork(module if forward is None else _Bound(module, forward))

    def proves(
        self, x: Tensor, y: Tensor, threat: Threat, normalized: Normalization | None
    ) -> Tensor:
        # In half precision, rounding would be as large as the margins.
        dtype = torch.promote_types(x.dtype, torch.float32)
        state = dict(self._intervals.named_parameters()) | dict(self._intervals.named_buffers())
        wide = {k: v.to(dtype) for k, v in state.items() if v.is_floating_point()}
        arguments = (x.to(dtype), y.long(), threat, normalized)
        return (torch.func.functional_call(self._intervals, wide, arguments) > 0).all(1)


class _Bound(nn.Module):
    def __init__(self, module: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.module, self._forward = module, forward

    def forward(self, x: Tensor) -> Tensor:
        return self._forward(self.module, x, _NoBatch())


class _NoBatch:
    def __getitem__(self, key: Any) -> Any:
        raise ValueError("with verify=True, forward= may use the module and x, but not the batch.")


def _shown_rows(x: Tensor, broken: Tensor) -> Tensor:
    is_image = x.ndim == 4 and x.shape[1] in (1, 3)
    return broken.nonzero()[: SHOWN_WITNESSES if is_image else 0, 0]


def _witnesses(
    x: Tensor, clean: Tensor, attacked: Tensor, y: Tensor, predicted: Tensor
) -> list[tuple[Tensor, Tensor, int, int]]:
    clean, attacked = (p.reshape(-1, *x.shape[1:]).float().cpu() for p in (clean, attacked))
    return list(zip(clean, attacked, y.long().tolist(), predicted.tolist(), strict=True))
