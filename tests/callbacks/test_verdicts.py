"""AttackCallback on votes, randomised networks, intervals and geometry, and what MLflow gets."""

import pytest
import torch
from torch import nn

from lightning_robust import PGD, AttackCallback, KNNModule, PosteriorModule, Threat, mlflow_logger
from tests import toys
from tests.callbacks.users import Classifier, loader, measure, small_problem
from tests.networks.attacks.linear import linear_case

UPPER, LOWER = "test/astuteness_upper", "test/astuteness_lower"


def line():
    """1-NN with its boundary at 0.5, and one-pixel images of radius 0.4, 0.15, 0.05 and 0."""
    model = KNNModule(k=1).fit([[0.0], [1.0]], [0, 1])
    x = torch.tensor([0.1, 0.35, 0.55, 0.9]).view(4, 1, 1, 1)
    return model, loader(x, torch.tensor([0, 0, 1, 0]), batch_size=3)


@pytest.mark.parametrize("attack", [Threat("l1", 0.1), PGD(Threat("linf", 0.1, (0, 1)))])
def test_geometry_gives_both_ends(attack):
    assert measure(*line(), attack) == {"test/accuracy": 0.75, LOWER: 0.5, UPPER: 0.5}


def test_geometry_under_several_threats():
    figures = measure(*line(), {"near": Threat("l2", 0.01), "far": Threat("l2", 0.2)})
    assert figures["test/near/astuteness_lower"] == 0.75
    assert figures["test/far/astuteness_upper"] == 0.25
    with pytest.raises(ValueError, match="normalized= do not apply"):
        measure(*line(), Threat("l2", 0.1), normalized=(0, 2))


def test_a_vote_is_attacked_through_its_scores():
    class HardVote(Classifier):
        returns_shares = True

        def forward(self, x):
            return nn.functional.one_hot(self.net(x).argmax(1), 3).float()

        def scores(self, x):
            return self(x) + (self.net(x) - self.net(x).detach())

    case = linear_case()
    data = loader(case.x, case.y)
    assert measure(HardVote(case.net), data, case.threat)[UPPER] == pytest.approx(case.exact)
    with pytest.raises(ValueError, match="argmax"):
        measure(HardVote(case.net), data, case.threat, verify=True)


@pytest.mark.slow
def test_a_posterior_is_attacked_in_fit_and_test():
    data, prior = toys.split(), toys.new_prior()
    toys.trainer(2).fit(prior, data)
    posterior = PosteriorModule(prior, vote_size=3)
    run = toys.trainer(callbacks=[AttackCallback(Threat("linf", 0.5))])
    run.fit(posterior, data)
    [figures] = run.test(posterior, data, verbose=False)
    assert 0.3 < figures[UPPER] < figures["test/accuracy"] - 0.1


def test_a_randomised_network_is_not_broken_by_one_unlucky_call():
    class Noisy(Classifier):
        def forward(self, x):
            return self.net(x + 3 * torch.randn_like(x))

    case = linear_case(classes=2)
    figures = measure(Noisy(case.net), loader(case.x, case.y, batch_size=200), case.threat)
    assert figures[UPPER] == pytest.approx(case.exact, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed", "64-true"])
def test_intervals_prove_part_of_a_deep_network(precision):
    net, x, _ = small_problem(200)
    for _ in range(50):
        net(x)  # BatchNorm's statistics
    y = net.eval()(x).argmax(1)
    options = {"precision": precision}
    figures = measure(
        Classifier(net.train()), loader(x, y), Threat("linf", 0.05), options, verify=True
    )
    assert 0 < figures[LOWER] < figures[UPPER] < 1


@pytest.mark.slow
def test_mlflow_gets_figures_tags_and_pictures():
    def logged(module, data, attack, **options):
        logger = mlflow_logger("callback", "store")
        measure(module, data, attack, {"logger": logger}, **options)
        client, run = logger.experiment, logger.run_id
        files = [file.path for file in client.list_artifacts(run, "test")]
        return client.get_run(run), files

    case = linear_case(inputs="images")
    run, files = logged(
        Classifier(case.net), loader(case.x, case.y), case.threat, normalized=case.normalized
    )
    assert files == ["test/witnesses.png"]
    assert run.data.metrics[UPPER] == pytest.approx(case.exact)
    assert run.data.metrics["threat/radius"] == case.threat.radius
    assert (run.data.tags["norm"], run.data.tags["model_kind"]) == ("linf", "Classifier")
    assert run.info.status == "FINISHED"

    run, files = logged(*line(), Threat("l2", 0.1))
    assert files == ["test/astuteness_curve.png", "test/witnesses.png"]
    assert run.data.metrics[LOWER] == 0.5
