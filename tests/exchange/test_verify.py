import csv
import re
import warnings
from pathlib import Path

import pytest
import torch
from onnx.helper import make_node
from torch import nn

from lightning_robust import NoProofWarning, load_onnx, verify_vnnlib
from lightning_robust.cli import main
from lightning_robust.networks.verification.branch import boxes
from lightning_robust.networks.verification.branch.halfspaces import Box, HalfSpaces, decide
from tests.exchange.files import box, exported, in_onnxruntime, stated, written
from tests.networks.verification.parts import Function

SQUARE = box([-1, -1], [1, 1])


def pyramid():
    """Y_0 is 1 − |X_0 − 0.3| − |X_1 + 0.2|, and Y_1 is X_0 + X_1 − 0.1."""
    net = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
    net[0].weight.data = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    net[0].bias.data = torch.tensor([-0.3, 0.3, 0.2, -0.2])
    net[2].weight.data = torch.tensor([[-1.0, -1, -1, -1], [1, -1, 1, -1]])
    net[2].bias.data = torch.tensor([1.0, 0])
    return net


@pytest.fixture
def path():
    return exported(pyramid(), torch.zeros(1, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formulas", "answer"),
    [
        ([SQUARE, "(>= Y_0 1.00001)"], "unsat"),
        ([SQUARE, "(>= Y_0 0.99999)"], "sat"),
        # Each row alone can be met.
        ([SQUARE, "(>= Y_0 0.5)", "(>= Y_1 0.501)"], "unsat"),
        ([SQUARE, "(>= Y_0 0.5)", "(>= Y_1 0.499)"], "sat"),
        ([SQUARE, "(or (>= Y_0 1.1) (<= Y_1 -2.0999))"], "sat"),
        ([f"(or {box([-1, -1], [0, 1])} {box([0.6, -1], [1, 1])})", "(>= Y_0 0.71)"], "unsat"),
        ([f"(or {box([-1, -1], [0, 1])} {box([0.5, -1], [1, 1])})", "(>= Y_0 0.71)"], "sat"),
        # Each box has its own rows.
        ([SQUARE, "(or (and (<= X_0 0) (>= Y_0 0.71)) (and (<= X_1 0) (>= Y_1 0.91)))"], "unsat"),
        ([SQUARE, "(or (and (<= X_0 0) (>= Y_0 0.71)) (and (<= X_1 0) (>= Y_1 0.89)))"], "sat"),
        # Float32 holds no point of these boxes.
        ([box([0.1, 0.1], [0.1, 0.1]), "(>= Y_1 0.11)"], "unsat"),
        ([box([0.1, -1], [0.1, 1]), "(>= Y_0 0.79)"], "sat"),
    ],
)
def test_answers_agree_with_the_closed_form(path, formulas, answer, device):
    for net in (path, pyramid().to(device)):
        result = verify_vnnlib(net, stated(2, 2, *formulas))
        assert result.answer == answer
        assert (result.margin > 0) == (result.witness is None) == (answer == "unsat")


def test_a_witness_lies_inside_ends_that_float32_lacks(path):
    result = verify_vnnlib(path, stated(2, 2, box([0, 0], [0.1, 0.1]), "(>= Y_1 0.0999999)"))
    assert 0.0999 < result.witness.double().min() <= result.witness.double().max() <= 0.1
    assert torch.equal(result.outputs, in_onnxruntime(path, result.witness[None])[0])


@pytest.mark.parametrize(
    ("inputs", "weights", "start"),
    [(torch.float32, torch.float16, 1e3), (torch.float64, torch.float32, 1e8)],
)
def test_a_box_is_not_rounded_to_the_weights_precision(inputs, weights, start):
    layer = nn.Linear(1, 1, bias=False, dtype=weights)
    layer.weight.data.fill_(1)
    net = Function(lambda x, layer: layer((x - net.start).to(weights)), layer)
    net.register_buffer("start", torch.tensor([start], dtype=inputs))
    path = exported(net, torch.zeros(1, 1, dtype=inputs))
    for each in (net, path):
        for limit, answer in [(0.05, "unsat"), (0.11, "sat")]:
            prop = stated(1, 1, box([start + 0.1], [start + 0.2]), f"(<= Y_0 {limit})")
            assert verify_vnnlib(each, prop).answer == answer


def test_the_margin_is_a_bound_beside_a_group_that_was_proved_at_once():
    rows = HalfSpaces(torch.ones(1, 2, 1).double(), torch.tensor([[-5.0, -6.0]]).double())
    unit = Box(torch.zeros(1, 1).double(), torch.ones(1, 1).double())
    assert decide(rows, torch.tensor([0, 0]), 2, None, unit).bounds[0, 0] == pytest.approx(-5)


def test_a_tie_is_unsafe_unless_the_inequality_is_strict():
    path = written([make_node("Relu", ["x"], ["y"])], [1, 2])
    assert verify_vnnlib(path, stated(2, 2, SQUARE, "(<= Y_0 0)")).answer == "sat"
    assert verify_vnnlib(path, stated(2, 2, SQUARE, "(< Y_0 0)"), time_budget=0.2).answer != "sat"


def test_without_time_or_without_a_proof_nothing_is_claimed(path):
    safe = stated(2, 2, SQUARE, "(>= Y_0 1.1)")
    assert verify_vnnlib(path, safe, time_budget=1e-9).answer == "timeout"
    with pytest.warns(NoProofWarning):
        result = verify_vnnlib(Function(lambda x: x.sort().values), safe)
    assert result.answer == "unknown"
    assert "sort" in result.obstacle


@pytest.mark.slow
def test_nan_is_no_counterexample():
    path = written([make_node("Sqrt", ["x"], ["y"])], [1, 1])
    with warnings.catch_warnings(action="ignore"):
        result = verify_vnnlib(path, stated(1, 1, box([-1], [9]), "(<= Y_0 -1)"))
    assert result.answer == "unknown"


def test_a_property_of_another_network_is_refused(path):
    with pytest.raises(ValueError, match="has 1 input, but the network takes 2"):
        verify_vnnlib(path, stated(1, 2, box([0], [1]), "(<= Y_0 0)"))
    with pytest.raises(ValueError, match="has 1 output, but the network gives 2"):
        verify_vnnlib(path, stated(2, 1, SQUARE, "(<= Y_0 0)"))


def test_inputs_and_outputs_are_counted_in_row_major_order():
    net = nn.AvgPool2d((2, 1))
    path = exported(net, torch.zeros(1, 1, 2, 2))
    for place, answer in enumerate(["sat", "unsat"]):
        prop = stated(4, 2, box([0] * 4, [9, 1, 9, 1]), f"(>= Y_{place} 1.01)")
        assert verify_vnnlib(net, prop, example_shape=(1, 2, 2)).answer == answer
        assert verify_vnnlib(path, prop).answer == answer


def values_in(text, letter):
    return [float(value) for value in re.findall(rf"\({letter}_\d+ (\S+?)\)", text)]


def test_the_command_prints_the_competitions_format(path, capsys):
    prop = stated(2, 2, SQUARE, "(>= Y_0 0.9)")
    assert main(["verify", "net.onnx", prop, "--time-budget", "60", "--out", "a/result.txt"]) == 0
    text = capsys.readouterr().out
    assert text == Path("a/result.txt").read_text()
    assert re.fullmatch(r"sat\n\(\(X_0 \S+\)\n \(X_1 \S+\)\n \(Y_0 \S+\)\n \(Y_1 \S+\)\)\n", text)
    assert in_onnxruntime(path, [values_in(text, "X")]).tolist() == [values_in(text, "Y")]
    assert values_in(text, "Y")[0] >= 0.9
    for words in (["net.onnx"], ["net.onnx", prop, "--out", prop], ["net.onnx", "none.vnnlib"]):
        assert main(["verify", *words]) == 2
    assert capsys.readouterr().out == ""
    assert Path(prop).read_text()


def test_the_command_goes_through_a_list(path, capsys):
    stated(2, 2, SQUARE, "(>= Y_0 0.9)", path="=a, b.vnnlib")
    stated(2, 2, SQUARE, "(>= Y_0 1.1)", path="safe.vnnlib")
    stated(2, 2, SQUARE, "(>= Y_9 1.1)", path="wrong.vnnlib")
    lines = [
        'net.onnx,"=a, b.vnnlib",60',
        "",
        "net.onnx,wrong.vnnlib,60",
        "net.onnx, safe.vnnlib, 6e1",
    ]
    Path("list.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert main(["verify", "list.csv", "--out", "out/results.csv"]) == 2
    assert "line 3: cannot read wrong.vnnlib: line 6" in capsys.readouterr().err
    rows = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert [row["answer"] for row in rows] == ["sat", "error", "unsat"]
    assert rows[0]["vnnlib"] == "./=a, b.vnnlib"
    assert values_in(Path("out", rows[0]["counterexample"]).read_text(), "Y")[0] >= 0.9
    for line, message in [("a;b;60", "line 2: expected"), ("net.onnx,b,1", "line 2: there is no")]:
        Path("list.csv").write_text(f"{lines[0]}\n{line}")
        assert main(["verify", "list.csv"]) == 2
        assert message in capsys.readouterr().err


@pytest.fixture
def folder(real_data):
    if not (real_data / "vnncomp").is_dir():
        pytest.skip("LIGHTNING_ROBUST_DATA holds no vnncomp/")
    return real_data / "vnncomp"


def test_a_low_plateau_takes_few_boxes(folder, monkeypatch):
    """The lower lines of least area take ten times as many."""
    counts = []
    monkeypatch.setattr(boxes, "cost_of_boxes", lambda _, count: counts.append(count) or 1e-3)
    region = box([0.6, -0.05, 0, 0.475, -0.475], [0.64, 0.05, 0.06, 0.5, -0.45])
    prop = stated(5, 5, region, *(f"(<= Y_{other} Y_0)" for other in range(1, 5)))
    assert verify_vnnlib(folder / "acasxu/ACASXU_run2a_3_3_batch_2000.onnx", prop).answer == "unsat"
    assert 0 < sum(counts) < 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "number"), [("1_3", 1), ("2_3", 2), ("1_7", 3), ("3_3", 4), ("1_9", 7)]
)
def test_acas_xu_gets_the_competitions_answers(folder, network, number):
    names = [f"ACASXU_run2a_{network}_batch_2000.onnx", f"prop_{number}.vnnlib"]
    rows = csv.reader((folder / "answers.csv").read_text().splitlines())
    [expected] = [row[3] for row in rows if row[1:3] == names]
    path, prop = (folder / "acasxu" / name for name in names)
    result = verify_vnnlib(load_onnx(path), prop)
    assert result.answer == expected
    if expected == "sat":
        [y] = in_onnxruntime(path, result.witness[None])
        assert {2: y[0] == y.max(), 3: y[0] == y.min(), 7: y[3:].min() == y.min()}[number]
        ends = re.findall(r"\(([<>])= X_(\d) (\S+?)\)", prop.read_text())
        assert len(ends) == 10
        for side, place, end in ends:
            excess = result.witness[int(place)].item() - float(end)
            assert excess <= 0 if side == "<" else excess >= 0
