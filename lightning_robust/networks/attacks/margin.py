"""The default attack: targeted restarts on the margin, spent where they can still matter."""

import math
import warnings
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from lightning_robust.core.checks import check_count
from lightning_robust.core.errors import MaskedGradientWarning
from lightning_robust.networks.attacks.base import SEARCH, Attack
from lightning_robust.networks.calling.target import Target
from lightning_robust.threat import Threat
from lightning_robust.threat.randomness import Randomness
from lightning_robust.threat.region import Normalization, Region

OPENING_STEPS = 10
PROBE_STEPS = 3
NOISE_TRIALS = 4
# The search without gradients gives up early on a network whose scores never change.
SIGN_QUERIES = 2048
FLAT_QUERIES = 32
MOMENTUM = 0.5
# Restart i goes to the examples that have lost at least PROMISING[i] of their clean margin.
PROMISING = (0.5, 0.7, 0.8)


class MarginAttack(Attack):
    """A strong attack that needs no tuning, and the default of `AttackCallback`.

    It climbs the lead of a wrong class over the label, which confident logits cannot saturate.
    A short untargeted run comes first, then a probe towards each likely class, which is exact on
    a linear model. Restarts then aim at the best classes, for the examples that have lost much of
    their margin. An example is dropped as soon as it is misclassified. Last, random noise is
    tried. If it does better, the gradients are masked: the attack then goes on without them, and
    gives a `MaskedGradientWarning`. Call it as `attack(net, x, y)`.

    Args:
        threat: An L∞ or L2 threat.
        steps: The gradient steps of each restart.
        restarts: The most restarts that an example gets.
        targets: How many wrong classes to probe, from the highest logit down.
        draws: If two calls of the network differ, each step averages over this many calls.
        noise: Uniform noise within ±noise on the result.
        seed: Together with an example's values, it decides that example's random starts.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
    """

    def __init__(
        self,
        threat: Threat,
        steps: int = 30,
        restarts: int = 6,
        targets: int = 9,
        draws: int = 8,
        *,
        noise: float = 0.0,
        seed: int = 0,
        normalized: Normalization | None = None,
    ) -> None:
        super().__init__(threat, noise=noise, seed=seed, normalized=normalized)
        self.steps = check_count("steps", steps)
        self.restarts = check_count("restarts", restarts, 0)
        self.targets = check_count("targets", targets)
        self.draws = check_count("draws", draws)

    def _search(self, target: Target, region: Region, randomness: Randomness) -> Tensor:
        hunt = _Hunt(target, region, self.draws)
        if self.threat.radius == 0:
            return hunt.best
        rows = hunt.open_rows()
        hunt.climb(rows, region[rows].sample(randomness[rows], SEARCH + 1)[0], None, OPENING_STEPS)

        breakable = int((hunt.clean > -math.inf).sum(1).max())
        count = max(1, min(self.targets, breakable))
        likely = hunt.clean.argsort(dim=1, descending=True, stable=True)[:, :count]
        for aim in likely.T:
            rows = hunt.open_rows()
            hunt.climb(rows, region.center[rows], aim[rows], PROBE_STEPS)

        for restart in range(self.restarts):
            rows = hunt.open_rows(PROMISING[min(restart, len(PROMISING) - 1)])
            # Every other restart aims at the best class so far, the rest at the runners-up.
            rank = (restart + 1) // 2 % count if restart % 2 else 0
            aim = hunt.leads[rows].argsort(dim=1, descending=True, stable=True)[:, rank]
            start = region[rows].sample(randomness[rows], SEARCH + 2 + restart)[0]
            hunt.climb(rows, start, aim, self.steps)
        masking = hunt.try_noise(randomness)
        if masking is not None:
            hunt.flip_signs(randomness)
            warnings.warn(
                f"Masked gradients: {masking}. The attack went on without them, which is weaker, "
                "so the true astuteness may be lower. Look for thresholds, casts to integers or "
                "detach() in the network.",
                MaskedGradientWarning,
                stacklevel=2,
            )
        return hunt.best


