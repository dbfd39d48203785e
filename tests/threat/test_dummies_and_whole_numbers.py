import json
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import PGD, Threat, certify_network, prune, robust_radii, verify
from lightning_robust.threat import check_inputs, threat_to_dict
from lightning_robust.threat.table import TableRegion
from lightning_robust.threat.whole_numbers import with_fractions_elsewhere, with_whole_numbers

HOMES = ["home_free", "home_own", "home_rent"]


def dummies(dtype=bool, drop_first=False):
    table = pd.DataFrame({"size": np.arange(6.0), "home": ["free", "own", "rent"] * 2})
    return pd.get_dummies(table, dtype=dtype, drop_first=drop_first)


def group(columns, **words):
    return Threat.from_budgets({"home": {"one_hot": columns, **words}})


@pytest.mark.parametrize("dtype", [bool, "uint8", "float32", "boolean"])
@pytest.mark.parametrize("drop_first", [False, True])
def test_a_group_reaches_exactly_its_categories(dtype, drop_first):
    x = dummies(dtype, drop_first)
    region = TableRegion(x, group(x.columns[1:], drop_first=drop_first))
    possible = {tuple(row) for row in region.values[:, 1:]}
    shares = np.random.default_rng(0).random((40, *x.shape))
    for points in (region.spread(shares), region.project(shares)):
        assert {tuple(row) for row in points[:, 0, 1:]} == possible
        assert (region.distances(points) <= 1).all()
        assert region.rows(points[0]).dtypes.equals(x.dtypes)
    points = np.concatenate([np.zeros((40, 6, 1)) + region.values[:, :1], shares[..., 1:] > 0.5], 2)
    valid = [[tuple(row) in possible for row in table] for table in points[..., 1:]]
    assert (np.isfinite(region.distances(points)) == valid).all()
    assert (region.project(shares, 0.9) == region.values).all()


def test_a_row_of_zeros_is_never_guessed_at():
    x = dummies(drop_first=True)
    with pytest.raises(ValueError, match=r"row 0 has 0 in every column.*'drop_first': True"):
        TableRegion(x, group(HOMES[1:]))
    stays = [False, True, True] * 2
    assert TableRegion(x, group(HOMES[1:], drop_first=False)).switches(1).tolist() == stays
    # The table itself shows that these rows are in a category which the threat leaves out.
    assert TableRegion(dummies(), group(HOMES[1:])).switches(2).tolist() == stays


@pytest.mark.parametrize("dtype", [bool, float])
def test_all_zeros_never_stands_for_a_dummy_that_was_left_out(dtype):
    x = dummies(dtype, drop_first=True)
    with pytest.raises(ValueError, match="leaves out column 'home_rent'"):
        TableRegion(x, group(["home_own"], drop_first=True))
    with pytest.raises(ValueError, match="leaves out column 'home_rent'"):
        verify(torch.nn.Linear(3, 2), x.astype("float32"), [0] * 6, group([1], drop_first=True))
    # Under another key the column is about something else, and so is one of other numbers.
    other_key = Threat.from_budgets({"owner": {"one_hot": ["home_own"], "drop_first": True}})
    assert TableRegion(x, other_key).switches(1).all()
    rooms = x.assign(home_rooms=[1, 2, 3] * 2)
    assert TableRegion(rooms, group(HOMES[1:], drop_first=True)).switches(1).all()


@pytest.mark.parametrize(
    ("budgets", "change", "message"),
    [
        ({"home": {"one_hot": HOMES}}, {"home_own": 1}, "row 0 has a 1 in several"),
        ({"home": {"one_hot": HOMES}}, {"home_own": 0.5}, "'home_own' holds 0.5"),
        ({"home": {"one_hot": HOMES}, "home_own": 1}, {}, "'home_own' has two budgets"),
        ({"home": {"one_hot": ["home_own", "flat"]}}, {}, "unknown column 'flat'"),
        ({"home": {"one_hot": "home_own"}}, {}, "must list different columns"),
        ({"home": {"one_hot": ["home_own"]}}, {}, "at least two"),
        ({"home": {"one_hot": HOMES, "up": 1}}, {}, "one_hot and up"),
        ({"home": {"one_hot": HOMES, "drop_first": "yes"}}, {}, "True or False"),
    ],
)
def test_a_senseless_group_is_refused(budgets, change, message):
    with pytest.raises(ValueError, match=message):
        TableRegion(dummies(float).assign(**change), Threat.from_budgets(budgets))


def test_groups_and_open_budgets_survive_storage():
    budgets = {"a": 1, "b": {"up": 1, "integer": False}, "g": {"one_hot": ["d", "c"]}}
    threat = Threat.from_budgets(budgets | {"h": {"one_hot": ["e"], "drop_first": True}})
    assert Threat(**json.loads(json.dumps(threat_to_dict(threat)))) == threat
    assert threat.title == "budgets (a ±1; b up 1; g one-hot in c, d; h one-hot in e or none)"
    assert threat.for_columns("edcba").budgets[2].one_hot == (1, 2)


def test_pruning_joins_only_rows_that_can_reach_one_category():
    x = dummies(drop_first=True).assign(size=0.0)[:3]
    assert prune(x, [0, 1, 2], group(HOMES[1:], drop_first=True)).keep.sum() == 1
    assert prune(x, [0, 1, 2], group(HOMES[1:], drop_first=False)).keep.sum() == 2


