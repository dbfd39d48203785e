"""Where learning from S pays: PAC-Bayes and hold-out bounds, by the prior's share of the data."""

import math
from itertools import product
from pathlib import Path

import pandas as pd
import pytorch_lightning as pl
import torch
from _cli import run
from _digits import parse_classes
from _networks import mlp
from matplotlib.figure import Figure
from torch.utils.data import Subset

from lightning_robust import (
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    Threat,
    TrackedRun,
    certify,
    certify_network,
    load_mnist,
    mlflow_logger,
    rounded_up,
)

BATCH = 64
TICKS = (0.05, 0.1, 0.2, 0.5, 1)
BOUNDS = ["exact vote", "one drawn voter", "prior's mean (hold-out)"]


def fitted(module, data: PacBayesDataModule, examples: int, steps: int):
    epochs = min(150, math.ceil(steps / math.ceil(examples / BATCH)))
    quiet = dict.fromkeys(
        ["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    pl.Trainer(max_epochs=epochs, logger=False, limit_val_batches=0, devices=1, **quiet).fit(
        module, data
    )
    return module


def plot(table: pd.DataFrame, threat: Threat) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots(1, table["examples"].nunique(), sharey=True, squeeze=False)[0]
    for axis, (size, rows) in zip(axes, table.groupby("examples"), strict=True):
        axis.plot(rows["share"], rows[BOUNDS], marker="o", label=BOUNDS)
        axis.set(title=f"{size:,} examples", xlabel="share given to the prior", yscale="log")
        axis.set_yticks(TICKS, map(str, TICKS))
        axis.grid(alpha=0.3, which="both")
    axes[0].set_ylabel("upper bound on the worst-case risk")
    axes[-1].legend()
    figure.suptitle(str(threat))
    return figure


def main(
    digits: str = "3v6",
    data_dir: Path | None = None,
    radius: float = 0.1,
    hidden: int = 0,
    sizes: tuple[int, ...] = (500, 12_000),
    shares: tuple[float, ...] = (0.0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9),
    variances: tuple[float, ...] = (1e-6, 3e-4, 3e-3),
    steps: int = 1000,
    draws: int = 20_000,
    output: Path = Path("outputs/prior-share.png"),
    seed: int = 0,
    budgets: tuple[float, ...] = (0.02, 30, 300),
) -> pd.DataFrame:
    """Certify the worst case for each size of training set and each share given to the prior.

    Args:
        digits: A pair of digits, or "all".
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        radius: The L∞ radius.
        hidden: The network's hidden units. With 0 it is linear.
        sizes: The sizes of the training set.
        shares: The prior's shares of it. 0 is a data-free prior.
        variances: The values of λ to search, which T counts.
        steps: The training steps in each stage, within at most 150 epochs.
        draws: The exact vote's Monte Carlo draws.
        output: Where the figure goes.
        seed: It decides everything random.
        budgets: The limits on the KL to search, which T counts.
    """
    classes, threat = parse_classes(digits), Threat("linf", radius, bounds=(0, 1))
    whole, _ = load_mnist(data_dir, classes=classes)
    torch.manual_seed(seed)
    order, net = torch.randperm(len(whole)).tolist(), mlp(28 * 28, len(classes), hidden)
    rows, seeded = [], {"seed": seed, "progress": False}

    def best_voter(prior, data):
        """Drawn voters are compared, so T counts the budgets. The prior counts the variances."""
        found = []
        for variance, budget in product(variances, budgets):
            settings = {"variance": variance, "kl_budget": budget, "vote_size": 1, "seed": seed}
            posterior = PosteriorModule(
                prior, "worst_case", data_free=not data.prior_set, **settings
            )
            fitted(posterior, data, len(data.bound_set), steps)
            certificate = certify(posterior, data, method="intervals", tried=len(budgets), **seeded)
            found.append((certificate, posterior))
        return min(found, key=lambda pair: pair[0].bound)

    with TrackedRun(mlflow_logger("prior-share", run_name=digits), threat=threat) as parent:
        for size, share in product(sizes, shares):
            given = round(size * share)
            held = size - given if given else "all"
            data = PacBayesDataModule(Subset(whole, order[:size]), None, held, BATCH, seed)
            prior = PriorModule(net, variances, threat, pick_last=1, seed=seed)
            drawn, posterior = best_voter(
                fitted(prior, data, given, steps) if given else prior, data
            )
            exact = certify(posterior, data, draws=draws, **seeded)
            # The mean network depends on neither λ nor the budget, so it pays for no search.
            plain = certify_network(
                posterior.prior_network(),
                data.bound_set,
                threat,
                method="intervals",
                progress=False,
            )
            bounds = exact.bound, drawn.bound, plain.bound
            rows.append((size, share, drawn.variance, drawn.kl_budget, *bounds))
        table = pd.DataFrame(rows, columns=["examples", "share", "variance", "budget", *BOUNDS])
        figure = plot(table, threat)
        parent.log_figure(figure, "prior-share")
        parent.log_text(table.to_csv(index=False), "results.csv")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output)
    print(f"Upper bounds on the worst-case risk under {threat}, each with probability 0.95.")
    print(table.to_string(index=False, formatters=dict.fromkeys(BOUNDS, rounded_up)))
    return table


if __name__ == "__main__":
    run(main)
