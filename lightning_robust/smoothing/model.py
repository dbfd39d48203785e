"""A smoothed classifier behind the common interface. Each answer holds with probability 1 - α.

A deadline only cuts a test short, and a resumed run repeats it on the same noise. So whatever any
number of calls prove or refute, one call without a deadline would have too.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.core.labels import class_indices
from lightning_robust.core.progress import progress_bar
from lightning_robust.networks.calling.checks import check_logits
from lightning_robust.networks.calling.deployed import deployed
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.calling.target import undisturbed
from lightning_robust.results.radii import Radii
from lightning_robust.results.rounding import rounded_down
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.evidence import Evidence
from lightning_robust.search.model import Adversary, RobustModel, Search
from lightning_robust.smoothing.answers import Examples, SmoothedAnswers
from lightning_robust.smoothing.attack import attack_points, chosen_attacks
from lightning_robust.smoothing.procedures import lower_radii, predict, prove
from lightning_robust.smoothing.settings import Smoothing
from lightning_robust.smoothing.statistics import RadiusTest
from lightning_robust.smoothing.votes import Votes
from lightning_robust.threat import Threat, require_ball, require_network_norm
from lightning_robust.threat.boxes import attack_for_rows
from lightning_robust.threat.model import l2_per_radius
from lightning_robust.threat.specification import KeepsLabel, Specification, about_classes

VERDICT_METHOD = "sequential test"
RADIUS_METHOD = "Clopper-Pearson"
# The shares of the threat's radius at which a radius is attacked, until one has a witness.
_ATTACKED_SHARES = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)
_SELECTION_SAMPLES = 64
_NO_THREAT = Threat("l2", 0.0)


class SmoothedModel(RobustModel):
    """The likeliest class of `net` under Gaussian noise. See `SmoothedModule`."""

    subject = SmoothedAnswers.title
    takes_attacks = True

    def __init__(self, net: nn.Module, settings: Smoothing, outputs: str | None = None) -> None:
        self._net = Logits(net, outputs)
        self._settings = settings
        self.alpha = settings.alpha

    def predict(self, x: Any) -> Tensor:
        """(N,), int64: the classes, with -1 for an abstention."""
        classes, _ = self._votes(x)
        return classes

    def shares(self, x: Any) -> Tensor:
        """(N, C): each class's share of the votes behind `predict`, which is an estimate."""
        _, counts = self._votes(x)
        return counts / counts.sum(1, keepdim=True).clamp(min=1)

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        return self._verdicts(x, y, threat, search, attack=True)

    def proofs(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        return self._verdicts(x, y, threat, search, attack=False)

    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        x = torch.as_tensor(x)
        scale = _l2_scale(threat, x)
        limit = replace(self._settings, alpha=self.alpha / 2).max_radius / scale
        if limit <= threat.radius:
            self._warn_of_limit(threat, limit)
        with self._examples(x, threat, search) as examples:
            run = _Run(examples, y, threat, search, points_per_attack=len(_ATTACKED_SHARES))
            for rows in run.chunks():
                run.bracket(rows, scale)
        run.evidence.reconcile()
        radii = run.evidence.radii(alpha=self.alpha)
        return replace(radii, upper=torch.from_numpy(run.evidence.distances))  # None is exact.

    def _verdicts(self, x: Any, y: Any, threat: Threat, search: Search, attack: bool) -> Verdicts:
        x = torch.as_tensor(x)
        settings = self._settings
        scale = _l2_scale(threat, x)
        test = RadiusTest(threat.radius * scale / settings.sigma, self.alpha, settings.samples)
        if search.prove and not test.can_prove:
            self._warn_of_limit(threat, settings.max_radius / scale)
        with self._examples(x, threat, search) as examples:
            run = _Run(examples, y, threat, search, points_per_attack=1)
            for rows in run.chunks():
                run.decide(rows, test, attack)
            # The accuracy needs a first look at every example, even when the time is up.
            run.test_inputs(np.flatnonzero(~run.evidence.proved & ~run.answers.asked))
        evidence = run.evidence
        evidence.reconcile()
        verdicts = evidence.verdicts(
            witness=torch.from_numpy(evidence.points).to(x.dtype).reshape(x.shape),
            labels=run.y,
            subject=self.subject,
            method=VERDICT_METHOD,
            alpha=self.alpha,
            refuted_by={name: torch.from_numpy(mask) for name, mask in run.refuted_by.items()},
        )
        return replace(verdicts, correct=torch.from_numpy(evidence.proved | run.answers.right))

    def _votes(self, x: Any) -> tuple[Tensor, Tensor]:
        """The classes (N,), and the counts (N, C) behind them."""
        x = torch.as_tensor(x)
        with self._examples(x, _NO_THREAT, Search()) as examples:
            classes = np.empty(len(x), np.int64)
            counts = np.empty((len(x), examples.classes), np.int64)
            everyone = np.arange(len(x))
            for part in examples.chunks(len(x)):
                votes = Votes(examples.batch(everyone[part]), "prediction")
                classes[part] = predict(votes, self.alpha, self._settings.samples)
                counts[part] = votes.counts
        return torch.from_numpy(classes), torch.from_numpy(counts)

    @contextmanager
    def _examples(self, x: Tensor, threat: Threat, search: Search) -> Iterator[Examples]:
        if len(x) == 0:
            raise ValueError("there are no examples. Give a smoothed classifier at least one.")
        like = next(self._net.parameters(), x)

        def logits(points: Tensor) -> Tensor:
            # The votes are those of the deployed model. Only an attack's gradients are not.
            with nullcontext() if torch.is_grad_enabled() else deployed():
                return self._net(points.to(like.dtype) if like.is_floating_point() else points)

        with undisturbed(self._net, like.device):
            yield Examples(logits, like.device, x, search.positions, threat, self._settings)

    def _warn_of_limit(self, threat: Threat, limit: float) -> None:
        settings = self._settings
        warnings.warn(
            f"with sigma={settings.sigma:g}, alpha={self.alpha:g} and {settings.samples:,} "
            f"samples, smoothing proves no {threat.unit} above {rounded_down(limit)}, which is "
            f"short of {threat.radius:g}. Raise sigma, or raise samples.",
            stacklevel=4,
        )


class _Run:
    """One call's tests. A row is `solved` in the evidence once all of them have run to their end.

    Attributes:
        refuted_by: For each named attack, the rows that it refuted or that needed no attack.
    """

    def __init__(
        self, examples: Examples, y: Any, threat: Threat, search: Search, points_per_attack: int
    ) -> None:
        count = len(examples.x)
        if not isinstance(y, Specification):
            labels = class_indices(y, count).cpu()
            check_logits(torch.zeros(1, examples.classes).expand(count, -1), labels)
            y = KeepsLabel(labels.numpy())
        self._specification = about_classes(y, count, examples.classes, SmoothedAnswers.title)
        self._examples = examples
        self._search = search
        self.y = self._specification.classes
        attempts = points_per_attack * max(1, len(search.attacks))
        self.answers = SmoothedAnswers(examples, self._specification, attempts)
        # No row is known to be wrong yet. One that is gets itself as its witness.
        not_wrong = np.ones(count, bool)
        self.evidence = Evidence(self.answers, self.answers.centers, not_wrong, threat, search)
        # Only now, since a saved witness would be lost if the replay of its test were cut short.
        examples.deadline = search.deadline
        self.refuted_by = {name: self.evidence.refuted.copy() for name in search.attacks}

    def chunks(self) -> Iterator[np.ndarray]:
        """The open rows, until the deadline. One with a witness has had all of its tests."""
        evidence = self.evidence
        rows = evidence.unsolved()
        rows = rows[evidence.distances[rows] == math.inf]
        with progress_bar("Sampling", len(rows), self._search.progress) as advance:
            for part in self._examples.chunks(len(rows)):
                if self._search.deadline.expired:
                    return
                with evidence.timing(rows[part]):
                    yield rows[part]
                advance(len(rows[part]))

    def decide(self, rows: np.ndarray, test: RadiusTest, attack: bool) -> None:
        evidence = self.evidence
        # Also where no proofs are asked for, since a proof costs less than an attack.
        votes = Votes(self._examples.batch(rows), "proof")
        for places in prove(votes, self._to_keep(rows), test):
            evidence.prove(rows[places], evidence.radius, VERDICT_METHOD)
        rows = rows[~evidence.proved[rows]]
        rows = rows[~self.test_inputs(rows)]
        if attack:
            for name, each in self._attacks(rows).items():
                broken = self._attack(rows, each)
                if name in self.refuted_by:
                    self.refuted_by[name][broken] = True
            self._finish(rows, VERDICT_METHOD)

    def bracket(self, rows: np.ndarray, scale: float) -> None:
        """`scale` is the L2 radius for each unit of the threat's."""
        evidence = self.evidence
        votes = Votes(self._examples.batch(rows), "radius")
        enough = evidence.radius * scale
        tolerance = (self._search.tolerance or 0.0) * scale
        kept = self._to_keep(rows)
        for radii in lower_radii(votes, kept, self._examples.settings, enough, tolerance):
            evidence.raise_lower(rows, radii / scale, RADIUS_METHOD)
        self.test_inputs(rows[evidence.lower[rows] == 0])
        for attack in self._attacks(rows).values():
            for share in _ATTACKED_SHARES:
                radius = share * evidence.radius
                wanted = (evidence.distances[rows] == math.inf) & (evidence.lower[rows] < radius)
                self._attack(rows[wanted], attack.with_radius(radius))
        self._finish(rows, RADIUS_METHOD)

    def test_inputs(self, rows: np.ndarray) -> np.ndarray:
        """Where a rival wins at the examples themselves."""
        wrong = self.evidence.offer(rows, self.answers.centers[rows])
        for refuted in self.refuted_by.values():
            refuted[rows[wrong]] = True
        return wrong

    def _to_keep(self, rows: np.ndarray) -> np.ndarray:
        """The classes to prove. `NeverClass` holds as far as the likeliest other class is kept.

        That class is picked on noise of its own, so the test of it keeps its level.
        """
        if isinstance(self._specification, KeepsLabel):
            return self.y[rows]
        places = np.arange(len(rows))
        votes = Votes(self._examples.batch(rows), "selection")
        votes.extend(places, _SELECTION_SAMPLES, on_time=False)
        votes.counts[places, self.y[rows]] = -1
        return votes.counts.argmax(1)

    def _attacks(self, rows: np.ndarray) -> dict[str, Adversary]:
        if not len(rows) or self._search.deadline.expired:
            return {}
        first = self._examples.batch(rows[:1])
        return chosen_attacks(first, self.evidence.threat, self._search.attacks)

    def _attack(self, rows: np.ndarray, attack: Adversary) -> np.ndarray:
        """The rows for which it finds a witness."""
        if not len(rows) or self._search.deadline.expired:
            return rows[:0]
        attack = attack_for_rows(attack, self._examples.x.shape[1:], rows)
        points = attack_points(self._examples.batch(rows), self._specification[rows], attack)
        rows = rows[: len(points)]
        # Either test can err, so a point inside a proved radius is not put to a second one.
        outside = self.answers.distances(rows, points) >= self.evidence.lower[rows]
        return rows[outside][self.evidence.offer(rows[outside], points[outside])]

    def _finish(self, rows: np.ndarray, method: str) -> None:
        if not self._search.deadline.expired:
            self.evidence.raise_lower(rows, 0.0, method, solved=True)


def _l2_scale(threat: Threat, x: Tensor) -> float:
    """The L2 radius that covers the threat's region, for each unit of its radius."""
    require_ball(threat, "smoothing")
    require_network_norm(threat)
    return l2_per_radius(threat, math.prod(x.shape[1:]))