def test_a_network_is_attacked_and_proved_on_possible_rows():
    x = torch.tensor(dummies(float).to_numpy(), dtype=torch.float32)
    net = torch.nn.Linear(4, 2)
    net.weight.data = torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, -2]])
    net.bias.data = torch.tensor([0, 0.5])
    verdicts = verify(net, x, torch.ones(6).long(), group([1, 2, 3]))
    assert verdicts.refuted.tolist() == [True] * 2 + [False] * 4
    assert verdicts.proved.tolist() == [False] * 2 + [True] * 4
    assert verdicts.witness[:2, 1:].tolist() == [[0, 0, 1]] * 2


@pytest.mark.parametrize(
    "container", [np.array, torch.tensor, sparse.csr_array, pd.DataFrame, pl.DataFrame, list]
)
def test_among_few_rows_only_the_type_makes_a_column_whole(container):
    threat = Threat.from_budgets({0: 1.5, 1: {"change": 1.5, "integer": False}})
    rows = np.array([[3, 4], [5, 6], [7, 8]])
    region = TableRegion(container(rows), threat)
    assert region.box()[1][0].tolist() == [4, 5.5]
    assert region.threat.title == "budgets (column 0 ±1.5, integer; column 1 ±1.5)"
    assert with_whole_numbers(threat, container(rows)) == region.threat
    assert TableRegion(container(rows * 1.0), threat).threat == threat
    assert not TableRegion(container(rows), with_fractions_elsewhere(threat)).integer.any()


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_counts_that_a_gap_made_floats_stay_whole(frame):
    calls = np.append(np.arange(1.0, 40), np.nan)
    x = frame({"calls": calls})
    y = (calls > 20).astype(int)
    model = DecisionTreeClassifier().fit(x, y)
    threat = Threat.from_budgets({"calls": 1.9})
    for found in (verify(model, x, y, threat), robust_radii(model, x, y, threat)):
        assert found.threat.title == "budgets (calls ±1.9, integer)"
    assert calls[verify(model, x, y, threat).refuted].tolist() == [20, 21]
    assert prune(x, y, threat).dropped == 2

    # Fractions remain if they are asked for or occur, with few rows, and in a certificate.
    fractions = Threat.from_budgets({"calls": {"change": 1.9, "integer": False}})
    assert calls[verify(model, x, y, fractions).refuted].tolist() == [19, 20, 21, 22]
    assert verify(model, frame({"calls": [0.5, *calls[1:]]}), y, threat).threat == threat
    assert verify(model, x[:29], y[:29], threat).threat == threat
    assert certify_network(model, (x, y), threat).empirical == 4 / 40


def test_a_small_budget_never_freezes_whole_numbers_silently():
    x = pd.DataFrame({"kids": pd.array([1, 2, None], "Int64"), "rooms": [2.0, 3, 4]})
    with pytest.warns(UserWarning, match=r"\['kids'\].*take fractions"):
        region = TableRegion(x, Threat.from_budgets({"kids": 0.5}))
    assert region.box()[1][0, 0] == 1.5
    for threat in (Threat.from_budgets({"kids": "10%"}), Threat.from_budgets({"kids": 1}, 0.5)):
        with pytest.warns(UserWarning, match=r"\['kids'\].*cannot move"):
            settled = with_whole_numbers(threat, x)
        with warnings.catch_warnings(action="error"):
            assert TableRegion(x, settled).integer[0]
    assert (
        with_whole_numbers(Threat.from_budgets({"rooms": 1}), x, whole=["rooms"]).budgets[0].integer
    )


def test_each_row_may_have_its_own_box():
    x = np.array([[1.0, 5], [2, 6], [3, 7]])
    threat = Threat.from_budgets({0: {"change": 9, "max": 3.5}}, bounds=(x - 1, x + 1))
    low, high = TableRegion(x, threat).box()
    assert low[:, 0].tolist() == [0, 1, 2]
    assert high[:, 0].tolist() == [2, 3, 3.5]
    with pytest.raises(ValueError, match="2 inputs, but bounds= holds boxes for 3"):
        TableRegion(x[:2], threat)
    with pytest.raises(ValueError, match=r"holds 3 in row 0, outside its bounds \(0, 2\)"):
        TableRegion(x[::-1], threat)
    with pytest.raises(ValueError, match="feature 0 of example 0 is 3"):
        check_inputs(torch.tensor(x).flip(0), threat)


def test_a_network_keeps_a_frame_s_whole_numbers_also_under_a_given_attack():
    x = pd.DataFrame({"kids": np.array([1, 2], np.int16), "size": np.zeros(2, np.float32)})
    net = torch.nn.Linear(2, 2)
    net.weight.data = torch.tensor([[0.0, 0], [1, 0]])
    net.bias.data = torch.tensor([0, -0.7])
    threat = Threat.from_budgets({"kids": 1.5})
    for attack in (None, PGD(threat.for_columns(x.columns))):
        verdicts = verify(net, x, [1, 1], threat, attack=attack)
        assert verdicts.proved.tolist() == [False, True]
        assert verdicts.witness[0, 0] == 0
        assert verdicts.threat.budgets[0].integer


def test_an_array_of_integers_is_whole_before_its_names_are_known():
    threat = Threat.from_budgets({"kids": "50%"})
    assert with_whole_numbers(threat, np.array([[4, 2]])).budgets[0].integer
    assert with_whole_numbers(threat, np.array([[4.0, 2]])) == threat
