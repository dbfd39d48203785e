"""How many examples a network can take at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These compute about so many values for each one that they return.
_FUSED = ("lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward")
_HIDDEN_VALUES = 16


def values_per_example(net: Callable[[Tensor, Tensor], Any], x: Tensor) -> int:
    """About how many values `net(x[rows], rows)` computes for each example."""
    counts = []
    for size in (2, 3):
        rows = torch.zeros(size, dtype=torch.int64, device=x.device)
        points = x[rows]
        with torch.no_grad(), _Counter() as counter:
            net(points, rows)
        counts.append(counter.values)
    # TorchScript hides its work from the count.
    return max(counts[1] - counts[0], 8 * x[0].numel(), 1)


class _Counter(TorchFunctionMode):
    values = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.values += result.numel()
        elif isinstance(result, tuple) and getattr(func, "__name__", "") in _FUSED:
            self.values += _HIDDEN_VALUES * result[0].numel()
        return result
