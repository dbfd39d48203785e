"""One pass of an `AttackCallback` over the validation or test loaders."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import SequentialSampler

from lightning_robust.callbacks.attacking import Trial
from lightning_robust.callbacks.reports import pictures_of
from lightning_robust.callbacks.tally import MAX_WITNESS_BYTES, SHOWN_WITNESSES, Tally
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import NoProofError
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.printing import counted
from lightning_robust.core.ranks import Ranks
from lightning_robust.networks.pacing import paced
from lightning_robust.networks.verification.verifiers import Verifier
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel, Search
from lightning_robust.threat.boxes import for_rows, has_own_boxes, require_a_box_each, with_boxes
from lightning_robust.threat.question import Wanted, follows_places, for_batch
from lightning_robust.threat.specification import Specification
from lightning_robust.tracking.artifacts import is_mlflow
from lightning_robust.tracking.status import best_effort
from lightning_robust.trainer.lightning_state import evaluation_loaders
from lightning_robust.trainer.shards import real_places

# A loader without a length is always taken to have so many batches left.
_UNKNOWN_BATCHES = 8


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What an evaluation is to find, and in how many seconds."""

    trials: list[Trial]
    wanted: Wanted | None
    verifier: Verifier | None
    time_budget: float | None
    max_examples: int | None
    curve: bool
    progress: bool

    def search(self, trial: Trial, model: RobustModel) -> Search:
        """Only a model that takes a verifier has to be asked for proofs."""
        search = Search(attacks=trial.attacks_on(model), progress=self.progress)
        if not model.takes_verifier:
            return search
        return replace(search, method=self.verifier or "intervals", prove=bool(self.verifier))


class Examples(NamedTuple):
    """A batch. `model_for(trial, rows)` is the module as a model of these rows."""

    x: Tensor
    y: Any
    model_for: Callable[[Trial, Tensor], RobustModel]


def rehearse(plan: Plan, examples: Examples) -> None:
    """Count nothing, but refuse a bad batch or a network that cannot be proved, before any work."""
    x, y, model_for = examples
    if isinstance(plan.wanted, Specification):  # Where this batch stands in its data set is open.
        y = plan.wanted[:1][torch.zeros(len(x), dtype=torch.int64)]
    elif plan.wanted is not None:
        y = for_batch(plan.wanted, y, torch.arange(len(x)), len(x))
    for trial in plan.trials:
        if has_own_boxes(trial.threat, x.shape[1:]):
            trial = trial.under(replace(trial.threat, bounds=None))
        model = model_for(trial, torch.arange(len(x)))
        if not model.takes_verifier:
            continue
        search = replace(plan.search(trial, model), deadline=Deadline(0), progress=False)
        if plan.verifier is None:
            model.verdicts(x, y, trial.threat, search)
            continue
        try:
            model.proofs(x, y, trial.threat, search)
        except NoProofError as error:
            advice = "To attack it only, give AttackCallback verify=False."
            raise type(error)(f"{error}\n{advice}") from None


