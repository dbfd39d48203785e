"""Figure 2 of Bhattacharjee and Chaudhuri (2020): 1-NN grows astute, and a histogram does not."""

from pathlib import Path

import numpy as np
import pandas as pd
from _cli import run
from sklearn.datasets import make_moons
from tqdm.auto import tqdm

from lightning_robust import (
    HistogramModule,
    KNNModule,
    Threat,
    TrackedRun,
    mlflow_logger,
    plot_astuteness,
    plot_learning_curves,
    plot_regions,
    prune,
)

SEPARATED = Threat("linf", 0.1)
# Name: the noise, the threat to prune for, and the threat to attack with.
SETTINGS = {"noiseless": (0.0, None, SEPARATED), "noisy": (0.08, SEPARATED, Threat("linf", 0.09))}
MODELS = {"histogram": HistogramModule, "1-NN": KNNModule}


def main(
    sizes: tuple[int, ...] = (10, 30, 100, 300, 1000, 3000, 10000),
    test_size: int = 1000,
    seeds: int = 5,
    picture_sizes: tuple[int, ...] = (500, 3000),
    scale_first: bool = False,
    directory: Path | None = None,
) -> pd.DataFrame:
    """Measure exact L∞ astuteness on half-moons against the size of the training set.

    Each panel and seed is a nested MLflow run whose step is the training size. The parent run
    holds the table and the pictures.

    Args:
        sizes: The training sizes.
        test_size: The number of test points.
        seeds: The number of data sets to draw.
        picture_sizes: The training sizes at which to draw the histogram's regions.
        scale_first: Add the noise after scaling to the unit square, which makes it larger.
        directory: The folder of the MLflow store.
    """
    sizes = tuple(sorted(sizes))
    logger = mlflow_logger("half-moons", directory, run_name="figure 2")
    with TrackedRun(logger) as parent:
        logger.log_hyperparams({"sizes": sizes, "test_size": test_size, "scale_first": scale_first})
        rows = []
        jobs = [(setting, seed) for setting in SETTINGS for seed in range(seeds)]
        for setting, seed in tqdm(jobs, "Data sets", disable=None):
            data = half_moons(sizes[-1], test_size, SETTINGS[setting][0], seed, scale_first)
            for name in MODELS:
                rows += learning_curve(parent, setting, name, seed, sizes, data)
        results = pd.DataFrame(rows)
        for panel, part in results.groupby("panel"):
            columns = {"accuracy": "accuracy", "astuteness (exact)": "astuteness_lower"}
            columns["ceiling of the test set"] = "ceiling"
            by_seed = part.pivot(index="seed", columns="n")
            curves = {label: by_seed[column] for label, column in columns.items()}
            parent.log_figure(plot_learning_curves(sizes, curves, title=panel), f"curves/{panel}")
        draw_pictures(parent, picture_sizes, test_size, scale_first)
        table = results.drop(columns="seed").groupby(["panel", "n"]).agg(["mean", "std"])
        parent.log_text(results.to_csv(index=False), "results.csv")
    print(table.round(3).to_string())
    return results


def half_moons(train_size, test_size, noise, seed, scale_first):
    """Training and test points, scaled together to the unit square."""
    x, y = make_moons(train_size + test_size, random_state=seed)
    offsets = np.random.default_rng(seed).normal(0, noise, x.shape)
    x = unit_square(x) + offsets if scale_first else unit_square(x + offsets)
    return x[test_size:], y[test_size:], x[:test_size], y[:test_size]


def unit_square(x):
    return (x - x.min(axis=0)) / np.ptp(x, axis=0)


def learning_curve(parent, setting, name, seed, sizes, data):
    x, y, x_test, y_test = data
    _, pruned, threat = SETTINGS[setting]
    panel, model = f"{setting} {name}", MODELS[name](prune=pruned)
    ceiling = prune(x_test, y_test, threat).ceiling
    about, rows = {"model_kind": type(model).__name__, "data": (x, y), "seed": seed}, []
    with parent.child(f"{panel}, seed {seed}", threat=threat, **about) as child:
        for n in sizes:
            model.fit(x[:n], y[:n])
            radii = model.robust_radii(x_test, y_test, threat.norm, max_radius=threat.radius)
            shares = {
                "accuracy": float(np.mean(model.predict(x_test).numpy() == y_test)),
                "astuteness_lower": radii.proved(threat.radius).double().mean().item(),
                "astuteness_upper": (~radii.refuted(threat.radius)).double().mean().item(),
                "ceiling": ceiling,
            }
            child.log_metrics({f"test/{key}": share for key, share in shares.items()}, step=n)
            if model.pruning is not None:
                child.log_metrics({"pruning/kept": model.pruning.kept}, step=n)
            rows.append({"panel": panel, "seed": seed, "n": n, **shares})
        child.logger.log_hyperparams(dict(model.hparams))
        child.log_model(model, x[:2])
    return rows


def draw_pictures(parent, sizes, test_size, scale_first):
    """The paper's two pictures of regions; then, on noisy data, what pruning changes."""
    for n in sizes:
        x, y, _, _ = half_moons(n, test_size, 0.0, 0, scale_first)
        model = HistogramModule().fit(x, y)
        figure = plot_regions(model, x, y, title=f"noiseless histogram, {n:,} points")
        parent.log_figure(figure, f"regions/histogram {n}")

    noise, pruned, threat = SETTINGS["noisy"]
    x, y, x_test, y_test = half_moons(max(sizes), test_size, noise, 0, scale_first)
    models = {name: make().fit(x, y) for name, make in MODELS.items()}
    models |= {f"pruned {name}": make(prune=pruned).fit(x, y) for name, make in MODELS.items()}
    brackets = {name: model.robust_radii(x_test, y_test) for name, model in models.items()}
    radii = np.linspace(0, 0.25, 51)
    ceiling = [prune(x_test, y_test, threat.with_radius(radius)).ceiling for radius in radii]
    title = f"noisy half-moons, {len(x):,} points"
    parent.log_figure(plot_astuteness(brackets, radii, ceiling, title=title), "astuteness")

    model, bracket = models["pruned 1-NN"], brackets["pruned 1-NN"]
    broken = np.flatnonzero(bracket.refuted(threat.radius))[:25]
    attacks = {"witnesses": bracket.witness[broken], "origins": x_test[broken]}
    figure = plot_regions(model, x, y, model.pruning.keep, **attacks, title="noisy pruned 1-NN")
    parent.log_figure(figure, "regions/pruned 1-NN")


if __name__ == "__main__":
    run(main)
