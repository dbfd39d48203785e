from pathlib import Path

import mlflow
import pytest
import robust_boosting
from _cli import run

CONFIG = Path(robust_boosting.__file__).parent / "configs" / "robust_boosting.yaml"


@pytest.mark.slow
def test_the_robust_model_is_nearest_to_the_ceiling_in_mlflow():
    table = run(robust_boosting.main, ["--config", str(CONFIG), "--trees", "20"])
    astuteness = table.astuteness_lower
    assert (astuteness == table.astuteness_upper).all()
    assert astuteness.drop("robust").max() < astuteness["robust"] <= table.ceiling["robust"]

    client = mlflow.MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    experiment = client.get_experiment_by_name("robust-boosting").experiment_id
    runs = {run.info.run_name: run for run in client.search_runs([experiment])}
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 5
    for name, row in table.iterrows():
        assert runs[name].data.metrics["test/astuteness_lower"] == row.astuteness_lower
        assert runs[name].data.metrics["test/ceiling"] == row.ceiling
