import math
import os
from pathlib import Path

import mlflow
import pytest
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger
from pytorch_lightning.utilities import rank_zero_only

from lightning_robust import load_results
from lightning_robust.tracking.logger import child_logger, mlflow_logger, tracked
from lightning_robust.tracking.store import tracking_uri
from tests.tracking.stores import Logs, new_store, run_of, status, trainer


@pytest.fixture
def logger():
    return mlflow_logger("e", new_store())


def history(logger, key="value"):
    points = logger.experiment.get_metric_history(logger.run_id, key)
    return sorted((point.step, point.value) for point in points)


@pytest.mark.slow
def test_everything_lands_under_the_directory_even_after_a_chdir(tmp_path, monkeypatch):
    logger = mlflow_logger("e", "my runs é", run_name="first", tags={"size": 3})
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    trainer(logger).fit(Logs())
    logger.experiment.log_text(logger.run_id, "hello", "note.txt")

    assert isinstance(logger, MLFlowLogger)
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.is_relative_to(tmp_path / "my runs é") for path in written)
    assert {".db", ".ckpt", ".txt"} <= {path.suffix for path in written}
    assert list(Path().iterdir()) == []
    run = run_of(logger)
    assert (run.info.status, run.info.run_name, run.data.tags["size"]) == ("FINISHED", "first", "3")


def test_the_store_is_the_directory_else_the_variable_else_mlruns(tmp_path, monkeypatch):
    assert tracking_uri(None) == f"sqlite:///{tmp_path}/mlruns/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{new_store('named')}/mlflow.db")
    assert tracking_uri("here") == f"sqlite:///{tmp_path}/here/mlflow.db"
    assert run_of(mlflow_logger("e")).info.artifact_uri.startswith((tmp_path / "named").as_uri())
    with pytest.raises(ValueError, match="set MLFLOW_TRACKING_URI"):
        mlflow_logger("e", "http://127.0.0.1:5000")


def test_the_global_tracking_uri_and_the_environment_are_left_alone():
    before = mlflow.get_tracking_uri(), os.environ.get("MLFLOW_TRACKING_URI")
    trainer(mlflow_logger("e", new_store("other"))).fit(Logs())
    assert (mlflow.get_tracking_uri(), os.environ.get("MLFLOW_TRACKING_URI")) == before


def test_a_second_trainer_continues_the_steps_and_prefixes_changed_parameters(logger):
    trainer(logger).fit(Logs(9.0))
    second = Logs(2.0)
    fitter = trainer(logger, max_steps=2)
    fitter.fit(second)
    fitter.test(second, verbose=False)

    assert history(logger) == [(0, 9), (1, 9), (2, 9), (3, 2), (4, 2)]
    assert run_of(logger).data.metrics["value"] == 2
    assert run_of(logger).data.params == {"value": "9.0", "stage2/value": "2.0"}
    assert (second.statuses, status(logger)) == (["RUNNING"] * 2, "FINISHED")


def test_a_run_continues_from_its_id(logger):
    trainer(logger, max_steps=2).fit(Logs(9.0))
    again = mlflow_logger("e", run_id=logger.run_id, tags={"again": True})
    trainer(again, max_steps=1).fit(Logs(2.0))
    again.log_metrics({"value": 1.0})
    assert history(logger) == [(0, 9), (1, 9), (2, 1), (2, 2)]
    assert (run_of(logger).data.metrics["value"], run_of(logger).data.tags["again"]) == (1, "True")
    with pytest.raises(ValueError, match="no run 'abc' in"):
        mlflow_logger("e", run_id="abc")


def test_a_failure_stands_until_training_resumes(logger):
    fitter = trainer(logger, max_steps=1)
    fitter.fit(Logs())
    fitter.save_checkpoint("last.ckpt")
    with pytest.raises(ZeroDivisionError):
        trainer(logger).fit(Logs(error=ZeroDivisionError()))
    with tracked(logger):
        trainer(logger).test(Logs(), ckpt_path="last.ckpt", verbose=False)
    assert status(logger) == "FAILED"
    trainer(logger).fit(Logs(), ckpt_path="last.ckpt")
    assert status(logger) == "FINISHED"