class Evaluation:
    """Decides which of a rank's examples count and how long they get, and tallies the verdicts."""

    def __init__(self, trainer: Any, plan: Plan) -> None:
        self._plan = plan
        self._ranks = Ranks(trainer.world_size > 1)
        self._draws_pictures = any(map(is_mlflow, trainer.loggers))
        loaders = evaluation_loaders(trainer)
        self._loaders = loaders
        ranks = self._ranks.count
        self._places = [real_places(loader) if ranks > 1 else None for loader in loaders]
        self._quota = math.inf
        if plan.max_examples is not None:  # DDP deals the examples out in turn.
            self._quota = len(range(self._ranks.rank, plan.max_examples, ranks))
        self._lengths = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        self._deadline = Deadline(plan.time_budget)
        self._seen = Counter[int]()
        self._late = 0  # The examples that came after the deadline.
        room = MAX_WITNESS_BYTES / (ranks * len(plan.trials) * len(loaders))
        self._tallies: dict[tuple[int, int], Tally] = defaultdict(partial(Tally, room))
        # What this rank was served by each loader that no DistributedSampler deals out.
        self._contents: dict[int, list[str]] = defaultdict(list)

    def add(self, loader: int, batch: int, examples: Examples) -> None:
        """Measure one batch of a dataloader."""
        size = len(examples.x)
        trials = self._plan.trials
        if self._ranks.count > 1 and self._places[loader] is None:
            self._contents[loader].append(fingerprint(examples.x, examples.y))
        places = self._take(loader, size)
        if len(places) == 0:
            return
        if self._deadline.expired:
            self._late += len(places)
        wanted = self._plan.wanted
        shape = examples.x.shape[1:]
        total = 0
        if follows_places(wanted) or any(has_own_boxes(each.threat, shape) for each in trials):
            total = self._ordered_size(loader)
            for trial in trials:
                require_a_box_each(trial.threat, shape, total)
        y = examples.y[: len(places)]
        if wanted is not None:
            y = for_batch(wanted, y, places, total)
        examples = Examples(examples.x[: len(places)], y, examples.model_for)
        turns = len(trials) * (1 + self._batches_after(loader, batch, size))
        for index, trial in enumerate(trials):
            self._measure(
                examples, places, trial, 1 / (turns - index), self._tallies[loader, index]
            )

    def finish(self) -> dict[tuple[int, int], Tally]:
        """All ranks' tallies, by dataloader and trial. A rank that saw nothing must call it too."""
        shards = self._ranks.gather((dict(self._tallies), dict(self._contents), self._late))
        total: dict[tuple[int, int], Tally] = defaultdict(Tally)
        for rank, (tallies, contents, _) in enumerate(shards):
            for (loader, trial), tally in tallies.items():
                is_repeat = loader in contents and contents[loader] == shards[0][1].get(loader)
                if rank == 0 or not is_repeat:
                    total[loader, trial].merge(tally)
        late = sum(late for _, _, late in shards)
        if late:
            warnings.warn(
                f"time_budget={self._plan.time_budget:g} ran out before "
                f"{counted(late, 'example was', 'examples were')} attacked, so the bracket is "
                "wider than it could be. Allow more time, or measure fewer with max_examples=.",
                stacklevel=2,
            )
        return dict(sorted(total.items()))

    def _measure(
        self, examples: Examples, places: Tensor, trial: Trial, share: float, tally: Tally
    ) -> None:
        x = examples.x
        y = examples.y
        model_on = partial(examples.model_for, trial)
        model = model_on(torch.arange(len(x)))
        whole = trial.under(for_rows(trial.threat, x.shape[1:], places))
        search = replace(self._plan.search(whole, model), positions=places)
        condition = y.condition if isinstance(y, Specification) else None

        def ask(rows: Tensor, search: Search) -> Verdicts:
            if len(rows) == len(x):
                return model.verdicts(x, y, whole.threat, search)
            part = whole.under(for_rows(whole.threat, x.shape[1:], rows))
            search = replace(search, positions=places[rows], attacks=part.attacks_on(model))
            return model_on(rows).verdicts(x[rows], y[rows], part.threat, search)

        curve = self._plan.curve or (model.gives_radii and self._draws_pictures)
        own = self._deadline.share(share)
        radii = None
        verdicts = paced(ask, len(x), search, self._deadline, share / 2 if curve else share)
        # What the model was given holds only this batch's boxes.
        stated = with_boxes(verdicts.threat, trial.threat.bounds)
        verdicts = replace(verdicts, threat=stated, condition=condition)
        if curve:
            radii = model.radii(x, y, whole.threat, replace(search, deadline=own))
            radii = replace(radii, threat=stated, bounds=stated.bounds, condition=condition)
        tally.add(places, verdicts, radii)
        if self._draws_pictures and condition is None and len(tally.pictures) < SHOWN_WITNESSES:
            with best_effort("the attack's pictures"):
                tally.show(pictures_of(x, verdicts, trial, model_on))

    def _ordered_size(self, index: int) -> int:
        """The size of a data set whose examples have values of their own, found by their places."""
        loader = self._loaders[index]
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        in_order = isinstance(sampler, SequentialSampler) and self._ranks.count == 1
        if len(self._loaders) > 1 or not (in_order or self._places[index] is not None):
            raise ValueError(
                "a box or a specification for each example needs one dataloader, which serves its "
                "Dataset in order. Turn shuffle off, or give specification= as a function of the "
                "batch's targets."
            )
        return len(loader.dataset)

    def _take(self, loader: int, size: int) -> Tensor:
        """The places in the data set of the next batch's examples, as far as they count."""
        start = self._seen[loader]
        stop = int(max(start, min(start + size, self._quota)))
        self._seen[loader] += size
        places = self._places[loader]
        if places is not None:
            return places[start:stop]
        return torch.arange(start, stop) * self._ranks.count + self._ranks.rank

    def _batches_after(self, loader: int, index: int, size: int) -> int:
        """About how many batches are still to be measured, if they have this size."""
        total = 0
        for later, length in enumerate(self._lengths[loader:], loader):
            served = length - (index + 1 if later == loader else 0)
            left = max(0, min(served, (self._quota - self._seen[later]) / size))
            total += _UNKNOWN_BATCHES if left == math.inf else math.ceil(left)
        return total
