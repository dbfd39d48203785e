"""A cell that can be read in two ways is an error, and the setting that it names settles it."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import audit
from lightning_robust.auditing.tables.table import read_table

KINDS = ["x", "x", "y", "y"]
POINTED = ["76.402", "12.950", "31.007", "9.100"]
HOMES = pd.DataFrame({"home": ["own", "rent"] * 4, "age": range(8), "kind": ["x", "y"] * 4})


def saved(separator=",", **columns):
    pd.DataFrame(columns).assign(kind=KINDS).to_csv("t.csv", sep=separator, index=False)
    return "t.csv"


def first_column(source, **options):
    return read_table(source, "kind", **options).x[:, 0].tolist()


def accuracy(data, model, threat, **options):
    report = audit(data, "kind", model=model, threat=threat, logger=False, **options)
    return report.summary.accuracy["model"]


def test_points_in_a_semicolon_file_need_the_decimal_mark():
    path = saved(";", income=POINTED)
    with pytest.raises(ValueError, match=r"'income'.*'76.402'.*--decimal ',' \(decimal=','\)"):
        first_column(path)
    assert first_column(path, decimal=",") == [76402, 12950, 31007, 9100]
    assert first_column(path, decimal=".") == [76.402, 12.95, 31.007, 9.1]


@pytest.mark.parametrize(
    ("separator", "other", "first"),
    [(",", "7", 76.402), ("\t", "7", 76.402), (";", "1.5", 76.402), (";", "1,5", 76402)],
)
def test_the_separator_or_another_column_may_leave_no_doubt(separator, other, first):
    assert first_column(saved(separator, income=POINTED, other=[other] * 4))[0] == first


def test_a_quoted_decimal_comma_in_a_comma_file_does_not_settle_another_column():
    with pytest.raises(ValueError, match=r"'income'.*--decimal"):
        first_column(saved(income=POINTED, dose=["1,5 mg"] * 4))


def test_codes_with_a_point_are_no_doubtful_numbers():
    table = read_table(saved(";", code=["A", "1.234", "A", "B"], b=range(4)), "kind")
    assert table.categories == {"code": ("1.234", "A", "B")}


@pytest.mark.parametrize("form", ["xlsx", "objects", "decimals", "training table"])
def test_a_typed_number_keeps_its_value_beside_decimal_commas(form):
    numbers = [1.125, 2.25, 3.375, 4.0]
    frame = pd.DataFrame({"a": numbers, "mixed": [1.125, "2,5", 3, ""], "dose": "1,5 mg"})
    frame = frame.assign(kind=KINDS)
    frame.to_excel("t.xlsx", index=False)
    source = {
        "xlsx": "t.xlsx",
        "objects": frame.astype(object),
        "decimals": frame.assign(a=list(map(Decimal, numbers))),
    }.get(form, frame)
    train = saved(";", a=["1,5"] * 4, mixed=["2"] * 4, dose=["3 mg"] * 4)
    table = read_table(source, "kind", train=train if form == "training table" else None)
    np.testing.assert_array_equal(table.x[:4].T, [numbers, [1.125, 2.5, 3, np.nan], [1.5] * 4])


def test_percentages_need_their_meaning_for_a_fitted_model():
    rates = [0.011, 0.053, 0.071, 0.094]
    model = DecisionTreeClassifier().fit(pd.DataFrame({"rate": rates}), KINDS)
    path = saved(rate=["1.1%", "5.3%", "7.1 %", "9.4%"])
    with pytest.raises(ValueError, match=r"column 'rate' holds percentages.*--percent fraction"):
        accuracy(path, model, {"rate": 0.001})
    assert accuracy(path, model, {"rate": 0.001}, percent="fraction") == 1
    assert first_column(path, percent="fraction") == rates
    assert first_column(path, percent="number", own_model=True) == [1.1, 5.3, 7.1, 9.4]


def home_model(*steps):
    encoder = make_pipeline(*steps, OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((encoder, ["home"]), remainder="passthrough")
    tree = DecisionTreeClassifier(random_state=0)
    return make_pipeline(columns, tree).fit(HOMES[["home", "age"]], HOMES.kind)


def as_source(frame, form):
    frame.to_csv("t.csv", index=False)
    return "t.csv" if form == "file" else frame


@pytest.mark.slow
@pytest.mark.parametrize("form", ["file", "frame"])
def test_categories_in_another_letter_case_are_named(form):
    frame = HOMES.assign(home=HOMES.home.str.title())
    source, model = as_source(frame, form), home_model()
    with pytest.raises(ValueError, match=r"'home' holds 'Own'.*'own'.*--respell-categories"):
        accuracy(source, model, {"age": 1})
    assert accuracy(source, model, {"age": 1}, respell_categories=True) == 1
    assert accuracy(source, model, {"age": 1}, allow_unseen_categories=True) == 0.5
    assert model.score(frame, frame.kind) == 0.5
    threat = {"home": {"one_of": ["own", "rent"]}}
    report = audit(
        source, "kind", model=model, threat=threat, respell_categories=True, logger=False
    )
    assert report.summary.astuteness_upper["model"] == 0


@pytest.mark.parametrize("form", ["file", "frame"])
def test_mostly_unseen_categories_are_named_and_a_few_are_noted(form):
    model = home_model()
    most = as_source(HOMES.assign(home=["eigen", "miete"] * 3 + ["own", "rent"]), form)
    with pytest.raises(ValueError, match=r"'home'.*6 of 8 rows.*--allow-unseen-categories"):
        accuracy(most, model, {"age": 1})
    assert accuracy(most, model, {"age": 1}, allow_unseen_categories=True) == 5 / 8
    few = as_source(HOMES.replace({"home": {"rent": "boat"}}), form)
    report = audit(few, "kind", model=model, threat={"age": 1}, logger=False)
    assert "never saw in 4 of 8 rows: 'boat'" in " ".join(report.notes)


@pytest.mark.parametrize("form", ["file", "frame"])
@pytest.mark.parametrize("steps", [(), (SimpleImputer(strategy="most_frequent"),)], ids=len)
def test_an_empty_column_of_categories_is_missing_in_every_row(form, steps):
    empty, model = HOMES.assign(home=np.nan), home_model(*steps)
    report = audit(as_source(empty, form), "kind", model=model, threat={"age": 1}, logger=False)
    expected = model.score(empty.astype({"home": object}), empty.kind)
    assert report.summary.loc["model"].tolist()[:3] == [expected] * 3
    assert "Column 'home' is empty" in " ".join(report.notes)


def test_an_empty_column_keeps_its_place_for_a_model_without_names():
    path = saved(a=[None] * 4, b=range(4))
    table = read_table(path, "kind", needed=2, own_model=True)
    np.testing.assert_array_equal(table.x.T, [[np.nan] * 4, range(4)])
    with pytest.raises(ValueError, match="column 'a' is empty, so --drop-missing"):
        read_table(path, "kind", needed=2, own_model=True, drop_missing=True)


def test_libsvm_rows_that_end_before_the_models_last_feature():
    Path("zero.libsvm").write_text("0 0:1\n1 1:2\n")
    assert read_table("zero.libsvm", needed=3, own_model=True).x.tolist() == [[1, 0, 0], [0, 2, 0]]
    Path("t.libsvm").write_text("0 1:1\n1 2:2\n")
    with pytest.raises(ValueError, match="--first-index 0"):
        read_table("t.libsvm", needed=3, own_model=True)
    for first, row in ((0, [0, 1, 0]), (1, [1, 0, 0])):
        table = read_table("t.libsvm", needed=3, own_model=True, first_index=first)
        assert table.x[0].tolist() == row


def test_no_advice_leaves_out_the_label_or_a_column_that_the_model_takes():
    with pytest.raises(ValueError, match=r"holds 'two'.*Correct it\.$"):
        read_table(saved(a=["1", "two", "3", "4"]), "kind", needed=["a"], own_model=True)
    with pytest.raises(ValueError, match=r"'kind' has no value.*\(drop_missing=True\)\.$"):
        read_table(HOMES.assign(kind=[None] + ["x", "y"] * 3 + ["x"]), "kind", fill_missing=False)
