"""What a benchmark row is made of. Each `bench_<topic>.py` beside this file lists its `ROWS`.

A row's `measure(job)` builds its data, then times us before the baseline:

    def measure(job):
        x, y = make_data(job.scaled(20_000))
        ours = job.ours(lambda: prune(x, y, threat))
        theirs = job.baseline(lambda: slow_way(x[:100], y[:100]), extrapolate=len(x) / 100)
        return Outcome(f"{len(x):,} points", agrees=ours.kept == theirs)

    ROWS = [Row("prune-moons", "Pruning half-moons", measure, [speedup(20), gigabytes(2)])]
"""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Job:
    """One row at one size, and the figures measured on it.

    Args:
        scale: The share of the full size to run.
        data_dir: The folder that holds `mnist/`, `networks/` and `tabular/`.
        figures: `seconds`, `gigabytes`, and with a baseline `baseline_seconds` and `speedup`. A
            row may add its own, for its targets to read.
    """

    scale: float
    data_dir: Path
    figures: dict[str, float] = field(default_factory=dict)
    extrapolated: bool = False

    def scaled(self, size: int) -> int:
        """The count to use where the full size has `size`."""
        return max(1, round(size * self.scale))

    def ours(self, work: Callable[[], T], repeats: int = 1) -> T:
        """Time our side, best of `repeats`, and record the process's peak memory up to now."""
        result, self.figures["seconds"] = timed(work, repeats)
        unit = 1 if sys.platform == "darwin" else 1024
        self.figures["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
        return result

    def baseline(self, work: Callable[[], T], repeats: int = 1, extrapolate: float = 1) -> T:
        """Time a baseline that does 1 / `extrapolate` of the job. The fastest one counts."""
        if "seconds" not in self.figures:
            raise RuntimeError("time our side first, or its peak memory would be the baseline's.")
        result, seconds = timed(work, repeats)
        seconds *= extrapolate
        if seconds < self.figures.get("baseline_seconds", float("inf")):
            self.figures.update(baseline_seconds=seconds, speedup=seconds / self.figures["seconds"])
            self.extrapolated = extrapolate != 1
        return result


def timed(work: Callable[[], T], repeats: int = 1) -> tuple[T, float]:
    """The result of `work`, and the shortest wall time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return result, min(times)


@dataclass(frozen=True)
class Outcome:
    """The size in words, whether the answer passed an independent check if any, and a remark."""

    size: str
    agrees: bool | None
    note: str = ""


@dataclass(frozen=True)
class Target:
    """A range, at full size, for one of `Job.figures`."""

    text: str
    figure: str
    at_least: float = float("-inf")
    at_most: float = float("inf")


def speedup(factor: float) -> Target:
    return Target(f"{factor:,g}× faster", "speedup", at_least=factor)


def within(factor: float) -> Target:
    return Target(f"within {factor:g}×", "speedup", at_least=1 / factor)


def seconds(limit: float) -> Target:
    return Target(f"{limit:g} s", "seconds", at_most=limit)


def gigabytes(limit: float) -> Target:
    return Target(f"{limit:g} GB", "gigabytes", at_most=limit)


@dataclass(frozen=True)
class Row:
    """A line of the table. `needs` lists the paths that it reads inside the data folder."""

    name: str
    title: str
    measure: Callable[[Job], Outcome]
    targets: Sequence[Target]
    needs: Sequence[str] = ()
