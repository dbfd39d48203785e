"""Asking a user's network for logits and input gradients, and leaving no trace in it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import MaskedGradientWarning
from lightning_robust.core.labels import class_indices
from lightning_robust.networks.calling.checks import check_clean_outputs
from lightning_robust.networks.calling.modes import eval_mode
from lightning_robust.networks.calling.outputs import Logits, Use
from lightning_robust.threat.specification import KeepsLabel, Specification

Net = Callable[[Tensor], Tensor]


@contextmanager
def undisturbed(net: Any, device: Any) -> Iterator[None]:
    """Leave inference mode and put a module in eval mode; then restore modes and the RNG."""
    module = getattr(net, "__self__", net)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        device = device if isinstance(device, torch.device) else torch.device("cpu")
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        # A cast cached here without its graph would cut the weights out of the training step.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if isinstance(module, nn.Module):
            stack.enter_context(eval_mode(module))
        yield


class _CloneInferenceTensors(TorchFunctionMode):
    """Autograd cannot save a tensor made in inference mode, wherever the network keeps it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.detach().clone() if t.is_inference() else t, (args, kwargs or {})
        )
        return func(*args, **kwargs)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN has no backward pass for a recurrent layer in eval mode, but torch's own code does."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


class _StraightThrough(TorchFunctionMode):
    """Rounding keeps its values, and gets the identity's gradient (Athalye et al., 2018)."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name.removesuffix("_") not in _STEPS or not args or not args[0].requires_grad:
            return func(*args, **kwargs)
        x = args[0]
        rounded = func(x.detach(), *args[1:], **kwargs)
        return x if name.endswith("_") else rounded + (x - x.detach())


_STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign"}
_NO_GRADIENT = "every gradient is zero"
# Each slows the network down, so it is used only after this complaint, which is mostly torch's.
_WORKAROUNDS: dict[str, Callable[[], Any]] = {
    "inference tensor": _CloneInferenceTensors,
    "cudnn rnn backward": _without_cudnn,
    _NO_GRADIENT: _StraightThrough,
}


@dataclass(frozen=True)
class BatchNet:
    """A network that reads more of a batch than x, and so must know which rows x stands for."""

    forward: Callable[[Tensor, Tensor | None], Tensor]

    def __call__(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        return self.forward(x, rows)

    def on_rows(self, chosen: Tensor) -> "BatchNet":
        """The network for a batch of only these rows."""
        return BatchNet(lambda x, rows: self(x, chosen if rows is None else chosen[rows]))


def read_as(net: Callable[..., Any], outputs: str | None = None) -> Net:
    """The network as one that returns logits. A BatchNet stays a BatchNet."""
    if isinstance(net, BatchNet):
        return BatchNet(read_as(net.forward, outputs))  # type: ignore[arg-type]
    return net if isinstance(net, Logits) and outputs is None else Logits(net, outputs)


def used_for(net: Net, use: Use) -> Net:
    """A result of `read_as`, read for another purpose."""
    if isinstance(net, BatchNet):
        return BatchNet(used_for(net.forward, use))  # type: ignore[arg-type]
    return net.used_for(use) if isinstance(net, Logits) else net


@dataclass
class Target:
    """A network, and what must hold of the examples under attack. It takes a Region's flat points.

    Attributes:
        deadline: An attack with many steps stops at it, and returns the best that it has.
    """

    net: Net
    specification: Specification
    shape: torch.Size
    dtype: torch.dtype
    rows: Tensor
    deadline: Deadline = field(default_factory=Deadline)
    workarounds: set[str] = field(default_factory=set)  # Shared by the target's parts.

    @classmethod
    def of(cls, net: Net, x: Tensor, y: Specification | Tensor) -> "Target":
        if not isinstance(y, Specification):
            y = KeepsLabel(class_indices(y, len(x)).to(x.device, copy=True))
        y = y.for_examples(len(x))
        net = read_as(net)
        if not y.classifies:
            net = used_for(net, Use.VALUES)
        return cls(net, y, x.shape[1:], x.dtype, torch.arange(len(x), device=x.device))

    def __getitem__(self, rows: Tensor | slice) -> "Target":
        return replace(self, specification=self.specification[rows], rows=self.rows[rows])

    @property
    def y(self) -> Tensor:
        """(N,), int64: the labels, for an attack that can only change a label."""
        if not isinstance(self.specification, KeepsLabel):
            raise ValueError("this attack needs class labels. Use MarginAttack or PGD.")
        return self.specification.classes_on(self.rows.device)

    def leads(self, logits: Tensor) -> Tensor:
        """(N, G): how far each group is broken, in float32 or better."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return -self.specification.margins(logits)

    def logits(self, points: Tensor) -> Tensor:
        if len(points) == 1:  # Attacks drop examples, and a network's squeeze() breaks on the last.
            logits = self[self.rows.new_zeros(2)].logits(torch.cat([points, points]))
            return logits[:1]
        # A copy, since a network may work on its input in place.
        x = points.to(self.dtype, copy=True).reshape(-1, *self.shape)
        args = (x, self.rows) if isinstance(self.net, BatchNet) else (x,)
        try:
            with ExitStack() as stack:
                for complaint in self.workarounds:
                    stack.enter_context(_WORKAROUNDS[complaint]())
                return self.net(*args)
        except RuntimeError as error:
            self._work_around(error)
        return self.logits(points)

    def inspect(self, points: Tensor) -> tuple[Tensor, bool]:
        """The checked logits of clean points, and whether a second call gives others."""
        logits = self.logits(points)
        check_clean_outputs(logits, self.specification)
        return logits, not torch.allclose(logits, self.logits(points), rtol=1e-4, atol=1e-6)

    def mean_logits(self, points: Tensor, calls: int) -> Tensor:
        return torch.stack([self.logits(points) for _ in range(calls)]).mean(0)

    def gradient(self, points: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of `loss(logits)` for each point. It is 0 where NaN."""
        points = points.detach().requires_grad_()
        with torch.enable_grad():
            logits = self.logits(points)
            total = loss(logits).sum()
        gradient = None
        if total.requires_grad:
            try:
                (gradient,) = torch.autograd.grad(total, points, allow_unused=True)
            except RuntimeError as error:
                self._work_around(error)
                return self.gradient(points, loss)
        if gradient is not None and _NO_GRADIENT not in self.workarounds and not gradient.any():
            self.workarounds.add(_NO_GRADIENT)
            return self.gradient(points, loss)
        if gradient is None:
            warnings.warn(
                "Masked gradients: the network's output has no gradient for its input. Look for "
                "detach(), no_grad() or an arg-max in its forward.",
                MaskedGradientWarning,
                stacklevel=2,
            )
            gradient = torch.zeros_like(points)
        return logits.detach(), gradient.nan_to_num(0.0, 1e30, -1e30)

    def rehearse(self, points: Tensor) -> None:
        """Take up the workarounds that a gradient needs, before other code differentiates it."""
        with warnings.catch_warnings(), suppress(RuntimeError):  # It may have no gradient at all.
            warnings.simplefilter("ignore", MaskedGradientWarning)
            self[:2].gradient(points[:2], torch.sum)

    def _work_around(self, error: RuntimeError) -> None:
        """Take up the workaround for this error, or raise it if there is no new one."""
        new = {text for text in _WORKAROUNDS if text in str(error).lower()} - self.workarounds
        if not new:
            raise error
        self.workarounds |= new
