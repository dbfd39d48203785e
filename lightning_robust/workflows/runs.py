"""What earlier runs left in MLflow: their models and their results."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_robust.modules.checkpoints import CheckpointedModule, checkpoint_kind
from lightning_robust.modules.stage import StageModule
from lightning_robust.tracking.artifacts import MODEL_ARTIFACT
from lightning_robust.tracking.runs import runs_table
from lightning_robust.tracking.store import existing_store, fetch_artifact, get_run

if TYPE_CHECKING:
    import pandas as pd


def load_run(run_id: str, directory: str | Path | None = None, **arguments: Any) -> Any:
    """Reload the certified vote or the fitted classifier of a run, ready to predict.

    Only tensors and plain values are read, never code.

    Args:
        run_id: The run's id.
        directory: The store's folder. None takes `MLFLOW_TRACKING_URI`, else `mlruns`.
        **arguments: What a checkpoint cannot hold: `net=`, a fresh network of the same
            architecture, for a vote; `kernel=` for a kernel function of your own.
    """
    client = existing_store(directory)
    run = get_run(client, run_id)
    with tempfile.TemporaryDirectory() as scratch:
        path = fetch_artifact(client, run_id, MODEL_ARTIFACT, scratch)
        if path is None:
            raise ValueError(
                f"run {run_id} ({run.info.run_name}, {run.info.status}) has no {MODEL_ARTIFACT}. "
                "If it has nested runs, pass the id of one of those."
            )
        module = _module_class(checkpoint_kind(path))
        if issubclass(module, StageModule) and "net" not in arguments:
            raise ValueError(
                f"run {run_id} holds a network's weights, but not its code. Pass a fresh network "
                "of the same architecture as net=."
            )
        return module.load_from_checkpoint(path, **arguments).eval()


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


def _module_class(kind: str) -> type[CheckpointedModule]:
    """Look among the classes already defined, since a file must not choose what is imported."""
    from lightning_robust.modules import nonparametric, posterior, prior  # noqa: F401

    classes = [CheckpointedModule]
    for candidate in classes:
        if candidate.__name__ == kind:
            return candidate
        classes += candidate.__subclasses__()
    raise ValueError(f"the run holds a {kind!r}. Import the module that defines that class first.")
