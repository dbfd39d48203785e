"""A benchmark's list of instances, in the competition's format."""

import csv
import io
import math
from dataclasses import dataclass
from pathlib import Path

from lightning_robust.exchange.files import existing, read_text

MAX_BYTES = 2**24


@dataclass(frozen=True)
class Instance:
    """A line of the list: two paths as it spells them, from its folder, and a limit in seconds."""

    line: int
    folder: Path
    onnx: str
    vnnlib: str
    seconds: float

    @property
    def files(self) -> tuple[Path, Path]:
        network = existing(self.folder / self.onnx, "ONNX file")
        return network, existing(self.folder / self.vnnlib, "VNN-LIB file")


def read_instances(path: str | Path) -> list[Instance]:
    """A missing file is reported now, and not after hours of work."""
    path = existing(path, "list of instances")
    try:
        return _instances(read_text(path, MAX_BYTES), path.parent)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _instances(text: str, folder: Path) -> list[Instance]:
    reader = csv.reader(io.StringIO(text), skipinitialspace=True)
    instances = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                instances.append(_instance(cells, reader.line_num, folder))
    except (ValueError, OSError, csv.Error) as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None
    if not instances:
        raise ValueError("it lists no instances.")
    return instances


def _instance(cells: list[str], line: int, folder: Path) -> Instance:
    try:
        onnx, vnnlib, limit, *rest = cells
        seconds = float(limit)
        is_valid = 0 < seconds < math.inf and not any(rest)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            "expected a network, a property and seconds, with commas between them and no header, "
            f"as in 'net.onnx,prop.vnnlib,116', but found {','.join(cells)[:200]!r}."
        )
    instance = Instance(line, folder, onnx, vnnlib, seconds)
    _ = instance.files
    return instance
