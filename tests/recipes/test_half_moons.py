from pathlib import Path

import half_moons
import mlflow
import pytest
from _cli import run

CONFIG = Path(half_moons.__file__).parent / "configs" / "half_moons.yaml"


@pytest.mark.slow
def test_nearest_neighbours_grow_astute_and_histograms_do_not():
    small = ["--sizes", "[10, 2000]", "--test-size", "200", "--seeds", "1"]
    results = run(half_moons.main, ["--config", str(CONFIG), *small, "--picture-sizes", "[50]"])
    assert (results.astuteness_lower == results.astuteness_upper).all()
    assert (results.astuteness_upper <= results[["accuracy", "ceiling"]].min(axis=1)).all()
    last = results[results.n == 2000].set_index("panel").astuteness_lower
    assert last["noiseless 1-NN"] > 0.95
    assert 0.4 < last["noiseless histogram"] < 0.6
    assert last["noisy 1-NN"] > last["noisy histogram"] + 0.1

    client = mlflow.MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    experiment = client.get_experiment_by_name("half-moons").experiment_id
    runs = {run.info.run_name: run for run in client.search_runs([experiment])}
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 5
    child = runs["noisy 1-NN, seed 0"].data
    assert child.metrics["test/astuteness_lower"] == last["noisy 1-NN"]
    assert (child.metrics["threat/radius"], child.tags["model_kind"]) == (0.09, "KNNModule")
    assert len(client.list_artifacts(runs["figure 2"].info.run_id, "curves")) == 4
