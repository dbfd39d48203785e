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
    """Some rows of a matrix. Its pattern is fixed, and `filled` gives it values.

    Args:
        kept: The numbers of its entries among all the matrix's, in the order of their rows.
        rows, columns: Those of these entries.

    Attributes:
        cost: That of a product with one column.
    """

    def __init__(self, kept: Tensor, rows: Tensor, columns: Tensor, height: int) -> None:
        first, last = map(int, columns.aminmax()) if len(kept) else (0, -1)
        self._kept = kept.int()
        self._reads = slice(first, last + 1)
        self._shape = (height, last + 1 - first)
        size = height * self._shape[1]
        small = size < (_SPARSE_FROM if rows.is_cpu else _DENSE_ON_A_DEVICE)
        self._is_dense = small or _SPARSE_COST * len(kept) > size
        self.cost = size if self._is_dense else _SPARSE_COST * len(kept)
        self._values: dict[torch.dtype, Tensor] = {}
        if self._is_dense:
            self._places = rows * self._shape[1] + columns - first
        else:
            self._places = (columns - first).int()
            every_row = torch.arange(height + 1, device=rows.device)
            self._starts = torch.searchsorted(rows, every_row, out_int32=True)

    @classmethod
    def parts(cls, rows: Tensor, columns: Tensor, spans: list[slice]) -> list["Matrix"]:
        """These spans of the rows of the matrix that has entries at these places."""
        rows, order = rows.sort(stable=True)
        columns = columns.index_select(0, order)
        found = []
        for span in spans:
            own = slice(
                *torch.searchsorted(rows, rows.new_tensor([span.start, span.stop])).tolist()
            )
            found.append(
                cls(order[own], rows[own] - span.start, columns[own], span.stop - span.start)
            )
        return found

    def filled(self, *values: Tensor) -> "Matrix":
        """With the values of all the matrix's entries, once for each dtype of its products."""
        other = copy.copy(self)
        other._values = {each.dtype: self._arranged(each) for each in values}
        return other

    def _arranged(self, values: Tensor) -> Tensor:
        own = values.index_select(0, self._kept)
        if self._is_dense:
            zeros = own.new_zeros(self._shape[0] * self._shape[1])
            return zeros.scatter_(0, self._places, own).view(self._shape)
        if own.dtype == torch.float32:
            return own
        return torch.sparse_csr_tensor(
            self._starts, self._places, own, self._shape, check_invariants=False
        )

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
