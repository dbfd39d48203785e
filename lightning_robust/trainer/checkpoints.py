"""Checkpoints that name their format and kind, and load without running code."""

import inspect
import pickle
from pathlib import Path
from typing import IO, Any, Self

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.cloud_io import get_filesystem

from lightning_robust.core.files import replacing
from lightning_robust.trainer.namespaces import LightningModule

NEWEST_FORMAT = 3
_STAMP = "lightning_robust"
# A constructor's arguments that grant trust begin so. Only the caller may set them.
_GRANTS = ("trust", "allow_")


class CheckpointedModule(LightningModule):
    """The base of our modules. Subclasses call `super()` in both checkpoint hooks."""

    _format = 1
    # Whether its checkpoint may hold training rows, which keeps it out of a shared store.
    holds_rows = True

    def _for_sharing(self) -> Self:
        """The module as a store that gets no rows may have it."""
        return self

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_STAMP] = {"format": self._format, "kind": type(self).__name__}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        name = "the checkpoint"
        _require_kind(type(self), _kind(checkpoint, name, self._format), name)

    @classmethod
    def load_from_checkpoint(
        cls, checkpoint_path: str | Path | IO[bytes], *args: Any, **kwargs: Any
    ) -> Self:
        """Rebuild a module from a file. Only tensors and plain values are read, never code.

        Args:
            checkpoint_path: A file written by `save` or by a Trainer.
            *args: As in Lightning.
            **kwargs: As in Lightning: `map_location`, `strict`, and the constructor's arguments
                that a checkpoint cannot hold, such as `net`.
        """
        # Before Lightning calls the constructor, which would fail on another kind's arguments.
        _require_kind(cls, checkpoint_kind(checkpoint_path, cls._format), str(checkpoint_path))
        # Lightning lets the file set every argument that the caller leaves out.
        for name, parameter in inspect.signature(cls.__init__).parameters.items():
            if name.startswith(_GRANTS):
                kwargs.setdefault(name, parameter.default)
        # It would import the instantiator that the file names, and that in turn any class.
        kwargs["_instantiator"] = None
        kwargs["weights_only"] = True
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def save(self, path: str | Path) -> None:
        """Write a checkpoint for `load_from_checkpoint`, atomically and without a Trainer.

        Args:
            path: The file to write. Missing folders are created.
        """
        checkpoint = {
            "pytorch-lightning_version": pl.__version__,
            "state_dict": self.state_dict(),
            self.CHECKPOINT_HYPER_PARAMS_KEY: dict(self.hparams),
        }
        self.on_save_checkpoint(checkpoint)
        with replacing(path) as partial:
            torch.save(checkpoint, partial)
            code = torch.serialization.get_unsafe_globals_in_checkpoint(partial)
            if code:
                raise ValueError(
                    f"the checkpoint would not load, since it holds {', '.join(sorted(code))}. "
                    "Keep only tensors and plain values in the hyperparameters."
                )


def checkpoint_kind(source: str | Path | IO[bytes], newest: int = NEWEST_FORMAT) -> str:
    """The name of the class that wrote a checkpoint. Refuses a file that we cannot load."""
    if isinstance(source, str | Path):
        with get_filesystem(source).open(str(source), "rb") as file:
            return _read_kind(file, str(source), newest)
    start = source.tell()
    kind = _read_kind(source, "the checkpoint", newest)
    source.seek(start)
    return kind


def _read_kind(file: IO[bytes], name: str, newest: int) -> str:
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{name} is not a checkpoint of tensors and plain values. It is damaged, or it holds "
            "pickled code, which is never loaded."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Torch's reader fails in many ways, by where the damage is.
        raise ValueError(f"{name} is truncated, damaged or not a checkpoint.") from error
    return _kind(checkpoint, name, newest)


def _kind(checkpoint: Any, name: str, newest: int) -> str:
    match checkpoint.get(_STAMP) if isinstance(checkpoint, dict) else None:
        case {"format": int(version)} if version > newest:
            raise ValueError(
                f"{name} has the newer format {version}, and this version reads up to {newest}. "
                "Upgrade lightning_robust."
            )
        case {"format": int(), "kind": str(kind)}:
            return kind
    raise ValueError(f"{name} was not written by a lightning_robust module.")


def _require_kind(cls: type, kind: str, name: str) -> None:
    if kind not in (base.__name__ for base in cls.__mro__):
        raise ValueError(f"{name} holds a {kind}, not a {cls.__name__}. Load it with {kind}.")
