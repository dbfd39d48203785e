"""Products of matrices, however they are written."""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.idioms import Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.translation import (
    Site,
    require,
)


def linear(site: Site, x: Any, weight: Any, bias: Any = None) -> Node | list[Node]:
    is_constant = not (isinstance(weight, Value) or isinstance(bias, Value))
    if is_constant and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return nodes.Weighted((x.node,), functional.linear, weight, bias)
    return site.expand(_linear, site.varying(x), weight, bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = x @ weight.t()
    return product if bias is None else product + bias


def matmul(site: Site, a: Any, b: Any) -> Node | list[Node]:
    if isinstance(b, Tensor) and b.ndim == 2:
        return nodes.Weighted((a.node,), functional.linear, b.T, None)
    ranks = [(x.sample if isinstance(x, Value) else x).ndim for x in (a, b)]
    if ranks[1] == 1:
        return site.expand(lambda a, b: (a @ b[:, None]).squeeze(-1), a, b)
    if ranks[0] == 1:
        return site.expand(lambda a, b: (a[None] @ b).squeeze(-2), a, b)
    if isinstance(a, Tensor) and a.ndim == 2:
        return site.expand(lambda a, b: (b.mT @ a.T).mT, a, b)
    left, right = (site.varying(x).node for x in (a, b))
    return nodes.MatMul((left, right), averages=_are_probabilities(left))


def _are_probabilities(node: Node) -> bool:
    while isinstance(node, nodes.Move) and node.keeps_rows:
        node = node.inputs[0]
    return isinstance(node, nodes.Softmax)


def added_product(
    base: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product + base * beta if beta else product


def einsum(site: Site, equation: str, *operands: Any) -> list[Node]:
    given = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    # The running product starts with a node, so that no product of constants is rounded unseen.
    first = next(place for place, operand in enumerate(given) if isinstance(operand, Value))
    return site.expand(_einsum, equation, given, first)


class _Labelled(NamedTuple):
    """A tensor with a letter for each dimension."""

    tensor: Tensor
    letters: str

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """With one dimension for each group of letters."""
        order = [self.letters.index(letter) for group in groups for letter in group]
        tensor = self.tensor if order == sorted(order) else self.tensor.permute(order)
        return tensor.reshape([math.prod(self.sizes(group)) for group in groups])

    def sizes(self, letters: Sequence[str]) -> list[int]:
        return [self.tensor.shape[self.letters.index(letter)] for letter in letters]

    def summed_but_for(self, needed: str) -> "_Labelled":
        dims = [dim for dim, letter in enumerate(self.letters) if letter not in needed]
        kept = "".join(letter for letter in self.letters if letter in needed)
        return _Labelled(self.tensor.sum(dims), kept) if dims else self


def _einsum(equation: str, tensors: list[Tensor], first: int) -> Tensor:
    terms, output = _spelled_out(equation, tensors)
    operands = list(map(_Labelled, tensors, terms))
    result = operands.pop(first)
    while operands:
        other = operands.pop(0)
        needed = output + "".join(operand.letters for operand in operands)
        result = result.summed_but_for(needed + other.letters)
        result = _contracted(result, other.summed_but_for(needed + result.letters), needed)
    return result.summed_but_for(output).arranged(*output)


def _spelled_out(equation: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with digits in place of an ellipsis."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        single = (letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        output = "..." + "".join(sorted(single))
    terms = []
    most = 0
    for term, tensor in zip(left.split(","), tensors, strict=True):
        count = tensor.ndim - len(term.replace("...", ""))
        most = max(most, count)
        terms.append(term.replace("...", string.digits[:count][::-1]))
        require(len(set(terms[-1])) == tensor.ndim, "it takes a diagonal")
    return terms, output.replace("...", string.digits[:most][::-1])


def _contracted(a: _Labelled, b: _Labelled, needed: str) -> _Labelled:
    shared = [letter for letter in a.letters if letter in b.letters]
    stack = [letter for letter in shared if letter in needed]
    inner = [letter for letter in shared if letter not in needed]
    rows = [letter for letter in a.letters if letter not in shared]
    columns = [letter for letter in b.letters if letter not in shared]
    require(a.sizes(inner) == b.sizes(inner), "it broadcasts a dimension that it sums over")
    product = a.arranged(*stack, rows, inner) @ b.arranged(*stack, inner, columns)
    shape = [*product.shape[:-2], *a.sizes(rows), *b.sizes(columns)]
    return _Labelled(product.reshape(shape), "".join(stack + rows + columns))
