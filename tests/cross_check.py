"""Every kind of model, threat, specification and entry point, on inputs that a grid can cover.

Run as a script, it measures all the classifiers under two DDP ranks.
"""

import contextlib
import itertools
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
import skops.io
import torch
import yaml
from catboost import CatBoostRegressor
from onnx.helper import make_node
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from torch import nn
from xgboost import XGBRegressor

import lightning_robust as lr
from lightning_robust import cli
from lightning_robust.search.evidence import Evidence
from lightning_robust.threat import threat_to_dict
from lightning_robust.tracking.models import save_classifier
from tests.callbacks.users import Classifier, loader, trainer
from tests.estimators.oracles import ENSEMBLES, catboost
from tests.estimators.wrapped import WRAPPED
from tests.exchange.files import box, stated, written
from tests.networks.verification.oracles import relu_network

THREATS = ("linf", "l2", "l1", "budgets")
# These two depend on the examples. The table has a whole number, a number and two dummies.
OWN_BOXES = "own boxes"
TABLE = "table"
STEPS = torch.tensor(list(itertools.product(np.linspace(-1, 1, 31), repeat=2)))


def threat_and_steps(kind, radius):
    """The threat, and a fine grid of the changes that it allows."""
    if kind == "budgets":
        steps = STEPS[STEPS[:, 1] >= 0] * radius * torch.tensor([1, 2])
        return lr.Threat.from_budgets({0: radius, 1: {"up": 2 * radius}}), steps
    lengths = STEPS.norm({"linf": np.inf, "l2": 2, "l1": 1}[kind], dim=1, keepdim=True)
    return lr.Threat(kind, radius), radius * STEPS / lengths.clamp(min=1)


def threat_and_points(kind, x, radius):
    """The threat, and (N, P, d) points that it allows. For a table, those are all of them."""
    if kind == TABLE:
        home = {"one_hot": [2, 3], "drop_first": True}
        threat = lr.Threat.from_budgets({0: {"change": 1, "integer": True}, "home": home})
        moves = itertools.product((-1, 0, 1), ([0, 0], [0, 1], [1, 0]))
        changes = torch.tensor([[step, 0, *dummies] for step, dummies in moves])
        return threat, (x * torch.tensor([1, 1, 0, 0]))[:, None] + changes
    threat, steps = threat_and_steps("linf" if kind == OWN_BOXES else kind, radius)
    points = x[:, None] + steps * (1 - 1e-6)
    if kind == OWN_BOXES:
        below, above = torch.rand(2, *x.shape, generator=torch.Generator().manual_seed(0)) / 4
        threat = lr.Threat("linf", threat.radius, (x - below, x + above))
        points = points.clamp((x - below)[:, None], (x + above)[:, None])
    return threat, points.to(x.dtype)


def network(seed, x, *middle, outputs=3):
    """A random one, whose classes are all likely on x."""
    net = relu_network(seed, x.shape[1], 8, 8, outputs)
    net = nn.Sequential(*net[:3], *middle or net[3:4], net[4])
    if x.shape[1] > 2:  # A table's steps would otherwise break every example.
        net[0].weight.data *= torch.tensor([0.05, 1, 0.05, 0.05])
    net[-1].bias.data -= net(x).mean(0).detach()
    return net


class Exported(Classifier):
    """A network that was read from an ONNX file, with that file for onnxruntime to judge by."""

    def __init__(self, seed, x, y):
        nodes = []
        weights = {}
        for at, layer in enumerate(network(seed, x).float()[::2]):
            weights[f"w{at}"] = layer.weight.numpy(force=True)
            weights[f"b{at}"] = layer.bias.numpy(force=True)
            inputs = [f"h{at - 1}" if at else "x", f"w{at}", f"b{at}"]
            nodes.append(make_node("Gemm", inputs, ["y" if at == 2 else f"z{at}"], transB=1))
            nodes.append(make_node("Relu", [f"z{at}"], [f"h{at}"]))
        with tempfile.TemporaryDirectory() as folder:
            path = written(nodes[:-1], ["n", x.shape[1]], weights, path=Path(folder, "net.onnx"))
            super().__init__(lr.load_onnx(path))
            self.file = path.read_bytes()


