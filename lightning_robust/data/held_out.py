"""The two reads of a held-out stream: one that checks the sample, and one that proves it."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.data.independence import Survey
from lightning_robust.data.streams import NAME, Chunk, Stream, changed


class HeldOut:
    """A stream that has been read once, of which a few bytes a row are kept.

    Attributes:
        count: The number of examples.
        survey: What the checks of independence need.
        fingerprint: That of all inputs and labels, as if they were held at once.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream, self.count, self.survey = stream, stream.count, Survey(NAME)
        self._prints: list[str] = []
        digest, labels, shape = hashlib.sha256(), [], None
        for chunk in stream.chunks():
            values = _array(chunk.values)
            if shape is None:
                shape = values.shape[1:]
                digest.update(f"{values.dtype}{(self.count, *shape)}".encode())
            if values.shape[1:] != shape:
                raise ValueError(
                    f"{NAME} holds inputs of the shapes {shape} and {values.shape[1:]}. Pad or "
                    "resize them to one shape."
                )
            digest.update(values.tobytes())
            labels.append(_array(chunk.y).copy())
            self._prints.append(fingerprint(values, labels[-1]))
            self.survey.add(chunk.values.nan_to_num(0.0))
        if sum(map(len, labels)) != self.count:
            raise changed()
        y = np.concatenate(labels)
        digest.update(f"{y.dtype}{y.shape}".encode() + y.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def again(self) -> Iterator[tuple[Tensor, Chunk]]:
        """The same chunks once more, each with its rows' positions."""
        chunks, start = self._stream.chunks(), 0
        for first in self._prints:
            chunk = next(chunks, None)
            if chunk is None or fingerprint(_array(chunk.values), _array(chunk.y)) != first:
                raise changed()
            yield torch.arange(start, start := start + len(chunk)), chunk


def _array(values: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(values, Tensor):  # NumPy has no bfloat16.
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return values.astype(str) if values.dtype.hasobject else values
