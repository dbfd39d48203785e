"""Where PAC-Bayes earns its place: its bound and Clopper-Pearson's, by the prior's share."""

import math
from pathlib import Path

import pandas as pd
import torch
from _cli import run
from _digits import parse_classes
from _networks import mlp
from matplotlib.figure import Figure
from torch.utils.data import Subset

from lightning_robust import Threat, certify_network, fit_and_certify, load_mnist, mlflow_logger
from lightning_robust.results.rounding import rounded_up
from lightning_robust.tracking.artifacts import log_figure
from lightning_robust.tracking.logger import child_logger, tracked

BATCH = 64
TICKS = (0.05, 0.1, 0.2, 0.5, 1)
BOUNDS = ["PAC-Bayes, vote", "PAC-Bayes, one voter", "Clopper-Pearson, prior mean"]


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
        steps: The least number of training steps in each stage.
        draws: The Monte Carlo draws.
        output: Where the figure goes.
        seed: It decides everything random.
    """
    classes, threat = parse_classes(digits), Threat("linf", radius, bounds=(0, 1))
    whole, _ = load_mnist(data_dir, classes=classes)
    torch.manual_seed(seed)
    order, net = torch.randperm(len(whole)).tolist(), mlp(28 * 28, len(classes), hidden)
    parent, rows = mlflow_logger("prior-share", run_name=digits), []

    def epochs(examples: int) -> int:
        return math.ceil(steps / math.ceil(max(1, examples) / BATCH))

    with tracked(parent):
        for size, share in ((size, share) for size in sizes for share in shares):
            given = round(size * share)
            result = fit_and_certify(
                net,
                Subset(whole, order[:size]),
                None,
                threat,
                risk="worst_case",
                bound_size=size - given if given else "all",
                variance=variances,
                prior_epochs=min(epochs(given), 150),
                posterior_epochs=epochs(size - given),
                draws=draws,
                seed=seed,
                logger=child_logger(parent, f"{size} examples, share {share:g}"),
                prior_kwargs={"pick_last": 1},
                trainer_kwargs={"enable_progress_bar": False, "limit_val_batches": 0},
            )
            # The mean network does not depend on λ, so its bound need not pay for that search.
            held_out, mean = result.data.bound_set, result.posterior.prior_network()
            plain, c = certify_network(mean, held_out, threat, progress=False), result.certificate
            rows.append((size, share, c.variance, c.kl, c.bound, c.voter_bound, plain.bound))
        table = pd.DataFrame(rows, columns=["examples", "share", "variance", "KL", *BOUNDS])
        figure = plot(table, threat)
        log_figure(parent, figure, "prior-share")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output)
    print(f"Upper bounds on the worst-case risk under {threat}, each with probability 0.95.")
    print(table.to_string(index=False, formatters=dict.fromkeys(BOUNDS, rounded_up)))
    return table


if __name__ == "__main__":
    run(main)
