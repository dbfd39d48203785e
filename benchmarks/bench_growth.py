"""How time and memory grow. Each row's full size is ten times a usual one, on generated data."""

import numpy as np
import torch
from harness import Job, Outcome, Row, gigabytes
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset

import lightning_robust as lr

IMAGE = (1, 28, 28)


def cnn(channels=16):
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, channels, 4, 2, 1), nn.ReLU(), nn.Conv2d(channels, 32, 4, 2, 1)
    head = nn.Flatten(), nn.Linear(32 * 49, 100), nn.ReLU(), nn.Linear(100, 10)
    return nn.Sequential(*convolutions, nn.ReLU(), *head)


@torch.no_grad()
def labelled(net, count, shape=IMAGE):
    x = torch.rand(count, *shape)
    return x, torch.cat([net(part).argmax(1) for part in x.split(256)])


def table(rows, tested):
    x, y = make_classification(rows + tested, 10, n_informative=6, random_state=0)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def bracket(job, size, model, x, y, threat, **options):
    lr.verify(model, x[:2], y[:2], threat, **options)  # Numba loads its loops.
    found = job.ours(lambda: lr.verify(model, x, y, threat, progress=False, **options))
    return Outcome(size, None, f"{found.lower:.1%} proved, and {found.upper:.1%} not broken")


def linear_examples(job: Job) -> Outcome:
    x, y = labelled(net := cnn(), job.scaled(2000))
    return bracket(job, f"{len(y):,} images", net, x, y, lr.Threat("linf", 0.005))


def linear_width(job: Job) -> Outcome:
    x, y = labelled(net := cnn(channels := job.scaled(160)), 50)
    return bracket(job, f"{channels} channels", net, x, y, lr.Threat("linf", 0.005))


def branch(job: Job) -> Outcome:
    x, y = labelled(net := cnn(), job.scaled(1000))
    options = {"method": "branch", "time_budget": 30 * job.scale}
    return bracket(job, f"{len(y):,} images", net, x, y, lr.Threat("linf", 0.02), **options)


def stream(job: Job) -> Outcome:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    rows = TensorDataset(*labelled(net, job.scaled(500_000), (32,)))
    found = job.ours(lambda: lr.certify_network(net, rows, lr.Threat("linf", 0.001)))
    return Outcome(f"{len(rows):,} rows", None, f"risk at most {lr.rounded_up(found.bound)}")


def training_step(job: Job) -> Outcome:
    x, y = labelled(net := cnn(), job.scaled(1280))

    def step():
        bounds = lr.margin_bounds(net, x, y, lr.Threat("linf", 0.1))
        nn.functional.cross_entropy(-bounds, y).backward()

    job.ours(step, repeats=3)
    return Outcome(f"{len(y):,} images", None)


def smoothing(job: Job) -> Outcome:
    torch.manual_seed(0)
    y = torch.randint(10, (job.scaled(5000),))
    x = torch.randn(len(y), 784) / 10 + 4 * nn.functional.one_hot(y, 784)
    net = nn.Linear(784, 10, bias=False)
    net.weight.data = torch.eye(10, 784)
    return bracket(job, f"{len(y):,} images", lr.SmoothedModule(net, 0.5), x, y, lr.Threat("l2", 1))


def drawn_vote(job: Job) -> Outcome:
    torch.manual_seed(0)
    m, threat = job.scaled(50_000), lr.Threat("linf", 0.01)
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))
    data = lr.PacBayesDataModule(TensorDataset(*labelled(net, m, (32,))), bound_size="all")
    prior = lr.PriorModule(net, 1e-8, threat)
    posterior = lr.PosteriorModule(prior, "worst_case", data_free=True, kl_budget=0.02)
    found = job.ours(lambda: lr.certify(posterior, data, vote="drawn"))
    return Outcome(f"m = {m:,}", None, f"risk at most {lr.rounded_up(found.bound)}")


def forest(job: Job) -> Outcome:
    x, y, *tested = table(2000, 200)
    model = RandomForestClassifier(job.scaled(1000), max_depth=8, random_state=0).fit(x, y)
    return bracket(job, f"{len(model):,} trees", model, *tested, lr.Threat("linf", 0.1))


def budgets(job: Job) -> Outcome:
    x, y, *tested = table(2000, rows := job.scaled(200_000))
    threat = lr.Threat.from_budgets({0: "10%", 1: {"up": 0.5}, 2: 0.2})
    return bracket(job, f"{rows:,} rows", LogisticRegression().fit(x, y), *tested, threat)


def kernel(job: Job) -> Outcome:
    x, y, *tested = table(rows := job.scaled(50_000), 100)
    model = lr.KernelModule(np.sqrt(0.5)).fit(x, y)
    return bracket(job, f"{rows:,} training rows", model, *tested, lr.Threat("linf", 0.1))


TITLES = {
    linear_examples: "`linear`, a CNN",
    linear_width: "`linear`, 50 images",
    branch: "`branch`, 30 ms an image",
    stream: "`certify_network`, an MLP",
    training_step: "A step of certified training",
    smoothing: "Smoothing, a linear model",
    drawn_vote: "Certifying a drawn vote of 25",
    forest: "A forest, 200 rows",
    budgets: "Logistic regression under budgets",
    kernel: "A Gaussian kernel, 100 rows",
}
ROWS = [Row(f"growth-{f.__name__}", title, f, [gigabytes(2)]) for f, title in TITLES.items()]
