"""Proofs on the standard networks: CROWN beside auto_LiRPA, and branching beside α,β-CROWN."""

import time
from functools import partial

import torch
from harness import Job, Outcome, Row, Target, gigabytes, speedup
from standard_networks import UNTRAINED, Normalize, load
from torch import nn

from lightning_robust import Threat, verify
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region

NEEDS = ["networks", "mnist"]
PEER_BATCHES = (1, 10, 50)
# On the large networks the peer takes its neurons in parts, to keep within memory.
PEER_LIMITS = {"crown_batch_size": 1024, "batched_crown_max_vram_ratio": 0.9}


def linear(name: str, count: int, job: Job) -> Outcome:
    """Proofs alone, with no attack, on both sides. The peer gets its best batch size."""
    net, x, y, threat = load(name, job.scaled(count), job.data_dir)
    prover = Prover(net, "linear")
    is_large = name in UNTRAINED
    ours = job.ours(lambda: prover.proves(Region(x, threat), y), repeats=1 if is_large else 3)
    size = f"{len(y):,} images"
    try:
        from auto_LiRPA import BoundedModule
    except ImportError:
        return Outcome(size, None, f"{ours.sum()} proved; auto_LiRPA cannot be imported")
    options = PEER_LIMITS if is_large else {}
    body, low, high = for_peers(net, x, threat)
    peer = BoundedModule(body, x[:1], {"conv_mode": "patches", **options}, device="cpu")
    for batch in PEER_BATCHES[:1] if is_large else PEER_BATCHES:
        theirs = job.baseline(partial(crown, peer, low, high, y, batch))
    note = f"{ours.sum()} proved, and {theirs.sum()} by auto_LiRPA"
    return Outcome(size, bool((ours | ~theirs).all()), note)


def for_peers(net, x, threat):
    """They take the normalisation in the box's ends, and not as a layer."""
    units, body = net if isinstance(net[0], Normalize) else (nn.Identity(), net)
    return body, *(units((x + side * threat.radius).clamp(0, 1)) for side in (-1, 1))


@torch.no_grad()
def crown(peer, low, high, y, batch):
    from auto_LiRPA import BoundedTensor, PerturbationLpNorm

    proved, one = [], torch.eye(10)
    for part in torch.arange(len(y)).split(batch):
        box, labels = PerturbationLpNorm(x_L=low[part], x_U=high[part]), y[part]
        margins = (one[labels][:, None] - one)[~one[labels].bool()].view(-1, 9, 10)
        lower, _ = peer.compute_bounds(
            (BoundedTensor(low[part], box),), C=margins, method="CROWN", bound_upper=False
        )
        proved.append((lower > 0).all(1))
    return torch.cat(proved)


def branch(name: str, count: int, minutes: int, job: Job, with_peer: bool = False) -> Outcome:
    net, x, y, threat = load(name, job.scaled(count), job.data_dir)
    budget = 60 * minutes * job.scale
    found = job.ours(lambda: verify(net, x, y, threat, method="branch", time_budget=budget))
    job.figures |= {"proved": 100 * found.lower, "gap": 100 * (found.upper - found.lower)}
    witnesses = found.witness[found.refuted]
    real = (net(witnesses).argmax(1) != y[found.refuted]).all()
    near = (witnesses - x[found.refuted]).abs().le(threat.radius + 1e-6).all()
    note = f"{found.lower:.1%} proved, and {found.upper:.1%} not broken"
    if with_peer:
        theirs = alpha_beta_crown(net, x[~found.refuted], y[~found.refuted], threat, budget)
        if theirs is None:
            note += "; α,β-CROWN cannot be imported"
        else:
            job.figures["lead"] = int(found.proved.sum()) - theirs
            note += f"; α,β-CROWN proves {theirs / len(y):.1%} in the same time"
    return Outcome(f"{len(y)} images", bool(real and near), note)


def alpha_beta_crown(net, x, y, threat, budget: float) -> int | None:
    """How many it proves in the time. It is spared the attack, and gets the easiest first."""
    try:
        from abcrown import ABCrownSolver, ConfigBuilder, VerificationSpec
    except ImportError:
        return None
    order = Prover(net).margins(Region(x, threat), y).amin(1).argsort(descending=True)
    body, low, high = for_peers(net, x, threat)
    end, proved, one = time.monotonic() + budget, 0, torch.eye(10)
    for row in order.tolist():
        config = ConfigBuilder().set(
            general__device="cpu",
            general__complete_verifier="bab",
            attack__pgd_order="skip",
            solver__batch_size=64,
            bab__timeout=min(120, end - time.monotonic()),
        )
        rivals = [(one[y[row]] - one[c], torch.zeros(1)) for c in range(10) if c != y[row]]
        wanted = VerificationSpec.build_from_input_bounds(low[row, None], high[row, None], rivals)
        status = ABCrownSolver(wanted, body, config=config).solve().status
        if time.monotonic() > end:
            break
        proved += status.startswith(("safe", "verified"))
    return proved


def many_classes(job: Job) -> Outcome:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 1000))
    x = torch.rand(job.scaled(256), 784)
    y = net(x).argmax(1)
    found = job.ours(lambda: verify(net, x, y, Threat("linf", 1e-3, (0, 1))))
    note = f"{found.lower:.1%} proved, and {found.upper:.1%} not broken"
    return Outcome(f"{len(y)} examples", None, note)


def proves(percent: float) -> Target:
    return Target(f"{percent}% proved", "proved", at_least=percent)


AHEAD = Target("more than α,β-CROWN", "lead", at_least=1)
ROWS = [
    *(
        Row(f"linear-{name}", f"`linear`, {name}", partial(linear, name, count), goals, NEEDS)
        for name, count, goals in [
            ("cnn_a_adv", 200, [speedup(2)]),
            ("conv_small", 100, [speedup(2)]),
            ("mlp_6_100", 1000, [speedup(2)]),
            ("cifar_cnn7", 5, [speedup(2), gigabytes(4)]),
            ("cifar_resnet20", 2, [speedup(2), gigabytes(4)]),
        ]
    ),
    *(
        Row(
            f"branch-{name}",
            f"`branch`, {name}",
            partial(branch, name, count, minutes, with_peer=goal is AHEAD),
            [goal],
            NEEDS,
        )
        for name, count, minutes, goal in [
            ("cnn_a_adv", 200, 20, proves(74)),
            ("conv_small", 200, 10, Target("within 3 points", "gap", at_most=3)),
            ("mlp_6_100", 100, 20, proves(80)),
            ("cifar_cnn_a_mix", 200, 20, proves(49)),
            ("cifar_cnn_a_adv", 200, 20, proves(48.5)),
            ("cifar_resnet4b", 100, 20, AHEAD),
        ]
    ),
    Row("many-classes", "`verify`, 1,000 classes and width 2,048", many_classes, [gigabytes(2)]),
]
