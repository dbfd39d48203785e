"""A training set, cut at random into S′ and S."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_robust.core.checks import check_count
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.seeds import stream
from lightning_robust.data import independence, tensors
from lightning_robust.data.groups import group_codes, one_row_each
from lightning_robust.data.seen import History, TrainingSet, check_history, checksum

BoundSize = int | Literal["all"] | None
_DEFAULT_BOUND_SIZE = 5000


@dataclass(frozen=True, eq=False, kw_only=True)
class Split:
    """The examples, and the rows of each part: "prior" is S′ and "bound" is S.

    Attributes:
        ids: A hash of each row.
        discrete: Whether independent rows could be equal by chance.
        grouped: Whether S holds one row from each of its groups.
        allow_duplicates: Whether the user vouches for equal rows.
    """

    x: Tensor
    y: Tensor
    rows: dict[str, Tensor]
    ids: Tensor
    discrete: bool
    grouped: bool
    allow_duplicates: bool

    @classmethod
    def of(
        cls, dataset: Dataset, bound_size: BoundSize, seed: int, groups: Any, allow_duplicates: bool
    ) -> Self:
        total = tensors.length(dataset, "train_set")
        grouped = groups is not None
        # Without groups, each row is one.
        representatives = one_row_each(groups, total, seed) if grouped else torch.arange(total)
        m = _size_of_s(bound_size, len(representatives), "groups" if grouped else "examples")
        x, y = independence.read_fixed(dataset, "train_set")
        survey = independence.Survey("train_set").add(x)
        order = torch.randperm(len(representatives), generator=stream("split", seed))
        rows = {"bound": representatives[order[:m]], "prior": order[m:]}
        if grouped:
            rows["prior"] = torch.isin(group_codes(groups, total), order[m:]).nonzero()[:, 0]
            across = independence.Survey("train_set, across groups,").add(x[representatives])
            across.check(allow_duplicates=allow_duplicates)
        else:
            independence.check_no_repeats(dataset, "train_set")
            survey.check(allow_duplicates=allow_duplicates)
        about = {"grouped": grouped, "allow_duplicates": allow_duplicates}
        return cls(x=x, y=y, rows=rows, ids=survey.ids, discrete=survey.discrete, **about)

    def bound_tensors(self) -> tuple[Tensor, Tensor]:
        return self.x[self.rows["bound"]], self.y[self.rows["bound"]]

    def fingerprint(self) -> str:
        """Of the split as it is now, so that a change made in place shows."""
        prior_rows = [self.rows["prior"]] if self.grouped else []
        return fingerprint(self.x, self.y, self.rows["bound"], *prior_rows)

    def history(self, part: str) -> History:
        """The record of a network that trains on this part. S stands for its whole groups."""
        in_prior = torch.zeros(len(self.y), dtype=torch.bool).index_fill(0, self.rows["prior"], 1)
        trained = self.ids[in_prior if part == "prior" else ~in_prior]
        spared = checksum(self.ids[self.rows["bound"]]) if part == "prior" else None
        return History(
            (TrainingSet(TrainingSet.encode(trained), self.discrete, checksum(self.ids), spared),)
        )

    def check_unseen(self, history: History) -> int:
        """Refuse a network that was trained on S. Returns the factor that it adds to T."""
        ids = self.ids[self.rows["bound"]]
        return check_history(history, ids, self.allow_duplicates, checksum(self.ids))


def _size_of_s(bound_size: BoundSize, available: int, unit: str) -> int:
    if bound_size == "all":
        return available
    if bound_size is None:
        bound_size = min(_DEFAULT_BOUND_SIZE, max(1, available // 2))
    if check_count("bound_size", bound_size) >= available:
        raise ValueError(
            f"bound_size is {bound_size}, but train_set has {available} {unit}, so S′ would be "
            "empty. Lower it or, for a data-free prior, pass bound_size='all'."
        )
    return int(bound_size)
