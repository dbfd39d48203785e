"""Linear models, whose robust radius has a closed form."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from lightning_robust import Threat

MEAN, STD = (0.5, 0.4, 0.3), (0.1, 0.25, 0.5)


@dataclass
class Case:
    net: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    threat: Threat
    normalized: tuple | None
    radii: torch.Tensor

    @property
    def astute(self):
        return self.radii > self.threat.radius

    @property
    def exact(self):
        return self.astute.double().mean().item()


def linear_case(norm="linf", classes=3, inputs="flat", scale=1.0, n=200, astute=0.5):
    """Inputs are "flat" (far outside [0, 1]) or "images" (normalised per channel)."""
    torch.manual_seed(classes)
    if inputs == "flat":
        x, std, normalized = 40 + 10 * torch.randn(n, 12), torch.ones(12), None
    else:
        mean, per_channel = (torch.tensor(v).view(3, 1, 1) for v in (MEAN, STD))
        x = (torch.rand(n, 3, 4, 4) - mean) / per_channel
        std, normalized = per_channel.expand(3, 4, 4).flatten(), (MEAN, STD)
    layer = nn.Linear(len(std), classes)
    with torch.no_grad():
        # Uneven rows, so that the nearest class is often not the runner-up.
        layer.weight *= scale * (0.3 + 2 * torch.rand(classes, 1))
        layer.bias.copy_(-layer.weight @ x.flatten(1).mean(0))
        logits = layer(x.flatten(1)).double()
        y = logits.argmax(1)
        y[::10] = (y[::10] + 1) % classes
        rows = (layer.weight[y][:, None] - layer.weight).double() / std
        radii = (logits.gather(1, y[:, None]) - logits) / rows.norm(
            p=1 if norm == "linf" else 2, dim=2
        )
        radii = radii.scatter(1, y[:, None], math.inf).amin(1).clamp(min=0)
    middle = round(n * (1 - astute))
    threat = Threat(norm, radii.sort().values[middle - 1 : middle + 1].mean().item())
    return Case(nn.Sequential(nn.Flatten(), layer), x, y, threat, normalized, radii)


def survivors(case, attack, net=None):
    found = attack(case.net if net is None else net, case.x, case.y)
    return (case.net(found).argmax(1) == case.y) & (case.net(case.x).argmax(1) == case.y)


def distances(found, x, norm, std=1.0):
    change = ((found.double() - x.double()) * std).flatten(1)
    return change.norm(p=math.inf if norm == "linf" else 2, dim=1)
