import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse

from lightning_robust import Threat
from lightning_robust.threat import columns
from lightning_robust.threat.columns import (
    as_table,
    join_rows,
    row_count,
    take_rows,
)
from lightning_robust.threat.table import TableRegion

X = np.array([[1, 0], [0, 2], [3, 4]], np.float32)
CONTAINERS = {
    "array": np.array,
    "tensor": torch.tensor,
    "pandas": lambda x: pd.DataFrame(x, index=[7, 5, 3]),
    "polars": pl.DataFrame,
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_rows_are_taken_and_joined_in_their_own_container(kind):
    x = CONTAINERS[kind](X)
    for rows in (slice(1, None), [2, 0, 2], np.array([True, False, True]), slice(0)):
        part = take_rows(x, rows)
        assert (type(part), row_count(part)) == (type(x), len(X[rows]))
        np.testing.assert_array_equal(np.asarray(as_table(part)), X[rows], strict=True)
    whole = join_rows([take_rows(x, slice(1)), take_rows(x, slice(1, None))])
    assert type(whole) is type(x)
    np.testing.assert_array_equal(np.asarray(as_table(whole)), X, strict=True)


def test_a_polars_frame_keeps_its_types_and_its_nulls():
    schema = {"age": pl.Int16, "pay": pl.Float32, "home": pl.Enum(["own", "rent"]), "job": str}
    x = pl.DataFrame([[30, None], [1.5, None], ["rent", None], ["a", "b"]], schema, orient="col")
    region = TableRegion(x, Threat("linf", 1))
    points = region.values.copy()
    points[0] = 31, 2.5, 0, 1
    found = region.rows(points)
    assert found.schema == x.schema
    assert found.rows() == [(31, 2.5, "own", "b"), (None, None, None, "b")]
    points[0, 0] = 30.5
    assert join_rows([x, region.rows(points)])["age"].to_list() == [30, None, 30.5, None]
    with pytest.raises(TypeError, match="collect"):
        row_count(x.lazy())


def test_a_sparse_row_stores_its_nonzero_values_and_the_zeros_that_it_stored():
    x = sparse.csr_matrix((np.float32([0, 5]), [0, 1], [0, 2]), shape=(1, 3))
    found = TableRegion(x, Threat("linf", 9)).rows(np.array([[0.0, 0.0, 2.0]]))
    assert (type(found), found.dtype) == (type(x), np.float32)
    assert (found.indices.tolist(), found.data.tolist()) == ([0, 2], [0, 2])


def test_too_many_sparse_cells_are_refused(monkeypatch):
    monkeypatch.setattr(columns, "MAX_SPARSE_CELLS", 5)
    with pytest.raises(ValueError, match="Pass 2 rows at a time"):
        as_table(sparse.csr_array(X))
