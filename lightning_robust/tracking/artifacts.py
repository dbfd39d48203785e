"""Files attached to a run.

Each function takes an MLflow logger of either Lightning namespace. It does nothing for None, for
another logger, or on a rank other than 0.
"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytorch_lightning.utilities import rank_zero_only

from lightning_robust.tracking.models import log_classifier
from lightning_robust.tracking.status import best_effort

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODEL_ARTIFACT = "model.ckpt"


def is_mlflow(logger: Any) -> bool:
    """Whether this is an MLFlowLogger, of `pytorch_lightning` or of `lightning.pytorch`."""
    return any(base.__name__ == "MLFlowLogger" for base in type(logger).__mro__)


def writes_to_mlflow(logger: Any) -> bool:
    """Whether this is an MLFlowLogger, and this process the one that writes to it."""
    return is_mlflow(logger) and rank_zero_only.rank == 0  # type: ignore[attr-defined]


def log_figure(logger: Any, figure: "Figure", name: str) -> None:
    """Attach a figure, as a PNG unless the name ends in .svg or .pdf."""
    if writes_to_mlflow(logger):
        file = name if name.endswith((".png", ".svg", ".pdf")) else f"{name}.png"
        logger.experiment.log_figure(logger.run_id, figure, file)


def log_text(logger: Any, text: str, name: str) -> None:
    """Attach text as the file `name`."""
    if writes_to_mlflow(logger):
        logger.experiment.log_text(logger.run_id, text, name)


def log_file(logger: Any, path: str | Path) -> None:
    """Attach a copy of a file, under its own name."""
    if writes_to_mlflow(logger):
        logger.experiment.log_artifact(logger.run_id, str(path))


def log_model(logger: Any, module: Any, example: Any = None) -> None:
    """Attach the checkpoint of one of our modules, for `load_run` to reload.

    Given a few rows of inputs as `example`, log it as an MLflow model too.
    """
    if writes_to_mlflow(logger):
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = Path(scratch, MODEL_ARTIFACT)
            module.save(checkpoint)
            log_file(logger, checkpoint)
            if example is not None:
                with best_effort("the module as a model (load_run still opens it)"):
                    log_classifier(logger, module, checkpoint, example)
