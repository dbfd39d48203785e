"""A network behind the common interface: attacked from above, and proved from below."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.networks.attacks.margin import MarginAttack
from lightning_robust.networks.batch import NetworkBatch, Witnesses
from lightning_robust.networks.calling.target import BatchNet, Net, read_as, undisturbed
from lightning_robust.networks.radii import bracket_radii
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.networks.verification.task import Task
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Adversary, RobustModel, Search
from lightning_robust.threat import Threat, require_network_norm
from lightning_robust.threat.region import Normalization, plain_normalization


def logits_source(module: Any) -> Any:
    """What to attack: the module, or the `scores` of a vote, whose shares have no gradient."""
    return module.scores if getattr(module, "returns_shares", False) else module


class NetworkModel(RobustModel):
    """Attacks run under the caller's autocast, and proofs never do.

    Args:
        module: The network. It is called in eval mode, and left as it was.
        forward: What to call in its place, with x alone or as a `BatchNet`.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
        outputs: "logits" or "probabilities", where the network leaves that open.
    """

    subject, takes_attacks, takes_verifier = "network", True, True

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any] | None = None,
        normalized: Normalization | None = None,
        outputs: str | None = None,
    ) -> None:
        self._call = forward or logits_source(module)
        if getattr(module, "returns_shares", False):  # Its scores are logits, whatever their look.
            outputs = outputs or "logits"
        self._module, self._outputs = module, outputs
        self._net = read_as(self._call, outputs)
        self._normalized = plain_normalization(normalized)

    def predict(self, x: Any) -> Tensor:
        with self._batch(x, torch.zeros(len(x), dtype=torch.int64)) as batch:
            return batch.predicted

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        threat = _by_position(threat, x)
        return self._verdicts(x, y, threat, search, self._attacks(threat, search))

    def proofs(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        threat = _by_position(threat, x)
        # Branching would spend most of its time on examples that an attack settles at once.
        slow = self._prover(search).verifier.searches
        return self._verdicts(x, y, threat, search, self._attacks(threat, search) if slow else {})

    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        threat = _by_position(threat, x)
        deadline, attacks = search.deadline, self._attacks(threat, search)
        with self._batch(x, y) as batch:
            found = Witnesses(batch, threat, self._normalization(attacks))
            prover = self._prover(search) if search.prove else None
            return bracket_radii(found, list(attacks.values()), prover, search, deadline)

    def _verdicts(
        self, x: Any, y: Any, threat: Threat, search: Search, attacks: dict[str, Adversary]
    ) -> Verdicts:
        deadline = search.deadline
        with self._batch(x, y) as batch:
            prover = self._prover(search) if search.prove else None
            found = Witnesses(batch, threat, self._normalization(attacks))
            if prover is not None and attacks:  # Refuse a network before it is attacked at length.
                prover.check(Task.over(found.region, batch.y))
            refuted_by = {
                name: found.attack(attack, deadline, search.progress)
                for name, attack in attacks.items()
            }
            proved = torch.zeros_like(batch.correct)
            if prover is not None:
                options = {"deadline": deadline, "progress": search.progress}
                task = Task.over(
                    found.region, batch.y, settled=found.refuted, refutes=found.offer, **options
                )
                proved = prover.solve(task).proved
                doubted = found.reconcile(prover, task, proved & found.refuted)
                proved &= ~doubted
                refuted_by = {name: mask & ~doubted for name, mask in refuted_by.items()}
        return Verdicts(
            proved=proved,
            refuted=found.refuted,
            witness=found.points.cpu(),
            correct=batch.correct,
            labels=batch.y.numpy(force=True),
            threat=threat,
            subject=self.subject,
            method="none" if prover is None else prover.name,
            refuted_by=refuted_by if search.attacks else {},
        )

    def _attacks(self, threat: Threat, search: Search) -> dict[str, Adversary]:
        require_network_norm(threat)
        for attack in search.attacks.values():
            if attack.threat != threat:
                raise ValueError(f"the attack is for {attack.threat}, but the threat is {threat}.")
        return dict(search.attacks) or {"": MarginAttack(threat, normalized=self._normalized)}

    def _normalization(self, attacks: dict[str, Adversary]) -> Normalization | None:
        """The one that the attacks and the proofs share, so that they cover the same region."""
        given = [attack.normalized for attack in attacks.values()]
        given += [self._normalized] if self._normalized or not given else []
        if any(other != given[0] for other in given):
            raise ValueError(
                "the attacks and the proofs have different normalized=, so they would not be "
                "about the same region. Give each the same."
            )
        return given[0]

    def _prover(self, search: Search) -> Prover:
        if isinstance(self._net, BatchNet):
            return Prover(self._net.forward, search.method, takes_rows=True)
        return Prover(self._net, search.method)

    @contextmanager
    def _batch(self, x: Any, y: Any) -> Iterator[NetworkBatch]:
        weights = [w for w in self._module.parameters() if w.is_floating_point()]
        x = _as_inputs(x)
        x = x.to(weights[0].device) if weights else x
        with undisturbed(self._module, x.device):
            x = x.detach().clone()
            if weights and x.is_floating_point() and x.dtype != weights[0].dtype:
                self._cast_if_needed(x[:2], weights[0].dtype)
            yield NetworkBatch(self._net, x, y)

    def _cast_if_needed(self, x: Tensor, dtype: torch.dtype) -> None:
        """The cast goes inside the network, so that the region stays around the very inputs."""
        if isinstance(self._net, BatchNet):
            return
        try:
            self._net(x.clone())
        except RuntimeError:
            call: Net = self._call
            self._net = read_as(lambda points: call(points.to(dtype)), self._outputs)


def _by_position(threat: Threat, x: Any) -> Threat:
    """A network sees a DataFrame as a tensor, whose columns have no names."""
    return threat.for_columns(x.columns) if hasattr(x, "columns") else threat


def _as_inputs(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    try:
        return torch.tensor(x.to_numpy() if hasattr(x, "to_numpy") else x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"a network's inputs must be a tensor or an array of numbers, not {type(x).__name__}."
        ) from error
