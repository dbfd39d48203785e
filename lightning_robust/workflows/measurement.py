"""One call of `verify` or `robust_radii`: its examples, its resume file, and the ranks' shares."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_robust.adapt import adapt
from lightning_robust.core.content import content_fingerprint
from lightning_robust.core.printing import counted
from lightning_robust.core.ranks import Ranks
from lightning_robust.data.streams import open_stream
from lightning_robust.results.joining import joined
from lightning_robust.search.model import RobustModel, Search
from lightning_robust.threat import Threat
from lightning_robust.threat.boxes import (
    attack_for_rows,
    example_shape,
    for_rows,
    require_a_box_each,
    with_boxes,
)
from lightning_robust.threat.columns import join_rows, row_count, stretches, take_rows
from lightning_robust.threat.condition import in_common
from lightning_robust.threat.question import check_wanted, for_batch
from lightning_robust.threat.specification import Specification
from lightning_robust.threat.whole_numbers import (
    fitted_names,
    whole_floats,
    with_fractions_elsewhere,
    with_whole_numbers,
)
from lightning_robust.trainer.batches import Key, on_batch, select_rows
from lightning_robust.workflows.resume import open_journal

Answer = Literal["verdicts", "radii"]


@dataclass(frozen=True)
class _Part:
    """Examples that are measured together, and their batch if a user's `forward` reads it."""

    x: Any
    y: Any
    batch: Any = None

    def __len__(self) -> int:
        return row_count(self.x)

    def rows(self, rows: Tensor) -> "_Part":
        if len(rows) == len(self):
            return self
        batch = select_rows(self.batch, rows, len(self))
        y = self.y[rows] if isinstance(self.y, Specification) else take_rows(self.y, rows)
        return _Part(take_rows(self.x, rows), y, batch)


