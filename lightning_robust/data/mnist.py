"""MNIST and Fashion-MNIST as tensors, without torchvision."""

import gzip
import hashlib
import os
import struct
import urllib.request
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import torch
from torch.utils.data import TensorDataset
from tqdm.auto import tqdm

from lightning_robust.core.files import replacing
from lightning_robust.data.idx import read_idx

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_MAX_DOWNLOAD_BYTES = 2**26


@dataclass(frozen=True)
class _Source:
    name: str
    torchvision_name: str
    url: str
    checksums: tuple[str, ...]  # MD5 of each uncompressed file: mirrors compress differently.


_MNIST = _Source(
    "mnist",
    "MNIST",
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    (
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
)
_FASHION = _Source(
    "fashion-mnist",
    "FashionMNIST",
    "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
    (
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
)
_SYSTEM_DATASETS = Path("/usr/share/datasets")


def load_mnist(
    data_dir: str | Path | None = None,
    classes: Sequence[int] | None = None,
    fashion: bool = False,
) -> tuple[TensorDataset, TensorDataset]:
    """Load the training and the test set: float32 images of shape (1, 28, 28) in [0, 1].

    Args:
        data_dir: A folder with the four IDX files, plain or gzipped, or the folder above it.
            None takes the system's copy if there is one, and otherwise downloads the files
            once to `~/.cache/lightning_robust`.
        classes: The labels to keep. They are renumbered 0, 1, ... in the order given.
        fashion: Load Fashion-MNIST instead.
    """
    source, other = (_FASHION, _MNIST) if fashion else (_MNIST, _FASHION)
    if data_dir is None:
        paths = _find(_SYSTEM_DATASETS / source.name, source) or _fill_cache(source)
    else:
        paths = _find(Path(data_dir).expanduser(), source)
    if not paths:
        raise FileNotFoundError(
            f"{data_dir} does not hold {source.name}: it needs {', '.join(_FILES)}, plain or "
            "gzipped. Name the folder that holds them, or name none to download them."
        )
    # Both sets use the same file names, so a wrong folder would go unnoticed.
    labels = read_idx(paths[3]).tobytes()
    if _md5(struct.pack(">II", 0x801, len(labels)) + labels) == other.checksums[3]:
        raise ValueError(f"{paths[3].parent} holds {other.name}, not {source.name}.")
    return _dataset(paths[0], paths[1], classes), _dataset(paths[2], paths[3], classes)


def _find(root: Path, source: _Source) -> list[Path]:
    for folder in (root / source.name, root / source.torchvision_name / "raw", root):
        paths = [_spelling(folder, name) for name in _FILES]
        if all(paths):
            return [path for path in paths if path]
    return []


def _spelling(folder: Path, name: str) -> Path | None:
    names = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _dataset(image_path: Path, label_path: Path, classes: Sequence[int] | None) -> TensorDataset:
    images = torch.from_numpy(read_idx(image_path))
    labels = torch.from_numpy(read_idx(label_path)).long()
    if images.ndim != 3 or labels.shape != images.shape[:1]:
        raise ValueError(
            f"{image_path} has the shape {tuple(images.shape)} and {label_path} has "
            f"{tuple(labels.shape)}, but they must be (N, height, width) and (N,)."
        )
    if classes is not None:
        present = labels.unique().tolist()
        if len(set(classes) & set(present)) != len(classes) or not len(classes):
            raise ValueError(f"classes must be distinct labels among {present}, not {classes}.")
        rows, labels = torch.nonzero(labels[:, None] == torch.tensor(classes), as_tuple=True)
        images = images[rows]
    return TensorDataset(images.unsqueeze(1).float().div_(255), labels.contiguous())


def _fill_cache(source: _Source) -> list[Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "lightning_robust" / source.name
    folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in zip(_FILES, source.checksums, strict=True):
        if not _spelling(folder, name):
            _download(f"{source.url}/{name}.gz", folder / name, checksum)
    return _find(folder, source)


def _download(url: str, target: Path, checksum: str) -> None:
    advice = f"Put the file in {target.parent} yourself, or name a folder that holds the data."
    try:
        with (
            urllib.request.urlopen(url, timeout=30) as response,
            tqdm.wrapattr(response, "read", total=response.length, desc=target.name) as counted,
        ):
            content = gzip.GzipFile(fileobj=counted).read(_MAX_DOWNLOAD_BYTES)
    except (OSError, EOFError, HTTPException, zlib.error) as error:
        raise OSError(f"cannot download {url}: {error}. {advice}") from error
    if _md5(content) != checksum:
        raise OSError(f"{url} has the wrong checksum. {advice}")
    with replacing(target) as partial:
        partial.write_bytes(content)


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