def vote(seed, x, y):
    prior = lr.PriorModule(network(seed, x), 1e-5)
    return Classifier(lr.PosteriorModule(prior, data_free=True, vote_size=3).export())


def smoothed(seed, x, y):
    """Smoothing leaves a linear model of two classes as it is, so its truth is known."""
    net = relu_network(seed, x.shape[1], 2)
    net[0].bias.data -= net(x).mean(0).detach()
    return lr.SmoothedModule(net, 0.1, alpha=1e-6, samples=2000)


def estimator(make):
    return lambda seed, x, y: lr.EstimatorModule(make()).fit(x, y)


def booster():
    return lr.RobustBoostingClassifier(
        lr.Threat("linf", 0.03), n_estimators=5, early_stopping=False, random_state=0
    )


def neighbours(module):
    return lambda seed, x, y: module().fit(x, y)


NO_L1, BALLS = ("linf", "l2", "budgets"), THREATS[:3]
# By name: how to build it, the threats that it accepts, and its verifier.
MODELS = {
    **{
        f"network, {method}": (lambda seed, x, y: Classifier(network(seed, x)), NO_L1, method)
        for method in ("intervals", "linear", "branch")
    },
    "smooth network": (lambda seed, x, y: Classifier(network(seed, x, nn.GELU())), NO_L1, "linear"),
    "ONNX network": (Exported, NO_L1, "linear"),
    "drawn vote": (vote, NO_L1, "linear"),
    "smoothed": (smoothed, ("linf", "l2"), None),
    "1-NN": (neighbours(lr.KNNModule), BALLS, None),
    "3-NN": (neighbours(lambda: lr.KNNModule(3)), BALLS, None),
    "kernel": (neighbours(lambda: lr.KernelModule(0.1)), BALLS, None),
    "histogram": (neighbours(lr.HistogramModule), BALLS, None),
    **{name: (estimator(make), THREATS, None) for name, make in ENSEMBLES.items()},
    "catboost": (estimator(catboost), THREATS, None),
    "robust booster": (estimator(booster), THREATS, None),
    "calibrated": (estimator(WRAPPED["temperature, forest"]), THREATS, None),
    "soft vote": (estimator(WRAPPED["soft vote"]), THREATS, None),
    "logistic": (estimator(LogisticRegression), THREATS, None),
    "sklearn's k-NN": (estimator(KNeighborsClassifier), THREATS, None),
    "perceptron": (
        estimator(lambda: MLPClassifier([5], solver="lbfgs", random_state=0)),
        THREATS,
        None,
    ),
    "anything else": (estimator(GaussianNB), THREATS, None),
}
_REGRESSING = {
    "forest": lambda: RandomForestRegressor(4, max_depth=4, random_state=0),
    "xgboost": lambda: XGBRegressor(objective="count:poisson", n_estimators=8, n_jobs=1),
    "catboost": lambda: catboost(CatBoostRegressor),
    "linear": lambda: PoissonRegressor(alpha=0.01),
    "perceptron": lambda: MLPRegressor(hidden_layer_sizes=[5], solver="lbfgs", random_state=0),
}
REGRESSORS = {
    "regressor, network": (
        lambda seed, x, y: Classifier(network(seed, x, outputs=1)),
        NO_L1,
        "linear",
    ),
    **{
        f"regressor, {name}": (estimator(make), THREATS, None) for name, make in _REGRESSING.items()
    },
}
KINDS = MODELS | REGRESSORS


def threats_of(name):
    """All that a kind of model accepts."""
    kinds = KINDS[name][1]
    return (*kinds, OWN_BOXES, *[TABLE] * ("budgets" in kinds))


