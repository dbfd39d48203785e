"""Proofs on the standard MNIST networks: CROWN beside auto_LiRPA's, and branch and bound."""

from functools import partial

import torch
from harness import Job, Outcome, Row, Target, gigabytes, speedup
from standard_networks import load
from torch import nn

from lightning_robust import Threat, verify
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region

NEEDS = ["networks", "mnist"]
PEER_BATCHES = (1, 10, 50)


def linear(name: str, count: int, job: Job) -> Outcome:
    """Proofs alone, with no attack, on both sides. The peer gets its best batch size."""
    net, x, y, threat = load(name, job.scaled(count), job.data_dir)
    prover = Prover(net, "linear")
    prover.proves(Region(x[:2], threat), y[:2])  # Numba loads its loops.
    ours = job.ours(lambda: prover.proves(Region(x, threat), y), repeats=3)
    size = f"{len(y):,} images"
    try:
        from auto_LiRPA import BoundedModule
    except ImportError:
        return Outcome(size, None, f"{ours.sum()} proved; auto_LiRPA cannot be imported")
    peer = BoundedModule(net, x[:1], bound_opts={"conv_mode": "patches"})
    for batch in PEER_BATCHES:
        theirs = job.baseline(partial(crown, peer, x, y, threat.radius, batch))
    note = f"{ours.sum()} proved, and {theirs.sum()} by auto_LiRPA"
    return Outcome(size, bool((ours | ~theirs).all()), note)


@torch.no_grad()
def crown(peer, x, y, radius, batch):
    from auto_LiRPA import BoundedTensor, PerturbationLpNorm

    proved, one = [], torch.eye(10)
    for inputs, labels in zip(x.split(batch), y.split(batch), strict=True):
        box = PerturbationLpNorm(x_L=(inputs - radius).clamp(0), x_U=(inputs + radius).clamp(max=1))
        margins = (one[labels][:, None] - one)[~one[labels].bool()].view(-1, 9, 10)
        lower, _ = peer.compute_bounds(
            (BoundedTensor(inputs, box),), C=margins, method="CROWN", bound_upper=False
        )
        proved.append((lower > 0).all(1))
    return torch.cat(proved)


def branch(name: str, count: int, minutes: int, job: Job) -> Outcome:
    net, x, y, threat = load(name, job.scaled(count), job.data_dir)
    budget = 60 * minutes * job.scale
    found = job.ours(lambda: verify(net, x, y, threat, method="branch", time_budget=budget))
    job.figures |= {"proved": 100 * found.lower, "gap": 100 * (found.upper - found.lower)}
    witnesses = found.witness[found.refuted]
    real = (net(witnesses).argmax(1) != y[found.refuted]).all()
    near = (witnesses - x[found.refuted]).abs().le(threat.radius + 1e-6).all()
    note = f"{found.lower:.1%} proved, and {found.upper:.1%} not broken"
    return Outcome(f"{len(y)} images", bool(real and near), note)


def many_classes(job: Job) -> Outcome:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 1000))
    x = torch.rand(job.scaled(256), 784)
    y = net(x).argmax(1)
    found = job.ours(lambda: verify(net, x, y, Threat("linf", 1e-3, (0, 1))))
    note = f"{found.lower:.1%} proved, and {found.upper:.1%} not broken"
    return Outcome(f"{len(y)} examples", None, note)


def proves(percent: int) -> Target:
    return Target(f"{percent}% proved", "proved", at_least=percent)


ROWS = [
    *(
        Row(f"linear-{name}", f"`linear`, {name}", partial(linear, name, n), [speedup(2)], NEEDS)
        for name, n in [("cnn_a_adv", 200), ("conv_small", 100), ("mlp_6_100", 1000)]
    ),
    *(
        Row(f"branch-{name}", f"`branch`, {name}", partial(branch, name, n, time), [goal], NEEDS)
        for name, n, time, goal in [
            ("cnn_a_adv", 200, 20, proves(68)),
            ("conv_small", 200, 10, Target("within 3 points", "gap", at_most=3)),
            ("mlp_6_100", 100, 20, proves(45)),
        ]
    ),
    Row("many-classes", "`verify`, 1,000 classes and width 2,048", many_classes, [gigabytes(2)]),
]
