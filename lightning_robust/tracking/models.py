"""MLflow models, for `mlflow.pyfunc.load_model` and the registry."""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_robust import __version__
from lightning_robust.networks.calling.modes import eval_mode
from lightning_robust.networks.calling.references import reachable
from lightning_robust.tracking.programs import Program, save_network, save_vote, scores_in
from lightning_robust.tracking.signatures import Layout, as_array, signature_of

# Format 2 added the rows' container, and the dtypes of arrays and of whole numbers.
FORMAT = 2
CHECKPOINT = "module.ckpt"
NAME = "model"
# Every stored model names this file, so it cannot move.
_LOADER = "lightning_robust.workflows.served"
# Not this package itself, which an index would answer with whatever bears its name there.
_REQUIREMENTS = ("torch", "pytorch-lightning", "numpy", "scikit-learn")
# What installing this package does not bring, by import name, with the names it is released under.
_OPTIONAL = {
    "catboost": ("catboost",),
    "imblearn": ("imbalanced-learn",),
    "lightgbm": ("lightgbm",),
    "polars": ("polars",),
    "xgboost": ("xgboost", "xgboost-cpu"),
}


def save_classifier(module: Any, checkpoint: Path, example: Any, folder: Path) -> None:
    """Write one of our fitted modules as a model that predicts labels."""

    def save_checkpoint(folder: Path) -> Any:
        shutil.copy(checkpoint, folder / CHECKPOINT)
        # Our own learners answer alike for a number in any dtype that holds it.
        layout = Layout.of(example) if hasattr(module, "estimator") else Layout()
        layout.save(folder)
        # From the file, since one that needs the user's own kernel or network would never load.
        return type(module).load_from_checkpoint(checkpoint).predict(example)

    def save_program(folder: Path) -> Any:
        x = _for(module, torch.as_tensor(example))
        save_vote(module, x, folder)
        return _checked(Program(folder), module, x).argmax(1)

    is_vote = getattr(module, "returns_shares", False)
    # An estimator is served its rows in the example's container, so it needs that library too.
    parts = [*reachable(module.estimator), example] if hasattr(module, "estimator") else []
    _save(save_program if is_vote else save_checkpoint, example, folder, parts)


def save_forward(net: nn.Module, x: Tensor, folder: Path) -> None:
    """Write a user's module as a model that returns what its `forward` does."""

    def save(folder: Path) -> Any:
        rows = _for(net, x)
        save_network(net, rows, folder)
        return _checked(Program(folder), net, rows)

    _save(save, x, folder)


def upload(client: Any, run_id: str, folder: Path) -> None:
    """Make a written model the run's own."""
    from mlflow.entities import LoggedModelOutput
    from mlflow.models import Model

    run = client.get_run(run_id)
    model_id = client.create_logged_model(run.info.experiment_id, NAME, run_id).model_id
    description = Model.load(folder)
    description.run_id = run_id
    description.model_id = model_id
    description.save(folder / "MLmodel")
    client.log_model_artifacts(model_id, str(folder))
    client.finalize_logged_model(model_id, "READY")
    # The registry takes the one with the highest step for the run's model.
    earlier = len(run.outputs.model_outputs) if run.outputs else 0
    client.log_outputs(run_id, [LoggedModelOutput(model_id, step=earlier)])


def _for(module: nn.Module, x: Tensor) -> Tensor:
    """Inputs on the module's device and, if they are real numbers, in its precision."""
    like = next(module.parameters(), x)
    return x.to(like) if x.is_floating_point() else x.to(like.device)


def _checked(program: Program, module: nn.Module, x: Tensor) -> Tensor:
    with eval_mode(module), torch.no_grad():
        real = scores_in(module(x.clone())).cpu()
    exported = program(x)
    # Loose, since the two run batches of other sizes, perhaps on other devices.
    tolerance = max(1e-3, 4 * torch.finfo(real.dtype).eps) if real.is_floating_point() else 0
    if real.shape != exported.shape or not torch.allclose(exported, real, tolerance, tolerance):
        raise ValueError("torch.export made a program that answers otherwise than the module.")
    return exported


def _requirements(parts: Sequence[Any]) -> list[str]:
    """Those of every model, and the optional libraries that these objects come from."""
    used = {type(part).__module__.partition(".")[0] for part in parts}
    optional = [name for library in sorted(used & _OPTIONAL.keys()) for name in _OPTIONAL[library]]
    installed = [name for name in optional if any(distributions(name=name))]
    return [f"{name}=={version(name).split('+')[0]}" for name in (*_REQUIREMENTS, *installed)]


def _save(
    save: Callable[[Path], Any], example: Any, folder: Path, parts: Sequence[Any] = ()
) -> None:
    """`save` fills a folder, and returns what the model in it predicts for the example."""
    import mlflow

    # Exporting and reloading may draw random numbers, and logging must not change what follows.
    with tempfile.TemporaryDirectory() as scratch, isolate_rng(False), warnings.catch_warnings():
        # MLflow's hints on signatures and examples are for whoever writes this call.
        warnings.filterwarnings("ignore", category=UserWarning, module="mlflow")
        contents = Path(scratch, "contents")
        contents.mkdir()
        signature = signature_of(example, as_array(save(contents)))
        mlflow.pyfunc.save_model(
            folder,
            loader_module=_LOADER,
            data_path=str(contents),
            signature=signature,
            pip_requirements=_requirements(parts),
            metadata={"lightning_robust": __version__},
            model_config={"format": FORMAT},
        )
