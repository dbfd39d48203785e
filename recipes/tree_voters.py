"""The voters of the conference version of Viallard et al.: 25 soft decision trees.

The posterior is a distribution over the trees, so E_Q is exact and needs no Monte Carlo.
"""

from pathlib import Path

import pytorch_lightning as pl
import torch
from _cli import run
from _digits import parse_classes
from torch import Tensor, nn

from lightning_robust import (
    PGD,
    PacBayesDataModule,
    Threat,
    TrackedRun,
    load_mnist,
    mlflow_logger,
    rounded_up,
    theorem6_bound,
    theorem7_bound,
)


class Forest(pl.LightningModule):
    """Trees of depth 2, each on its own half of the features. The prior over them is uniform."""

    def __init__(self, features: int, trees: int, defense: PGD) -> None:
        super().__init__()
        self.gates, self.defense = nn.Linear(features, 3 * trees), defense
        self.leaves = nn.Parameter(torch.tensor([1.0, -1, -1, 1]).repeat(trees, 1))
        self.register_buffer("seen", (torch.rand(trees, features) < 0.5).repeat_interleave(3, 0))

    def trees(self, x: Tensor) -> Tensor:
        """Each tree's output in [-1, 1]. Its sign is its vote: positive for class 1."""
        gates = nn.functional.linear(x.flatten(-3), self.gates.weight * self.seen, self.gates.bias)
        root, left, right = gates.sigmoid().unflatten(-1, (-1, 3)).unbind(-1)
        paths = [root * left, root * (1 - left), (1 - root) * right, (1 - root) * (1 - right)]
        return (torch.stack(paths, -1) * self.leaves.tanh()).sum(-1)

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        vote = self.trees(x).mean(-1) if weights is None else self.trees(x) @ weights.float()
        return torch.stack([-vote, vote], -1)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        outputs = self.trees(self.defense(self, x, y, seed=self.global_step))
        loss = (1 - (2 * y[:, None] - 1) * outputs).mean() / 2
        self.log("prior/loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)

    def errors(self, points: Tensor, y: Tensor) -> Tensor:
        """(N, n, trees): where each signed tree errs, on points of shape (N, n, ...)."""
        return (self.trees(points) * (2 * y - 1).view(-1, 1, 1) <= 0).double()


@torch.no_grad()
def perturbed_errors(
    forest: Forest, attack: PGD, x: Tensor, y: Tensor, n: int, seed: int
) -> Tensor:
    """The perturbations come from attacking the prior's vote, never the posterior's."""
    parts = []
    for ids in torch.arange(len(y)).split(100):
        found = attack.before_noise(forest, x[ids], y[ids], seed=seed, ids=ids)
        parts.append(forest.errors(attack.with_noise(x[ids], found, n, seed=seed, ids=ids), y[ids]))
    return torch.cat(parts)


def best_posterior(losses: Tensor, theorem, m: int, delta: float) -> tuple[float, Tensor, float]:
    """The bound, the posterior and its KL. The minimiser is a Gibbs distribution; scan them."""
    candidates = []
    for temperature in torch.logspace(-1, 5, 61):
        q = (-temperature * losses).softmax(0)
        kl = max(0.0, torch.xlogy(q, q * len(q)).sum().item())
        candidates.append((theorem(min(1.0, (q @ losses).item()), kl, m, delta), q, kl))
    return min(candidates, key=lambda candidate: candidate[0])


def main(
    digits: str = "1v7",
    data_dir: Path | None = None,
    radius: float = 0.1,
    trees: int = 25,
    epochs: int = 10,
    bound_size: int = 5000,
    n: int = 100,
    delta: float = 0.05,
    seed: int = 0,
) -> dict[str, float]:
    """Bound a vote of signed trees by Theorems 6 and 7, against PGD_U on the prior.

    Args:
        digits: A pair of digits.
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        radius: The L∞ radius.
        trees: The number of voters.
        epochs: The trees' epochs on S′. The last is the prior, so T = 1.
        bound_size: m.
        n: The perturbations of each example.
        delta: The probability that a bound fails.
        seed: It decides everything random.
    """
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1, but is {delta}.")
    if len(classes := parse_classes(digits)) != 2:
        raise ValueError("tree voters tell two classes apart, such as 1v7.")
    torch.manual_seed(seed)
    train_set, test_set = load_mnist(data_dir, classes=classes)
    data = PacBayesDataModule(train_set, test_set, bound_size, seed=seed)
    threat = Threat("linf", radius, bounds=(0, 1))
    attack = PGD(threat, steps=20, noise=0.01)
    forest = Forest(28 * 28, trees, attack)
    logger = mlflow_logger("tree-voters", run_name=f"{digits}, L∞ {radius:g}", log_model=True)
    about = {"threat": threat, "model_kind": "trees", "data": train_set.tensors, "seed": seed}
    with TrackedRun(logger, **about) as tracked:
        pl.Trainer(max_epochs=epochs, logger=logger).fit(forest, data)

        errors = perturbed_errors(forest, attack, *data.bound_set[:], n, seed)
        counts = bound_size, delta
        theorem6, q, _ = best_posterior(errors.mean((0, 1)), theorem6_bound, *counts)
        theorem7, q7, kl = best_posterior(errors.amax(1).mean(0), theorem7_bound, *counts)
        pi = nn.functional.one_hot(errors.argmax(1), n).double().transpose(1, 2) @ q7
        a_and_tv = (errors @ q7).amax(1).mean() + (1 - pi.square().sum(1)).mean()
        surrogates = {
            "averaged/theorem6": theorem6,
            "averaged_max/theorem7": theorem7,
            "averaged_max/theorem7_tv": theorem7_bound(a_and_tv.item(), kl, *counts),
        }
        figures = {f"certificate/{k}/bound": min(1.0, 2 * v) for k, v in surrogates.items()}

        x, y = test_set.tensors
        tested = perturbed_errors(forest, attack, x, y, n, seed + 1) @ q
        attacked = forest.errors(PGD(threat)(lambda z: forest(z, q), x, y)[:, None], y) @ q
        figures["test/averaged_risk"] = (tested >= 0.5).double().mean().item()
        figures["test/astuteness_upper"] = (attacked < 0.5).double().mean().item()
        tracked.log_metrics(figures)
    print(f"Under {threat}, with m = {bound_size}. Each certificate is an upper bound on a vote's")
    print(f"risk against PGD_U alone, at delta = {delta:g}. The test figures are estimates.")
    for name, value in figures.items():
        print(f"  {name:45}{rounded_up(value)}")
    return figures


if __name__ == "__main__":
    run(main)
