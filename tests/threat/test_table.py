import json
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_robust import Threat
from lightning_robust.threat import threat_to_dict
from lightning_robust.threat.table import TableRegion

BUDGETS = {
    "amount": "10%",
    "age": {"change": 1, "integer": True, "min": 18},
    "debt": {"up": 500},
    "housing": {"one_of": ["rent", "own"]},
}
THREAT = Threat.from_budgets(BUDGETS)


def loans():
    columns = {
        "amount": [1000, 55, 30],
        "age": [18, 40, 70],
        "debt": [0.0, math.nan, 20.5],
        "housing": ["rent", "free", None],
        "sex": pd.Categorical(["f", "m", "f"]),
        "phone": [True, False, True],
    }
    return pd.DataFrame(columns, index=[7, 7, 3])


@pytest.mark.parametrize(
    "threat",
    [
        THREAT.with_radius(2),
        Threat.from_budgets({np.int64(3): np.float32(2), 0: {"one_of": np.arange(3)}}),
        Threat("l2", np.array([0.5]), (np.zeros(3), 1)),
    ],
)
def test_threats_hash_and_survive_json(threat):
    again = Threat(**json.loads(json.dumps(threat_to_dict(threat))))
    assert {again} == {threat}
    assert str(again) == str(threat)
    assert eval(repr(threat)) == threat


@pytest.mark.parametrize(
    "budget",
    [
        -1,
        "ten",
        math.nan,
        True,
        None,
        [1, 2],
        {},
        {"integer": True},
        {"chnage": 1},
        {"change": 1, "up": 2},
        {"change": 1, "min": 3, "max": 2},
        {"change": 1, "integer": "no"},
        {"one_of": "rent"},
        {"one_of": ["rent"]},
        {"one_of": ["rent", "own"], "change": 1},
    ],
)
def test_a_senseless_budget_names_its_column(budget):
    with pytest.raises(ValueError, match="column 'age'"):
        Threat.from_budgets({"age": budget})


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        ({"agee": 1}, "unknown column 'agee'"),
        ({9: 1}, "unknown column 9"),
        ({"age": 1, 1: 2}, "'age' has two budgets"),
        ({"housing": 1}, "'housing' holds categories"),
        ({"age": {"one_of": ["a", "b"]}}, "'age' holds numbers"),
        ({"sex": {"one_of": ["f", "x"]}}, "'sex' has 'x'"),
        ({"debt": {"up": 1, "integer": True}}, "'debt' holds 20.5 in row 3"),
        ({"age": {"up": 1, "min": 21}}, "'age' holds 18 in row 7"),
    ],
)
def test_a_budget_that_does_not_fit_the_table_names_its_column(budgets, message):
    with pytest.raises(ValueError, match=message):
        TableRegion(loans(), Threat.from_budgets(budgets))


def test_the_farthest_rows_are_valid_and_frozen_columns_are_untouched():
    region = TableRegion(loans(), THREAT)
    low, high = (region.rows(region.project(np.full((3, 6), end))) for end in (-1e9, 1e9))
    assert low["amount"].tolist() == [900, 50, 27]
    assert (low["age"].tolist(), high["age"].tolist()) == ([18, 39, 69], [19, 41, 71])
    np.testing.assert_array_equal(low["debt"], [0, math.nan, 20.5])
    np.testing.assert_array_equal(high["debt"], [500, math.nan, 520.5])
    assert {low["housing"].iloc[0], high["housing"].iloc[0]} == {"rent", "own"}
    for rows in (low, high):
        assert rows["age"].dtype == np.int64
        pd.testing.assert_series_equal(rows["housing"].iloc[1:], loans()["housing"].iloc[1:])
        pd.testing.assert_frame_equal(rows[["sex", "phone"]], loans()[["sex", "phone"]])
        assert region.distances(region.columns.encode(rows)).tolist() == [1, 1, 1]


def test_categories_switch_from_radius_one():
    region = TableRegion(loans(), THREAT)
    assert region.switches(3).tolist() == [True, False, False]
    assert not region.switches(3, 0.99).any()


def test_an_integer_is_reached_at_its_own_quotient():
    threat = Threat.from_budgets({0: {"change": 100, "integer": True}}, radius=0.29)
    assert np.ravel(TableRegion([[0]], threat).box()).tolist() == [-29, 29]


@given(value=st.floats(-1e9, 1e9), rate=st.floats(1e-6, 1e3), radius=st.floats(1e-9, 10))
def test_the_box_holds_exactly_the_floats_within_reach(value, rate, radius):
    for threat in (Threat("linf", radius), Threat.from_budgets({0: rate}, radius)):
        region = TableRegion([[value]], threat)
        for end, outward in zip(region.box(), (-np.inf, np.inf), strict=True):
            beyond = np.nextafter(end, outward)
            assert region.reach(end).item() <= radius < region.reach(beyond).item()
            if threat.is_ball:
                gaps = [abs(Fraction(point.item()) - Fraction(value)) for point in (end, beyond)]
                assert gaps[0] <= Fraction(radius) < gaps[1]


@pytest.mark.parametrize(("norm", "order"), [("l1", 1), ("l2", 2), ("linf", np.inf)])
def test_projection_stays_in_a_ball_with_bounds_for_each_feature(norm, order):
    rng = np.random.default_rng(0)
    x, high = rng.random((200, 3)) + 1e6, 1e6 + np.array([1, 2, 3])
    found = TableRegion(x, Threat(norm, 0.4, (1e6, high))).project(x + rng.normal(size=(5, 200, 3)))
    assert 0.3999 < np.linalg.norm(found - x, order, axis=-1).max() <= 0.4
    assert ((found >= 1e6) & (found <= high)).all()
