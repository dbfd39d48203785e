"""Hashes that tie a report to the model, the data and the threat that it is about."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning_robust.core.content import content_fingerprint


@dataclass(frozen=True)
class Hash:
    """A file's SHA-256, as sha256sum prints it, or the fingerprint of an object without a file.

    Attributes:
        of: The file's name, or the object's type.
    """

    kind: Literal["sha256", "fingerprint"]
    value: str
    of: str


def file_hash(path: Path) -> Hash:
    with path.open("rb") as file:
        return Hash("sha256", hashlib.file_digest(file, "sha256").hexdigest(), path.name)


def object_hash(value: Any) -> Hash:
    return Hash("fingerprint", content_fingerprint(value), type(value).__name__)


def hash_of(given: Any, read: Any) -> Hash:
    """Of the file that was given. Without one that can be read again, of what it was read as."""
    is_file = isinstance(given, str | Path) and Path(given).expanduser().is_file()
    return file_hash(Path(given).expanduser()) if is_file else object_hash(read)
