from pathlib import Path

import adversarial_training
import pytest
from _cli import run
from mlflow import MlflowClient

from lightning_robust import load_run
from tests.data.idx_files import write_mnist

CONFIG = Path(adversarial_training.__file__).parent / "configs" / "adversarial_training.yaml"


def start(flags):
    write_mnist(Path("mnist"))
    flags = f"--config {CONFIG} --data-dir mnist {flags}"
    return run(adversarial_training.main, flags.split())


@pytest.mark.slow
def test_the_two_runs_compare_in_mlflow():
    results = start("--epochs 1 --train-size 30 --val-size 5 --test-size 10")
    client = MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    experiment = client.get_experiment_by_name("adversarial-training")
    runs = {r.info.run_name: r.data for r in client.search_runs([experiment.experiment_id])}
    assert runs.keys() == {"plain", "adversarial"}
    stored = load_run(
        client.search_runs([experiment.experiment_id])[0].info.run_id,
        net=adversarial_training.Classifier(),
    )
    assert not stored.training
    for name, data in runs.items():
        assert data.metrics["test/astuteness_upper"] == results[name]["test/astuteness_upper"]
        assert data.metrics["threat/radius"] == 0.2
        assert data.tags["model_kind"] == f"{name} CNN"
    assert runs["plain"].tags["data_fingerprint"] == runs["adversarial"].tags["data_fingerprint"]
    assert runs["plain"].metrics["test/loss"] != runs["adversarial"].metrics["test/loss"]


def test_more_images_than_there_are_is_refused():
    with pytest.raises(SystemExit, match="share 40 images"):
        start("")
