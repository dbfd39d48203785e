"""The IDX format, in which MNIST and its relatives are stored."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import IO

import numpy as np

MAX_BYTES = 2**31  # EMNIST, the largest set in this format, takes a quarter of this.
_UNSIGNED_BYTES = b"\x00\x00\x08"
_GZIP = b"\x1f\x8b"


def read_idx(path: Path) -> np.ndarray:
    """Read an IDX file of unsigned bytes, plain or gzipped."""
    with open(path, "rb") as file:
        # Browsers unpack a download and keep its name, so the suffix says nothing.
        gzipped = file.peek(2).startswith(_GZIP)
        try:
            return _parse(gzip.GzipFile(fileobj=file) if gzipped else file)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"cannot read {path}: {error}. Replace the file.") from error


def _parse(stream: IO[bytes] | gzip.GzipFile) -> np.ndarray:
    magic = _read_exactly(stream, 4)
    if magic[:3] != _UNSIGNED_BYTES or not 1 <= magic[3] <= 4:
        raise ValueError("it is not an IDX file of unsigned bytes")
    shape = struct.unpack(f">{magic[3]}I", _read_exactly(stream, 4 * magic[3]))
    size = math.prod(shape)
    if not 0 < size <= MAX_BYTES:
        raise ValueError(
            f"its header announces the shape {shape}, and the limit is 1 to {MAX_BYTES:,} bytes"
        )
    content = _read_exactly(stream, size)
    if stream.read(1):
        raise ValueError(f"it holds more than the shape {shape} that its header announces")
    return np.frombuffer(content, dtype=np.uint8).reshape(shape)


def _read_exactly(stream: IO[bytes] | gzip.GzipFile, size: int) -> bytearray:
    # In pieces, so that memory follows what the file holds and not what its header claims.
    content = bytearray()
    while len(content) < size:
        piece = stream.read(min(size - len(content), 2**22))
        if not piece:
            raise ValueError(f"it is truncated, with {len(content):,} of {size:,} bytes")
        content += piece
    return content
