from pathlib import Path

import numpy as np
import pytest

from tests.data.idx_files import NAMES, idx_bytes


@pytest.fixture
def bars():
    """IDX files in which each digit is a bright bar of its own, among noise."""
    rng = np.random.default_rng(0)
    for names, count in ((NAMES[:2], 1000), (NAMES[2:], 100)):
        labels = np.arange(count) % 10
        images = rng.integers(30, size=(count, 28, 28))
        images[np.abs(np.arange(28) - 3 * labels[:, None]) < 3] = 255
        for name, array in zip(names, (images, labels), strict=True):
            Path(name).write_bytes(idx_bytes(array))
    return "--data-dir . "
