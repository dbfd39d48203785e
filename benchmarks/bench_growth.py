"""How time and memory grow. Each row's full size is ten times a usual one, on generated data."""

import tempfile
from contextlib import chdir
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import Job, Outcome, Row, gigabytes
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier, StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer
from torch import nn
from torch.utils.data import TensorDataset

import lightning_robust as lr

IMAGE = (1, 28, 28)


def cnn(channels=16):
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, channels, 4, 2, 1), nn.ReLU(), nn.Conv2d(channels, 32, 4, 2, 1)
    head = nn.Flatten(), nn.Linear(32 * 49, 100), nn.ReLU(), nn.Linear(100, 10)
    return nn.Sequential(*convolutions, nn.ReLU(), *head)


def mlp(*widths):
    torch.manual_seed(0)
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class LastState(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def small_forest(seed=0):
    return RandomForestClassifier(20, max_depth=5, random_state=seed)


@torch.no_grad()
def labelled(net, count, shape=IMAGE):
    x = torch.rand(count, *shape)
    return x, torch.cat([net(part).argmax(1) for part in x.split(256)])


def table(rows, tested, columns=10):
    x, y = make_classification(rows + tested, columns, n_informative=6, random_state=0)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def bracket(job, size, model, x, y, threat, **options):
    method = "intervals" if isinstance(model, nn.Sequential) else None
    lr.verify(model, x[:2], y[:2], threat, method=method)  # Torch and Numba load their code.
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
    net = mlp(32, 64, 10)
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
    m, threat = job.scaled(50_000), lr.Threat("linf", 0.01)
    net = mlp(32, 64, 2)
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


def input_splitting(job: Job) -> Outcome:
    net = mlp(5, 50, 50, 50, 1)
    x = torch.rand(job.scaled(100), 5)
    y = net(x).detach()
    wanted = lr.OutputRange(y - 0.03, y + 0.03)
    return bracket(job, f"{len(x):,} rows", net, x, wanted, lr.Threat("linf", 0.5), method="branch")


def attention(job: Job) -> Outcome:
    torch.manual_seed(0)
    tokens = job.scaled(50)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    net = nn.Sequential(layer, nn.Flatten(), nn.Linear(16 * tokens, 10)).eval()
    x, y = labelled(net, 2, (tokens, 16))
    return bracket(job, f"{tokens} tokens", net, x, y, lr.Threat("linf", 0.002))


def recurrent(job: Job) -> Outcome:
    torch.manual_seed(0)
    net = nn.Sequential(LastState(4, 16, batch_first=True), nn.Linear(16, 10))
    x, y = labelled(net, 10, (steps := job.scaled(40), 4))
    return bracket(job, f"{steps} steps", net, x, y, lr.Threat("linf", 0.05))


def onnx_weights(job: Job) -> Outcome:
    net = mlp(5000, job.scaled(5000), 10)
    weights = sum(each.numel() for each in net.parameters())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        torch.onnx.export(net, (torch.rand(1, 5000),), "net.onnx", dynamo=False)
        del net
        job.ours(lambda: lr.load_onnx("net.onnx"))
    return Outcome(f"{weights:,} weights", None)


def vnnlib(job: Job) -> Outcome:
    net = mlp(inputs := job.scaled(30_000), 32, 10)
    lines = [f"(declare-const Y_{i} Real)" for i in range(10)] + ["(assert (>= Y_0 1))"]
    for i, low in enumerate(torch.rand(inputs).tolist()):
        lines += [f"(declare-const X_{i} Real)", f"(assert (<= {low} X_{i} {low + 0.001}))"]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("prop.vnnlib").write_text("\n".join(lines))
        found = job.ours(lambda: lr.verify_vnnlib(net, "prop.vnnlib"))
    return Outcome(f"{inputs:,} inputs", None, found.answer)


def output_range(job: Job) -> Outcome:
    net = mlp(32, 64, 64, outputs := job.scaled(1000))
    x = torch.rand(50, 32)
    y = net(x).detach()
    wanted = lr.OutputRange(y - 0.05, y + 0.05)
    return bracket(job, f"{outputs:,} outputs", net, x, wanted, lr.Threat("linf", 0.02))


def never_class(job: Job) -> Outcome:
    net = mlp(32, 64, 64, classes := job.scaled(1000))
    x = torch.rand(50, 32)
    wanted = lr.NeverClass(net(x).topk(10).indices[:, -1])
    return bracket(job, f"{classes:,} classes", net, x, wanted, lr.Threat("linf", 0.02))


def cut_off(job: Job) -> Outcome:
    x, y, *tested = table(2000, rows := job.scaled(2000))
    folds = CalibratedClassifierCV(small_forest(), method="isotonic", cv=3)
    model = FixedThresholdClassifier(folds, threshold=0.3).fit(x, y)
    return bracket(job, f"{rows:,} rows", model, *tested, lr.Threat("linf", 0.1))


def soft_vote(job: Job) -> Outcome:
    x, y, *tested = table(500, 200)
    members = [(str(seed), small_forest(seed)) for seed in range(job.scaled(30))]
    model = VotingClassifier(members, voting="soft").fit(x, y)
    return bracket(job, f"{len(members)} forests", model, *tested, lr.Threat("linf", 0.1))


def stack(job: Job) -> Outcome:
    x, y, *tested = table(2000, rows := job.scaled(2000))
    members = [("forest", small_forest()), ("logistic", LogisticRegression())]
    model = StackingClassifier(members, cv=2).fit(x, y)
    return bracket(job, f"{rows:,} rows", model, *tested, lr.Threat("linf", 0.1))


def catboost(job: Job) -> Outcome:
    from catboost import CatBoostClassifier

    x, y, x_test, y_test = table(1000, 200)
    x, x_test = (pd.DataFrame(a[:, 1:]).add_prefix("x").assign(kind=kinds(a)) for a in (x, x_test))
    options = {"depth": 4, "border_count": 32, "verbose": False, "allow_writing_files": False}
    model = CatBoostClassifier(trees := job.scaled(1000), cat_features=["kind"], **options)
    threat = lr.Threat.from_budgets({"x0": 0.2, "x1": 0.2, "kind": {"one_of": ["0", "1", "2"]}})
    return bracket(job, f"{trees:,} trees", model.fit(x, y), x_test, y_test, threat)


def kinds(x):
    return x[:, 0].round().clip(-3, 3).astype(int).astype(str)


def column_steps(job: Job) -> Outcome:
    x, y, *tested = table(1000, 200, columns := job.scaled(200))
    model = make_pipeline(QuantileTransformer(), small_forest()).fit(x, y)
    return bracket(job, f"{columns} columns", model, *tested, lr.Threat("linf", 0.1))


def dummies(job: Job) -> Outcome:
    x, y, *_ = table(2200, 0)
    count = job.scaled(500)
    x = np.hstack([np.eye(count)[np.arange(len(x)) % count], x])
    model = small_forest().fit(x[:2000], y[:2000])
    threat = lr.Threat.from_budgets({"kind": {"one_hot": list(range(count))}, count: 0.1})
    return bracket(job, f"{count} dummies", model, x[2000:], y[2000:], threat)


def boosting(job: Job) -> Outcome:
    x, y, *_ = table(job.scaled(200_000), 0)
    options = {"n_estimators": 100, "early_stopping": False, "progress": False}
    model = lr.RobustBoostingClassifier(lr.Threat("linf", 0.1), random_state=0, **options)
    model.fit(x[:500], y[:500])  # Numba loads its loops.
    job.ours(lambda: model.fit(x, y))
    return Outcome(f"{len(y):,} rows", None)


def resumed(job: Job) -> Outcome:
    x, y, *tested = table(2000, rows := job.scaled(200_000))
    question = LogisticRegression().fit(x, y), *tested, lr.Threat("linf", 0.1)

    def twice():
        first, second = (lr.verify(*question, resume="run.pt", progress=False) for _ in range(2))
        second.save("verdicts.pt")
        return torch.equal(first.proved, lr.Verdicts.load("verdicts.pt").proved)

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return Outcome(f"{rows:,} rows", job.ours(twice))


def audit_baseline(job: Job) -> Outcome:
    x, y, x_test, y_test = table(2000, rows := job.scaled(10_000))
    x, x_test = (pd.DataFrame(part).add_prefix("x") for part in (x, x_test))
    new, old = (small_forest(seed).fit(x, y) for seed in range(2))
    data = x_test.assign(label=y_test)
    options = {"label": "label", "threat": lr.Threat("linf", 0.1), "progress": False}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        lr.audit(data[:20], model=new, **options)  # Numba loads its loops.
        job.ours(lambda: lr.audit(data, model=new, baseline=old, **options))
    return Outcome(f"{rows:,} rows", None)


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
    input_splitting: "`branch` on five inputs",
    attention: "`linear`, a transformer layer",
    recurrent: "`linear`, an LSTM",
    onnx_weights: "`load_onnx`",
    vnnlib: "`verify_vnnlib`",
    output_range: "`OutputRange`, 50 rows",
    never_class: "`NeverClass`, 50 rows",
    cut_off: "A cut-off on three calibrated forests",
    soft_vote: "A soft vote, 200 rows",
    stack: "A stack",
    catboost: "CatBoost with a category, 200 rows",
    column_steps: "A forest behind quantiles, 200 rows",
    dummies: "A group of dummies, 200 rows",
    boosting: "Fitting 100 robust trees",
    resumed: "A run, resumed, saved and loaded",
    audit_baseline: "An audit against a baseline",
}
ROWS = [Row(f"growth-{f.__name__}", title, f, [gigabytes(2)]) for f, title in TITLES.items()]
