"""What a kind of threat must answer for `Region`."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.randomness import Randomness


class Geometry(ABC):
    """`Region` says what each method means. The attributes are (N, d), in working precision."""

    center: Tensor

    @property
    def low(self) -> Tensor:
        return self.extent()[0]

    @property
    def high(self) -> Tensor:
        return self.extent()[1]

    @abstractmethod
    def extent(self) -> tuple[Tensor, Tensor]:
        """`low` and `high`, which are kept once they are known."""

    @abstractmethod
    def rows(self, rows: Tensor | slice) -> Self: ...

    @abstractmethod
    def at(self, radii: Tensor) -> Self: ...

    @abstractmethod
    def enclosure(self, precision: torch.dtype) -> Enclosure: ...

    @abstractmethod
    def distances(self, points: Tensor) -> Tensor: ...

    @abstractmethod
    def project(self, points: Tensor) -> Tensor: ...

    @abstractmethod
    def step(self, points: Tensor, gradient: Tensor, length: float | Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, randomness: Randomness, stream: int, n: int) -> Tensor: ...
