from importlib.metadata import version
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities import rank_zero_only

from lightning_robust import Threat, __version__
from lightning_robust.tracking.artifacts import log_figure, log_file, log_model, log_text
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.logger import mlflow_logger
from lightning_robust.tracking.store import tracking_uri
from lightning_robust.trainer.checkpoints import CheckpointedModule
from tests.tracking.stores import new_store, run_of


def log_everything(logger):
    Path("rows.csv").write_text("a\n")
    log_figure(logger, Figure(figsize=(1, 1)), "radius 0.1")
    log_text(logger, "L∞", "note.txt")
    log_file(logger, "rows.csv")
    log_model(logger, CheckpointedModule())
    log_context(logger, threat=Threat("l2", 0.25), model_kind="knn", fingerprint="ab", seed=0)


@pytest.mark.parametrize("other_namespace", [False, True])
def test_files_and_tags_reach_the_run(other_namespace):
    logger = mlflow_logger("e", new_store())
    if other_namespace:
        from lightning.pytorch.loggers import MLFlowLogger

        logger = MLFlowLogger(tracking_uri=tracking_uri(None), run_id=logger.run_id)
        logger._initialized = True  # Or Lightning changes the global tracking URI.
    log_everything(logger)

    files = {path.name: path for path in Path("mlruns/artifacts").glob("*/artifacts/*")}
    assert set(files) == {"radius 0.1.png", "note.txt", "rows.csv", "model.ckpt"}
    assert files["note.txt"].read_text("utf-8") == "L∞"
    expected = {"norm": "l2", "model_kind": "knn", "data_fingerprint": "ab", "seed": "0"}
    expected |= {"version.lightning_robust": __version__, "version.torch": version("torch")}
    assert expected.items() <= run_of(logger).data.tags.items()
    where = "metrics.`threat/radius` < 0.3 and tags.norm = 'l2'"
    assert len(logger.experiment.search_runs([run_of(logger).info.experiment_id], where)) == 1


def test_nothing_is_written_for_another_logger_or_rank(monkeypatch):
    logger = mlflow_logger("e", new_store())
    log_everything(None)
    log_everything(CSVLogger("csv"))
    with monkeypatch.context() as patch:
        patch.setattr(rank_zero_only, "rank", 1)
        log_everything(logger)
    assert not Path("csv").exists()
    assert logger.experiment.list_artifacts(logger.run_id) == []
    assert run_of(logger).data.metrics == {}
