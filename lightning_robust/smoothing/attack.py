"""Attacks on a smoothed classifier. Their noise is not the noise that tests their points."""

import copy
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.seeds import stream
from lightning_robust.networks.attacks.gradient import IFGSM
from lightning_robust.search.model import Adversary
from lightning_robust.smoothing.votes import NoisyBatch
from lightning_robust.threat import Threat
from lightning_robust.threat.boxes import attack_for_rows
from lightning_robust.threat.specification import KeepsLabel, Specification

UNNAMED = ""
_COPIES = 16


def chosen_attacks(
    batch: NoisyBatch, threat: Threat, given: Mapping[str, Adversary]
) -> dict[str, Adversary]:
    """The given attacks in the batch's units, else a cheap one if the network has gradients."""
    if not given and _has_gradients(batch):
        given = {UNNAMED: IFGSM(threat, steps=8, step_size=threat.radius / 4 or None)}
    attacks = {name: copy.copy(attack) for name, attack in given.items()}
    for attack in attacks.values():
        attack.normalized = batch.settings.normalized
    return attacks


def attack_points(batch: NoisyBatch, wanted: Specification, attack: Adversary) -> np.ndarray:
    """(n, d): a point of the region for each of the first n examples, as many as there is time for.

    The attack climbs the mean softmax over a few noisy copies (Salman et al., 2019).
    """
    region = batch.region
    copies = max(1, min(_COPIES, batch.batch_size) // 2)
    noise = torch.randn(copies, region.center.shape[1], generator=stream("attack"))
    noise = torch.cat([noise, -noise]).to(region.center)

    def soft_logits(x: Tensor) -> Tensor:
        logits = batch.noisy_logits(x.reshape(len(x), -1), noise)
        return logits.float().nan_to_num().log_softmax(-1).logsumexp(1)

    points = [region.center[:0]]
    for rows in torch.arange(len(batch)).split(max(1, batch.batch_size // len(noise))):
        if batch.deadline.expired:
            break
        x = region.center[rows].to(region.dtype).reshape(-1, *region.shape)
        ids = batch.positions[rows]
        part = wanted[rows]
        # A user's own attack may know only labels.
        y = part.classes_on(x.device) if isinstance(part, KeepsLabel) else part
        adversary = attack_for_rows(attack, region.shape, rows)
        found = adversary(soft_logits, x, y, ids=ids, outputs="logits")
        points.append(region[rows].project(found.reshape(len(x), -1)).to(region.center))
    return torch.cat(points).numpy(force=True)


def _has_gradients(batch: NoisyBatch) -> bool:
    point = batch.region.center[:1].clone().requires_grad_()
    try:
        with torch.enable_grad():
            total = batch.noisy_logits(point, point.new_zeros(2, point.shape[1])).sum()
        torch.autograd.grad(total, point)
    except RuntimeError:  # It leaves torch, or autograd.
        return False
    return True
