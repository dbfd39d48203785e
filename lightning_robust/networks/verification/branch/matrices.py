"""Sparse matrices, in the form that multiplies fastest on their device."""

import copy
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_SPARSE_COST = 2.5  # Of one multiplication, where a dense one costs 1.
_SPARSE_FROM = 20_000
_DENSE_ON_A_DEVICE = 2**26

with warnings.catch_warnings():  # Torch says once that this layout is in beta.
    warnings.simplefilter("ignore")
    torch.zeros(1, 1).to_sparse_csr()


class Entries(NamedTuple):
    """The entries of a matrix that may not be 0."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    def row_sums(self, terms: Tensor, count: int) -> Tensor:
        """(count,), from a term for each entry."""
        return terms.new_zeros(count).scatter_add_(0, self.rows, terms)


class Matrix:
    """Some rows of a matrix. Its pattern is fixed, and `fill` gives it values.

    Args:
        rows, columns: Those of all the entries.
        part: The rows to keep.

    Attributes:
        cost: That of a product with one column.
    """

    def __init__(self, rows: Tensor, columns: Tensor, part: slice) -> None:
        kept = ((rows >= part.start) & (rows < part.stop)).nonzero()[:, 0]
        rows = rows[kept] - part.start
        columns = columns[kept]
        first, last = map(int, columns.aminmax()) if len(kept) else (0, -1)
        self._reads = slice(first, last + 1)
        self._shape = (part.stop - part.start, last + 1 - first)
        size = self._shape[0] * self._shape[1]
        small = size < (_SPARSE_FROM if rows.is_cpu else _DENSE_ON_A_DEVICE)
        self._is_dense = small or _SPARSE_COST * len(kept) > size
        self.cost = size if self._is_dense else _SPARSE_COST * len(kept)
        self._values: dict[torch.dtype, Tensor] = {}
        if self._is_dense:
            self._kept = kept.int()
            self._places = rows * self._shape[1] + columns - first
        else:
            order = rows.int().argsort(stable=True)
            self._kept = kept.index_select(0, order).int()
            self._places = (columns.index_select(0, order) - first).int()
            ends = rows.bincount(minlength=self._shape[0]).cumsum(0)
            self._starts = functional.pad(ends, (1, 0)).int()

    def fork(self) -> "Matrix":
        other = copy.copy(self)
        other._values = dict(self._values)
        return other

    def empty(self) -> None:
        self._values = {}

    def fill(self, values: Tensor) -> None:
        """Set the entries for products in this dtype."""
        own = values.index_select(0, self._kept)
        if self._is_dense:
            zeros = own.new_zeros(self._shape[0] * self._shape[1])
            own = zeros.scatter_(0, self._places, own).view(self._shape)
        elif own.dtype != torch.float32:
            own = torch.sparse_csr_tensor(
                self._starts, self._places, own, self._shape, check_invariants=False
            )
        self._values[values.dtype] = own

    def __matmul__(self, columns: Tensor) -> Tensor:
        values = self._values[columns.dtype]
        if values.ndim == 2:
            return values @ columns[self._reads]
        # The same product, by a kernel that is twice as fast as that of sparse tensors.
        return functional.embedding_bag(
            self._places,
            columns[self._reads],
            self._starts,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )
