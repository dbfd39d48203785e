"""The table of Yang, Rashtchian, Wang and Chaudhuri (2020): what pruning gains for k-NN."""

from pathlib import Path

import numpy as np
import pandas as pd
from _cli import run
from sklearn.datasets import load_svmlight_file, make_moons
from sklearn.preprocessing import MinMaxScaler

from lightning_robust import KNNModule, Threat, mlflow_logger
from lightning_robust.data.fingerprint import fingerprint
from lightning_robust.tracking.artifacts import log_model, log_text
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.logger import child_logger, tracked

TEST_SIZE = 200


def main(
    data_dir: Path = Path("data"),
    data_sets: tuple[str, ...] = ("australian", "breast-cancer", "diabetes", "half-moons"),
    ks: tuple[int, ...] = (1, 3),
    radius: float = 0.15,
    directory: Path | None = None,
) -> pd.DataFrame:
    """Bracket the mean L∞ radius of the correctly classified test points, pruned or not.

    Args:
        data_dir: The folder that holds tabular/NAME.libsvm.
        data_sets: Those names. "half-moons" is generated.
        ks: The numbers of Euclidean neighbours.
        radius: The radius of pruning, and of the astuteness. The paper's threshold is twice it.
        directory: The folder of the MLflow store.
    """
    threat, rows = Threat("linf", radius), {}
    splits = {name: split(*load(data_dir, name)) for name in data_sets}
    parent = mlflow_logger("nearest-neighbor-table", directory, run_name="table")
    with tracked(parent):
        for name, data in splits.items():
            for k in ks:
                for variant, pruned in {"plain": None, "pruned": threat}.items():
                    logger = child_logger(parent, f"{name}, {variant} {k}-NN")
                    with tracked(logger):
                        model = KNNModule(k, prune=pruned)
                        rows[name, k, variant] = measure(logger, model, threat, *data)
        table = pd.DataFrame(rows).T.rename_axis(["data", "k", "variant"])
        table["gain"] = table["test/mean_radius_upper"].groupby(["data", "k"]).pct_change() + 1
        log_text(parent, table.to_csv(), "results.csv")
    print(table.rename(columns=lambda key: key.removeprefix("test/")).round(4).to_string())
    return table


def load(data_dir, name):
    if name == "half-moons":
        return make_moons(2200, noise=0.25, random_state=0)
    x, y = load_svmlight_file(data_dir / "tabular" / f"{name}.libsvm")
    return x.toarray(), np.unique(y, return_inverse=True)[1]


def split(x, y):
    """The paper's protocol: shuffle, test on the last 200, and scale by the training range."""
    order = np.random.RandomState(0).permutation(len(y))
    train, test = order[:-TEST_SIZE], order[-TEST_SIZE:]
    x = MinMaxScaler().fit(x[train]).transform(x)
    return x[train], y[train], x[test], y[test]


def measure(logger, model, threat, x, y, x_test, y_test):
    radii = model.fit(x, y).robust_radii(x_test, y_test, threat.norm)
    correct = model.predict(x_test).numpy() == y_test
    figures = {
        "test/accuracy": correct.mean(),
        "test/astuteness_lower": radii.proved(threat.radius).double().mean().item(),
        "test/astuteness_upper": (~radii.refuted(threat.radius)).double().mean().item(),
        "test/mean_radius_lower": radii.lower[correct].mean().item(),
        "test/mean_radius_upper": radii.upper[correct].mean().item(),
    }
    if model.pruning is not None:
        figures["pruning/kept"] = model.pruning.kept
    data = fingerprint(x, y)
    log_context(logger, threat=threat, model_kind=type(model).__name__, fingerprint=data, seed=0)
    logger.log_hyperparams(dict(model.hparams))
    logger.log_metrics(figures)
    log_model(logger, model)
    return figures


if __name__ == "__main__":
    run(main)