def predict(model, x):
    """The model's own labels, or a regressor's outputs."""
    if isinstance(model, Exported):
        [scores] = onnxruntime.InferenceSession(model.file).run(None, {"x": x.float().numpy()})
        return torch.tensor(scores).argmax(1)
    if not isinstance(model, Classifier | lr.SmoothedModule):
        return model.predict(x)
    outputs = model.net(x).detach()
    return outputs.argmax(1) if outputs.shape[1] > 1 else outputs[:, 0]


def case(name, seed, is_table=False):
    """A model, and nine examples of which it gets the first one wrong."""
    generator = torch.Generator().manual_seed(seed)
    points = torch.rand(69, 2, dtype=torch.float64, generator=generator)
    labels = (points[:, 0] > 0.4).long() + (points.sum(1) > 1.2)
    if is_table:
        homes = torch.randint(3, (69,), generator=generator)
        labels = torch.where((homes == 1) & (points[:, 1] > 0.7), 2, labels)
        points[:, 0] = (points[:, 0] * 12).round()
        points = torch.cat([points, torch.eye(3)[homes, 1:]], 1)
    model = KINDS[name][0](seed, points[9:], labels[9:])
    x = points[:9].float() if isinstance(model, Exported) else points[:9]
    y = predict(model, x)
    y[0] = y[0] == 0
    return model, x, y


class Question(NamedTuple):
    """`wanted` is a specification, or None if the labels are to be kept."""

    model: Any
    x: torch.Tensor
    y: torch.Tensor
    wanted: Any
    threat: lr.Threat
    method: str | None

    @property
    def arguments(self):
        return self.model, self.x, self.y if self.wanted is None else self.wanted, self.threat

    def fails(self, points):
        """(N, P), bool: where the model's own answer at (N, P, d) points is not what is wanted."""
        answers = predict(self.model, points.flatten(0, 1)).view(points.shape[:2])
        if isinstance(self.wanted, lr.OutputRange):
            return (answers < self.wanted.low) | (answers > self.wanted.high)
        return answers != self.y[:, None] if self.wanted is None else answers == 1


_shared_case = cache(case)


def question(name, kind, asked):
    """The question, and points that its threat allows."""
    model, x, y = _shared_case(name, 0, kind == TABLE)
    # At the wider radius a random network has no example left to prove.
    threat, points = threat_and_points(kind, x, 0.04 if KINDS[name][2] else 0.15)
    wanted = lr.NeverClass(1) if asked == "NeverClass" else None
    if asked == "OutputRange":
        answers = predict(model, points.flatten(0, 1)).view(points.shape[:2]).double()
        # In turn, both ends hold, the lower one fails, and the upper one fails.
        room = 0.1 * answers.std()
        turns = torch.arange(len(x)) % 3
        low = answers.amin(1) + torch.where(turns == 1, room, -room) / 2
        high = answers.amax(1) + torch.where(turns == 2, -room, room) / 2
        wanted = lr.OutputRange(low, high.maximum(low))
    return Question(model, x, y, wanted, threat, KINDS[name][2]), points


def by_the_callback(model, x, y, threat, method, wanted=None, **options):
    callback = lr.AttackCallback(threat, specification=wanted, verify=method or True)
    trainer(callback, **options).test(model, loader(x, y, batch_size=4), verbose=False)
    return callback.verdicts


def resumed(asked):
    """Ctrl-C comes with the first proofs, when only half of them are written down."""
    raise_lower = Evidence.raise_lower

    def interrupted(evidence, *args, **kwargs):
        raise_lower(evidence, *args, **kwargs)
        evidence.lower[::2] = 0
        evidence.solved[::2] = False
        raise KeyboardInterrupt

    options = {"method": asked.method, "resume": "run.resume"}
    with (
        mock.patch.object(Evidence, "raise_lower", interrupted),
        contextlib.suppress(KeyboardInterrupt),
    ):
        lr.verify(*asked.arguments, **options)
    return lr.verify(*asked.arguments, **options)


