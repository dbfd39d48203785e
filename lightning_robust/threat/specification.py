"""What must hold of a model's outputs on the whole region around each example."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.printing import counted
from lightning_robust.threat.condition import Condition


@dataclass(frozen=True)
class Rows:
    """Linear functions of C outputs, R for each of n examples, in G groups.

    A group is safe if one of its rows is positive, and an example if all of its groups are.

    Attributes:
        weights: (n, R, C), float64.
        offsets: (n, R), float64. Infinite for a row that holds whatever the outputs are.
        groups: (R,), int64. Each row's group, from 0 to G − 1.
    """

    weights: Tensor
    offsets: Tensor
    groups: Tensor

    def best_of_groups(self, values: Tensor) -> Tensor:
        """(n, G), from a value or a lower bound (n, R) for each row."""
        groups = self.groups.to(values.device).expand_as(values)
        best = values.new_full((len(values), int(self.groups.max()) + 1), -math.inf)
        return best.scatter_reduce(1, groups, values, "amax")


class Specification(ABC):
    """A condition on the outputs, for each of N examples.

    A subclass gives `rows`, and the rest follows from them. It overrides the rest only to avoid
    building them. Gradients pass through all that returns a tensor of numbers.

    Attributes:
        closed: Whether a margin of exactly 0 is safe.
        classifies: Whether it only compares class scores with each other. A network's outputs are
            then read as logits, and otherwise as they are.
    """

    closed = False
    classifies = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, rows: Any) -> Self:
        """The condition for some examples, by a slice or by indices, which may repeat."""

    @abstractmethod
    def rows(self, outputs: int) -> Rows:
        """The condition on so many outputs, on the CPU. Ask for a few examples at a time."""

    @property
    def condition(self) -> Condition | None:
        """How results word it. None is the usual question, whether the label is kept."""
        return Condition("specification")

    @property
    def is_shared(self) -> bool:
        """Whether it was given once for all examples, and so fits any number of them."""
        return False

    def for_examples(self, count: int) -> Self:
        """The condition for so many examples. Every model calls this on what a user gave."""
        if self.is_shared:
            return self[np.zeros(count, np.int64)]
        if len(self) != count:
            raise ValueError(f"there are {count} inputs, but the specification is for {len(self)}.")
        return self

    def row_count(self, outputs: int) -> int:
        return len(self[:1].rows(outputs).groups)

    def products(self, outputs: Tensor) -> Tensor:
        """(N, R): each row's weights times these outputs (N, C), without its offset."""
        weights = self.rows(outputs.shape[1]).weights.to(outputs)
        return (weights @ outputs[:, :, None])[:, :, 0]

    def magnitudes(self, sizes: Tensor) -> Tensor:
        """(N, R): the most that each row moves, if the outputs move by at most `sizes` (N, C)."""
        weights = self.rows(sizes.shape[1]).weights.to(sizes)
        return (weights.abs() @ sizes[:, :, None])[:, :, 0]

    def composed(self, matrix: Tensor) -> Tensor:
        """(N, R, H): the rows as weights on h, where the outputs are `matrix` (C, H) times h."""
        return self.rows(len(matrix)).weights.to(matrix) @ matrix

    def margins_from(self, products: Tensor, outputs: int) -> Tensor:
        """(N, G), from `products` (N, R) or from lower bounds on them."""
        rows = self.rows(outputs)
        offsets = rows.offsets.to(products)
        return rows.best_of_groups(torch.where(offsets == math.inf, offsets, products + offsets))

    def margins(self, outputs: Tensor) -> Tensor:
        """(N, G): each group's best row at these outputs (N, C)."""
        return self.margins_from(self.products(outputs), outputs.shape[1])

    def is_safe(self, margins: Tensor) -> Tensor:
        """(N,), bool, from margins (N, G) or from lower bounds on them. NaN is not safe."""
        return (margins >= 0 if self.closed else margins > 0).all(-1)

    def is_met(self, outputs: Tensor) -> Tensor:
        """(N,), bool: where a model that gives these outputs (N, C) meets it. NaN never does."""
        # In float64, so that the offsets are not rounded to the outputs' precision.
        exact = outputs.detach().cpu().double()
        met = self.is_safe(self.margins(exact)) & ~exact.isnan().any(1)
        return met.to(outputs.device)

    def holds(self, answers: np.ndarray) -> np.ndarray:
        """(N,), bool: where the model's own answers, as `predict` gives them, meet it."""
        return self.is_met(torch.tensor(answers).reshape(len(answers), -1)).numpy()


