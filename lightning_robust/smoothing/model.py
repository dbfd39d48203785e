"""A smoothed classifier behind the common interface. Each answer holds with probability 1 - α."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.core.labels import class_indices
from lightning_robust.core.progress import Effort, progress_bar
from lightning_robust.networks.calling.checks import check_logits
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.calling.target import undisturbed
from lightning_robust.results.radii import Radii
from lightning_robust.results.rounding import rounded_down
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel, Search
from lightning_robust.smoothing.attack import chosen_attacks, find_witnesses
from lightning_robust.smoothing.procedures import ABSTAIN, lower_radii, predict, prove
from lightning_robust.smoothing.settings import Smoothing
from lightning_robust.smoothing.statistics import RadiusTest
from lightning_robust.smoothing.votes import NoisyBatch, Votes, count_classes
from lightning_robust.threat import Threat, require_ball, require_network_norm
from lightning_robust.threat.model import l2_per_radius
from lightning_robust.threat.region import Region

# A chunk holds at most so many examples, and about so many input values.
_CHUNK_ROWS, _CHUNK_VALUES = 128, 2**21
# The shares of the threat's radius at which a radius is attacked, until one has a witness.
_ATTACKED_SHARES = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)
_NO_THREAT = Threat("l2", 0.0)

Work = Callable[[NoisyBatch, Tensor], dict[str, Tensor]]


class SmoothedModel(RobustModel):
    """The likeliest class of `net` under Gaussian noise. See `SmoothedModule`."""

    subject, takes_attacks = "smoothed classifier", True

    def __init__(self, net: nn.Module, settings: Smoothing, outputs: str | None = None) -> None:
        self._net, self._settings, self.alpha = Logits(net, outputs), settings, settings.alpha

    def predict(self, x: Any) -> Tensor:
        """(N,), int64: the classes, with -1 for an abstention."""
        return self._votes(x)["classes"]

    def shares(self, x: Any) -> Tensor:
        """(N, C): each class's share of the votes behind `predict`, which is an estimate."""
        counts = self._votes(x)["counts"]
        return counts / counts.sum(1, keepdim=True).clamp(min=1)

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        return self._verdicts(x, y, threat, search, attack=True)

    def proofs(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        return self._verdicts(x, y, threat, search, attack=False)

    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        x, settings = torch.as_tensor(x), self._settings
        scale, alpha = _l2_scale(threat, x), self.alpha / 2 / len(_ATTACKED_SHARES)
        limit = replace(settings, alpha=self.alpha / 2).max_radius / scale
        if limit <= threat.radius:
            self._warn_of_limit(threat, limit)

        def bracket(batch: NoisyBatch, y: Tensor) -> dict[str, Tensor]:
            reach, tolerance = threat.radius * scale, (search.tolerance or 0.0) * scale
            found = lower_radii(Votes(batch, "radius"), y.numpy(), settings, reach, tolerance)
            lower, witness = torch.from_numpy(found) / scale, batch.region.center.double().clone()
            broken = self._at_inputs(batch, y, lower == 0)[1]
            for name, attack in (attacks := chosen_attacks(batch, threat, search.attacks)).items():
                for radius in (share * threat.radius for share in _ATTACKED_SHARES):
                    if len(rows := (~broken & (lower < radius)).nonzero()[:, 0]):
                        weaker, risk = attack.with_radius(radius), alpha / len(attacks)
                        purpose = f"witness {name} {radius}"
                        points, won = find_witnesses(batch[rows], y[rows], weaker, risk, purpose)
                        witness[rows], broken[rows] = points.double(), won
            upper = batch.region.distances(witness).cpu()
            # Both tests can err, so a witness within the proved radius cancels both ends.
            clash = broken & (upper < lower)
            broken &= ~clash
            return {
                "lower": lower.masked_fill(clash, 0),
                "upper": upper.masked_fill(~broken, math.inf),
                "witness": witness.cpu().masked_fill(~broken[:, None], math.nan),
            }

        found = self._over_chunks(bracket, x, class_indices(y, len(x)).cpu(), threat, search)
        return Radii.under(threat, **found, alpha=self.alpha)

    def _verdicts(self, x: Any, y: Any, threat: Threat, search: Search, attack: bool) -> Verdicts:
        x, settings = torch.as_tensor(x), self._settings
        labels, scale = class_indices(y, len(x)).cpu(), _l2_scale(threat, x)
        test = RadiusTest(threat.radius * scale / settings.sigma, self.alpha, settings.samples)
        if search.prove and not test.can_prove:
            self._warn_of_limit(threat, settings.max_radius / scale)

        def decide(batch: NoisyBatch, y: Tensor) -> dict[str, Tensor]:
            # Also where no proofs are asked for, since a proof costs less than an attack.
            proved = torch.from_numpy(prove(Votes(batch, "proof"), y.numpy(), test))
            right, wrong = self._at_inputs(batch, y, ~proved)
            witness, rows = batch.region.center.clone(), (~proved & ~wrong).nonzero()[:, 0]
            attacks = chosen_attacks(batch, threat, search.attacks) if attack else {}
            refuted = {name: wrong.clone() for name in [*search.attacks, *attacks]}
            for name, each in attacks.items() if len(rows) else ():
                alpha = self.alpha / 2 / len(attacks)
                points, won = find_witnesses(batch[rows], y[rows], each, alpha, f"witness {name}")
                witness[rows[won]], refuted[name][rows] = points[won].to(witness), won
            return {
                "proved": proved,
                "correct": proved | right,
                "refuted": torch.stack([wrong, *refuted.values()]).any(0),
                "witness": witness.cpu().to(x.dtype).reshape(-1, *x.shape[1:]),
                **{f"by {name}": refuted[name] for name in search.attacks},
            }

        found = self._over_chunks(decide, x, labels, threat, search)
        refuted_by = {name: found.pop(f"by {name}") for name in search.attacks}
        return Verdicts(
            **found,
            labels=labels.numpy(),
            threat=threat,
            subject=self.subject,
            method="sequential test",
            alpha=self.alpha,
            refuted_by=refuted_by,
        )

    def _at_inputs(self, batch: NoisyBatch, y: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
        """Among the asked rows, where the label wins and where a rival does. It spends α / 2."""
        classes = torch.full_like(y, ABSTAIN)
        votes = Votes(batch[asked.nonzero()[:, 0]], "prediction")
        classes[asked] = torch.from_numpy(predict(votes, self.alpha / 2, self._settings.samples))
        return classes == y, (classes != y) & (classes != ABSTAIN)

    def _votes(self, x: Any) -> dict[str, Tensor]:
        def count(batch: NoisyBatch, y: Tensor) -> dict[str, Tensor]:
            votes = Votes(batch, "prediction")
            classes = predict(votes, self.alpha, self._settings.samples)
            return {"classes": torch.from_numpy(classes), "counts": torch.from_numpy(votes.counts)}

        x = torch.as_tensor(x)
        no_labels = torch.zeros(len(x), dtype=torch.int64)
        return self._over_chunks(count, x, no_labels, _NO_THREAT, Search())

    def _over_chunks(
        self, work: Work, x: Tensor, y: Tensor, threat: Threat, search: Search
    ) -> dict[str, Tensor]:
        if len(x) == 0:
            raise ValueError("there are no examples. Give a smoothed classifier at least one.")
        like, parts = next(self._net.parameters(), x), []
        with (
            undisturbed(self._net, like.device),
            progress_bar("Sampling", len(x), search.progress) as advance,
        ):
            for rows, batch in self._chunks(x, like, threat, search):
                check_logits(torch.zeros(len(rows), batch.classes), y[rows])
                parts.append(work(batch, y[rows]))
                advance(len(rows))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _chunks(
        self, x: Tensor, like: Tensor, threat: Threat, search: Search
    ) -> Iterator[tuple[Tensor, NoisyBatch]]:
        def logits(points: Tensor) -> Tensor:
            return self._net(points.to(like.dtype) if like.is_floating_point() else points)

        clock = Effort(seconds=math.inf if search.time_budget is None else search.time_budget)
        everyone, classes = torch.arange(len(x)), 0
        positions = everyone if search.positions is None else search.positions.cpu()
        for rows in everyone.split(int(np.clip(_CHUNK_VALUES // x[0].numel(), 1, _CHUNK_ROWS))):
            region = Region(x[rows].to(like.device), threat, self._settings.normalized)
            batch = NoisyBatch(logits, classes, region, positions[rows], self._settings, clock)
            classes = classes or count_classes(batch)
            yield rows, replace(batch, classes=classes)

    def _warn_of_limit(self, threat: Threat, limit: float) -> None:
        settings = self._settings
        warnings.warn(
            f"with sigma={settings.sigma:g}, alpha={self.alpha:g} and {settings.samples:,} "
            f"samples, smoothing proves no {threat.unit} above {rounded_down(limit)}, which is "
            f"short of {threat.radius:g}. Raise sigma, or raise samples.",
            stacklevel=4,
        )


def _l2_scale(threat: Threat, x: Tensor) -> float:
    """The L2 radius that covers the threat's region, for each unit of its radius."""
    require_ball(threat, "smoothing")
    require_network_norm(threat)
    return l2_per_radius(threat, math.prod(x.shape[1:]))
