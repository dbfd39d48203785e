"""A network behind the common interface: attacked from above, and proved from below."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.networks.attacks.margin import MarginAttack
from lightning_robust.networks.batch import Inquiry, NetworkBatch
from lightning_robust.networks.calling.outputs import Use
from lightning_robust.networks.calling.target import BatchNet, Net, read_as, undisturbed, used_for
from lightning_robust.networks.radii import find_witnesses, prove_radii
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.joining import in_words
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Adversary, RobustModel, Search
from lightning_robust.threat import Threat, require_network_norm
from lightning_robust.threat.columns import for_tensor_of
from lightning_robust.threat.region import Normalization, plain_normalization


def logits_source(module: Any) -> Any:
    """What to attack: the module, or the `scores` of a vote, whose shares have no gradient."""
    return module.scores if getattr(module, "returns_shares", False) else module


class NetworkModel(RobustModel):
    """Attacks run under the caller's autocast, and proofs never do.

    Wherever labels are taken, a `Specification` is too. A network that cannot be proved is only
    attacked, with a warning, except by `proofs`, which raises.

    Args:
        module: The network. It is called in eval mode, and left as it was.
        forward: What to call in its place, with x alone or as a `BatchNet`.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
        outputs: "logits" or "probabilities", where the network leaves that open.
    """

    subject = "network"
    takes_attacks = True
    takes_verifier = True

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
        self._module = module
        self._outputs = outputs
        self._net = read_as(self._call, outputs)
        self._normalized = plain_normalization(normalized)

    def predict(self, x: Any) -> Tensor:
        with self._batch(x, torch.zeros(len(x), dtype=torch.int64)) as batch:
            return batch.predicted

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        threat = for_tensor_of(x, threat)
        attacks = self._attacks(threat, search)
        with self._batch(x, y) as batch:
            inquiry = self._inquiry(batch, threat, search, attacks, must_prove=False)
            return _decide(inquiry, attacks)

    def proofs(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        threat = for_tensor_of(x, threat)
        # Branching would spend most of its time on examples that an attack settles at once.
        searches = resolve_verifier(search.method).searches
        attacks = self._attacks(threat, search) if searches else {}
        with self._batch(x, y) as batch:
            inquiry = self._inquiry(batch, threat, search, attacks, must_prove=True)
            return _decide(inquiry, attacks)

    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        threat = for_tensor_of(x, threat)
        attacks = self._attacks(threat, search)
        with self._batch(x, y) as batch:
            inquiry = self._inquiry(batch, threat, search, attacks, must_prove=False)
            share = 1 if inquiry.prover is None else 1 / 3
            find_witnesses(inquiry, list(attacks.values()), search.deadline.share(share))
            if inquiry.prover is not None:
                with inquiry.proving():
                    prove_radii(inquiry, inquiry.prover)
                    inquiry.reconcile()
            else:  # A resumed run may hold proofs.
                inquiry.reconcile()
            return inquiry.evidence.radii()

    def _inquiry(
        self,
        batch: NetworkBatch,
        threat: Threat,
        search: Search,
        attacks: dict[str, Adversary],
        must_prove: bool,
    ) -> Inquiry:
        normalized = self._normalization(attacks)
        inquiry = Inquiry(batch, threat, normalized, search, self.subject, must_prove)
        if search.prove:
            with inquiry.proving():  # Before the attack, which then knows how much time it has.
                inquiry.engage(self._prover(search))
        return inquiry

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
            used_for(self._net, Use.VALUES)(x.clone())
        except RuntimeError:
            call: Net = self._call
            self._net = read_as(lambda points: call(points.to(dtype)), self._outputs)


def _decide(inquiry: Inquiry, attacks: dict[str, Adversary]) -> Verdicts:
    """Attack and prove the examples that are open."""
    evidence = inquiry.evidence
    deadline = inquiry.search.deadline
    rows = evidence.undecided()
    refuted_by = {name: evidence.refuted.copy() for name in attacks}
    waiting = dict.fromkeys(attacks, rows)

    def attack(share: float) -> None:
        part = deadline.share(share)
        for name, adversary in attacks.items():
            reached, broken = inquiry.attack(adversary, waiting[name], part)
            refuted_by[name][broken] = True
            waiting[name] = waiting[name][reached:]

    # Misclassified examples are bounded and compared too, once.
    rows = np.concatenate([rows, np.flatnonzero(~evidence.correct & np.isnan(evidence.margins))])
    method = "none"
    attack(1 if inquiry.prover is None else 1 / 2)
    if inquiry.prover is not None and any(map(len, waiting.values())):
        # The time is too short to attack every example, so neither end may take all of it.
        with inquiry.proving():
            method = inquiry.prove(inquiry.prover.quick(), rows, deadline.share(1 / 2))
        rows = rows[~evidence.proved[rows]]
        waiting = {name: rest[~evidence.proved[rest]] for name, rest in waiting.items()}
        attack(1)
    if inquiry.prover is not None:
        with inquiry.proving():
            last = inquiry.prove(inquiry.prover, rows, deadline)
            method = method if last == "none" else last
            inquiry.reconcile()
    if method == "none" or evidence.obstacle is not None:  # Earlier calls may have made proofs.
        method = in_words(evidence.methods)
    named = {name: torch.from_numpy(mask & evidence.refuted) for name, mask in refuted_by.items()}
    return evidence.verdicts(
        witness=inquiry.witnesses(),
        labels=inquiry.batch.labels,
        subject=inquiry.title,
        method=method,
        refuted_by=named if inquiry.search.attacks else {},
    )


def _as_inputs(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    try:
        return torch.tensor(x.to_numpy() if hasattr(x, "to_numpy") else x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"a network's inputs must be a tensor or an array of numbers, not {type(x).__name__}."
        ) from error
