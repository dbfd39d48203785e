"""Evaluates under two DDP processes, and writes each rank's figures."""

import json
from pathlib import Path

import torch

from lightning_robust import AdversarialTraining, AttackCallback, KNNModule, Threat, Uniform
from tests.callbacks.users import Classifier, loader, measure, trainer
from tests.metrics.test_metrics import cases
from tests.networks.attacks.linear import linear_case


def evaluate(**options):
    """Figures on 11 examples. The first, which DDP repeats, also occurs twice by nature."""
    case = linear_case(n=11)
    first = int(case.astute.nonzero()[0])
    rows = [first, first, *(i for i in range(11) if i != first)][:11]
    x, y = case.x[rows], case.y[rows]
    data, module = loader(x, y, batch_size=4), Classifier(case.net)
    attacks = {"default": case.threat, "noise": Uniform(case.threat)}
    neighbours = KNNModule().fit(case.x + 8 * torch.randn(11, 12), case.y)
    return {
        "network": measure(module, [data, loader(x[:1], y[:1])], attacks, options, verify=True),
        "limited": measure(module, data, attacks, options, max_examples=5),
        "geometry": measure(neighbours, data, Threat("l2", 10), options),
    }


def each_example(**options):
    """What the verdicts say of each of 11 examples, over several batches."""
    case = linear_case(n=11)
    callback = AttackCallback(case.threat, verify=True)
    data = loader(case.x, case.y, batch_size=4)
    trainer(callback, **options).test(Classifier(case.net), data, verbose=False)
    found = callback.verdicts
    assert found.seconds.shape == (11,)
    assert found.obstacle is None
    return {"margin": found.margin.nan_to_num(-99).tolist(), "methods": found.methods.tolist()}


def write_figures():
    ddp = {"devices": 2, "strategy": "ddp"}
    results = evaluate(**ddp)
    results["examples"] = each_example(**ddp)
    case = linear_case(n=11)
    run = trainer(AdversarialTraining(case.threat), **ddp)
    run.fit(Classifier(case.net), loader(case.x, case.y, batch_size=3))
    results["weights"] = case.net[1].weight.tolist()
    results["metrics"] = []
    for metric, _, arguments, _ in cases():
        metric.update(*(a[run.global_rank :: 2] for a in arguments))
        results["metrics"].append(metric.compute().tolist())
    results["interval"] = [end.item() for end in metric.interval()]
    Path(f"{run.global_rank}.json").write_text(json.dumps(results))
