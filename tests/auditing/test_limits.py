"""Input past each limit is refused by a real process that has little memory and time to spare."""

import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

READ_UNDER_A_CAP = """
import json, os, resource, sys
import pyarrow.parquet, sklearn.datasets
from lightning_robust.data.idx import read_idx
from lightning_robust.auditing.tables.table import read_table

in_use = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
errors = {}
for name in sys.argv[1:]:
    try:
        read_idx(name) if "idx" in name else read_table(name, "y")
    except ValueError as error:
        errors[name] = str(error)
print(json.dumps(errors))
"""


def npz_that_announces(name, shape, dtype):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("x.npy", header.getvalue())


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")
@pytest.mark.slow
def test_oversized_input_is_refused_before_it_is_built():
    with open("bytes.csv", "wb") as file:
        file.truncate(2**31 + 1)
    Path("rows.csv").write_text("a,y\n" + "1,0\n" * 1_000_001)
    Path("columns.csv").write_text("a," * 20_000 + "y\n1\n")
    Path("cells.csv").write_text("a," * 10_000 + "y\n" + "1\n" * 10_000)
    Path("index.libsvm").write_text("1 2000000000:1\n0 1:1\n")
    Path("cells.libsvm").write_text("1 10000:1\n" * 10_001)
    pd.DataFrame({"y": np.zeros(1_000_001, dtype=np.int8)}).to_parquet("rows.parquet")
    npz_that_announces("shape.npz", (10**6, 10**4), "<f8")
    npz_that_announces("text.npz", (1000,), "<U100000000")
    Path("shape.idx").write_bytes(struct.pack(">4I", 0x803, *[10**5] * 3))
    Path("short.idx").write_bytes(struct.pack(">II", 0x801, 2**31))
    bomb = gzip.compress(struct.pack(">II", 0x801, 1)) + gzip.compress(bytes(2**20)) * 1000
    Path("bomb.idx").write_bytes(bomb)

    names = sorted(path.name for path in Path().iterdir())
    done = subprocess.run(
        [sys.executable, "-c", READ_UNDER_A_CAP, *names], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    causes = {"short.idx": "truncated", "bomb.idx": "holds more"}
    for name in names:
        assert causes.get(name, "limit") in errors[name]
