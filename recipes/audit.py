"""Audit a table: python recipes/audit.py DATA --label COLUMN"""

from pathlib import Path
from typing import Literal

from _cli import run

from lightning_robust import audit


def main(
    data: Path,
    label: str | None = None,
    radius: float | None = None,
    norm: Literal["linf", "l2", "l1"] = "linf",
    scale: Literal["minmax", "standard", "none"] = "minmax",
    test_size: int | None = None,
    k: int = 5,
    models: tuple[Literal["knn", "kernel", "network"], ...] = ("knn", "kernel", "network"),
    ignore: str | list[str] | None = None,
    drop_missing: bool = False,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8-sig",
    seed: int = 0,
    out: Path = Path("outputs/audit"),
    experiment: str = "audit",
):
    """How robust can a classifier be on this table, and how robust are some simple ones?

    Args:
        data: A CSV, TSV, Parquet, LIBSVM or NPZ file.
        label: The column of classes. LIBSVM needs none, nor does an NPZ file with x and y.
        radius: The threat's radius, in scaled units. By default it is chosen from the data.
        norm: The threat's norm.
        scale: The unit of distance: each feature's range, its standard deviation, or its own.
        test_size: The number of test rows. The default is a quarter, and at most 1,000.
        k: The number of neighbours of the second k-NN.
        models: The kinds of model to audit, as in '[knn, kernel]'.
        ignore: A column to leave out, or several, as in '[date, zip]'.
        drop_missing: Leave out the rows that lack a value.
        decimal: The decimal mark, where the file leaves it in doubt.
        encoding: The encoding of a text file.
        seed: It decides the split and the network.
        out: The folder for the report, the figure and the CSV files.
        experiment: The MLflow experiment.
    """
    report = audit(
        data,
        label,
        radius,
        norm=norm,
        scale=scale,
        test_size=test_size,
        k=k,
        models=models,
        ignore=ignore or (),
        drop_missing=drop_missing,
        decimal=decimal,
        encoding=encoding,
        seed=seed,
        experiment=experiment,
    )
    print(report)
    print("\nWrote", ", ".join(map(str, report.save(out))), f"and the MLflow run {report.run_id}.")
    return report


if __name__ == "__main__":
    run(main)
