"""What the callbacks on a user's module share: their options, and how they call the module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor

from lightning_robust.networks.calling.outputs import check_outputs
from lightning_robust.networks.calling.target import BatchNet, Net, read_as, undisturbed
from lightning_robust.networks.model import logits_source
from lightning_robust.threat.region import Normalization, plain_normalization
from lightning_robust.tracking.settings import log_settings
from lightning_robust.trainer.batches import Forward, Key, on_batch
from lightning_robust.trainer.namespaces import Callback
from lightning_robust.trainer.strategies import check_strategy


class BatchCallback(Callback):
    """A callback that reads a module's batches, in `pytorch_lightning` or `lightning.pytorch`."""

    def __init__(
        self,
        input_key: Key = 0,
        target_key: Key = 1,
        forward: Forward | None = None,
        normalized: Normalization | None = None,
        outputs: str | None = None,
    ) -> None:
        if not (forward is None or callable(forward)):
            raise TypeError("forward must be a function (module, x, batch) that returns logits.")
        self.input_key = input_key
        self.target_key = target_key
        self.forward = forward
        self.normalized = plain_normalization(normalized)
        self.outputs = check_outputs(outputs)

    def settings(self) -> dict[str, Any]:
        """What is logged as the run's parameters. A subclass adds its own."""
        names = ("input_key", "target_key", "forward", "normalized", "outputs")
        return {name: getattr(self, name) for name in names}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        check_strategy(trainer, self)
        log_settings(trainer, self, **self.settings())

    def _require_forward(self, module: Any) -> None:
        if self.forward is None and not overrides(module, "forward"):
            raise ValueError(
                f"{type(module).__name__} has no forward method. Add one, or give "
                f"{type(self).__name__} forward=lambda module, x, batch: module.net(x)."
            )

    def _network(self, trainer: Any, module: Any, batch: Any, size: int) -> Net:
        """The module as a function from inputs to logits, in its own mode and precision."""
        self._require_forward(module)
        forward = self.forward and on_batch(self.forward, module, batch, size)

        def call(*args: Any) -> Tensor:
            # Lightning runs callbacks outside autocast.
            with trainer.precision_plugin.forward_context():
                return (forward or logits_source(module))(*args)

        return read_as(call if forward is None else BatchNet(call), self.outputs)

    @contextmanager
    def _undisturbed(self, module: Any, x: Any) -> Iterator[None]:
        """Put the module in eval mode, and leave no trace in it or in any global random state."""
        with isolate_rng(include_cuda=False), undisturbed(module, getattr(x, "device", None)):
            yield


def overrides(module: Any, name: str) -> bool:
    """Whether a LightningModule, of either namespace, has its own method of this name."""
    method = getattr(module, name, None)
    return method is not None and getattr(method, "__qualname__", "") != f"LightningModule.{name}"
