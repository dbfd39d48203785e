"""A whole audit of a table, from the CSV file to the MLflow runs."""

import json
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pandas as pd
from harness import Job, Outcome, Row, gigabytes, seconds
from sklearn.datasets import make_classification

from lightning_robust import cli


def whole_audit(write, job: Job) -> Outcome:
    """The command with its default models. `write` makes table.csv."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write(job)
        job.ours(lambda: cli.main(["audit", "table.csv", "--label", "default", "--out", "."]))
        report = json.loads(Path("report.json").read_bytes())
    ordered = all(
        model["astuteness_lower"] <= min(model["astuteness_upper"], report["ceiling"])
        for model in report["models"].values()
    )
    return Outcome(f"{report['rows']:,} rows, {len(report['models'])} models", ordered)


def generated(rows: int, job: Job) -> None:
    x, y = make_classification(job.scaled(rows), 10, n_informative=8, n_redundant=0, random_state=0)
    pd.DataFrame(x).add_prefix("x").assign(default=y).to_csv("table.csv", index=False)


def german_credit(job: Job) -> None:
    table = pd.read_csv(job.data_dir / CREDIT, keep_default_na=False)
    table[: job.scaled(1000)].to_csv("table.csv", index=False)


CREDIT = "tables/german-credit.csv"
ROWS = [
    Row(
        "audit-credit",
        "Audit of German credit",
        partial(whole_audit, german_credit),
        [seconds(45)],
        [CREDIT],
    ),
    *(
        Row(
            f"audit-{rows}",
            "Audit of 10 features",
            partial(whole_audit, partial(generated, rows)),
            [seconds(limit), gigabytes(2)],
        )
        for rows, limit in ((1000, 45), (20_000, 90))
    ),
]
