"""Random numbers that belong to an example, whatever batch or process it is in."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

WORD = 2**64


def content_ids(x: Tensor) -> Tensor:
    """(N,), int64: a hash of each example's values."""
    rows = x.detach().to("cpu", torch.float32).contiguous().numpy()
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    ids = [int.from_bytes(digest, "little", signed=True) for digest in digests]
    return torch.tensor(ids, dtype=torch.int64)


@dataclass(frozen=True)
class Randomness:
    """Philox streams keyed by (seed, example id). Streams of different numbers are independent."""

    seed: int
    ids: Tensor

    def __getitem__(self, rows: Tensor | slice) -> "Randomness":
        return Randomness(self.seed, self.ids[rows])

    def uniform(self, stream: int, *shape: int) -> Tensor:
        """(N, *shape), uniform in [-1, 1)."""
        return self._draw("random", stream, shape).mul_(2).sub_(1)

    def normal(self, stream: int, *shape: int) -> Tensor:
        """(N, *shape), standard normal."""
        return self._draw("standard_normal", stream, shape)

    def _draw(self, method: str, stream: int, shape: tuple[int, ...]) -> Tensor:
        values = np.empty((len(self.ids), *shape), dtype=np.float32)
        bits = np.random.Philox(0, counter=[0, 0, 0, stream])
        fill, state = getattr(np.random.Generator(bits), method), bits.state
        # Setting the key is ten times faster than making a generator per example.
        for row, example in zip(values, self.ids.tolist(), strict=True):
            state["state"]["key"][:] = self.seed % WORD, example % WORD
            bits.state = state
            fill(out=row, dtype=np.float32)
        return torch.from_numpy(values).to(self.ids.device)
