"""A report's folder, in which only the files of an earlier report may be replaced.

The command checks it before the work begins, so this file imports nothing slow.
"""

import base64
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

TEXT = "report.txt"
PICTURE = "astuteness.png"
ROWS = "rows.csv"
SCALING = "scaling.csv"
PAGE = "report.html"
VALUES = "report.json"

PICTURE_MAKER = "lightning-robust audit"

# What each file holds that a user's own file of its name would not. Every release writes these.
_MARKS = {
    TEXT: rb"^- Ceiling \(an upper bound for any classifier on the test rows\)",
    PICTURE: b"Software\0" + PICTURE_MAKER.encode(),
    ROWS: rb"\Arow,label,split,dropped_by_pruning,.*lower: .*,witness_model,",
    SCALING: rb"\Afeature,offset,unit\r?$",
    PAGE: rb"^<title>Robustness audit of .*<h2>How this report was made</h2>",
    VALUES: rb'\A\{\s+"format": \d+,\s+"subject": .*"lightning-robust": ',
}
_MAX_READ_BYTES = 2**26


def check_folder(folder: Path, inputs: Iterable[str | Path]) -> None:
    """Refuse a folder that cannot be written, or in which a file of the user's would be lost."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"cannot write the report into {folder}: {error.strerror}.") from error
    sources = [os.path.expanduser(source) for source in inputs]
    for path in (folder / name for name in _MARKS):
        if not os.path.lexists(path):
            continue
        if not _is_ours(path):
            cause = "which is not from an earlier report"
        elif any(os.path.exists(source) and path.samefile(source) for source in sources):
            cause = "which this audit reads"
        else:
            continue
        raise FileExistsError(
            f"the report would replace {path}, {cause}. Choose another folder, with --out or in "
            "report.save(folder)."
        )


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    content = _start_of(path)
    if re.search(_MARKS[path.name], content, re.MULTILINE | re.DOTALL):
        return True
    # Release 0.1 left no mark in its picture, but its page holds a copy.
    page = path.with_name(PAGE)
    if path.name != PICTURE or not _is_ours(page):
        return False
    return b'base64,%s"' % base64.b64encode(content) in _start_of(page)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_READ_BYTES)
