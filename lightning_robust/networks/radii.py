"""Brackets on a network's robust radii: witnesses drawn inwards, and proofs pushed outwards."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.progress import progress_bar
from lightning_robust.networks.batch import Witnesses
from lightning_robust.networks.calling.target import rivals
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.networks.verification.task import Task
from lightning_robust.results.radii import Radii
from lightning_robust.search.model import Adversary, Search

_TOLERANCE = 1e-3  # Of the threat's radius.
_RAY_STEPS = 16
_RAY_CLASSES = 9
_TURNS = 3
_ATTACK_LEVELS = 8
_SEARCH_EFFORT = 0.1  # Each example is searched at several radii, so each search gets less.


def bracket_radii(
    found: Witnesses,
    attacks: Sequence[Adversary],
    prover: Prover | None,
    search: Search,
    deadline: Deadline,
) -> Radii:
    """Search each example's radius up to the threat's, within a third of the time for witnesses."""
    threat = found.region.threat
    _find_witnesses(found, attacks, deadline.share(1 / 3 if prover else 1), search.progress)
    proved = torch.full_like(found.distances, -math.inf)
    if prover is not None:
        tolerance = search.tolerance or _TOLERANCE * threat.radius
        _Bisection(found, proved, tolerance, search.progress).run(prover, deadline)
    # A proof covers the closed region, so the radius lies above the one that was proved.
    lower = torch.where(proved < 0, 0, torch.nextafter(proved, proved.new_tensor(math.inf)))
    witness = found.points.flatten(1).cpu().double().masked_fill(~found.refuted[:, None], math.nan)
    return Radii.under(threat, lower, found.distances, witness)


def _find_witnesses(
    found: Witnesses, attacks: Sequence[Adversary], deadline: Deadline, progress: bool
) -> None:
    batch, radius = found.batch, found.region.threat.radius
    if radius == 0:
        return
    for rows in batch.chunks(batch.correct.nonzero()[:, 0], timed=deadline.timed):
        leads = rivals(batch.logits(rows, batch.x[rows]), batch.y[rows])
        # On a linear model, one of these rays leads to the nearest error.
        for aim in leads.topk(min(_RAY_CLASSES, leads.shape[1] - 1)).indices.T:
            if not deadline.expired:
                _follow_gradient(found, rows, batch.x[rows], aim)
    # Each example is attacked at ever smaller radii, for as long as that succeeds.
    rows = batch.correct.nonzero()[:, 0]
    for level in range(_ATTACK_LEVELS, 0, -1):
        reach = radius * level / _ATTACK_LEVELS
        tried = rows[found.distances[rows] > reach]
        for attack in attacks:
            found.attack(attack.with_radius(reach), deadline, progress, tried)
        _draw_in(found, tried[found.distances[tried] <= reach], deadline)
        rows = rows[found.distances[rows] <= reach]


def _draw_in(found: Witnesses, rows: Tensor, deadline: Deadline) -> None:
    """Bring witnesses nearer: straight, then along the boundary's normal where they meet it."""
    for part in found.batch.chunks(rows):
        region = found.region[part]
        change = found.points[part].flatten(1) - region.center
        _search_ray(found, part, lambda share, c=change, r=region: r.center + share * c)  # type: ignore[misc]
        for _ in range(_TURNS):
            if not deadline.expired:
                points = found.points[part]
                aim = rivals(found.batch.logits(part, points), found.batch.y[part]).argmax(1)
                _follow_gradient(found, part, points, aim)


def _follow_gradient(found: Witnesses, rows: Tensor, points: Tensor, aim: Tensor) -> None:
    region, target = found.region[rows], found.batch.target[rows]
    _, gradient = target.gradient(
        points.flatten(1).to(region.center.dtype),
        lambda logits: rivals(logits, target.y).gather(1, aim[:, None]),
    )
    length = found.distances[rows].clamp(max=region.threat.radius).to(region.center)[:, None]

    def ray(share: Tensor) -> Tensor:
        return region.at((share * length)[:, 0]).step(region.center, gradient, share * length)

    _search_ray(found, rows, ray)


def _search_ray(found: Witnesses, rows: Tensor, ray: Callable[[Tensor], Tensor]) -> None:
    """Bisect for the first error on `ray(share)`, with shares (n, 1) between 0 and 1."""
    region, batch = found.region[rows], found.batch

    def clearly_wrong(share: Tensor) -> Tensor:
        # With some room, since another batch size may round the logits otherwise.
        logits = batch.logits(rows, region.project(ray(share)))
        room = (
            max(1e-9, 32 * torch.finfo(logits.dtype).eps)
            * logits.gather(1, batch.y[rows, None]).abs()
        )
        return rivals(logits, batch.y[rows]).amax(1, keepdim=True) > room

    far = region.center.new_ones(len(rows), 1)
    if clearly_wrong(far).any():
        for step in range(1, _RAY_STEPS + 1):
            far = torch.where(clearly_wrong(far - 0.5**step), far - 0.5**step, far)
        found.keep(rows, region.project(ray(far)))


class _Bisection:
    """Raises `proved`, the largest radius at which each example is proved, or -inf."""

    def __init__(self, found: Witnesses, proved: Tensor, tolerance: float, progress: bool) -> None:
        self._found, self._proved = found, proved
        self._tolerance, self._progress = tolerance, progress

    def run(self, prover: Prover, deadline: Deadline) -> None:
        # Where no search is needed, it is not spent.
        for each in [prover.quick(), prover] if prover.verifier.searches else [prover]:
            self._bisect(each, deadline)

    def _bisect(self, prover: Prover, deadline: Deadline) -> None:
        found, proved = self._found, self._proved
        radius = found.region.threat.radius
        failed = found.distances.clone()
        steps = 1 + math.ceil(math.log2(max(1, radius / self._tolerance))) if radius else 1
        with progress_bar(f"Radii ({prover.name})", steps, self._progress) as advance:
            for step in range(steps):
                if step == 0:  # The far end, where tight proofs and robust examples finish.
                    trial = (failed - self._tolerance / 2).clamp(0, radius)
                    is_open = trial > proved
                else:
                    trial = ((proved.clamp(min=0) + failed) / 2).clamp(max=radius)
                    is_open = failed - proved.clamp(min=0) > self._tolerance
                is_open &= (proved < radius) & found.batch.correct
                share = 1 / (steps - step) if prover.verifier.searches else 1
                task = self._task(trial, is_open, deadline.share(share))
                held = prover.solve(task).proved & is_open
                held &= ~found.reconcile(prover, task, held & (found.distances <= trial))
                proved[held] = trial[held]
                failed = torch.where(is_open & ~held, trial, failed).minimum(found.distances)
                advance(1)

    def _task(self, radii: Tensor, is_open: Tensor, deadline: Deadline) -> Task:
        found, region = self._found, self._found.region.at(radii)

        def refutes(row: int, point: Tensor) -> bool:
            inside = region[row : row + 1].project(point[None].to(region.center.device))
            return found.offer(row, inside[0])

        options = {"refutes": refutes, "deadline": deadline, "effort": _SEARCH_EFFORT}
        return Task.over(region, found.batch.y, rows=is_open.nonzero()[:, 0], **options)
