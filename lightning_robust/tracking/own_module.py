"""What `mlflow_logger(log_model=True)` keeps of the module that a Trainer has fitted or tested."""

import tempfile
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.tracking.artifacts import log_checkpoint, log_model, log_network
from lightning_robust.tracking.status import best_effort
from lightning_robust.trainer.batches import entry
from lightning_robust.trainer.checkpoints import CheckpointedModule
from lightning_robust.trainer.lightning_state import stage_loader

WEIGHTS_ARTIFACT = "weights.ckpt"
_WEIGHTS_TAG = "weights_fingerprint"


def log_module(logger: Any, trainer: Any) -> None:
    """At a stage's end, make the run's model the one that its latest figures describe.

    A validation does not replace a model that has test figures.
    """
    if trainer is None:
        raise ValueError("Trainer(enable_autolog_hparams=False) hides it from the logger.")
    stage = trainer.state.fn
    run = logger.experiment.get_run(logger.run_id).data
    logged, _, logged_in = run.tags.get(_WEIGHTS_TAG, "").partition(" ")
    if stage == "predict" or (stage == "validate" and logged_in == "test"):
        return
    module = trainer.lightning_module
    weights = _weights_fingerprint(module)
    if not isinstance(module, CheckpointedModule):
        if weights != logged:
            _log_own(logger, trainer)
    elif getattr(module, "returns_shares", False):
        if weights != logged:
            log_model(logger, module, _example(trainer))
    elif hasattr(module, "fit") and stage != "fit" and trainer.ckpt_path is not None:
        log_model(logger, module, _example(trainer))  # After a fit, these log themselves.
    logger.experiment.set_tag(logger.run_id, _WEIGHTS_TAG, f"{weights} {stage.value}")


def _weights_fingerprint(module: nn.Module) -> str:
    tensors = [value for value in module.state_dict().values() if isinstance(value, Tensor)]
    return fingerprint(*(t.dequantize() if t.is_quantized else t.to_dense() for t in tensors))


def _log_own(logger: Any, trainer: Any) -> None:
    module = trainer.lightning_module
    checkpoint = {
        "pytorch-lightning_version": pl.__version__,
        "state_dict": module.state_dict(),
        "hyper_parameters": {k: v for k, v in module.hparams.items() if _is_plain(v)},
    }
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, WEIGHTS_ARTIFACT)
        torch.save(checkpoint, path)
        log_checkpoint(logger, path, holds_rows=False)
    with best_effort("the module as a model (its weights are logged)"):
        log_network(logger, module, _example(trainer))


def load_weights(path: Path, net: nn.Module) -> nn.Module:
    """Fill `net` from a file that `log_module` wrote."""
    net.load_state_dict(torch.load(path, map_location="cpu", weights_only=True)["state_dict"])
    return net


def _example(trainer: Any) -> Tensor:
    """Some inputs, read without moving the loader on or drawing from a global generator."""
    given = trainer.lightning_module.example_input_array
    if isinstance(given, Tensor):
        return given
    loader = stage_loader(trainer)
    try:
        with isolate_rng(include_cuda=False):
            first = loader.dataset[0]
            x = entry(first if loader.batch_sampler is None else loader.collate_fn([first]), 0)
        return x[:2].clone()
    except Exception as error:  # The data set and its batches are the user's, and can be anything.
        raise ValueError(
            "its inputs cannot be read from the data. Set the module's "
            "example_input_array to a tensor that forward takes."
        ) from error


def _is_plain(value: Any) -> bool:
    """Whether it loads without running code."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)