class LinearSpecification(Specification):
    """Any groups of linear rows. `Rows` says what the first three arguments mean.

    Args:
        weights: (N, R, C), or (R, C) for all examples alike.
        offsets: (N, R).
        groups: (R,). By default each row is a group, so all of them must hold.
        closed: Whether a row holds where it is exactly 0.
    """

    def __init__(
        self, weights: Any, offsets: Any, groups: Any = None, closed: bool = False
    ) -> None:
        weights = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
        offsets = torch.as_tensor(offsets, dtype=torch.float64, device="cpu")
        if offsets.ndim != 2 or weights.shape[:-1] not in (offsets.shape, offsets.shape[1:]):
            raise ValueError(
                "offsets must have shape (examples, rows), and weights (rows, outputs) or "
                f"(examples, rows, outputs), but they have {tuple(offsets.shape)} and "
                f"{tuple(weights.shape)}."
            )
        if not weights.isfinite().all() or offsets.isnan().any():
            raise ValueError("the weights must be finite, and no offset may be NaN.")
        count = offsets.shape[1]
        groups = torch.arange(count) if groups is None else torch.as_tensor(groups).long().cpu()
        used = groups.unique()
        if not count or groups.shape != (count,) or not torch.equal(used, torch.arange(len(used))):
            raise ValueError(f"groups must give each of the {count} rows a group, from 0 upwards.")
        self._weights = weights
        self._offsets = offsets
        self._groups = groups
        self.closed = closed

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, rows: Any) -> Self:
        rows = rows.cpu() if torch.is_tensor(rows) else rows
        part = copy.copy(self)
        part._offsets = self._offsets[rows]
        if self._weights.ndim == 3:
            part._weights = self._weights[rows]
        return part

    def rows(self, outputs: int) -> Rows:
        if outputs != self._weights.shape[-1]:
            raise ValueError(
                f"the specification is about {counted(self._weights.shape[-1], 'output')}, but "
                f"the model gives {outputs}."
            )
        return Rows(self._weights.expand(len(self), -1, -1), self._offsets, self._groups)


class OutputRange(Specification):
    """For regression: every output stays between `low` and `high`, ends included.

    Pass it in the labels' place. It is about the outputs as the model returns them.

    Args:
        low: One number for all, or a value for each example (N,), for each output (1, C), or for
            both (N, C). It may be minus infinity.
        high: The same. It may be infinity.

    Attributes:
        low, high: (N, C) or (N, 1), float64.

    >>> y = np.array([10.0, 20.0])
    >>> OutputRange(y - 5, y + 5).holds(np.array([15.0, 26.0]))
    array([ True, False])
    """

    closed = True

    def __init__(self, low: Any = -math.inf, high: Any = math.inf) -> None:
        ends = [_as_end(low, "low"), _as_end(high, "high")]
        try:
            self.low, self.high = torch.broadcast_tensors(*ends)
        except RuntimeError:
            raise ValueError(
                f"low has shape {tuple(ends[0].shape)} and high {tuple(ends[1].shape)}, which do "
                "not fit each other."
            ) from None
        is_empty = ~(self.low <= self.high) | (self.low == math.inf) | (self.high == -math.inf)
        if is_empty.any():
            row, output = is_empty.nonzero()[0].tolist()
            raise ValueError(
                f"the range of example {row} is [{self.low[row, output]:g}, "
                f"{self.high[row, output]:g}], which holds no number. Give low ≤ high, and no NaN."
            )

    @property
    def condition(self) -> Condition:
        if (
            len(self)
            and (self.low == self.low[0, 0]).all()
            and (self.high == self.high[0, 0]).all()
        ):
            return Condition("in_range", f"[{self.low[0, 0]:g}, {self.high[0, 0]:g}]")
        widths = self.high - self.low
        if len(self) and widths.max() < math.inf:
            narrowest = f"{widths.min():.4g}"
            widest = f"{widths.max():.4g}"
            span = widest if narrowest == widest else f"{narrowest} to {widest}"
            return Condition("in_range", f"its range ({span} wide)")
        return Condition("in_range")

    @property
    def is_shared(self) -> bool:
        return len(self) == 1

    def for_examples(self, count: int) -> Self:
        if not self.is_shared and len(self) != count:
            raise ValueError(
                f"there are {count} inputs, but the OutputRange is for {len(self)}. For one range "
                "for each output, give its ends the shape (1, outputs)."
            )
        return super().for_examples(count)

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, rows: Any) -> Self:
        part = copy.copy(self)
        rows = rows.cpu() if torch.is_tensor(rows) else rows
        part.low = self.low[rows]
        part.high = self.high[rows]
        return part

    def __repr__(self) -> str:
        return f"OutputRange({self.condition})"

    def rows(self, outputs: int) -> Rows:
        """Output j minus its lower end is row j, and the upper end minus it is row C + j."""
        identity = torch.eye(outputs, dtype=torch.float64)
        weights = torch.cat([identity, -identity]).expand(len(self), -1, -1)
        return Rows(weights, self._offsets(outputs), torch.arange(2 * outputs))

    def row_count(self, outputs: int) -> int:
        return self[:1]._offsets(outputs).shape[1]

    def products(self, outputs: Tensor) -> Tensor:
        return torch.cat([outputs, -outputs], 1)

    def magnitudes(self, sizes: Tensor) -> Tensor:
        return torch.cat([sizes, sizes], 1)

    def composed(self, matrix: Tensor) -> Tensor:
        return torch.cat([matrix, -matrix]).expand(len(self), -1, -1)

    def margins_from(self, products: Tensor, outputs: int) -> Tensor:
        offsets = self._offsets(outputs).to(products)
        return torch.where(offsets == math.inf, offsets, products + offsets)

    def _offsets(self, outputs: int) -> Tensor:
        if self.low.shape[1] not in (1, outputs):
            raise ValueError(
                f"the OutputRange is about {counted(self.low.shape[1], 'output')}, but the model "
                f"gives {outputs}."
            )
        return torch.cat([-self.low.expand(-1, outputs), self.high.expand(-1, outputs)], 1)


