"""A linear classifier is its own smoothed classifier, so its radii are distances to a plane."""

import torch
from torch import nn

from lightning_robust import SmoothedModule, Threat, robust_radii, verify


def plane(features=2):
    """Class 1 where the first feature is positive."""
    net = nn.Linear(features, 2, bias=False)
    net.weight.data = torch.zeros(2, features)
    net.weight.data[1, 0] = 1
    return net


def at_distances(distances, features=2):
    """Examples of class 1. A negative distance is on the wrong side."""
    x = torch.zeros(len(distances), features)
    x[:, 0] = torch.as_tensor(distances)
    return x, torch.ones(len(x), dtype=torch.long)


def false_shares(count, alpha, samples, radius=0.5, sigma=0.5):
    """How often each kind of answer is wrong, on examples where that is likeliest."""
    smoothed = SmoothedModule(plane(), sigma, alpha, samples=samples)
    threat = Threat("l2", radius)
    inside, outside, near = (
        at_distances([d] * count) for d in (radius - 1e-4, radius + 1e-4, 1e-4)
    )
    radii = robust_radii(smoothed, *inside, threat, progress=False)
    wrong = {
        "proofs": verify(smoothed, *inside, threat, progress=False).proved,
        "radii": radii.lower > radius - 1e-4,
        "witnesses": verify(smoothed, *outside, threat, progress=False).refuted,
        "predictions": smoothed.predict(near[0]) == 0,
    }
    return {name: where.double().mean().item() for name, where in wrong.items()}


if __name__ == "__main__":
    for alpha, count in ((0.2, 5_000), (0.01, 20_000)):
        print(f"alpha {alpha}, {count:,} examples:", false_shares(count, alpha, 2_000))
