"""A layer's rows over the variables before it, in the form that multiplies fastest."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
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


class _Runs(NamedTuple):
    """A product's terms in the order of its results: the place of each value, and what it meets."""

    places: Tensor
    sources: Tensor
    starts: Tensor

    def times(self, values: Tensor, columns: Tensor) -> Tensor:
        """From the values at `places`."""
        if values.dtype == torch.float32:  # This kernel is twice as fast as that of sparse tensors.
            return functional.embedding_bag(
                self.sources,
                columns,
                self.starts,
                mode="sum",
                per_sample_weights=values,
                include_last_offset=True,
            )
        shape = (len(self.starts) - 1, len(columns))
        parts = (self.starts, self.sources, values)
        return torch.sparse_csr_tensor(*parts, shape, check_invariants=False) @ columns


class Pattern:
    """The columns (n, K) of a sparse matrix's entries. Each row has `counts` of them, then 0s."""

    def __init__(self, columns: Tensor, counts: Tensor, width: int) -> None:
        self.columns = columns
        self.terms = int(counts.sum())
        self._counts = counts
        self._width = width
        self._runs: dict[tuple[int, bool], _Runs] = {}

    def runs(self, ways: int, transposed: bool) -> _Runs:
        if (ways, transposed) not in self._runs:
            runs = self._backward(ways) if transposed else self._forward(ways)
            self._runs[ways, transposed] = _Runs(*(part.int() for part in runs))
        return self._runs[ways, transposed]

    def _forward(self, ways: int) -> _Runs:
        counts = self._counts.repeat_interleave(ways)
        used = torch.arange(self.columns.shape[1], device=counts.device) < counts[:, None]
        places = used.flatten().nonzero()[:, 0]
        sources = self.columns.repeat(1, ways).flatten().index_select(0, places)
        return _Runs(places, sources, functional.pad(counts.cumsum(0), (1, 0)))

    def _backward(self, ways: int) -> _Runs:
        length = self.columns.shape[1]
        if ways == 1:
            places, columns, _ = self.runs(1, transposed=False)
            places = places.index_select(0, columns.argsort(stable=True))
            starts = functional.pad(columns.bincount(minlength=self._width).cumsum(0), (1, 0))
            return _Runs(places, places // length, starts)
        places, rows, starts = self.runs(1, transposed=True)
        firsts = places + rows * ((ways - 1) * length)
        places = torch.stack([firsts + way * length for way in range(ways)], 1).flatten()
        rows = torch.stack([rows * ways + way for way in range(ways)], 1).flatten()
        return _Runs(places, rows, starts * ways)


@dataclass(frozen=True, eq=False)
class Matrix:
    """For each of n neurons its row and, as a second way, perhaps its plane.

    Attributes:
        values: (n, ways, K). Only products with one column follow a change of them in place.
        width: The variables that it reads are the first so many.
        pattern: None if it is dense.
    """

    values: Tensor
    width: int
    pattern: Pattern | None = None

    @classmethod
    def of(cls, entries: Entries, height: int, width: int) -> "Matrix":
        """The entries of each row must follow one another."""
        rows, columns, values = entries
        size = height * width
        small = size < (_SPARSE_FROM if rows.is_cpu else _DENSE_ON_A_DEVICE)
        if small or _SPARSE_COST * len(rows) > size or not len(rows):
            dense = values.new_zeros(size).scatter_(0, rows * width + columns, values)
            return cls(dense.view(height, 1, width), width)
        owners, lengths = rows.unique_consecutive(return_counts=True)
        counts = rows.new_zeros(height).index_copy_(0, owners, lengths)
        length = int(counts.max())
        shifts = (owners * length - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
        places = torch.arange(len(rows), device=rows.device) + shifts
        values, columns = (
            part.new_zeros(height * length).scatter_(0, places, part).view(height, length)
            for part in (values, columns)
        )
        return cls(values[:, None], width, Pattern(columns, counts, width))

    @property
    def cost(self) -> float:
        """That of a product with one of many columns."""
        if self.pattern is None:
            return self.values.numel()
        return _SPARSE_COST * self.pattern.terms * self.values.shape[1]

    def with_values(self, values: Tensor) -> "Matrix":
        return replace(self, values=values)

    def met(self, variables: Tensor) -> Tensor:
        """(n or 1, K): from (V,), the number that each entry meets."""
        if self.pattern is None:
            return variables[None, : self.width]
        return variables.index_select(0, self.pattern.columns.view(-1)).view(len(self.values), -1)

    def dense_rows(self, neurons: Tensor | slice) -> Tensor:
        """(neurons, width), without the planes."""
        values = self.values[neurons, 0]
        if self.pattern is None:
            return values
        zeros = values.new_zeros(len(values), self.width)
        return zeros.scatter_add_(1, self.pattern.columns[neurons], values)

    def __matmul__(self, variables: Tensor) -> Tensor:
        """(n, ways, B) from (V, B)."""
        own = self._in(variables.dtype)
        shape = (*own.values.shape[:2], -1)
        if self.pattern is None:
            return (own.values.flatten(0, 1) @ variables[: self.width]).view(shape)
        if variables.shape[1] == 1:
            return (own.values * self.met(variables[:, 0])[:, None]).sum(2, keepdim=True)
        runs, values = own._forward
        return runs.times(values, variables[: self.width]).view(shape)

    def add_transposed(self, multipliers: Tensor, coefficients: Tensor) -> None:
        """Add these multiples (n, ways, B) of the rows and planes to the coefficients (V, B)."""
        own = self._in(multipliers.dtype)
        total = coefficients[: self.width]
        if self.pattern is None:
            total.addmm_(own.values.flatten(0, 1).T, multipliers.flatten(0, 1))
        elif multipliers.shape[2] == 1:
            terms = (own.values * multipliers).sum(1)
            total[:, 0].scatter_add_(0, self.pattern.columns.view(-1), terms.view(-1))
        else:
            runs, values = own._backward
            total += runs.times(values, multipliers.flatten(0, 1))

    def _in(self, dtype: torch.dtype) -> "Matrix":
        """Float32 values cannot serve a float64 product, so nothing is proved with them."""
        return self if dtype == self.values.dtype else {torch.float32: self._single}[dtype]

    @cached_property
    def _single(self) -> "Matrix":
        return self.with_values(self.values.float())

    @cached_property
    def _forward(self) -> tuple[_Runs, Tensor]:
        return self._arranged(transposed=False)

    @cached_property
    def _backward(self) -> tuple[_Runs, Tensor]:
        return self._arranged(transposed=True)

    def _arranged(self, transposed: bool) -> tuple[_Runs, Tensor]:
        assert self.pattern is not None
        runs = self.pattern.runs(self.values.shape[1], transposed)
        return runs, self.values.flatten().index_select(0, runs.places)
