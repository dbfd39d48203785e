"""What must hold of a model's outputs on the whole region around each example."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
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

    Attributes:
        closed: Whether a margin of exactly 0 is safe.
    """

    closed = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, rows: Any) -> Self:
        """The condition for some examples, by a slice or by indices, which may repeat."""

    @abstractmethod
    def rows(self, outputs: int) -> Rows:
        """The condition on so many outputs, on the CPU. Ask for a few examples at a time."""

    @abstractmethod
    def holds(self, answers: np.ndarray) -> np.ndarray:
        """(N,), bool: where the model's own answers, as `predict` gives them, meet it."""

    def margins(self, outputs: Tensor) -> Tensor:
        """(N, G): each group's best row at these outputs (N, C). Gradients pass through."""
        rows = self.rows(outputs.shape[1])
        values = (rows.weights.to(outputs) @ outputs[:, :, None])[:, :, 0]
        return rows.best_of_groups(values + rows.offsets.to(outputs))

    def is_safe(self, margins: Tensor) -> Tensor:
        """(N,), bool, from margins (N, G) or from lower bounds on them. NaN is not safe."""
        return (margins >= 0 if self.closed else margins > 0).all(-1)


class KeepsLabel(Specification):
    """Each example's label wins. Group j is its lead over class j, so a tie is not safe.

    Args:
        labels: (N,). The labels, as the model answers them.
        classes: (N,). Each label's place among the outputs, if the labels are not those places.
    """

    def __init__(self, labels: Any, classes: Any = None) -> None:
        self.labels = labels.numpy(force=True) if torch.is_tensor(labels) else np.asarray(labels)
        self.classes = self.labels if classes is None else np.asarray(classes)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> Self:
        rows = rows.numpy(force=True) if torch.is_tensor(rows) else rows
        return type(self)(self.labels[rows], self.classes[rows])

    def rows(self, outputs: int) -> Rows:
        identity = torch.eye(outputs, dtype=torch.float64)
        own = identity[torch.as_tensor(self.classes, dtype=torch.int64)]
        offsets = torch.zeros_like(own).masked_fill(own == 1, math.inf)
        return Rows(own[:, None] - identity, offsets, torch.arange(outputs))

    def holds(self, answers: np.ndarray) -> np.ndarray:
        return answers == self.labels

    def margins(self, outputs: Tensor) -> Tensor:
        # Without the rows, which would take C² numbers an example.
        own = torch.as_tensor(self.classes, dtype=torch.int64, device=outputs.device)[:, None]
        return (outputs.gather(1, own) - outputs).scatter(1, own, math.inf)
