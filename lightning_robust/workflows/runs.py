"""What earlier runs left in MLflow: their models and their results."""

import inspect
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning_robust
from lightning_robust.tracking.artifacts import MODEL_ARTIFACT
from lightning_robust.tracking.context import check_format
from lightning_robust.tracking.own_module import WEIGHTS_ARTIFACT, load_weights
from lightning_robust.tracking.privacy import PRIVATE_TAG, private_folder
from lightning_robust.tracking.runs import runs_table
from lightning_robust.tracking.store import existing_store, fetch_artifact, get_run, own_folder
from lightning_robust.trainer.checkpoints import CheckpointedModule, checkpoint_kind

if TYPE_CHECKING:
    import pandas as pd


def load_run(run_id: str, directory: str | Path | None = None, **arguments: Any) -> Any:
    """Reload a run's vote, its fitted classifier or your own module, ready to predict.

    Only tensors and plain values are read, never code.

    Args:
        run_id: The run's id.
        directory: The store's folder. None takes `MLFLOW_TRACKING_URI`, else `mlruns`.
        **arguments: What a checkpoint cannot hold: `net=`, a fresh network of the same
            architecture, for a vote; a fresh instance as `net=` for your own module, which is
            filled and returned; `kernel=` for a kernel function of your own.
    """
    client = existing_store(directory)
    run = get_run(client, run_id)
    check_format(run)
    kept_in = run.data.tags.get(PRIVATE_TAG)
    folders = [private_folder(own_folder(directory), run_id), *([Path(kept_in)] if kept_in else [])]
    with tempfile.TemporaryDirectory() as scratch:

        def find(name: str) -> Path | None:
            kept = (folder / name for folder in folders if (folder / name).is_file())
            return next(kept, None) or fetch_artifact(client, run_id, name, scratch)

        if path := find(MODEL_ARTIFACT):
            module = module_class(path)
            if "net" in inspect.signature(module).parameters:
                _require_net(run_id, arguments)
            return module.load_from_checkpoint(path, **arguments).eval()
        if path := find(WEIGHTS_ARTIFACT):
            _require_net(run_id, arguments)
            return load_weights(path, **arguments).eval()
    if kept_in and not any(folder.is_dir() for folder in folders):
        raise ValueError(
            f"the store has no model of run {run_id}. Its private files stayed in {kept_in}, on "
            f"the machine that ran it. Copy them to {folders[0]}, or log the model again with "
            "mlflow_logger(share_rows=True)."
        )
    raise ValueError(
        f"run {run_id} ({run.info.run_name}, {run.info.status}) has no {MODEL_ARTIFACT}. If it has "
        "nested runs, pass the id of one of those. To log a module of your own, use "
        "mlflow_logger(log_model=True)."
    )


def load_results(experiment: str, directory: str | Path | None = None) -> "pd.DataFrame":
    """An experiment's runs as a table, oldest first.

    The columns are `run_id`, `run_name`, `status` and `parent_run_id`; then the tags, such as
    `model_kind`; the last value of each metric, such as `test/astuteness_lower`; and each
    parameter as `params.<name>`. Runs that failed are included, so look at `status`.

    Args:
        experiment: The experiment's name.
        directory: The store's folder. None takes `MLFLOW_TRACKING_URI`, else `mlruns`.
    """
    client = existing_store(directory)
    found = client.get_experiment_by_name(experiment)
    if found is None or found.lifecycle_stage != "active":
        names = sorted(other.name for other in client.search_experiments(max_results=50))
        raise ValueError(f"there is no experiment {experiment!r}. The store has {names}.")
    return runs_table(client, found.experiment_id)


def module_class(checkpoint: Path) -> type[Any]:
    """Look among the classes already defined, since a file must not choose what is imported."""
    kind = checkpoint_kind(checkpoint)
    if kind in lightning_robust.__all__:  # type: ignore[attr-defined]
        getattr(lightning_robust, kind)  # Defines it.
    classes = [CheckpointedModule]
    for candidate in classes:
        if candidate.__name__ == kind:
            return candidate
        classes += candidate.__subclasses__()
    raise ValueError(f"the run holds a {kind!r}. Import the module that defines that class first.")


def _require_net(run_id: str, arguments: dict[str, Any]) -> None:
    if "net" not in arguments:
        raise ValueError(
            f"run {run_id} holds a network's weights, but not its code. Pass a fresh network of "
            "the same architecture as net=."
        )
