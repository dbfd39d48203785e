import dataclasses
import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
import torch

from lightning_robust.data import mnist
from lightning_robust.data.mnist import load_mnist
from tests.data.idx_files import NAMES, idx_bytes, write_mnist


@pytest.mark.parametrize("gzipped", [True, False])
@pytest.mark.parametrize("below", ["", "mnist", "MNIST/raw"])
def test_images_are_scaled_to_the_unit_interval(tmp_path, gzipped, below):
    arrays = write_mnist(tmp_path / below, gzipped=gzipped)
    for dataset, images, labels in zip(
        load_mnist(tmp_path), arrays[::2], arrays[1::2], strict=True
    ):
        x, y = dataset.tensors
        assert (x.dtype, y.dtype) == (torch.float32, torch.int64)
        np.testing.assert_allclose(x, images[:, None] / 255, rtol=1e-6)
        assert (x.min(), x.max(), y.tolist()) == (0, 1, labels.tolist())


def test_classes_are_renumbered_in_the_order_given(tmp_path):
    images, *_ = write_mnist(tmp_path, train=20)
    x, y = load_mnist(tmp_path, classes=(7, 1))[0].tensors
    assert y.tolist() == [1, 0, 1, 0]
    np.testing.assert_allclose(x[:, 0], images[[1, 7, 11, 17]] / 255, rtol=1e-6)


@pytest.mark.parametrize("classes", [(1, 1), (1, 10), ()])
def test_impossible_classes_are_refused(tmp_path, classes):
    write_mnist(tmp_path)
    with pytest.raises(ValueError, match="distinct labels"):
        load_mnist(tmp_path, classes=classes)


def test_images_and_labels_must_match(tmp_path):
    write_mnist(tmp_path, gzipped=False)
    (tmp_path / NAMES[1]).write_bytes(idx_bytes(np.arange(3)))
    with pytest.raises(ValueError, match=r"\(40, 28, 28\).*\(3,\)"):
        load_mnist(tmp_path)


def test_real_mnist_has_its_known_counts_and_is_not_taken_for_fashion(real_data):
    train, test = load_mnist(real_data, classes=(1, 7))
    assert train.tensors[1].bincount().tolist() == [6742, 6265]
    assert test.tensors[1].bincount().tolist() == [1135, 1028]
    with pytest.raises(ValueError, match="holds mnist, not fashion-mnist"):
        load_mnist(real_data / "mnist", fashion=True)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback, in place of the real host. Yields its folder and the paths asked."""
    folder, asked = tmp_path / "mirror", []
    checksums = tuple(hashlib.md5(idx_bytes(array)).hexdigest() for array in write_mnist(folder))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    source = dataclasses.replace(mnist._MNIST, url=url, checksums=checksums)
    monkeypatch.setattr(mnist, "_MNIST", source)
    monkeypatch.setattr(mnist, "_SYSTEM_DATASETS", tmp_path / "system")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder, asked
    server.shutdown()
    server.server_close()


def test_the_download_happens_once(mirror):
    folder, asked = mirror
    for _ in range(2):
        assert torch.equal(load_mnist()[1].tensors[0], load_mnist(folder)[1].tensors[0])
    assert asked == [f"/{name}.gz" for name in NAMES]


def test_a_named_folder_or_the_systems_copy_needs_no_download(mirror, tmp_path):
    with pytest.raises(FileNotFoundError, match="typo does not hold mnist"):
        load_mnist("typo")
    write_mnist(tmp_path / "system" / "mnist", train=30)
    assert len(load_mnist()[0]) == 30
    assert mirror[1] == []


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(gzip.compress(idx_bytes(np.ones(40)))), "wrong checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:20]), "cannot download"),
        (lambda path: path.unlink(), "404"),
    ],
)
def test_a_bad_download_leaves_nothing_and_can_be_repeated(mirror, tmp_path, damage, cause):
    folder, _ = mirror
    damage(folder / f"{NAMES[1]}.gz")
    with pytest.raises(OSError, match=cause):
        load_mnist()
    cache = tmp_path / "cache" / "lightning_robust" / "mnist"
    assert [path.name for path in cache.iterdir()] == [NAMES[0]]
    write_mnist(folder)
    assert len(load_mnist()[0]) == 40
