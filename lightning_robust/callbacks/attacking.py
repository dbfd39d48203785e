"""What the two attacking callbacks share: their options, and how they call a user's module."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor

from lightning_robust.attacks.base import Attack
from lightning_robust.attacks.network import BatchNet, Net, undisturbed
from lightning_robust.attacks.torchattack import adopt, is_torchattack
from lightning_robust.callbacks.batches import Key, select_rows
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization, plain_normalization

Forward = Callable[[Any, Tensor, Any], Tensor]

# Each namespace's Trainer accepts only subclasses of its own Callback.
_BASES: list[type] = [pl.Callback]
if find_spec("lightning") and find_spec("lightning.pytorch"):
    import lightning.pytorch

    _BASES.append(lightning.pytorch.Callback)


class AttackingCallback(*_BASES):  # type: ignore[misc]
    """A callback that attacks a module's batches, in `pytorch_lightning` or `lightning.pytorch`."""

    def __init__(
        self,
        input_key: Key,
        target_key: Key,
        forward: Forward | None,
        normalized: Normalization | None,
    ) -> None:
        if not (forward is None or callable(forward)):
            raise TypeError("forward must be a function (module, x, batch) that returns logits.")
        self.input_key, self.target_key, self.forward = input_key, target_key, forward
        self.normalized = plain_normalization(normalized)

    def _accept(self, attack: Any) -> Threat | Attack:
        """A threat as it is, or an attack that knows of the callback's normalisation."""
        if isinstance(attack, Threat):
            return attack
        if is_torchattack(attack):
            attack = adopt(attack)
        if not isinstance(attack, Attack):
            raise TypeError(
                f"{type(self).__name__} needs a Threat, such as Threat('linf', 0.1), or an attack, "
                f"such as PGD(threat), but got {attack!r}."
            )
        if self.normalized is None or attack.normalized == self.normalized:
            return attack
        if attack.normalized is not None:
            raise ValueError("the attack and the callback have different normalized=. Give one.")
        attack = copy.copy(attack)
        attack.normalized = self.normalized
        return attack

    @contextmanager
    def _network(self, trainer: Any, module: Any, batch: Any, x: Tensor) -> Iterator[Net]:
        """The module as a function from inputs to logits, in eval mode and its own precision."""
        own = module.scores if getattr(module, "returns_shares", False) else module
        if self.forward is None and not overrides(module, "forward"):
            raise ValueError(
                f"{type(module).__name__} has no forward method. Add one, or give "
                f"{type(self).__name__} forward=lambda module, x, batch: module.net(x)."
            )

        def logits(points: Tensor, rows: Tensor | None = None) -> Tensor:
            # Lightning runs callbacks outside autocast.
            with trainer.precision_plugin.forward_context():
                if self.forward is None:
                    return own(points)
                part = batch if rows is None else select_rows(batch, rows, len(x))
                return self.forward(module, points, part)

        with isolate_rng(include_cuda=False), undisturbed(module, x.device):
            yield logits if self.forward is None else BatchNet(logits)


def overrides(module: Any, name: str) -> bool:
    """Whether a LightningModule, of either namespace, has its own method of this name."""
    method = getattr(module, name, None)
    return method is not None and getattr(method, "__qualname__", "") != f"LightningModule.{name}"
