"""What every kind of model answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.journal import Journal
from lightning_robust.threat import Threat


class Adversary(Protocol):
    """What a search needs of an attack."""

    threat: Threat
    normalized: Any

    def __call__(
        self,
        net: Any,
        x: Tensor,
        y: Any,
        *,
        ids: Tensor | None = None,
        outputs: str | None = None,
        deadline: Deadline | None = None,
    ) -> Tensor: ...

    def with_radius(self, radius: float) -> "Adversary": ...


@dataclass(frozen=True, kw_only=True)
class Search:
    """How one call looks for proofs and witnesses.

    Attributes:
        method: A network's verifier, by name or as an instance. None is the model's default.
        prove: Whether proofs are wanted. A model whose search proves anyway may ignore it.
        attacks: Named attacks, for a model that has gradients. Without any it picks its own.
        deadline: It bounds the whole call. Without a time the effort is fixed, so results repeat.
        journal: Where `Evidence` resumes from, and is saved as it grows.
        tolerance: The width at which the bracket on a radius counts as closed.
        positions: (N,), int64: each example's place in its data set. None is 0…N−1.
        progress: Whether long work shows a progress bar.
    """

    method: Any = None
    prove: bool = True
    attacks: Mapping[str, Adversary] = field(default_factory=dict)
    deadline: Deadline = field(default_factory=Deadline)
    journal: Journal | None = None
    tolerance: float | None = None
    positions: Tensor | None = None
    progress: bool = False


@dataclass(frozen=True)
class TrainingRows:
    """Rows that a model keeps from its fit. `transform` takes inputs to their space, if need be."""

    rows: Any
    transform: Callable[[Any], Any] | None = None


class RobustModel(ABC):
    """A classifier that can say where it is right on a whole region. Results are on the CPU.

    Attributes:
        subject: The kind of model, as results word it.
        alpha: The probability, for each example, that a verdict is wrong.
        takes_attacks: Whether it uses `Search.attacks`.
        takes_verifier: Whether it uses `Search.method`.
        gives_radii: Whether its radii cost no more than its verdicts.
    """

    subject: str
    alpha: float = 0.0
    takes_attacks: bool = False
    takes_verifier: bool = False
    gives_radii: bool = False

    @abstractmethod
    def predict(self, x: Any) -> Any:
        """The model's own labels for x."""

    @abstractmethod
    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        """Prove or refute each example at the threat's radius."""

    @abstractmethod
    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        """Bracket each example's robust radius, searching up to the threat's."""

    def proofs(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        """Verdicts of which only `proved` matters, so that a model may save its attack."""
        return self.verdicts(x, y, threat, search)

    def training_rows(self) -> list[TrainingRows]:
        """The inputs that it was fitted on, as far as it keeps them. They cannot certify it."""
        return []


@runtime_checkable
class KnowsItsKind(Protocol):
    """One of our modules, which live above the adapters and so hand over their own."""

    def as_robust_model(self) -> RobustModel: ...
