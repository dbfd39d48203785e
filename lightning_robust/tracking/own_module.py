"""What `mlflow_logger(log_model=True)` keeps of the module that a Trainer has fitted."""

import tempfile
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_robust.tracking.artifacts import log_file, log_model
from lightning_robust.tracking.models import log_network
from lightning_robust.tracking.status import best_effort
from lightning_robust.trainer.batches import entry
from lightning_robust.trainer.checkpoints import CheckpointedModule

WEIGHTS_ARTIFACT = "weights.ckpt"


def log_fitted(logger: Any, trainer: Any) -> None:
    """Attach the module as it stands at the end of a fit, and log it as an MLflow model."""
    if trainer is None:
        raise ValueError("Trainer(enable_autolog_hparams=False) hides it from the logger.")
    if trainer.state.fn != "fit":
        return
    module = trainer.lightning_module
    if isinstance(module, CheckpointedModule):
        if getattr(module, "returns_shares", False):  # The others log themselves, or are priors.
            log_model(logger, module, _example(trainer))
        return
    checkpoint = {
        "pytorch-lightning_version": pl.__version__,
        "state_dict": module.state_dict(),
        "hyper_parameters": {k: v for k, v in module.hparams.items() if _is_plain(v)},
    }
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(checkpoint, Path(scratch, WEIGHTS_ARTIFACT))
        log_file(logger, Path(scratch, WEIGHTS_ARTIFACT))
    with best_effort("the module as a model (its weights are logged)"):
        log_network(logger, module, _example(trainer))


def load_weights(path: Path, net: nn.Module) -> nn.Module:
    """Fill `net` from a file that `log_fitted` wrote."""
    net.load_state_dict(torch.load(path, map_location="cpu", weights_only=True)["state_dict"])
    return net


def _example(trainer: Any) -> Tensor:
    """Some inputs, read without moving the loader on or drawing from a global generator."""
    if isinstance(given := trainer.lightning_module.example_input_array, Tensor):
        return given
    loader = trainer.train_dataloader
    try:
        with isolate_rng(include_cuda=False):
            first = loader.dataset[0]
            x = entry(first if loader.batch_sampler is None else loader.collate_fn([first]), 0)
        return x[:2].clone()
    except Exception as error:  # The data set and its batches are the user's, and can be anything.
        raise ValueError(
            "its inputs cannot be read from the training data. Set the module's "
            "example_input_array to a tensor that forward takes."
        ) from error


def _is_plain(value: Any) -> bool:
    """Whether it loads without running code."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)
