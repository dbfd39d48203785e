"""Base classes that both `pytorch_lightning` and `lightning.pytorch` take as their own.

The two are copies of one code, and each Trainer accepts only subclasses of its own classes. Where
`lightning` is installed, ours derive from both. It is never required.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
from lightning_utilities.core import rank_zero

from lightning_robust.trainer.lightning_state import attached_trainer


def _unified() -> ModuleType | None:
    # Importing it moves every Trainer's notices to its own logger, which the user has not set up.
    notices = rank_zero.log
    try:
        import lightning.pytorch
    except ImportError:
        return None
    finally:
        rank_zero.log = notices
    return lightning.pytorch


_UNIFIED: Any = _unified()


class _Inherited:
    """A method that comes from the namespace of the object's Trainer.

    Lightning tells whether a hook is overridden by comparing its code with its own class's. The
    other namespace's default would pass for an override, and be run in place of the user's.
    """

    def __init__(self, own: Callable[..., Any], unified: Callable[..., Any]) -> None:
        self._own = own
        self._unified = unified

    def __set_name__(self, base: type, name: str) -> None:
        self._base = base
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        # A subclass may list further bases after ours, with hooks of their own.
        for base in owner.__mro__[owner.__mro__.index(self._base) + 1 :]:
            if self._name in vars(base) and base not in self._base.__mro__:
                return vars(base)[self._name].__get__(instance, owner)
        trainer = None if instance is None else attached_trainer(instance)
        method = self._unified if isinstance(trainer, _UNIFIED.Trainer) else self._own
        return method.__get__(instance, owner)


def _of_both(name: str, *, knows_trainer: bool = True) -> Any:
    own = getattr(pl, name)
    if _UNIFIED is None:
        return own
    unified = getattr(_UNIFIED, name)
    members: dict[str, Any] = {"__module__": __name__}
    for key in dir(own) if knows_trainer else ():
        method = inspect.getattr_static(own, key)
        # The others, such as `to`, are torch's, or pass through both namespaces by `super()`.
        is_hook = inspect.isfunction(method) and method.__module__.startswith(pl.__name__)
        if is_hook and not key.startswith("__") and hasattr(unified, key):
            members[key] = _Inherited(method, getattr(unified, key))
    return type(name, (own, unified), members)


if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningDataModule, LightningModule
else:
    Callback = _of_both("Callback", knows_trainer=False)
    LightningDataModule = _of_both("LightningDataModule")
    LightningModule = _of_both("LightningModule")

__all__ = ["Callback", "LightningDataModule", "LightningModule", "namespace_of", "register_logger"]


def register_logger(logger: type) -> None:
    """Make a subclass of one namespace's MLFlowLogger count as the other's too."""
    if _UNIFIED is not None:
        _UNIFIED.loggers.MLFlowLogger.register(logger)


def namespace_of(*objects: Any) -> ModuleType:
    """The namespace for a Trainer that gets these callbacks, loggers, strategies and the like."""

    def packages(value: Any) -> set[str]:
        return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}

    is_unified = any(
        "lightning" in found and pl.__name__ not in found for found in map(packages, objects)
    )
    return _UNIFIED if is_unified else pl
