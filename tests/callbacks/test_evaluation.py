"""What an evaluation keeps, how it spends its time, and what it refuses."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning import strategies
from pytorch_lightning.strategies import SingleDeviceStrategy
from sklearn.linear_model import LogisticRegression
from torch import nn

from lightning_robust import (
    PGD,
    AdversarialTraining,
    AttackCallback,
    EstimatorModule,
    KNNModule,
    SmoothedModule,
    Threat,
    Uniform,
    verify,
)
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import ContradictionError
from lightning_robust.networks.pacing import paced
from lightning_robust.networks.verification.verifiers import Intervals, resolve_verifier
from lightning_robust.search.model import Search
from lightning_robust.trainer.strategies import check_strategy
from tests.callbacks.users import Classifier, loader, measure, trainer
from tests.grid import ASTUTE, THREAT, Then, X, Y, threshold
from tests.networks.attacks.linear import linear_case

UPPER, LOWER = "test/astuteness_upper", "test/astuteness_lower"


def evaluated(module, data, attack=THREAT, **options):
    callback = AttackCallback(attack, **options)
    trainer(callback).test(module, data, verbose=False)
    return callback


@pytest.mark.parametrize(
    "make",
    [
        lambda: Classifier(threshold()),
        lambda: KNNModule(k=1).fit([[0.0], [1.0]], [0, 1]),
        lambda: EstimatorModule(LogisticRegression(tol=1e-8)).fit(X, Y),
        lambda: SmoothedModule(threshold(), sigma=0.1, samples=2000),
    ],
    ids=["network", "neighbours", "estimator", "smoothed"],
)
def test_the_verdicts_are_those_of_verify(make):
    module, threat = make(), Threat("l2", 0.1)
    kept = evaluated(module, loader(X, Y, batch_size=33), threat, verify=True).verdicts
    direct = verify(module, X, Y, threat)
    assert (kept.subject, kept.method, kept.alpha) == (direct.subject, direct.method, direct.alpha)
    assert torch.equal(kept.proved, direct.proved)
    assert kept.lower > 0.7
    assert not (kept.proved & ~ASTUTE).any()
    assert not (kept.refuted & ASTUTE).any()
    assert (kept.witness - X).abs().max() <= 0.1 + 1e-7
    assert ((kept.witness[:, 0] > 0.5) != Y)[kept.refuted].all()


def test_a_smoothed_module_logs_both_ends_and_its_alpha():
    smoothed = SmoothedModule(threshold(), sigma=0.1, alpha=0.01, samples=500)
    figures = measure(smoothed, loader(X[::5], Y[::5]), Threat("l2", 0.1))
    assert 0.6 < figures[LOWER] <= 0.8 <= figures[UPPER]
    assert figures["test/alpha"] == pytest.approx(0.01)


def test_verdicts_by_name_and_dataloader():
    attacks = {"near": THREAT, "noise": Uniform(THREAT), "far": Threat("linf", 0.2)}
    callback = evaluated(
        Classifier(threshold()), [loader(X, Y), loader(X[:50], 1 - Y[:50])], attacks
    )
    assert callback.verdicts is callback.verdicts_of("noise")
    assert torch.equal(callback.verdicts.refuted_by["near"], ~ASTUTE)
    assert 0 < callback.verdicts.refuted_by["noise"].sum() < 20
    assert (callback.verdicts_of("far").upper, callback.verdicts_of("far", 1).upper) == (0.6, 0)
    with pytest.raises(ValueError, match="near"):
        callback.verdicts_of("other")


def test_large_witnesses_are_not_kept(monkeypatch):
    monkeypatch.setattr("lightning_robust.callbacks.evaluation.MAX_WITNESS_BYTES", 300)
    verdicts = evaluated(Classifier(threshold()), loader(X, Y)).verdicts
    assert (verdicts.witness, verdicts.upper) == (None, 0.8)


@pytest.mark.slow
def test_a_networks_curve_brackets_the_closed_form_and_is_drawn_last():
    case = linear_case(n=20)
    callback = AttackCallback(case.threat, verify=True, curve=True)
    module, data, radii = Classifier(case.net.requires_grad_(False)), loader(case.x, case.y), []
    module.training_step = lambda *_: radii.append(callback.radii)
    trainer(callback, max_epochs=2).fit(module, data, loader(case.x, case.y, batch_size=11))
    assert radii == [None, None]
    exact = case.radii.clamp(max=case.threat.radius)
    assert callback.radii.lower.tolist() == pytest.approx(exact.tolist(), abs=0.01)
    assert (callback.radii.upper >= case.radii - 1e-4).all()


@pytest.mark.parametrize(
    "threat",
    [
        Threat.from_budgets({0: {"up": 0.1}, 1: {"change": 1, "integer": True}}),
        Threat("linf", 0.1, bounds=([0, 0], [1, 0])),
    ],
)
def test_budgets_and_bounds_for_each_feature(threat):
    net = nn.Sequential(nn.Linear(2, 1, bias=False), threshold())
    net[0].weight.data = torch.tensor([[1.0, 0.05]])
    x = torch.cat([X, 0 * X], 1)
    attacks = {"default": threat, "pgd": PGD(threat)}
    figures = measure(Classifier(net), loader(x, Y), attacks, verify=True)
    assert figures[LOWER] == figures["test/default/astuteness_upper"] == pytest.approx(0.8)
    assert figures["test/pgd/astuteness_upper"] == pytest.approx(0.8)


def test_without_time_nothing_is_claimed():
    with pytest.warns(match="ran out before 100 examples"):
        figures = measure(Classifier(threshold()), loader(X, Y), THREAT, verify=True, time_budget=0)
    assert (figures[LOWER], figures[UPPER]) == (0, 1)


def test_a_search_gets_its_share_of_the_time_and_only_the_open_rows(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    whole, asked = verify(threshold(), X, Y, THREAT, method="intervals"), []

    def ask(rows, search):
        asked.append((search.method.name, search.deadline.left, rows.tolist()))
        if len(asked) == 1:
            return replace(whole, proved=whole.proved & (X[:, 0] > 0.03))
        return replace(verify(threshold(), X[rows], Y[rows], THREAT), method="branch")

    search = Search(method=resolve_verifier("branch"))
    verdicts = paced(ask, 100, search, Deadline(60), 0.25)
    assert asked == [("linear", 60, list(range(100))), ("branch", 15, [0, 1, 2])]
    assert (verdicts.method, verdicts.proved.tolist()) == ("branch", ASTUTE.tolist())


def test_a_false_proof_is_an_error():
    class Credulous(Intervals):
        def tighten(self, subject, findings):
            findings.margins.fill_(1)

    with pytest.raises(ContradictionError, match="report"):
        measure(Classifier(threshold()), loader(X, Y), THREAT, verify=Credulous())


@pytest.mark.parametrize("validation", ["with a sanity check", "without one", None])
def test_an_unsupported_network_is_refused_before_training(validation):
    module = Classifier(Then(threshold(), lambda z: z.sort().values))
    run = trainer(
        AttackCallback(THREAT, verify=True), num_sanity_val_steps=int(validation != "without one")
    )
    with pytest.raises(ValueError, match=r"(?s)sort.*verify=False"):
        run.fit(module, loader(X, Y), validation and loader(X, Y))
    assert module.batches == []


def test_training_batches_need_not_fit_the_threat():
    module, inside = Classifier(threshold()), Threat("linf", 0.1, (0, 1))
    trainer(AttackCallback(inside, verify=True)).fit(module, loader(X + 5, Y))
    assert len(module.batches) == 2


def test_a_network_that_rounds_its_inputs_is_still_attacked():
    class Rounds(nn.Module):
        def forward(self, x):
            return (x * 255).round() / 255

    torch.manual_seed(0)
    linear, x = nn.Linear(30, 2, bias=False), torch.randint(40, 216, (100, 30)) / 255
    with torch.no_grad():
        linear.weight -= linear.weight.mean(1, keepdim=True)
        y, gap = linear(x).argmax(1), linear.weight[1] - linear.weight[0]
        exact = ((x @ gap).abs() > 16 / 255 * gap.abs().sum()).float().mean().item()
    module = Classifier(nn.Sequential(Rounds(), linear))
    upper = measure(module, loader(x, y), Threat("linf", 16 / 255, (0, 1)))[UPPER]
    assert exact - 1e-6 <= upper <= exact + 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [({"verify": "crown"}, "'linear' or 'branch'"), ({"time_budget": -1}, "time_budget")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        AttackCallback(THREAT, **options)


def test_a_strategy_that_shards_the_model_is_refused_at_setup():
    class DeepSpeedStrategy(SingleDeviceStrategy):
        pass

    for module, callbacks in [
        (Classifier(threshold()), [AttackCallback(THREAT)]),
        (Classifier(threshold()), [AdversarialTraining(THREAT)]),
        (KNNModule(), []),
    ]:
        with pytest.raises(ValueError, match="does not support DeepSpeedStrategy"):
            trainer(*callbacks, strategy=DeepSpeedStrategy()).fit(module, loader(X, Y))


@pytest.mark.parametrize("name", ["FSDPStrategy", "ModelParallelStrategy", "XLAStrategy"])
def test_lightnings_own_sharding_strategies_are_refused(name):
    strategy = object.__new__(getattr(strategies, name))
    with pytest.raises(ValueError, match=name):
        check_strategy(SimpleNamespace(strategy=strategy), AttackCallback(THREAT))
