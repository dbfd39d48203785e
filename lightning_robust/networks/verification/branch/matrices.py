"""A layer's matrix in the form that multiplies fastest on its device."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_robust.core.jit import jit

_SPARSE_COST = 2.5  # Of one multiplication, where a dense one costs 1.
_SPARSE_FROM = 20_000


class Matrix:
    """Sparse on a CPU where that pays, as it does for convolutions, and otherwise dense.

    Attributes:
        cost: That of a product with one column.
    """

    def __init__(self, values: sparse.sparray, like: Tensor) -> None:
        size = values.shape[0] * values.shape[1]
        self.cost: float = size
        self._dense: Tensor | None = None
        if like.is_cpu and size >= _SPARSE_FROM and _SPARSE_COST * values.nnz < size:
            rows, self.cost = values.tocsr(), _SPARSE_COST * values.nnz
            weights = torch.from_numpy(rows.data).to(like).numpy()
            self._rows = rows.indptr.astype(np.uint32), rows.indices.astype(np.uint32), weights
        else:
            self._dense = torch.from_numpy(values.toarray("C")).to(like)

    def add_product(self, columns: Tensor, total: Tensor) -> None:
        """total += matrix @ columns, where `total` is contiguous."""
        if self._dense is None:
            _add_sparse_product(*self._rows, columns.contiguous().numpy(), total.numpy())
        else:
            total.addmm_(self._dense, columns)


@jit(fastmath={"reassoc", "contract"})
def _add_sparse_product(starts: Any, places: Any, weights: Any, columns: Any, total: Any) -> None:
    """Four terms at a time, so that `total` is read and written less often."""
    for row in range(len(total)):
        out, k, stop = total[row], np.int64(starts[row]), np.int64(starts[row + 1])
        while k + 4 <= stop:
            w0, w1, w2, w3 = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
            c0, c1 = columns[places[k]], columns[places[k + 1]]
            c2, c3 = columns[places[k + 2]], columns[places[k + 3]]
            for j in range(len(out)):
                out[j] += w0 * c0[j] + w1 * c1[j] + w2 * c2[j] + w3 * c3[j]
            k += 4
        for rest in range(k, stop):
            weight, column = weights[rest], columns[places[rest]]
            for j in range(len(out)):
                out[j] += weight * column[j]