ENTRY_POINTS = {
    "verify": lambda asked: lr.verify(*asked.arguments, method=asked.method),
    "resumed": resumed,
    "robust_radii": lambda asked: lr.robust_radii(
        *asked.arguments, method=asked.method, tolerance=asked.threat.radius / 2
    ),
    "AttackCallback": lambda asked: by_the_callback(
        asked.model, asked.x, asked.y, asked.threat, asked.method, asked.wanted
    ),
    "certify_network": lambda asked: lr.certify_network(
        asked.model,
        (asked.x, asked.y),
        asked.threat,
        specification=asked.wanted,
        method=asked.method or "linear",
        allow_duplicates=True,
    ),
}


def table_of(asked):
    names = [f"x{at}" for at in range(asked.x.shape[1])]
    return pd.DataFrame(asked.x.double().numpy(), columns=names).assign(y=asked.y.numpy())


def by_the_audit(asked):
    """The content of rows.csv."""
    return lr.audit(table_of(asked), "y", model=asked.model, threat=asked.threat, logger=False).rows


def logged(module, x):
    """The folder of the MLflow model that a run would get."""
    module.save("model.ckpt")
    save_classifier(module, Path("model.ckpt"), x[:2].numpy(), Path("model"))
    return "model"


def model_file(model, x):
    """The model in its library's own format, or else as an MLflow model."""
    estimator = getattr(model, "estimator", None)
    if isinstance(model, Exported):
        Path("net.onnx").write_bytes(model.file)
        return "net.onnx"
    if estimator is None:
        return logged(model, x)
    booster = getattr(estimator, "booster_", estimator)
    save = getattr(booster, "save_model", getattr(booster, "save", None))
    if save is None:
        skops.io.dump(estimator, "model.ubj")
    else:
        save("model.ubj")  # XGBoost picks its format by the suffix, and the others ignore it.
    return "model.ubj"


def by_the_command(asked):
    """The same, from files alone."""
    table_of(asked).to_csv("table.csv", index=False)
    threat = asked.threat
    flags = f"--norm {threat.norm} --radius {threat.radius} --scale none"
    if not threat.is_ball:
        budgets = {words.pop("column"): words for words in threat_to_dict(threat)["budgets"]}
        Path("threat.yaml").write_text(yaml.safe_dump(budgets, sort_keys=False))
        flags = "--threat threat.yaml"
    model = model_file(asked.model, asked.x)
    line = f"audit table.csv --label y --model {model} {flags} --track false --out report"
    assert cli.main(line.split()) == 0
    return pd.read_csv("report/rows.csv", float_precision="round_trip")


def by_vnnlib(asked, points, row):
    """The result for one example, whose region is the box around its points."""
    outputs = asked.model(asked.x).shape[1]
    if isinstance(asked.wanted, lr.OutputRange):
        low, high = asked.wanted.low[row].item(), asked.wanted.high[row].item()
        unsafe = f"(or (< Y_0 {low}) (> Y_0 {high}))"
    elif asked.wanted is None:
        label = int(asked.y[row])
        rivals = [f"(>= Y_{other} Y_{label})" for other in range(outputs) if other != label]
        unsafe = f"(or {' '.join(rivals)})"
    else:
        unsafe = "(and (>= Y_1 Y_0) (>= Y_1 Y_2))"
    region = box(points[row].amin(0).tolist(), points[row].amax(0).tolist())
    return lr.verify_vnnlib(asked.model, stated(asked.x.shape[1], outputs, region, unsafe))


def everything():
    """In a DDP job, each call shares its work among the ranks."""
    found, ranks = {}, 2 if torch.distributed.is_initialized() else 1
    for index, (name, (_, kinds, method)) in enumerate(MODELS.items()):
        (model, x, y), (threat, _) = case(name, 0), threat_and_steps(kinds[index % len(kinds)], 0.1)
        options = {"devices": 2, "strategy": "ddp"} if ranks == 2 else {}
        verdicts = (
            lr.verify(model, x, y, threat, method=method),
            by_the_callback(model, x, y, threat, method, **options),
        )
        found[name] = [[each.proved.tolist(), each.refuted.tolist()] for each in verdicts]
    return found


def save_everything():
    torch.save(everything(), f"{torch.distributed.get_rank()}.pt")
