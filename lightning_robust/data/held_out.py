"""The reads of a held-out stream: the first checks the sample, and the others prove it."""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.data.independence import Survey
from lightning_robust.data.rows import layout
from lightning_robust.data.streams import Chunk, Stream, changed


class HeldOut:
    """A stream that has been read once, of which a few bytes a row are kept.

    Args:
        stream: The examples.
        inspect: It is shown each chunk of that read.

    Attributes:
        count: The number of examples.
        survey: What the checks of independence need.
        fingerprint: That of all inputs and labels, as if they were held at once.
        layout: The kind of the inputs' container, with its columns and dtypes.
    """

    def __init__(self, stream: Stream, inspect: Callable[[Chunk], None]) -> None:
        self._stream = stream
        self._chunk_fingerprints: list[str] = []
        self.count = stream.count
        self.survey = Survey(stream.name)
        digest = hashlib.sha256()
        labels = []
        shape = None
        for chunk in stream.chunks():
            values = _array(chunk.values)
            if shape is None:
                shape = values.shape[1:]
                self.layout = layout(chunk.x)
                digest.update(f"{values.dtype}{(self.count, *shape)}".encode())
            if values.shape[1:] != shape:
                raise ValueError(
                    f"{stream.name} holds inputs of the shapes {shape} and {values.shape[1:]}. "
                    "Pad or resize them to one shape."
                )
            digest.update(values.tobytes())
            labels.append(_array(chunk.y).copy())
            self._chunk_fingerprints.append(fingerprint(values, labels[-1]))
            self.survey.add(chunk.values)
            inspect(chunk)
        if sum(map(len, labels)) != self.count:
            raise changed(stream.name)
        y = np.concatenate(labels)
        digest.update(f"{y.dtype}{y.shape}".encode() + y.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def again(self) -> Iterator[tuple[Tensor, Chunk]]:
        """The same chunks once more, each with its rows' positions."""
        chunks = self._stream.chunks()
        start = 0
        for expected in self._chunk_fingerprints:
            chunk = next(chunks, None)
            if chunk is None or fingerprint(_array(chunk.values), _array(chunk.y)) != expected:
                raise changed(self._stream.name)
            yield torch.arange(start, start + len(chunk)), chunk
            start += len(chunk)


def _array(values: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(values, Tensor):  # NumPy has no bfloat16.
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return values.astype(str) if values.dtype.hasobject else values
