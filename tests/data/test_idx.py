import gzip
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis.extra import numpy as arrays

from lightning_robust.data.idx import read_idx
from tests.data.idx_files import idx_bytes

WHOLE = idx_bytes(np.arange(24).reshape(2, 3, 4))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(arrays.arrays(np.uint8, arrays.array_shapes(max_dims=3)))
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_content_is_read_whatever_the_suffix_claims(tmp_path, pack, name, array):
    (tmp_path / name).write_bytes(pack(idx_bytes(array)))
    np.testing.assert_array_equal(read_idx(tmp_path / name), array)


@pytest.mark.parametrize("content", [WHOLE, gzip.compress(WHOLE)], ids=["plain", "gzipped"])
def test_a_cut_at_any_byte_is_an_error_that_names_the_file(tmp_path, content):
    for length in range(len(content)):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"cut: .*(truncated|ended before)"):
            read_idx(tmp_path / "cut")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Not found</html>", "not an IDX file"),
        (struct.pack(">II", 0xD01, 1) + bytes(4), "unsigned bytes"),
        (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "limit"),
        (struct.pack(">4I", 0x803, 0, 2**32 - 1, 2**32 - 1), "limit"),
        (WHOLE + b"\n", "holds more"),
        # A time stamp in the header would give the test another name in each worker.
        (gzip.compress(WHOLE, mtime=0)[:-8] + bytes(8), "CRC"),
    ],
)
def test_other_damage_is_named(tmp_path, content, cause):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_idx(tmp_path / "bad")
