from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

from lightning_robust.auditing.tables.table import read_table

CLEAN = "width,height,kind\n1.5,20,cat\n2.25,0,dog\n-3,40,cat\n4,50,dog\n"
X = [[1.5, 20], [2.25, 0], [-3, 40], [4, 50]]
Y = [0, 1, 0, 1]
STRICT = {"categories": False, "fill_missing": False}


def read(text, name="t.csv", label="kind", **options):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(name, label, **STRICT | options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.replace(",", separator) for separator in ("\t", ";", "|", " , ", "   ")),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("kind", " KIND "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("cat\n", "cat,\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("-3", "−3e0").replace("1.5", '"1.5"'),
        "Animals by kind\n\n" + CLEAN,
        "kind,,\nMeasured in May, by us,\n" + CLEAN,
    ],
)
def test_files_as_people_save_them_give_the_same_table(text):
    table = read(text)
    assert (table.x.tolist(), table.y.tolist()) == (X, Y)
    assert (table.features, table.classes) == (("width", "height"), ("cat", "dog"))


def test_every_format_gives_the_same_table():
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(kind=pd.Categorical(["cat", "dog"] * 2))
    frame.to_parquet("t.parquet")
    frame.to_csv("t.TSV", sep="\t")
    np.savez_compressed("named.npz", X=X, kind=["cat", "dog"] * 2)
    np.savez("plain.npz", np.reshape(X, (4, 1, 2)), Y)
    dump_svmlight_file(X, [-1, 1] * 2, "one.libsvm", zero_based=False)
    dump_svmlight_file(X, Y, "zero_based_without_suffix")
    tables = [read_table(source, "kind") for source in (frame, "t.parquet", "t.TSV", "named.npz")]
    tables += map(read_table, ("plain.npz", "one.libsvm", "zero_based_without_suffix"))
    for table in tables:
        assert (table.x.tolist(), table.y.tolist()) == (X, Y)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.floats(-1e30, 1e30), min_size=4, max_size=4))
def test_numbers_are_read_to_the_last_bit(values):
    rows = "".join(f"{value!r},{row % 2}\n" for row, value in enumerate(values))
    assert read("a,kind\n" + rows).x[:, 0].tolist() == values


def test_rows_are_numbered_as_in_a_spreadsheet():
    table = read('"Two\nlines"\n' + CLEAN.replace("dog\n", "dog\n\n", 1))
    assert table.rows.tolist() == [3, 4, 6, 7]
    assert table.notes == ("Skipped empty rows: 5.",)


def test_numeric_labels_are_sorted_as_numbers_and_spelled_once():
    table = read("a,kind\n1,10\n2,+2\n3,10.0\n4,2\n")
    assert (table.classes, table.y.tolist()) == (("2", "10"), [1, 0, 1, 0])


def test_whatever_is_left_out_is_stated():
    frame = pd.DataFrame(
        {
            "PassengerId": range(100, 400, 5),
            "n": range(1, 61),
            "city": ["Bern", "Oslo"] * 30,
            "blank": np.nan,
            "secret": 0.5,
            "code": range(1000, 1120, 2),
            "valid": [True, False] * 30,
            "kind": ["NA", "EU"] * 30,
        }
    )
    frame.to_csv("t.csv", index=False)
    for source in (frame, "t.csv"):
        table = read_table(source, "kind", ignore=["Secret"], **STRICT)
        assert table.features == ("code", "valid")
        assert table.x[:2].tolist() == [[1000, 1], [1002, 0]]
        for name in ("PassengerId", "n", "city", "blank", "code", "NA"):
            assert sum(repr(name) in note for note in table.notes) == 1


def test_rows_with_missing_values_are_dropped_only_on_request():
    table = read(CLEAN + "?,1,cat\n1,1,\n", drop_missing=True)
    assert (table.x.tolist(), table.rows.tolist()) == (X, [2, 3, 4, 5])
    assert table.notes == ("Left out rows with missing values: 6, 7.",)


def test_an_ambiguous_comma_needs_the_option():
    text = "a;kind\n1,234;x\n2,345;x\n3;y\n4;y\n"
    with pytest.raises(ValueError, match=r"row 2, column 'a' holds '1,234'.*--decimal"):
        read(text)
    assert read(text, decimal=",").x[:, 0].tolist() == [1.234, 2.345, 3, 4]


