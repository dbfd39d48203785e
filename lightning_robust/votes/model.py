"""A drawn vote behind the common interface, alone or inside a user's module."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.networks.batch import NetworkBatch
from lightning_robust.networks.calling.target import BatchNet, Net
from lightning_robust.networks.graph.tracing import refusal
from lightning_robust.networks.model import NetworkModel
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.search.model import Search
from lightning_robust.threat.region import Normalization
from lightning_robust.threat.specification import Specification, require_classes
from lightning_robust.votes.prover import Panel, VoteProver
from lightning_robust.votes.vote import DrawnVote


def votes_in(module: nn.Module) -> list[Any]:
    """The posteriors and exported votes among the module and its parts."""
    return [part for part in module.modules() if hasattr(part, "drawn_vote")]


class VoteModel(NetworkModel):
    """Attacks follow the vote's scores, and proofs go through each of its voters.

    `module` holds one vote. What it does to the input before the vote is part of every proof.
    The other arguments are those of `NetworkModel`.
    """

    subject = "drawn vote"

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any] | None = None,
        normalized: Normalization | None = None,
        outputs: str | None = None,
    ) -> None:
        [self._holder] = votes_in(module)
        self._outer = forward or module
        self._takes_rows = isinstance(forward, BatchNet)
        attacked = BatchNet(self._attacked) if self._takes_rows else self._attacked
        super().__init__(module, attacked, normalized, outputs)

    @cached_property
    def _vote(self) -> DrawnVote:
        return self._holder.drawn_vote()

    def _batch(self, x: Any, y: Any) -> AbstractContextManager[NetworkBatch]:  # type: ignore[override]
        if isinstance(y, Specification):  # Attacks see its scores, which are not its outputs.
            require_classes(y, self.subject)
        return super()._batch(x, y)

    def _attacked(self, *args: Any) -> Any:
        scores = self._through(self._vote.scores, *args)
        return self._outer(*args) if scores is None else scores

    def _prover(self, search: Search) -> Prover:
        return self.prover(search.method)

    def prover(self, method: Any) -> Prover:
        """The proofs alone, for a caller that needs no predictions."""
        vote = self._vote

        def nets() -> Iterator[Callable[..., Tensor]]:
            return (partial(self._one_voter, network) for network in vote.networks)

        panel = Panel(nets, len(vote.networks), vote.voters, self._takes_rows)
        return VoteProver(panel, method)

    def _one_voter(self, network: nn.Module, *args: Any) -> Tensor:
        like = self._vote.like
        logits = self._through(lambda x: network(x.to(like)), *args)
        if logits is None:
            reason = "a module that holds a vote must call it once, and return its output unchanged"
            raise refusal("forward", type(self._module).__name__, reason)
        return logits

    def _through(self, stand_in: Net, *args: Any) -> Tensor | None:
        """The module's output with `stand_in` in the vote's place, if that is just passed on."""
        answers: list[tuple[Tensor, int]] = []

        def answer(x: Tensor) -> Tensor:
            output = stand_in(x)
            answers.append((output, _writes(output)))
            return output

        own = vars(self._holder)
        before = {name: own[name] for name in ("forward", "scores") if name in own}
        own.update(forward=answer, scores=answer)
        try:
            output = self._outer(*args)
        finally:
            del own["forward"], own["scores"]
            own.update(before)
        unchanged = len(answers) == 1 and output is answers[0][0]
        return output if unchanged and _writes(output) == answers[0][1] else None


def _writes(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():  # A recording would take this for a look at the values.
        return tensor._version