class AboutClasses(Specification):
    """A condition on the answer of a classifier, which names one class for each example.

    Labels in a tensor stay on its device.

    Args:
        labels: (N,). The labels, as the model answers them.
        classes: (N,). Each label's place among the outputs, if the labels are not those places.
    """

    classifies = True

    def __init__(self, labels: Any, classes: Any = None) -> None:
        self._labels = _indexable(labels)
        self._classes = self._labels if classes is None else _indexable(classes)

    @cached_property
    def labels(self) -> np.ndarray:
        return _as_array(self._labels)

    @cached_property
    def classes(self) -> np.ndarray:
        return _as_array(self._classes)

    def classes_on(self, device: torch.device | str) -> Tensor:
        """(N,), int64: `classes` as a tensor."""
        if torch.is_tensor(self._classes):
            return self._classes.to(device, torch.int64)
        return torch.tensor(self._classes, dtype=torch.int64, device=device)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, rows: Any) -> Self:
        if self._classes is self._labels:
            return type(self)(_take(self._labels, rows))
        return type(self)(_take(self._labels, rows), _take(self._classes, rows))

    def _own(self, values: Tensor) -> Tensor:
        return values.gather(1, self.classes_on(values.device)[:, None])


class KeepsLabel(AboutClasses):
    """Each example's label wins. Group j is its lead over class j, so a tie is never proved.

    Only `rows` takes C² numbers an example.
    """

    @property
    def condition(self) -> None:
        return None

    def rows(self, outputs: int) -> Rows:
        identity = torch.eye(outputs, dtype=torch.float64)
        own = identity[self.classes_on("cpu")]
        offsets = torch.zeros_like(own).masked_fill(own == 1, math.inf)
        return Rows(own[:, None] - identity, offsets, torch.arange(outputs))

    def row_count(self, outputs: int) -> int:
        return outputs

    def products(self, outputs: Tensor) -> Tensor:
        return self._own(outputs) - outputs

    def magnitudes(self, sizes: Tensor) -> Tensor:
        return self._own(sizes) + sizes

    def composed(self, matrix: Tensor) -> Tensor:
        return matrix[self.classes_on(matrix.device)][:, None] - matrix

    def margins_from(self, products: Tensor, outputs: int) -> Tensor:
        every_class = torch.arange(outputs, device=products.device)
        is_own = self.classes_on(products.device)[:, None] == every_class
        return products.masked_fill(is_own, math.inf)

    def is_met(self, outputs: Tensor) -> Tensor:
        # A model answers with its arg-max, which breaks ties and ranks NaN highest.
        return (outputs.argmax(1) == self.classes_on(outputs.device)) & ~outputs.isnan().any(1)

    def holds(self, answers: np.ndarray) -> np.ndarray:
        return answers == self.labels


