"""Reading a file that may be compressed, as the competition's are."""

import gzip
import zlib
from pathlib import Path


def existing(path: str | Path, kind: str) -> Path:
    """The file, or else its compressed form: a benchmark's list leaves the `.gz` out."""
    path = Path(path).expanduser()
    for candidate in (path, Path(f"{path}.gz")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"there is no {kind} {path}.")


def read_bytes(path: Path, limit: int) -> bytes:
    """Raises ValueError with a clause that follows the file's name."""
    too_large = ValueError(f"it is over the limit of {limit:,} bytes.")
    if path.stat().st_size > limit:
        raise too_large
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError("it is truncated, damaged or not a gzip file.") from error
    if len(content) > limit:
        raise too_large
    return content


def read_text(path: Path, limit: int) -> str:
    """Bytes that are not UTF-8 are replaced, which does no harm in a comment."""
    text = read_bytes(path, limit).decode("utf-8-sig", "replace")
    if "\0" in text:
        raise ValueError("it is not text in UTF-8. Save it in that encoding.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
