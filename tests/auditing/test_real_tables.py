"""Tables as people publish them: categories, gaps, units, no header, and other formats."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_robust.auditing.tables.table import read_table

LOANS = pd.DataFrame(
    {
        "amount": [1169.5, 5951, np.nan, 7882, 4870, 905],
        "housing": ["own", "rent", "none", "own", "none", "rent"],
        "default": ["no", "yes", "no", "no", "yes", "yes"],
    }
)
NO_HEADER = "30,1,0\n41,2,1\n52,1,0\n63,1,1\n"


def read(content, label="kind", name="t.csv", **options):
    Path(name).write_text(content, encoding="utf-8")
    return read_table(name, label, **options)


def column(values, **options):
    """The table of one column beside a label, with a separator that no cell holds."""
    rows = "".join(f"{value}|1|{at % 2}\n" for at, value in enumerate(values))
    return read("a|b|kind\n" + rows, **options)


def test_every_format_gives_the_same_categories_and_gaps():
    LOANS.to_csv("t.csv.gz", index=False)
    LOANS.to_csv("t.tsv.bz2", index=False, sep="\t")
    LOANS.to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"About": ["Loans of May"]}).to_excel(book, sheet_name="Read me")
        LOANS.to_excel(book, sheet_name="Loans", startrow=2, startcol=1, index=False)
    head = "% Loans\n@relation loans\n@attribute amount numeric\n"
    head += "@attribute housing {own,rent,none}\n@attribute default {no,yes}\n@data\n"
    Path("t.arff").write_text(head + LOANS.to_csv(index=False, header=False, na_rep="?"))
    for source in (LOANS, "t.csv.gz", "t.tsv.bz2", "t.parquet", "t.xlsx", "t.arff"):
        table = read_table(source, "default")
        pd.testing.assert_frame_equal(table.frame(table.x), LOANS.iloc[:, :2], check_dtype=False)
        assert [table.classes[at] for at in table.y] == LOANS.default.tolist()
    assert read_table("t.xlsx", "default").rows[0] == 4
    assert read_table("t.arff").label == "default"


def test_a_workbook_with_two_tables_needs_the_sheet():
    with pd.ExcelWriter("t.xlsx") as book:
        LOANS.to_excel(book, sheet_name="May", index=False)
        LOANS.tail(4).to_excel(book, sheet_name="June", index=False)
    with pytest.raises(ValueError, match=r"--sheet.*: 'May', 'June'"):
        read_table("t.xlsx", "default")
    assert len(read_table("t.xlsx", "default", sheet="June").y) == 4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv.gz", gzip.compress(b"a,kind\n1,2\n" * 99)[:-9], "truncated"),
        ("t.csv.gz", b"a,kind\n", "not a .gz file"),
        ("t.xlsx", b"a,kind\n", "not an Excel workbook"),
        ("t.xls", b"", r"\.xls files are not read"),
        ("t.arff", b"@relation r\n@attribute a string\n@data\nx\n", "ARFF.*String"),
        ("t.arff", b"a,kind\n1,2\n", "ARFF"),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_named(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_table(name, "kind")


@pytest.mark.parametrize("label", ["2", "-1", 2])
@pytest.mark.parametrize(
    "text",
    [NO_HEADER, "Ages\n\n" + NO_HEADER.replace(",", "\t"), NO_HEADER.replace("\n", ",\n")],
)
def test_without_a_header_the_label_is_a_position(text, label):
    table = read(text, label, header=False)
    assert (table.x[:, 0].tolist(), table.y.tolist()) == ([30, 41, 52, 63], [0, 1, 0, 1])
    assert table.features == ("0", "1")


@pytest.mark.parametrize(
    ("text", "label"),
    [
        *((NO_HEADER, label) for label in ("2", "-1", "1", "0", "41", "kind")),
        ("0,1\n0,0\n1,1\n1,0\n0,1\n", "1"),
        ("30,no\n41,yes\n52,no\n63,yes\n", "no"),
        ("30,no\n41,yes\n52,no\n63,yes\n", "yes"),
        ("red,no\nblue,yes\nred,yes\nblue,no\n", "no"),
    ],
)
def test_a_row_of_data_is_never_taken_for_the_header(text, label):
    with pytest.raises(ValueError, match="--header false"):
        read(text, label)


def test_a_header_may_hold_numbers():
    assert read("0,1,2\n" + NO_HEADER, "2").y.tolist() == [0, 1, 0, 1]
    assert read("2019,2020,2021\n" + NO_HEADER, "2021").features == ("2019", "2020")
    assert read("7,8,2\n" + NO_HEADER, "2", header=True).features == ("7", "8")


@pytest.mark.parametrize("other", ["no.", "No", "no;", "'no'"])
def test_labels_that_differ_by_punctuation_are_refused(other):
    with pytest.raises(ValueError, match="Spell one class in one way"):
        read("a,kind\n" + "1,no\n2,yes\n" * 3 + f"3,{other}\n" * 2)


def test_labels_that_differ_by_a_sign_are_classes():
    assert len(read("a,kind\n" + "1,A\n2,A+\n3,A-\n4,<=50K\n5,>50K\n" * 2).classes) == 5


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["10.5%", "7 %", "-2%", ""], [10.5, 7, -2, np.nan]),
        (["$1,200.50", "-$3", "$14", "n/a"], [1200.5, -3, 14, np.nan]),
        (["1.200,5 €", "3 €", "2.000 €", "0,5 €"], [1200.5, 3, 2000, 0.5]),
        (["($1,200.50)", "$3", "$14.25-", "n/a"], [-1200.5, 3, -14.25, np.nan]),
        (["(7,5)", "１２，５", "3", "4-"], [-7.5, 12.5, 3, -4]),
        (["36 months", "60 months", "36 months", "?"], [36, 60, 36, np.nan]),
        (["1 234,5", "12 000", "7", "#DIV/0!"], [1234.5, 12000, 7, np.nan]),
    ],
)
def test_numbers_keep_their_value_under_a_unit_or_separators(cells, numbers):
    np.testing.assert_array_equal(column(cells).x[:, 0], numbers)


@pytest.mark.parametrize(
    "cells",
    [
        ["18-25", "26-35", "36-50"],
        ["0", "1", "2", "3+"],
        ["A11", "A12"],
        ["1", "2+", "2-", "3"],
        ["6 months", "1 year"],
        ["9th", "10th", "HS-grad"],
        ["< 0 DM", "1 - 200 DM", "unknown"],
    ],
)
def test_ranges_and_levels_are_categories(cells):
    assert column(cells * 4).categories == {"a": tuple(sorted(cells))}
    assert column(cells * 4, categories=False).features == ("b",)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ([f"PC {n}" if n % 4 == 0 else str(11300 + n) for n in range(40)], "40 different texts"),
        ([f"2024-03-{n % 4 + 10}" for n in range(40)], "dates"),
        ([f"10.0.{n}.1" for n in range(40)], "40 different texts"),
    ],
)
def test_codes_and_dates_are_left_out_with_a_note(cells, reason):
    table = column(cells)
    assert table.features == ("b",)
    assert reason in table.notes[0]


def test_true_and_false_are_two_categories_in_any_letter_case():
    assert column(["TRUE", "true", "False", "FALSE"]).x[:, 0].tolist() == [1, 1, 0, 0]


def test_all_problems_are_reported_at_once():
    text = "a,b,c,kind\n1,2,3,x\nfour,2,3,x\n1,2 kg,3,y\n1,2,,y\n1,2,3,Y.\n1,2,3,x,9\n1,2,,z\n"
    with pytest.raises(ValueError, match="7 problems") as raised:
        read(text, ignore=["d"], fill_missing=False)
    for cause in ("'four'", "'2 kg'", "row 5, column 'c' has no value (also row 8)", "row 7 has"):
        assert cause in str(raised.value)


def test_a_total_without_a_label_is_left_out_before_it_spoils_a_column():
    table = read("a,kind\n1,x\n2,x\n3,y\n4,y\nTotal 10,\n")
    assert (table.x[:, 0].tolist(), table.rows_read) == ([1, 2, 3, 4], 5)
    assert table.notes == ("Left out rows with missing values: 6.",)


def test_a_models_columns_are_kept_in_its_order_and_under_its_names():
    text = "ID,zip code,spare,kind\n1,0420,5,x\n2,8001,6,x\n"
    table = read(text, needed=["Zip_Code", "ID"], text=[0], own_model=True)
    assert table.frame(table.x).to_dict("list") == {"Zip_Code": ["0420", "8001"], "ID": [1, 2]}
    with pytest.raises(ValueError, match="takes the columns 'age', which it lacks"):
        read(text, needed=["age", "ID"])
    with pytest.raises(ValueError, match="takes 4 columns"):
        read(text, needed=4)


def test_a_training_table_shares_the_categories_and_classes():
    LOANS.tail(4).iloc[:, ::-1].to_csv("train.csv", index=False)
    table = read_table(LOANS.head(2), "default", train="train.csv")
    whole = read_table(LOANS, "default")
    np.testing.assert_array_equal(table.x, whole.x)
    assert (table.rows_read, table.train_rows, table.rows[2]) == (2, 4, "train 2")


def test_published_tables_keep_every_row_and_column(real_data):
    tables = real_data / "tables"
    german = read_table(tables / "german-credit.csv", "default")
    assert (german.x.shape, len(german.categories)) == ((1000, 20), 13)
    adult = read_table(tables / "adult.csv", -1, header=False)
    assert (adult.x.shape, len(adult.categories)) == ((2001, 14), 8)
    assert read_table(tables / "diabetes.arff", "class").x.shape == (768, 8)
