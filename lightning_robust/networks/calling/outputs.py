"""One logit per class, from whatever an ordinary classifier returns."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.networks.calling.modes import eager, eval_mode
from lightning_robust.networks.calling.squashing import SquashWatcher

OUTPUTS = ("logits", "probabilities")
_FIX = "Wrap the network, or pass forward=lambda module, x, batch: ..."
_SUM_TOLERANCE = 0.02  # Probabilities may be in half precision.
_PROBE_SCALES = (1.0, -1.0, 100.0, -100.0)


class _Reading(Enum):
    LOGITS = auto()
    SQUASHED = auto()  # Probabilities whose logits were caught.
    PROBABILITIES = auto()


class Use(Enum):
    """What the outputs are read for. Rounding can tie probabilities whose logits differ."""

    LOGITS = auto()
    ANSWERS = auto()  # Logits whose arg-max is the network's own.
    PROOFS = auto()  # Logits that tie wherever the network's sigmoids may have saturated.
    VALUES = auto()  # The outputs as they are, for a network that does not classify.


class Logits(nn.Module):
    """A module or function, called so that it returns logits of shape (N, C).

    It unwraps `.logits` and dicts, undoes a final softmax or sigmoid, restores a squeezed batch
    of one, and turns a single logit z into (0, z). A compiled network runs eagerly. The network
    keeps its own mode. The first call in each mode looks at the values, and may call the network
    a few more times; later calls cost next to nothing, so keep the wrapper.

    Where probabilities have no logits to catch, several give their logarithms, and a single p
    gives (0, p − ½), which decides in the same way.

    Args:
        net: It is called with x, and with any further arguments that this module gets.
        outputs: "logits" or "probabilities", where the network leaves that open.
    """

    def __init__(self, net: Callable[..., Any], outputs: str | None = None) -> None:
        super().__init__()
        self.net: Any = net
        self.outputs = check_outputs(outputs)
        # A method's module is a child too, so that its weights and its mode are within reach.
        owner = getattr(net, "__self__", None)
        self.owner = owner if isinstance(owner, nn.Module) else None
        self.training = self._mode()
        self._readings: dict[bool, tuple[_Reading, int]] = {}
        self._use = Use.LOGITS

    def used_for(self, use: Use) -> "Logits":
        """The same network, read for another purpose. Both keep what either learns about it."""
        other = copy.copy(self)
        other._use = use
        return other

    def forward(self, x: Tensor, *args: Any) -> Tensor:
        count = len(x)
        if self._use is Use.VALUES:
            with eager():
                return _table(_tensor_in(self.net(x, *args)), count)
        known = self._readings.get(self._mode())
        # With several columns, a softmax that goes unseen cannot change the predicted class.
        settled = known is not None and known[0] is not _Reading.SQUASHED and known[1] > 1
        watcher = SquashWatcher()
        with eager(), nullcontext() if settled or self.outputs == "logits" else watcher:
            returned = self.net(x, *args)
        output = _tensor_in(returned)
        table = _table(output, count)
        classes = table.shape[1]
        scores = watcher.scores_behind(output, classes)
        if scores is not None:
            reading = _Reading.SQUASHED
            if classes > 1 and self._use is Use.ANSWERS:
                scores = _with_winner_of(table, scores)
            elif classes > 1 and self._use is Use.PROOFS and watcher.is_sigmoid(output):
                scores = _short_of_saturation(scores, table.dtype)
            table = scores
        elif known is not None and known[0] is not _Reading.SQUASHED:
            reading = known[0]
        elif self.outputs is None and watcher.is_linear(output):
            reading = _Reading.LOGITS
        else:
            with torch._C.DisableTorchFunction():  # A recording would refuse a look at values.
                reading = self._judge(table.detach(), x, args)
        if count:
            self._readings[self._mode()] = reading, classes
        if reading is _Reading.PROBABILITIES:
            tiny = torch.finfo(table.dtype).tiny
            table = table - 0.5 if classes == 1 else table.clamp(min=tiny).log()
        return nn.functional.pad(table, (1, 0)) if classes == 1 else table

    def _mode(self) -> bool:
        return bool(getattr(self.net if self.owner is None else self.owner, "training", False))

    def _judge(self, table: Tensor, x: Tensor, args: tuple) -> _Reading:
        """What an output is, when no softmax or sigmoid was caught before it."""
        if self.outputs == "logits" or len(table) == 0:
            return _Reading.LOGITS
        single = table.shape[1] == 1
        if self.outputs is None:
            if _is_padded_probability(table) and self._stays(_is_padded_probability, x, args):
                warnings.warn(
                    "the network's first output is always 0 and its second looks like a "
                    "probability, so it always predicts class 1. Return the probability alone.",
                    stacklevel=2,
                )
                return _Reading.LOGITS
            plausible = _could_be_probabilities(table) and not table.isnan().any()
            if not (plausible and self._stays(_could_be_probabilities, x, args)):
                return _Reading.LOGITS
            if single:
                raise ValueError(
                    "the network returns one number per example, always between 0 and 1, so its "
                    "classes may part at 0 or at 0.5. Pass outputs='probabilities' if it is the "
                    "probability of class 1, or outputs='logits' if it is a single logit."
                )
        elif not single and (table < 0).any():
            raise ValueError(
                f"outputs='probabilities', but the network returns {table.min():.4g}. "
                "For logits or log-probabilities, pass outputs='logits'."
            )
        if ((table == 0) | (single & (table == 1))).any():
            warnings.warn(
                "the network returns probabilities that have rounded to 0 or 1, and hides the "
                "logits behind them. Gradients vanish there, so attacks may miss errors. Return "
                "logits, or end in torch's own softmax or sigmoid.",
                stacklevel=2,
            )
        return _Reading.PROBABILITIES

    def _stays(self, looks_so: Callable[[Tensor], bool], x: Tensor, args: tuple) -> bool:
        """Logits can look like probabilities on one batch, but hardly on inputs far from it."""
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        with torch.no_grad(), eager(), eval_mode(self):
            noise *= 1 + x.abs().max()
            is_whole = (x == x.round()).all(0)  # Such a column may hold an embedding's codes.
            if not is_whole.all():
                noise *= ~is_whole
            for scale in _PROBE_SCALES:
                try:
                    returned = self.net(x + scale * noise, *args)
                except (IndexError, RuntimeError):  # A look-up beyond its table shows nothing.
                    continue
                if not looks_so(_table(_tensor_in(returned), len(x))):
                    return False
        return True


def check_outputs(outputs: str | None) -> str | None:
    """A value of the argument `outputs=`."""
    if outputs is not None and outputs not in OUTPUTS:
        raise ValueError(f"outputs must be 'logits' or 'probabilities', not {outputs!r}.")
    return outputs


def _with_winner_of(probabilities: Tensor, scores: Tensor) -> Tensor:
    """The scores, with the probabilities' winner lifted to the top where rounding made it win."""
    plain = scores.detach()
    winner = probabilities.argmax(1, keepdim=True)
    top, leader = plain.max(1, keepdim=True)
    is_winner = winner == torch.arange(scores.shape[1], device=scores.device)
    lifted = top.nextafter(torch.full_like(top, math.inf)) + (scores - plain)
    return torch.where(is_winner & (winner != leader), lifted, scores)


