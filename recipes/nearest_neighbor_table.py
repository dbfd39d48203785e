"""The table of Yang, Rashtchian, Wang and Chaudhuri (2020): what pruning gains."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from _cli import run
from sklearn.datasets import load_svmlight_file, make_moons
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import MinMaxScaler
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import (
    EstimatorModule,
    KNNModule,
    Threat,
    TrackedRun,
    mlflow_logger,
    robust_radii,
)

TEST_SIZE = 200
FAR = 2.0  # The features are scaled to [0, 1], so no radius is larger.
ESTIMATORS = {
    "tree": DecisionTreeClassifier(criterion="entropy", max_depth=5, random_state=0),
    "forest": RandomForestClassifier(100, criterion="entropy", max_depth=5, random_state=0),
}


def main(
    data_dir: Path = Path("data"),
    data_sets: tuple[str, ...] = ("australian", "breast-cancer", "diabetes", "half-moons"),
    ks: tuple[int, ...] = (1, 3),
    radius: float = 0.15,
    directory: Path | None = None,
    estimators: tuple[Literal["tree", "forest"], ...] = (),
) -> pd.DataFrame:
    """Bracket the mean L∞ radius of the correctly classified test points, pruned or not.

    Args:
        data_dir: The folder that holds tabular/NAME.libsvm.
        data_sets: Those names. "half-moons" is generated.
        ks: The numbers of Euclidean neighbours.
        radius: The radius of pruning, and of the astuteness. The paper's threshold is twice it.
        directory: The folder of the MLflow store.
        estimators: Further models: a tree, and a forest of 100 trees, each of depth 5.
    """
    threat, rows = Threat("linf", radius), {}
    splits = {name: split(*load(data_dir, name)) for name in data_sets}
    models = {f"{k}-NN": partial(KNNModule, k) for k in ks}
    models |= {name: partial(EstimatorModule, ESTIMATORS[name]) for name in estimators}
    variants = {"plain": None, "pruned": threat}
    with TrackedRun(mlflow_logger("nearest-neighbor-table", directory, run_name="table")) as parent:
        for name, kind, variant in product(splits, models, variants):
            model, data = models[kind](prune=variants[variant]), splits[name]
            about = {"threat": threat, "model_kind": kind, "data": data[:2], "seed": 0}
            with parent.child(f"{name}, {variant} {kind}", **about) as child:
                rows[name, kind, variant] = measure(child, model, threat, *data)
        table = pd.DataFrame(rows).T.rename_axis(["data", "model", "variant"])
        table["gain"] = table["test/mean_radius_upper"].groupby(["data", "model"]).pct_change() + 1
        parent.log_text(table.to_csv(), "results.csv")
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


def measure(tracked, model, threat, x, y, x_test, y_test):
    radii = robust_radii(model.fit(x, y), x_test, y_test, threat.with_radius(FAR))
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
    tracked.logger.log_hyperparams(dict(model.hparams))
    tracked.log_metrics(figures)
    tracked.log_model(model, x[:2])
    return figures


if __name__ == "__main__":
    run(main)
