"""The running totals of one dataloader, and their sum over the ranks of DDP."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_robust.callbacks.verdicts import SHOWN_WITNESSES, Verdict
from lightning_robust.results.radii import Radii

UNNAMED = ""


@dataclass
class Tally:
    """Counts by logged key, and for each attack's name a few witnesses and any radii."""

    examples: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    witnesses: dict[str, list[Any]] = field(default_factory=dict)
    radii: dict[str, list[Radii]] = field(default_factory=dict)

    def add(self, right: Tensor, verdicts: Mapping[str, Verdict], one_threat: bool) -> None:
        """Count a batch. Under one threat, the unnamed keys take each example's worst case."""
        part = Tally(len(right), Counter(accuracy=int(right.sum())))
        for name, verdict in verdicts.items():
            part._count(name, verdict.upper, verdict.lower)
            part.witnesses[name] = verdict.witnesses
            if (radii := verdict.radii) is not None:  # Witnesses are as large as the data.
                part.radii[name] = [replace(radii, witness=torch.empty(len(radii), 0))]
        if one_threat:
            upper = torch.stack([verdict.upper for verdict in verdicts.values()]).all(0)
            part._count(UNNAMED, upper, next(iter(verdicts.values())).lower)
        self.merge(part)

    def merge(self, other: "Tally") -> None:
        self.examples += other.examples
        self.counts.update(other.counts)
        for name, witnesses in other.witnesses.items():
            self.witnesses[name] = (self.witnesses.get(name, []) + witnesses)[:SHOWN_WITNESSES]
        for name, radii in other.radii.items():
            self.radii.setdefault(name, []).extend(radii)

    def brackets(self) -> dict[str, Radii]:
        """Each name's radii over all batches."""
        return {name: _joined(parts) for name, parts in self.radii.items()}

    def _count(self, name: str, upper: Tensor, lower: Tensor | None) -> None:
        prefix = f"{name}/" if name else ""
        self.counts[f"{prefix}astuteness_upper"] = int(upper.sum())
        if lower is not None:
            # A witness outranks a proof, which ignores the network's own rounding.
            self.counts[f"{prefix}astuteness_lower"] = int((lower & upper).sum())


def sum_over_ranks(tallies: dict[int, Tally], world_size: int) -> dict[int, Tally]:
    """Every rank's tallies, by dataloader. A rank that saw nothing must call it too."""
    shards: list[Any] = [tallies] * world_size
    if world_size > 1:
        with torch.inference_mode(False):
            dist.all_gather_object(shards, tallies)
    total: dict[int, Tally] = {}
    for shard in shards:
        for index, tally in shard.items():
            total.setdefault(index, Tally()).merge(tally)
    return dict(sorted(total.items()))


def _joined(parts: list[Radii]) -> Radii:
    fields = ("lower", "upper", "witness", "witness_distance")
    columns = {
        f: [getattr(p, f) for p in parts] for f in fields if getattr(parts[0], f) is not None
    }
    joined: dict[str, Any] = {name: torch.cat(column) for name, column in columns.items()}
    return replace(parts[0], **joined)
