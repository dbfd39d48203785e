"""Brackets on a network's robust radii: witnesses drawn inwards, and proofs pushed outwards."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.progress import progress_bar
from lightning_robust.networks.batch import Inquiry
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.search.bisection import bisect
from lightning_robust.search.model import Adversary

_TOLERANCE = 1e-3  # Of the threat's radius.
_RAY_STEPS = 16
_RAY_GROUPS = 9
_TURNS = 3
_ATTACK_LEVELS = 8
_SEARCH_EFFORT = 0.1  # Each example is searched at several radii, so each search gets less.


def find_witnesses(inquiry: Inquiry, attacks: Sequence[Adversary], deadline: Deadline) -> None:
    """Lower each open example's upper end."""
    evidence = inquiry.evidence
    if evidence.radius == 0:
        return
    rows = _open_rows(inquiry)
    for part in inquiry.batch.chunks(torch.from_numpy(rows), deadline.timed):
        if deadline.expired:
            return
        with evidence.timing(part.numpy()):
            _follow_likely_groups(inquiry, part, deadline)
    # Each example is attacked at ever smaller radii, for as long as that succeeds.
    for level in range(_ATTACK_LEVELS, 0, -1):
        reach = evidence.radius * level / _ATTACK_LEVELS
        tried = rows[(evidence.distances[rows] > reach) & (evidence.lower[rows] <= reach)]
        for attack in attacks:
            inquiry.attack(attack.with_radius(reach), tried, deadline)
        broken = torch.from_numpy(tried[evidence.distances[tried] <= reach])
        for part in inquiry.batch.chunks(broken, deadline.timed):
            if deadline.expired:
                return
            with evidence.timing(part.numpy()):
                _draw_in(inquiry, part, deadline)
        rows = rows[evidence.distances[rows] <= reach]


def prove_radii(inquiry: Inquiry, prover: Prover) -> None:
    """Raise each open example's lower end."""
    if prover.verifier.searches:  # Where no search is needed, it is not spent.
        _bisect_radii(inquiry, prover.quick())
    _bisect_radii(inquiry, prover)


def _tolerance(inquiry: Inquiry) -> float:
    return inquiry.search.tolerance or _TOLERANCE * inquiry.evidence.radius


def _open_rows(inquiry: Inquiry) -> np.ndarray:
    evidence = inquiry.evidence
    rows = evidence.unsolved()
    return rows[evidence.distances[rows] - evidence.lower[rows] > _tolerance(inquiry)]


def _bisect_radii(inquiry: Inquiry, prover: Prover) -> None:
    evidence = inquiry.evidence
    deadline = inquiry.search.deadline
    tolerance = _tolerance(inquiry)
    rows = _open_rows(inquiry)
    if len(rows) == 0 or deadline.expired:
        return
    halvings = math.ceil(math.log2(max(1, evidence.radius / tolerance))) if evidence.radius else 0
    trials_left = 1 + halvings
    with progress_bar(f"Radii ({prover.name})", trials_left, inquiry.search.progress) as advance:

        def proves(places: np.ndarray, radii: np.ndarray) -> np.ndarray:
            nonlocal trials_left
            share = 1 / trials_left if prover.verifier.searches else 1
            trials_left -= 1
            advance(1)
            part = deadline.share(share)
            return inquiry.prove_at(prover, rows[places], radii, part, _SEARCH_EFFORT)

        # The far end comes first, where tight proofs and robust examples finish.
        far = np.clip(evidence.distances[rows] - tolerance / 2, 0, evidence.radius)
        held = proves(np.arange(len(rows)), far)
        bisect(
            proves,
            np.where(held, far, evidence.lower[rows]),
            far,
            deadline,
            steps=halvings,
            tolerance=tolerance,
            ceiling=lambda: evidence.distances[rows],
        )


def _follow_likely_groups(inquiry: Inquiry, rows: Tensor, deadline: Deadline) -> None:
    """On a linear model, one of these rays leads to the nearest error."""
    batch = inquiry.batch
    leads = batch.target[rows].leads(batch.logits(rows, batch.x[rows]))
    breakable = int((leads > -math.inf).sum(1).max())
    for aim in leads.topk(min(_RAY_GROUPS, breakable)).indices.T:
        if deadline.expired:
            return
        _follow_gradient(inquiry, rows, inquiry.region.center[rows], aim, deadline)


def _draw_in(inquiry: Inquiry, rows: Tensor, deadline: Deadline) -> None:
    """Bring witnesses nearer: straight, then along the boundary's normal where they meet it."""
    batch = inquiry.batch
    center = inquiry.region.center[rows]

    def witnesses() -> Tensor:
        return torch.from_numpy(inquiry.evidence.points[rows.numpy()]).to(center)

    change = witnesses() - center
    _search_ray(inquiry, rows, lambda share: center + share * change, deadline)
    for _ in range(_TURNS):
        if deadline.expired:
            return
        points = witnesses()
        aim = batch.target[rows].leads(batch.logits(rows, points)).argmax(1)
        _follow_gradient(inquiry, rows, points, aim, deadline)


def _follow_gradient(
    inquiry: Inquiry, rows: Tensor, points: Tensor, aim: Tensor, deadline: Deadline
) -> None:
    """Search from each example along the gradient that the lead of group `aim` has at `points`."""
    evidence = inquiry.evidence
    region = inquiry.region[rows]
    target = inquiry.batch.target[rows]
    _, gradient = target.gradient(
        points, lambda logits: target.leads(logits).gather(1, aim[:, None])
    )
    nearest = np.minimum(evidence.distances[rows.numpy()], evidence.radius)
    length = torch.from_numpy(nearest).to(region.center.dtype).to(region.center.device)[:, None]

    def ray(share: Tensor) -> Tensor:
        reach = share * length
        return region.at(reach[:, 0]).step(region.center, gradient, reach)

    _search_ray(inquiry, rows, ray, deadline)


def _search_ray(
    inquiry: Inquiry, rows: Tensor, ray: Callable[[Tensor], Tensor], deadline: Deadline
) -> None:
    """Bisect for the first error on `ray(share)`, with shares (n, 1) between 0 and 1."""
    region = inquiry.region[rows]
    specification = inquiry.batch.specification[rows]

    def points_at(shares: np.ndarray) -> Tensor:
        column = torch.from_numpy(shares[:, None]).to(region.center.dtype)
        return region.project(ray(column.to(region.center.device)))

    def is_right(places: np.ndarray, tried: np.ndarray) -> np.ndarray:
        shares = np.ones(len(rows))
        shares[places] = tried
        logits = inquiry.batch.logits(rows, points_at(shares))
        # An error must be clear, since another batch size may round the logits otherwise.
        room = max(1e-9, 16 * torch.finfo(logits.dtype).eps) * logits.abs()
        products = specification.products(logits) + specification.magnitudes(room)
        margins = specification.margins_from(products, logits.shape[1])
        return ~(margins < 0).any(1).numpy(force=True)[places]

    ends = np.ones(len(rows))
    right_at_end = is_right(np.arange(len(rows)), ends)
    if not right_at_end.all():
        _, shares = bisect(is_right, right_at_end.astype(float), ends, deadline, steps=_RAY_STEPS)
        inquiry.offer(rows, points_at(shares))
