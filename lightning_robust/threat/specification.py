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
                f"the specification is about {self._weights.shape[-1]} outputs, but the model "
                f"gives {outputs}."
            )
        return Rows(self._weights.expand(len(self), -1, -1), self._offsets, self._groups)


class KeepsLabel(Specification):
    """Each example's label wins. Group j is its lead over class j, so a tie is never proved.

    Only `rows` takes C² numbers an example. Labels in a tensor stay on its device.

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

    def _own(self, values: Tensor) -> Tensor:
        return values.gather(1, self.classes_on(values.device)[:, None])


def as_specification(wanted: Specification | Tensor) -> Specification:
    """Class indices stand for `KeepsLabel`."""
    return wanted if isinstance(wanted, Specification) else KeepsLabel(wanted)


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