class _Hunt:
    """The best point so far for each example of a batch, and each class's best lead."""

    def __init__(self, target: Target, region: Region, calls: int) -> None:
        self.target = target
        self.region = region
        logits, self.random = target.inspect(region.center)
        self.calls = calls if self.random else 1
        self.clean = target.leads(logits)
        self.leads = self.clean.clone()
        self.best = region.center.clone()
        self.broken = self._is_broken(logits, target)
        self.any_gradient = False

    def open_rows(self, lost: float = 0.0) -> Tensor:
        """The unbroken examples that have lost this share of their margin, while there is time."""
        if self.target.deadline.expired:
            return self.target.rows[:0]
        clean = self.clean.amax(1)
        best = self.leads.amax(1)
        # Scores that never rose, as on a plateau, say nothing of how near the boundary is.
        promising = (best >= (1 - lost) * clean) | (best == clean) | self.random
        return (promising & ~self.broken).nonzero()[:, 0]

    def climb(self, rows: Tensor, points: Tensor, aim: Tensor | None, steps: int) -> None:
        """Raise the lead of the classes `aim`, or of any class, with ever shorter steps."""
        region = self.region[rows]
        velocity = torch.zeros_like(points)
        for step in range(steps + 1):
            if len(rows) == 0:
                return
            points = region.project(points).to(points.dtype)
            if step == steps or self.target.deadline.expired:
                self._record(rows, points, self.target[rows].mean_logits(points, self.calls))
                return
            logits, gradient = self._gradient(self.target[rows], points, aim)
            alive = self._record(rows, points, logits)
            self.any_gradient = self.any_gradient or bool(gradient.any())
            velocity = MOMENTUM * velocity + gradient
            # The first step crosses the ball, which reaches the optimum of a linear model.
            length = 2 * region.threat.radius * (1 - step / steps) ** 2
            points = region.step(points, velocity, length)
            if not alive.all():
                rows = rows[alive]
                points = points[alive]
                velocity = velocity[alive]
                region = region[alive]
                aim = None if aim is None else aim[alive]

    def try_noise(self, randomness: Randomness) -> str | None:
        """Try random points at the threat's edge. Returns the sign of masked gradients, if any."""
        rows = self.open_rows()
        if len(rows) == 0:
            return None
        region = self.region[rows]
        target = self.target[rows]
        before = self.leads[rows].amax(1)
        for direction in (
            randomness[rows].normal(SEARCH, NOISE_TRIALS, self.best.shape[1]).unbind(1)
        ):
            points = region.project(region.step(region.center, direction, region.threat.radius))
            self._record(rows, points.to(self.best.dtype), target.mean_logits(points, self.calls))
        # Noise must add a tenth to what the gradients gained, so that rounding does not count.
        gained = before - self.clean[rows].amax(1)
        better = self.leads[rows].amax(1) > before + 0.1 * gained
        # A lucky hit or two is no sign: any network has a few points that gradients miss.
        lucky = int(self.broken[rows].sum())
        by_gradient = int((self.broken & (self.clean.amax(1) < 0)).sum()) - lucky
        if not self.any_gradient:
            return "every gradient is zero"
        if lucky > max(2, by_gradient // 10) or better.sum() > max(2, len(rows) // 2):
            return "random noise does better than the gradients"
        return None

    def flip_signs(self, randomness: Randomness) -> None:
        """Search the threat's corners by scores alone (Al-Dujaili and O'Reilly, 2020).

        Ever smaller blocks of features change direction, and a change is kept if it helps.
        """
        features = self.best.shape[1]
        signs = randomness.normal(SEARCH, features).sign().to(self.best)
        heights = torch.full_like(self.clean[:, 0], -math.inf)
        any_change = False
        for query, block in enumerate(islice(_blocks(features), SIGN_QUERIES)):
            rows = self.open_rows()
            if len(rows) == 0 or (query == FLAT_QUERIES and not any_change):
                return
            region = self.region[rows]
            target = self.target[rows]
            tried = signs[rows]
            tried[:, block] *= -1
            points = region.project(region.step(region.center, tried, region.threat.radius))
            logits = target.mean_logits(points, self.calls)
            self._record(rows, points.to(self.best.dtype), logits)
            height = target.leads(logits).amax(1)
            any_change = any_change or bool((height != self.clean[rows].amax(1)).any())
            better = height > heights[rows]
            signs[rows[better]] = tried[better]
            heights[rows[better]] = height[better]

    def _gradient(
        self, target: Target, points: Tensor, aim: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        def lead(logits: Tensor) -> Tensor:
            leads = target.leads(logits)
            return leads.logsumexp(1) if aim is None else leads.gather(1, aim[:, None])

        logits, gradient = target.gradient(points, lead)
        for _ in range(self.calls - 1):
            more_logits, more_gradient = target.gradient(points, lead)
            logits = logits + more_logits
            gradient = gradient + more_gradient
        return logits / self.calls, gradient

    def _record(self, rows: Tensor, points: Tensor, logits: Tensor) -> Tensor:
        """Keep the points that are their example's best. Returns which are still unbroken."""
        target = self.target[rows]
        known = self.leads[rows]
        leads = target.leads(logits).nan_to_num(-math.inf, math.inf, -math.inf)
        broken = self._is_broken(logits, target)
        keep = (broken | (leads.amax(1) > known.amax(1))) & ~self.broken[rows]
        self.best[rows[keep]] = points[keep]
        self.leads[rows] = known.maximum(leads)
        self.broken[rows] |= broken
        return ~broken

    def _is_broken(self, logits: Tensor, target: Target) -> Tensor:
        # A randomised network may be wrong by luck, so its examples stay in to the end.
        return torch.isnan(logits).any(1) if self.random else ~target.specification.is_met(logits)


def _blocks(features: int) -> Iterator[slice]:
    """No features, then all, their halves, their quarters and so on, twice over."""
    yield slice(0)
    for _ in range(2):
        for level in range((features - 1).bit_length() + 1):
            size = math.ceil(features / 2**level)
            yield from (slice(start, start + size) for start in range(0, features, size))