def _short_of_saturation(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """The scores, cut off where their sigmoids have lost half of their digits, or underflow."""
    formats = [torch.finfo(dtype), torch.finfo(scores.dtype)]
    low = math.log(max(each.tiny for each in formats))
    high = -math.log(max(each.eps for each in formats)) / 2
    return scores.clamp(low, high)


def _tensor_in(returned: Any) -> Tensor:
    if isinstance(returned, Mapping) and "logits" in returned:
        returned = returned["logits"]
    elif isinstance(returned, Mapping | tuple | list) and len(returned) == 1:
        [returned] = returned.values() if isinstance(returned, Mapping) else returned
    elif not isinstance(returned, Tensor):
        returned = getattr(returned, "logits", returned)
    if isinstance(returned, Tensor) and returned.is_floating_point():
        return returned
    found = f"a {type(returned).__name__}"
    if isinstance(returned, Tensor):
        found = f"{returned.dtype} values"
    elif isinstance(returned, Mapping):
        found += f" with the keys {list(returned)}"
    raise ValueError(f"the network must return class scores (logits), not {found}. {_FIX}")


def _table(output: Tensor, count: int) -> Tensor:
    """The output with one row per example."""
    if output.ndim == 2 and len(output) == count:
        return output
    if count == 1 and output.ndim < 2:
        return output.reshape(1, -1)
    if output.shape[:1] == (count,) and math.prod(output.shape[2:]) == 1:
        return output.reshape(count, math.prod(output.shape[1:]))
    raise ValueError(
        f"the network must return class scores (logits) of shape ({count}, classes), but "
        f"returned shape {tuple(output.shape)}. {_FIX}"
    )


def _is_padded_probability(table: Tensor) -> bool:
    return table.shape[1] == 2 and not table[:, 0].any() and _could_be_probabilities(table[:, 1:])


def _could_be_probabilities(table: Tensor) -> bool:
    """NaN counts for nothing, since a far input may overflow a softmax written by hand."""
    if ((table < 0) | (table > 1 + _SUM_TOLERANCE)).any():
        return False
    return table.shape[1] == 1 or not ((table.sum(1) - 1).abs() > _SUM_TOLERANCE).any()
