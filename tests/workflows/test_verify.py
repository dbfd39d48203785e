import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    PGD,
    KNNModule,
    NoProofWarning,
    Threat,
    load_results,
    mlflow_logger,
    plot_astuteness,
    robust_radii,
    verify,
)
from tests import grid

MODELS = {
    "logits": grid.threshold,
    "one logit": lambda: grid.threshold(1),
    "sigmoid": lambda: nn.Sequential(grid.threshold(1), nn.Sigmoid()),
    "confident softmax": lambda: nn.Sequential(grid.threshold(slope=1000), nn.Softmax(1)),
    "squeezed": lambda: grid.Then(grid.threshold(), torch.squeeze),
    "float64": lambda: grid.threshold().double(),
    "compiled": lambda: torch.compile(grid.threshold(), backend="eager"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_bracket_of_a_threshold_is_exact(name):
    net = MODELS[name]()
    found = verify(net, grid.X, grid.Y, grid.THREAT)
    assert torch.equal(found.proved, grid.ASTUTE)
    assert torch.equal(found.refuted, ~grid.ASTUTE)
    assert ((found.witness - grid.X).abs() <= 0.1 + 1e-7).all()
    assert ((found.witness[:, 0] > 0.5) != grid.Y)[found.refuted].all()


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_the_radii_of_a_linear_model_match_the_closed_form(norm, dual):
    torch.manual_seed(0)
    net, x = nn.Linear(5, 4).requires_grad_(False), torch.randn(30, 5)
    y, logits = net(x).argmax(1), net(x)
    gaps = (logits.gather(1, y[:, None]) - logits) / (net.weight[y, None] - net.weight).norm(
        dual, 2
    )
    exact, found = gaps.nan_to_num(9).amin(1).double(), robust_radii(net, x, y, Threat(norm, 3))
    torch.testing.assert_close(found.lower, exact, rtol=0, atol=0.004)
    torch.testing.assert_close(found.upper, exact, rtol=0, atol=0.004)
    assert (found.lower <= exact + 1e-6).all()
    assert plot_astuteness({"network": found}, torch.linspace(0, 1, 5)).axes[0].lines


def test_a_network_takes_a_data_frame_and_budgets_by_name():
    table = pd.DataFrame({"unused": 1.0, "score": grid.X[:, 0].numpy()}, dtype="float32")
    net = nn.Sequential(nn.Linear(2, 1, bias=False), grid.threshold())
    net[0].weight.data = torch.tensor([[0.0, 1.0]])
    found = verify(net, table, grid.Y, Threat.from_budgets({"score": {"up": 0.1}}))
    assert (found.lower, found.upper) == (0.9, 0.9)


def test_the_printed_bracket_says_what_it_is():
    text = str(verify(grid.threshold(), grid.X, grid.Y, grid.THREAT))
    assert all(word in text for word in ("L∞ radius 0.1", "Clopper", "class"))


def test_an_exact_answer_prints_as_one_number_and_a_bracket_is_rounded_outwards():
    question = (grid.threshold(), grid.X[38:41], grid.Y[38:41], grid.THREAT)
    exact = str(verify(*question)).splitlines()
    assert exact[2].split()[:5] == ["all", "3", "1.0000", "0.6667", "0.0942"]
    attacked = str(verify(*question, method="attack")).splitlines()
    assert "unbroken ≤" in attacked[1]
    assert attacked[2].split()[3:5] == ["0.0000", "0.6667"]


def test_a_network_that_cannot_be_proved_is_attacked_and_the_operation_is_named():
    net = grid.Then(grid.threshold(), torch.sinh)
    with pytest.warns(NoProofWarning, match="sinh"):
        found = verify(net, grid.X, grid.Y, grid.THREAT)
    assert (found.lower, found.upper, found.method) == (0, 0.8, "none")
    assert "sinh" in str(found)


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [None, False, True])
def test_a_dataset_or_a_loader_gives_verdicts_in_the_order_of_the_dataset(shuffled):
    examples = TensorDataset(grid.X, grid.Y)
    source = examples if shuffled is None else DataLoader(examples, 7, shuffled)
    assert torch.equal(verify(grid.threshold(), source, grid.THREAT).proved, grid.ASTUTE)
    radii = robust_radii(grid.threshold(), source, threat=grid.THREAT)
    assert torch.equal(radii.proved(0.1), grid.ASTUTE)


def test_forward_gets_the_other_entries_of_its_own_rows():
    shifts = torch.arange(100.0)
    examples = [
        {"image": x + shift, "shift": shift[None], "label": y}
        for x, shift, y in zip(grid.X, shifts, grid.Y, strict=True)
    ]

    def forward(net, x, batch):
        return net(x - batch["shift"])

    found = verify(grid.threshold(), DataLoader(examples, 9), grid.THREAT, forward=forward)
    assert torch.equal(found.proved, grid.ASTUTE)
    assert torch.equal(found.refuted, ~grid.ASTUTE)


@pytest.mark.slow
def test_a_logger_gets_the_bracket_under_its_threat():
    verify(grid.threshold(), grid.X, grid.Y, grid.THREAT, logger=mlflow_logger("mine"))
    [run] = load_results("mine").to_dict("records")
    assert (run["status"], run["threat"]) == ("FINISHED", "L∞ radius 0.1")
    assert run["test/astuteness_lower"] == run["test/astuteness_upper"] == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "crown"}, "'intervals', 'linear' or 'branch'"),
        ({"threat": 0.1}, "must be a Threat"),
        ({"y": grid.Y[:5]}, "100 inputs but 5 labels"),
        ({"y": grid.Y + 1}, "label"),
        ({"x": grid.X * torch.nan}, "NaN"),
        ({"time_budget": -1}, "time_budget"),
        ({"attack": PGD(Threat("l2", 1))}, "the attack is for"),
        ({"model": "net.pt"}, "not a str"),
        ({"model": KNNModule().fit(grid.X, grid.Y), "method": "branch"}, "Leave method= out"),
        (
            {"model": LogisticRegression().fit(grid.X, grid.Y), "method": "branch"},
            "Leave method= out",
        ),
        ({"y": None}, "Dataset, a DataLoader"),
    ],
)
def test_refusals(change, message):
    call = {"model": grid.threshold(), "x": grid.X, "y": grid.Y, "threat": grid.THREAT}
    with pytest.raises((TypeError, ValueError), match=message):
        verify(**call | change)
