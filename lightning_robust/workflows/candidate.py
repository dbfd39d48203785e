"""The model that `certify_network` is given, and how it is called on a chunk of examples."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from scipy import sparse
from torch import Tensor, nn

from lightning_robust.adapt import adapt
from lightning_robust.core.labels import class_indices
from lightning_robust.data.seen import OverlapCheck, history_of
from lightning_robust.data.streams import Chunk, Stream
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.calling.target import BatchNet
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel, Search
from lightning_robust.threat import Threat
from lightning_robust.threat.boxes import example_shape, for_rows, require_a_box_each
from lightning_robust.threat.columns import for_tensor_of
from lightning_robust.threat.question import Wanted, for_batch
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.threat.specification import Specification
from lightning_robust.threat.whole_numbers import (
    fitted_names,
    with_fractions_elsewhere,
    with_whole_numbers,
)
from lightning_robust.trainer.batches import Forward, Key, on_batch
from lightning_robust.votes.validation import check_network


@dataclass(kw_only=True)
class Candidate:
    """Any model, with the arguments of `certify_network` that say how to call and ask it."""

    net: Any
    threat: Threat
    wanted: Wanted | None
    input_key: Key
    forward: Forward | None
    normalized: Normalization | None
    outputs: str | None

    def __post_init__(self) -> None:
        parts = self.net.modules() if isinstance(self.net, nn.Module) else ()
        if any(getattr(part, "picked_on_s", False) for part in parts):
            raise TypeError(
                "a prior or posterior was picked on S, so certify() bounds it, and gives the "
                "prior's bound as .baseline. Here, pass posterior.prior_network(), or "
                "posterior.export() with examples from outside its split."
            )
        self.model = self._adapted(self.forward)

    def settle_threat(self, first: Chunk) -> None:
        """Let the types of the first chunk say, for all chunks, which columns stay whole."""
        if not self.threat.is_ball:
            self.threat = with_whole_numbers(self.threat, first.x, fitted_names(self.net, first.x))

    def on(self, chunk: Chunk) -> RobustModel:
        """The model for these examples, whose other entries `forward` may read."""
        if self.forward is None:
            return self.model
        return self._adapted(_Called(self.net, self.forward, chunk, self.input_key).on_batch())

    def specification(self, chunk: Chunk, total: int) -> Specification | None:
        """What is asked of a whole chunk, out of `total` examples, if not that labels are kept."""
        if self.wanted is None:
            return None
        assert chunk.places is not None
        return for_batch(self.wanted, chunk.y, chunk.places, total)

    def proofs(self, chunk: Chunk, rows: Tensor, total: int, search: Search) -> Verdicts:
        """The verdicts on some rows of a chunk."""
        part = chunk.rows(rows)
        specification = self.specification(chunk, total)
        y = part.y if specification is None else specification[rows]
        return self.on(part).proofs(part.x, y, self._threat_of(part, total), search)

    def checked(self, stream: Stream) -> Stream:
        """For a network, the stream with class indices, which refuses inputs outside the threat.

        A network that cannot be proved is refused now, and not after the long read.
        """
        if not (self.model.takes_attacks and self.model.takes_verifier):
            return stream

        def prepare(chunk: Chunk) -> Chunk:
            if sparse.issparse(chunk.x):
                dense = torch.from_numpy(chunk.x.toarray())
                chunk = Chunk(dense, chunk.y, dense, (dense, chunk.y), chunk.places)
            x = chunk.values
            if not x.is_floating_point():
                raise ValueError(f"a network's inputs are {x.dtype}. Convert them with .float().")
            threat = self._threat_of(chunk, stream.total)
            Region(x, for_tensor_of(chunk.x, threat), self.normalized)
            if self.wanted is not None:
                return chunk
            return replace(chunk, y=class_indices(chunk.y, len(chunk)))

        first = prepare(next(stream.chunks()))
        if self.model.subject == "network":
            called = self.forward and _Called(self.net, self.forward, first, self.input_key)
            specification = self.specification(first, stream.total)
            classifies = specification is None or specification.classifies
            labels = first.y if specification is None else torch.zeros(len(first), dtype=torch.long)
            read = Logits(called or self.net, self.outputs if classifies else "logits")
            check_network(read, first.values, labels)
        few = torch.arange(min(2, len(first)))
        self.proofs(first, few, stream.total, Search(method="intervals"))
        return replace(stream, chunks=lambda: map(prepare, stream.chunks()))

    def overlap_check(self) -> OverlapCheck:
        """It refuses the rows that the model is known to have learnt from."""
        return OverlapCheck(history_of(self.net), self.model.training_rows())

    def _threat_of(self, chunk: Chunk, total: int) -> Threat:
        assert chunk.places is not None
        shape = example_shape(chunk.x)
        require_a_box_each(self.threat, shape, total)
        return for_rows(with_fractions_elsewhere(self.threat), shape, chunk.places)

    def _adapted(self, forward: Any) -> RobustModel:
        return adapt(self.net, forward=forward, normalized=self.normalized, outputs=self.outputs)


class _Called(nn.Module):
    """A user's `forward` on a chunk. As a module it can be copied, to be tried without harm."""

    def __init__(self, net: nn.Module, forward: Forward, chunk: Chunk, input_key: Key) -> None:
        super().__init__()
        self.net = net
        self._forward = forward
        self._size = len(chunk)
        self._key = input_key
        self._batch = move_data_to_device(chunk.batch, next(net.parameters(), chunk.values).device)

    def on_batch(self) -> BatchNet:
        return on_batch(self._forward, self.net, self._batch, self._size, withhold=self._key)

    def forward(self, x: Tensor) -> Any:
        return self.on_batch()(x, torch.arange(len(x)))
