"""Files attached to a run.

Each function takes an MLflow logger of either Lightning namespace. It does nothing for None, for
another logger, or on a rank other than 0. A file is taken to hold rows unless the caller knows
better, and `privacy` says where such a file may go.
"""

import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor, nn

from lightning_robust.core.files import replacing
from lightning_robust.tracking import models, privacy
from lightning_robust.tracking.status import best_effort, set_status

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODEL_ARTIFACT = "model.ckpt"


def is_mlflow(logger: Any) -> bool:
    """Whether this is an MLFlowLogger, of `pytorch_lightning` or of `lightning.pytorch`."""
    return any(base.__name__ == "MLFlowLogger" for base in type(logger).__mro__)


def writes_to_mlflow(logger: Any) -> bool:
    """Whether this is an MLFlowLogger, and this process the one that writes to it."""
    return is_mlflow(logger) and rank_zero_only.rank == 0  # type: ignore[attr-defined]


def log_figure(logger: Any, figure: "Figure", name: str, *, holds_rows: bool = True) -> None:
    """Attach a figure, as a PNG unless the name ends in .svg or .pdf."""
    if not writes_to_mlflow(logger):
        return
    file = name if name.endswith((".png", ".svg", ".pdf")) else f"{name}.png"
    if _stays_private(logger, holds_rows):
        with replacing(_private_path(logger, file)) as partial:
            figure.savefig(partial)
    else:
        logger.experiment.log_figure(logger.run_id, figure, file)


def log_text(logger: Any, text: str, name: str, *, holds_rows: bool = True) -> None:
    """Attach text as the file `name`."""
    if not writes_to_mlflow(logger):
        return
    if _stays_private(logger, holds_rows):
        with replacing(_private_path(logger, name)) as partial:
            partial.write_text(text, encoding="utf-8")
    else:
        logger.experiment.log_text(logger.run_id, text, name)


def log_file(logger: Any, path: str | Path, *, holds_rows: bool = True) -> None:
    """Attach a copy of a file, under its own name."""
    if not writes_to_mlflow(logger):
        return
    if _stays_private(logger, holds_rows):
        _keep(logger, Path(path))
    else:
        logger.experiment.log_artifact(logger.run_id, str(path))


def log_model(logger: Any, module: Any, example: Any = None) -> None:
    """Attach the checkpoint of one of our modules, for `load_run` to reload.

    Given a few rows of inputs as `example`, log it as an MLflow model too. It keeps their columns
    and dtypes, and not the rows.
    """
    if not writes_to_mlflow(logger):
        return
    if not (module.holds_rows or privacy.takes_rows(logger)):
        module = module._for_sharing()
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, MODEL_ARTIFACT)
        module.save(checkpoint)
        log_checkpoint(logger, checkpoint, holds_rows=module.holds_rows)
        if example is not None:
            with best_effort("the module as a model (load_run still opens it)"):
                folder = Path(scratch, models.NAME)
                models.save_classifier(module, checkpoint, example, folder)
                _log_mlflow_model(logger, folder, module.holds_rows)


def log_network(logger: Any, net: nn.Module, x: Tensor) -> None:
    """Log a user's module as an MLflow model that returns what its `forward` does."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, models.NAME)
        models.save_forward(net, x, folder)
        _log_mlflow_model(logger, folder, holds_rows=False)


def log_checkpoint(logger: Any, path: Path, *, holds_rows: bool) -> None:
    """Attach a file that `load_run` reads. If the store fails, it is kept, and the run FAILED."""
    if _stays_private(logger, holds_rows):
        _keep(logger, path)
        return
    with _rescued(logger, path):
        logger.experiment.log_artifact(logger.run_id, str(path))
        # An earlier model of this run would hide the new one from `load_run`.
        (_private_folder(logger) / path.name).unlink(missing_ok=True)


def _log_mlflow_model(logger: Any, folder: Path, holds_rows: bool) -> None:
    if _stays_private(logger, holds_rows):
        _keep(logger, folder)
        return
    with _rescued(logger, folder):
        models.upload(logger.experiment, logger.run_id, folder)


def _stays_private(logger: Any, holds_rows: bool) -> bool:
    if not holds_rows or privacy.takes_rows(logger):
        return False
    privacy.announce(_private_folder(logger).parent)
    return True


@contextmanager
def _rescued(logger: Any, model: Path) -> Iterator[None]:
    """Whoever picks a FINISHED run expects its model, so one that lost it must not end so."""
    try:
        yield
    except Exception as error:
        kept = _keep(logger, model)
        warnings.warn(
            f"could not log {model.name} to MLflow ({error}), so the run is marked FAILED. "
            f"It is saved as {kept}.",
            RuntimeWarning,
            stacklevel=4,
        )
        with best_effort("the run's status"):
            set_status(logger, "FAILED")


def _keep(logger: Any, source: Path) -> Path:
    """Copy a file or a folder to the run's private folder."""
    target = _private_path(logger, source.name)
    with replacing(target) as partial:
        if source.is_dir():
            shutil.copytree(source, partial)
            with suppress(FileNotFoundError):
                shutil.rmtree(target)
        else:
            shutil.copyfile(source, partial)
    return target


def _private_path(logger: Any, name: str) -> Path:
    folder = _private_folder(logger)
    if not folder.exists():
        with best_effort("the place of the run's private files"):
            logger.experiment.set_tag(logger.run_id, privacy.PRIVATE_TAG, str(folder))
    return folder / name


def _private_folder(logger: Any) -> Path:
    return privacy.private_folder(privacy.own_folder(logger), logger.run_id)
