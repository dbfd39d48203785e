"""Close the bracket of a PGD-trained CNN: from intervals, to linear bounds, to branching."""

from pathlib import Path

import numpy as np
import pytorch_lightning as pl
from _classifier import Classifier, fit, log_bracket, mnist_split
from _cli import run
from _networks import small_cnn
from matplotlib.figure import Figure

from lightning_robust import (
    PGD,
    AdversarialTraining,
    Threat,
    TrackedRun,
    Verdicts,
    mlflow_logger,
    verify,
)

METHODS = {"intervals": "#b8c7d9", "linear": "#6b9bd1", "branch": "#173f73"}


def plot(radii: np.ndarray, curves: dict[str, list[Verdicts]]) -> Figure:
    figure = Figure(figsize=(6.4, 3.9), layout="constrained")
    axes, best = figure.subplots(), curves["branch"]
    lower, upper = [found.lower for found in best], [found.upper for found in best]
    axes.plot(radii, upper, "--v", color="#c8452c", label="not broken (upper bound)", zorder=3)
    for method, color in reversed(METHODS.items()):
        proved = [found.lower for found in curves[method]]
        axes.plot(radii, proved, "-^", color=color, label=f'proved by "{method}" (lower bound)')
    axes.fill_between(radii, lower, upper, color="#f2c14e", alpha=0.6, label="the bracket")
    axes.set(xlabel="L∞ radius", ylabel="share right on the whole region", ylim=(-0.03, 1.03))
    axes.set_title(f"A PGD-trained CNN on {len(best[0])} MNIST test images")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    return figure


def main(
    data_dir: str | None = None,
    radius: float = 0.1,
    train_radius: float = 0.15,
    epochs: int = 2,
    every: int = 100,
    points: int = 7,
    time_budget: float = 60.0,
    output: Path = Path("outputs/bracket.png"),
    seed: int = 0,
) -> dict[str, Verdicts]:
    """Train with PGD, and log each verifier's bracket as a nested MLflow run, with a picture.

    Args:
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        radius: The L∞ radius of the logged brackets.
        train_radius: That of training, up to which the picture goes.
        epochs: The number of epochs.
        every: Measure every n-th test image.
        points: The number of radii in the picture.
        time_budget: Seconds for each verifier at each radius.
        output: Where the picture goes.
        seed: It decides everything random.
    """
    train, (x, y) = mnist_split(data_dir, "test", every)
    threat = Threat("linf", radius, bounds=(0, 1))
    radii = np.union1d(np.linspace(0, train_radius, points).round(6), radius)
    logged = radii.searchsorted(radius)
    pl.seed_everything(seed, verbose=False)
    module, curves = Classifier(small_cnn(10), 3e-3), {}
    logger = mlflow_logger("bracket", run_name="PGD-trained CNN")
    about = {"threat": threat, "model_kind": "CNN", "data": (x, y), "seed": seed}
    with TrackedRun(logger, **about) as parent:
        defense = AdversarialTraining(
            PGD(threat.with_radius(train_radius), steps=3), warmup_epochs=1
        )
        fit(module, train, 64, None, defense, max_epochs=epochs, logger=logger)
        for method in METHODS:
            with parent.child(method, **about) as child:
                options = {"method": method, "time_budget": time_budget}
                child.logger.log_hyperparams(options)
                curves[method] = [
                    verify(module, x, y, threat.with_radius(r), **options) for r in radii
                ]
                log_bracket(child, "test", curves[method][logged])
            print(f"{method:10}{curves[method][logged]!r}")
        figure = plot(radii, curves)
        parent.log_figure(figure, "bracket")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=120)
    return {method: curve[logged] for method, curve in curves.items()}


if __name__ == "__main__":
    run(main)