def test_an_ambiguous_point_needs_the_option_unless_another_number_settles_it():
    text = "a;kind\n1.234;x\n2.340;x\n458;y\n4;y\n"
    with pytest.raises(ValueError, match=r"column 'a' has points that may separate thousands"):
        read(text)
    assert read(text, decimal=",").x[:, 0].tolist() == [1234, 2340, 458, 4]
    assert read(text, decimal=".").x[:, 0].tolist() == [1.234, 2.34, 458, 4]
    assert read(text.replace("2.340", "2.34")).x[:, 0].tolist() == [1.234, 2.34, 458, 4]


def test_another_encoding_needs_the_option():
    content = CLEAN.replace("cat", "café").encode("cp1252")
    with pytest.raises(ValueError, match="--encoding"):
        read(content)
    assert read(content, encoding="cp1252").classes == ("café", "dog")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("40", ""), "row 4, column 'height' has no value"),
        (CLEAN.replace("40", "NA"), "row 4, column 'height' has no value"),
        (CLEAN + "1,2,\n", "row 6, column 'kind' has no value"),
        (CLEAN.replace("40", "inf"), "row 4, column 'height' holds 'inf'"),
        (CLEAN.replace("40", "1e200"), "row 4, column 'height' holds '1e200'"),
        (CLEAN.replace("40", "40 cm"), "row 4, column 'height' holds '40 cm'"),
        (CLEAN.replace("20,", "20%,"), "row 2, column 'height' holds '20%'"),
        (CLEAN + CLEAN, "row 6, column 'width' holds 'width'"),
        (CLEAN + "1,2,eel\n", "row 6, column 'kind' holds the only 'eel'"),
        (CLEAN + "1,2,Cat\n", "row 6, column 'kind' holds 'Cat', and other rows hold 'cat'"),
        (CLEAN + "1,2,3,cat\n", "row 6 has more cells"),
        (CLEAN + "1,2,3,4,cat\n", "line 6"),
        (CLEAN + '1,2,"cat\n', "open quote"),
        (CLEAN.replace("dog", "cat"), "1 distinct value,"),
        (CLEAN.replace("height", "width"), "two columns are named 'width'"),
        (CLEAN.replace("kind", "sort"), "no header names a column 'kind'.*width,height,sort"),
        ("name,kind\na,x\nb,x\nc,y\nd,y\n", "no numeric column.*'name'"),
        ("a,kind\n" + "".join(f"1,{n}\n" for n in range(1001)), "1,001 distinct values"),
        ("a,kind\n", "no rows"),
        ("", "empty"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_cells_are_named(text, cause):
    with pytest.raises(ValueError, match=f"cannot read t.csv: .*{cause}"):
        read(text)


@pytest.mark.parametrize("name", ["t.npz", "t.parquet"])
def test_a_truncated_binary_file_is_named(name):
    np.savez("t.npz", x=X, kind=Y)
    pd.DataFrame({"a": range(4), "kind": Y}).to_parquet("t.parquet")
    with pytest.raises(ValueError, match="truncated"):
        read(Path(name).read_bytes()[:-30], name)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_an_npz_is_never_unpickled():
    np.savez("t.npz", x=X, y=np.array([Trap()] * 4))
    with pytest.raises(ValueError, match="pickled objects"):
        read_table("t.npz")
    assert not Path("sprung").exists()


def test_the_real_tables_have_their_published_shapes(real_data):
    shapes = {"australian": (690, 14), "diabetes": (768, 8), "fourclass": (862, 2)}
    for name, shape in shapes.items():
        assert read_table(real_data / "tabular" / f"{name}.libsvm").x.shape == shape


def test_spellings_of_one_number_are_one_class_with_a_note():
    table = read("a,kind\n1,250.1\n2,250.10\n3,7\n4,7\n")
    assert table.classes == ("7", "250.1")
    assert "250.1, 250.10 are one number" in table.notes[0]


def test_a_comment_that_names_the_label_is_no_header():
    assert read("# sizes, kind\n" + CLEAN).x.tolist() == X


def test_an_empty_column_may_be_ignored():
    assert read(CLEAN.replace("kind\n", "kind,spare\n"), ignore=["spare"]).x.tolist() == X


def test_libsvm_without_a_suffix_may_begin_with_a_commented_row():
    assert read("1 1:2 # first\n1 1:3\n0 1:4\n0 1:5\n", "table", None).y.tolist() == [1, 1, 0, 0]
