"""A whole audit of a table, from the CSV file to the MLflow runs."""

import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
from harness import Job, Outcome, Row, seconds
from sklearn.datasets import make_classification

from lightning_robust import audit, mlflow_logger


def whole_audit(features: int, job: Job) -> Outcome:
    rows = max(100, job.scaled(1000))
    informative = min(features, 8)
    x, y = make_classification(
        rows, features, n_informative=informative, n_redundant=0, random_state=0
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        pd.DataFrame(x).add_prefix("x").assign(kind=y).to_csv(path, index=False)
        report = job.ours(lambda: audit(path, "kind", logger=mlflow_logger("audit", folder)))
    lower, upper = report.summary.astuteness_lower, report.summary.astuteness_upper
    ordered = (lower <= upper.clip(upper=report.ceiling[report.threat.radius])).all()
    return Outcome(f"{rows:,} rows", bool(ordered) and len(lower) == 7)


ROWS = [
    Row(f"audit-{d}", f"Audit of a table with {d} features", partial(whole_audit, d), [seconds(60)])
    for d in (3, 20, 200)
]