class NeverClass(AboutClasses):
    """For a targeted attack: the model's answer is never this class. Any other is fine.

    Pass it in the labels' place. An example that the model already puts in the class is refuted.

    Args:
        labels: The class, as the model answers it: an index, or an estimator's own label. Or one
            for each example.
        classes: Leave it out. `among` sets it.

    >>> NeverClass("fraud").for_examples(2).holds(np.array(["fine", "fraud"]))
    array([ True, False])
    """

    def __init__(self, labels: Any, classes: Any = None) -> None:
        given = _indexable(labels)
        if given.ndim > 1:
            raise ValueError(
                "NeverClass takes one class, or one for each example, but got shape "
                f"{tuple(given.shape)}."
            )
        self._is_shared = given.ndim == 0
        self._name = str(given.item()) if self._is_shared else ""
        super().__init__(given.reshape(-1), classes)

    @property
    def condition(self) -> Condition:
        return Condition("never_class", self._name)

    @property
    def is_shared(self) -> bool:
        return self._is_shared

    def __getitem__(self, rows: Any) -> Self:
        part = super().__getitem__(rows)
        part._name = self._name
        return part

    def __repr__(self) -> str:
        return f"NeverClass({self._name or f'{len(self)} classes'})"

    def among(self, known: Any) -> Self:
        """The same, with each class's place among a model's own. An unknown class is refused.

        Args:
            known: The model's labels, in the order of its scores. A number C stands for 0…C−1.
        """
        own = list(range(known)) if isinstance(known, int) else np.asarray(known).tolist()
        places = {label: place for place, label in enumerate(own)}
        wanted = self.labels.tolist()
        # A slip of the pen would otherwise be proved on every example.
        unknown = [label for label in wanted if label not in places]
        if unknown:
            shown = f"0…{known - 1}" if isinstance(known, int) else own[:20]
            raise ValueError(
                f"NeverClass names the class {unknown[0]!r}, but the model's classes are {shown}."
            )
        placed = type(self)(self.labels, np.array([places[label] for label in wanted], np.int64))
        placed._name = self._name
        return placed

    def rows(self, outputs: int) -> Rows:
        """One group, with the lead of each other class. So a tie at the top is never proved."""
        weights = self.composed(torch.eye(outputs, dtype=torch.float64))
        offsets = torch.zeros(len(self), outputs - 1, dtype=torch.float64)
        return Rows(weights, offsets, torch.zeros(outputs - 1, dtype=torch.int64))

    def row_count(self, outputs: int) -> int:
        return outputs - 1

    def products(self, outputs: Tensor) -> Tensor:
        others = self._others(outputs.shape[1], outputs.device)
        return outputs.gather(1, others) - self._own(outputs)

    def magnitudes(self, sizes: Tensor) -> Tensor:
        return sizes.gather(1, self._others(sizes.shape[1], sizes.device)) + self._own(sizes)

    def composed(self, matrix: Tensor) -> Tensor:
        others = self._others(len(matrix), matrix.device)
        return matrix[others] - matrix[self.classes_on(matrix.device)][:, None]

    def margins_from(self, products: Tensor, outputs: int) -> Tensor:
        return products.amax(1, keepdim=True)

    def is_met(self, outputs: Tensor) -> Tensor:
        return (outputs.argmax(1) != self.classes_on(outputs.device)) & ~outputs.isnan().any(1)

    def holds(self, answers: np.ndarray) -> np.ndarray:
        return answers != self.labels

    def _others(self, outputs: int, device: torch.device) -> Tensor:
        """(N, C − 1): every class but each example's own."""
        places = torch.arange(outputs - 1, device=device)
        return places + (places >= self.classes_on(device)[:, None])


def require_classes(wanted: Specification, who: str) -> AboutClasses:
    """Refuse another specification on behalf of a model that only answers with a class."""
    if not isinstance(wanted, AboutClasses):
        raise ValueError(
            f"a {who} answers with a class, so {type(wanted).__name__} does not apply. Pass "
            "labels, or NeverClass."
        )
    return wanted


def about_classes(wanted: Specification, count: int, classes: int, who: str) -> AboutClasses:
    """The specification for so many examples, of such a model with so many class indices."""
    sized = require_classes(wanted, who).for_examples(count)
    return sized.among(classes) if isinstance(sized, NeverClass) else sized


def as_specification(wanted: Specification | Tensor) -> Specification:
    """Class indices stand for `KeepsLabel`."""
    return wanted if isinstance(wanted, Specification) else KeepsLabel(wanted)


def _as_end(values: Any, name: str) -> Tensor:
    """(N, C), float64, where either may be 1."""
    try:
        numbers = values.detach().cpu().double() if torch.is_tensor(values) else values
        end = torch.from_numpy(np.asarray(numbers, dtype=np.float64).copy())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}.") from None
    if end.ndim > 2:
        raise ValueError(
            f"{name} must be a number, or have shape (examples,) or (examples, outputs), but has "
            f"shape {tuple(end.shape)}."
        )
    return end if end.ndim == 2 else end.reshape(-1, 1)


def _indexable(values: Any) -> Tensor | np.ndarray:
    return values if torch.is_tensor(values) else np.asarray(values)


def _as_array(values: Tensor | np.ndarray) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def _take(values: Tensor | np.ndarray, rows: Any) -> Tensor | np.ndarray:
    if not isinstance(rows, Tensor):
        return values[rows]
    if isinstance(values, Tensor):
        return values[rows.to(values.device)]
    return values[rows.numpy(force=True)]