def test_tracked_holds_a_run_open_until_its_outermost_block_ends(logger):
    with tracked(logger):
        with tracked(logger):
            trainer(logger).fit(Logs())
            assert status(logger) == "RUNNING"
        assert status(logger) == "RUNNING"
    assert status(logger) == "FINISHED"


@pytest.mark.parametrize(("error", "ending"), [(OSError, "FAILED"), (KeyboardInterrupt, "KILLED")])
@pytest.mark.parametrize("plain", [False, True])
def test_tracked_records_how_work_after_a_fit_ended(logger, plain, error, ending):
    if plain:
        logger = MLFlowLogger(tracking_uri=tracking_uri(None), run_id=logger.run_id)
        logger._initialized = True  # Or Lightning changes the global tracking URI.
    with pytest.raises(error), tracked(logger):  # noqa: PT012
        trainer(logger).fit(Logs())
        raise error
    assert status(logger) == ending


def test_a_store_that_fails_at_the_end_costs_a_warning_only(logger):
    with pytest.warns(RuntimeWarning, match="could not log"), tracked(logger):
        Path("mlruns/mlflow.db").write_bytes(b"no longer a database")


@pytest.mark.parametrize("other", [None, False, CSVLogger("csv")])
def test_other_loggers_pass_through(other):
    with pytest.raises(KeyError), tracked(other):
        raise KeyError
    assert child_logger(other, "child") is None


def test_runs_nest_under_a_logger_an_id_or_an_active_run(monkeypatch):
    parent = mlflow_logger("e", new_store("here"))
    child_logger(parent, "a").log_metrics({"score": 0.5})
    mlflow_logger("e", "here", run_name="b", parent=parent.run_id)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri("here"))
    with mlflow.start_run(parent.run_id):
        mlflow_logger("e", run_name="c")
        foreign = mlflow_logger("e", new_store("there"))
    mlflow_logger("e", run_name="unrelated")

    runs = load_results("e", "here")
    children = runs[runs.parent_run_id == parent.run_id]
    assert children.run_name.tolist() == ["a", "b", "c"]
    assert children.score.iloc[0] == 0.5
    assert "mlflow.parentRunId" not in run_of(foreign).data.tags


def test_forbidden_characters_do_not_merge_keys(logger):
    logger.log_metrics({"k=1,1": 1.0, "k=11": 2.0, "pgd(r):a@b+c": 3.0})
    logger.log_hyperparams({"a=b": "x" * 300})
    logger.log_hyperparams({"a=b": "x" * 300})
    assert run_of(logger).data.metrics == {"k_1_1": 1, "k_11": 2, "pgd_r__a_b_c": 3}
    assert list(run_of(logger).data.params) == ["a_b"]


def test_infinity_is_not_stored_as_a_number(logger):
    with pytest.warns(RuntimeWarning, match="kl is infinite"):
        logger.log_metrics({"kl": math.inf})
    assert math.isnan(run_of(logger).data.metrics["kl"])


def test_a_deleted_experiments_name_can_be_used_again(logger):
    client = logger.experiment
    client.delete_experiment(logger.experiment_id)
    fresh = mlflow_logger("e")
    assert [run.info.run_id for run in client.search_runs([fresh.experiment_id])] == [fresh.run_id]
    assert run_of(logger).info.lifecycle_stage == "deleted"


def test_other_ranks_create_no_run(logger, monkeypatch):
    client = logger.experiment
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    other = mlflow_logger("e")
    with tracked(other):
        other.log_metrics({"a": 1.0})
    assert len(client.search_runs([logger.experiment_id])) == 1


def test_the_logger_works_in_the_other_namespace(logger):
    import lightning.pytorch
    from lightning.pytorch.demos.boring_classes import BoringModel

    class Module(BoringModel):
        def on_train_batch_start(self, *_):
            self.log("value", 1.0)

    for _ in range(2):
        trainer(logger, lightning.pytorch, max_steps=1).fit(Module())
    assert (history(logger), status(logger)) == ([(0, 1), (1, 1)], "FINISHED")


@pytest.mark.parametrize("folder", ["a?b", "a%20b"])
def test_a_folder_that_would_be_read_as_a_url_is_refused(folder):
    with pytest.raises(ValueError, match="misread"):
        mlflow_logger("e", folder)