@dataclass(frozen=True)
class Measurement:
    """The arguments of `verify` that say what is asked.

    If `x` holds the labels, `y` is None, a specification, or a function from labels to one.
    """

    model: Any
    x: Any
    y: Any
    threat: Threat
    input_key: Key
    target_key: Key
    access: dict[str, Any]

    def run(self, answer: Answer, search: Search, resume: str | Path | None, ranks: Ranks) -> Any:
        robust = adapt(self.model, **self.access)
        _check_options_apply(robust, search)
        parts = self._parts(whole_job=ranks.count > 1)
        total = sum(map(len, parts))
        for part in parts:
            require_a_box_each(self.threat, example_shape(part.x), total)
        threat = self._settled(self.threat, parts)
        if threat is not self.threat:
            search = replace(search, attacks={n: copy.copy(a) for n, a in search.attacks.items()})
            for attack in search.attacks.values():
                attack.threat = self._settled(attack.threat, parts)
        data = [vars(part) for part in parts]
        if not self._is_shared(data, ranks):
            resume = f"{resume}.of-rank-{ranks.rank}" if resume and ranks.rank else resume
            ranks = Ranks(across_ranks=False)
        # Without the argument, the proofs take the region's units from the attacks.
        of_attacks = next((attack.normalized for attack in search.attacks.values()), None)
        access = self.access | {"normalized": self.access.get("normalized") or of_attacks}
        question: dict[str, Any] = {
            "model": (self.model, access),
            "data": data,
            "threat": threat,
        }
        if robust.alpha:  # Other settings are another test, and so a second chance to err.
            question["statistical_test"] = (search.attacks, search.tolerance, search.prove)
        with open_journal(resume, ranks, **question, kind_of_result=answer) as journal:
            search = replace(search, journal=journal, progress=search.progress and not ranks.rank)
            results = []
            positions = torch.arange(total)
            for part in parts:
                # What one part leaves unused goes to the later ones.
                deadline = search.deadline.share(len(part) / max(1, len(positions)))
                of_part = replace(search, deadline=deadline, positions=positions[: len(part)])
                results += ranks.run(partial(self._own_share, answer, part, threat, of_part, ranks))
                positions = positions[len(part) :]
        results = [result for result in results if result is not None]
        result = results[0] if len(results) == 1 else joined(results)
        conditions = [part.y.condition for part in parts if isinstance(part.y, Specification)]
        # A part knows only its own examples' boxes and ranges.
        threat = with_boxes(result.threat, self.threat.bounds)
        result = replace(result, threat=threat, condition=in_common(conditions))
        return replace(result, bounds=self.threat.bounds) if answer == "radii" else result

    def _parts(self, whole_job: bool) -> list[_Part]:
        reads_batch = self.access["forward"] is not None
        keys = (self.input_key, self.target_key)
        is_data_set = isinstance(self.x, Dataset | DataLoader)
        is_specification = isinstance(self.y, Specification)
        if not (self.y is None or callable(self.y) or (is_specification and is_data_set)):
            count = row_count(self.x)
            y = self.y.for_examples(count) if is_specification else self.y
            if count != len(y):
                raise ValueError(f"got {counted(count, 'input')} but {counted(len(y), 'label')}.")
            if keys != (0, 1):
                raise ValueError("input_key= and target_key= do not apply where y is given.")
            whole = _Part(self.x, y, (self.x, y) if reads_batch else None)
            return [whole.rows(rows) for rows in stretches(self.x)]
        # The result holds a witness for each input, so the inputs may be held too.
        stream = open_stream(self.x, keys, None, whole_job, name="x", as_sample=False)
        chunks = list(stream.chunks())
        wanted = check_wanted(self.y)

        def part(x: Any, y: Any, places: Any, batch: Any) -> _Part:
            asked = y if wanted is None else for_batch(wanted, y, places, stream.total)
            return _Part(x, asked, batch if reads_batch else None)

        if reads_batch or len({chunk.x.shape[1:] for chunk in chunks}) > 1:
            return [part(each.x, each.y, each.places, each.batch) for each in chunks]
        # As one part, a search can spend its time where it pays most.
        inputs = join_rows([chunk.x for chunk in chunks])
        labels = join_rows([chunk.y for chunk in chunks])
        return [part(inputs, labels, torch.arange(stream.total), None)]

    def _settled(self, threat: Threat, parts: list[_Part]) -> Threat:
        """The one threat of all parts and ranks, which names the whole-number columns."""
        if threat.is_ball:
            return threat
        x = parts[0].x
        whole = set.intersection(*(set(whole_floats(part.x)) for part in parts))
        threat = with_whole_numbers(threat, x, fitted_names(self.model, x), whole)
        return threat if len(parts) == 1 else with_fractions_elsewhere(threat)

    def _is_shared(self, data: Any, ranks: Ranks) -> bool:
        if ranks.count == 1:
            return True
        asked = ranks.gather(content_fingerprint(data, self.threat))
        return len(set(asked)) == 1 and ranks.hold_same_model(self.model)

    def _own_share(
        self, answer: Answer, part: _Part, threat: Threat, search: Search, ranks: Ranks
    ) -> Any:
        """Each rank takes one stretch of the rows. None for a rank that is left without any."""
        rows = torch.arange(len(part)).tensor_split(ranks.count)[ranks.rank]
        if ranks.rank and not len(rows):
            return None
        assert search.positions is not None
        places = search.positions[rows]
        shape = example_shape(part.x)
        attacks = {name: attack_for_rows(a, shape, places) for name, a in search.attacks.items()}
        search = replace(search, positions=places, attacks=attacks)
        threat = for_rows(threat, shape, places)
        own = part.rows(rows)
        return getattr(self._adapted(own), answer)(own.x, own.y, threat, search)

    def _adapted(self, part: _Part) -> RobustModel:
        forward = self.access["forward"]
        if forward is not None and isinstance(self.model, nn.Module):
            device = next(self.model.parameters(), torch.empty(0)).device
            batch = move_data_to_device(part.batch, device)
            forward = on_batch(forward, self.model, batch, len(part), withhold=self.input_key)
        return adapt(self.model, **self.access | {"forward": forward})


def _check_options_apply(model: RobustModel, search: Search) -> None:
    if search.attacks and not model.takes_attacks:
        raise ValueError(f"a {model.subject} has no gradients, so attack= does not apply.")
    if search.method is not None and not model.takes_verifier:
        raise ValueError(
            f"method={search.method!r} names a verifier of networks, and a {model.subject} brings "
            "its own proofs. Leave method= out."
        )
