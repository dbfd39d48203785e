from pathlib import Path

import pytest
from _cli import run


def main(data: Path, *, label: str, data_dir: str = "d", k_values: list[int] | None = None):
    """Do a job.

    Args:
        data: The file to read.
        label: A column.
        data_dir: A folder.
        k_values: Some numbers.
    """
    if label == "bad":
        raise ValueError("no such\ncolumn")
    return data, label, data_dir, k_values


def test_flags_take_dashes():
    words = ["f.csv", "--label", "1", "--data-dir", "x", "--k-values", "[1, 3]"]
    assert run(main, words) == (Path("f.csv"), "1", "x", [1, 3])


def test_a_later_flag_overrides_the_config():
    Path("c.yaml").write_text("data: f.csv\nlabel: y\ndata_dir: x\n")
    assert run(main, ["--config", "c.yaml", "--label", "z"]) == (Path("f.csv"), "z", "x", None)


def test_help_comes_from_the_docstring(capsys):
    with pytest.raises(SystemExit, match="0"):
        run(main, ["--help"])
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("Do a job.", "--data-dir", "Some numbers.", "--config"))


def test_bad_input_ends_in_one_line():
    with pytest.raises(SystemExit, match=r"^error: no such column$"):
        run(main, ["f.csv", "--label", "bad"])
