"""Runs as a table."""

from typing import TYPE_CHECKING

from lightning_robust.tracking.context import check_format
from lightning_robust.tracking.logger import PARENT_TAG

if TYPE_CHECKING:
    import pandas as pd
    from mlflow import MlflowClient
    from mlflow.entities import Run

_PAGE_SIZE = 1000
_FIRST_COLUMNS = ["run_id", "run_name", "status", "parent_run_id"]


def runs_table(client: "MlflowClient", experiment_id: str) -> "pd.DataFrame":
    """One row a run, oldest first: its ids and status, tags, last metrics and `params.<name>`."""
    runs: list[Run] = []
    token = None
    while True:
        page = client.search_runs(
            [experiment_id],
            max_results=_PAGE_SIZE,
            order_by=["attributes.start_time ASC"],
            page_token=token,
        )
        for run in page:
            check_format(run)
        runs += page
        token = page.token
        if not token:
            return _table(runs)


def _table(runs: "list[Run]") -> "pd.DataFrame":
    import pandas as pd

    if not runs:
        return pd.DataFrame(columns=_FIRST_COLUMNS)
    metrics = pd.DataFrame([run.data.metrics for run in runs]).sort_index(axis=1)
    parameters = pd.DataFrame([run.data.params for run in runs]).sort_index(axis=1)
    tags = pd.DataFrame([run.data.tags for run in runs]).sort_index(axis=1)
    tags = tags.loc[:, [not name.startswith("mlflow.") for name in tags]]
    taken = {*_FIRST_COLUMNS, *metrics}
    tags = tags.rename(columns=lambda name: f"tags.{name}" if name in taken else name)
    identities = pd.DataFrame(
        [
            (r.info.run_id, r.info.run_name, r.info.status, r.data.tags.get(PARENT_TAG))
            for r in runs
        ],
        columns=_FIRST_COLUMNS,
    )
    return pd.concat([identities, tags, metrics, parameters.add_prefix("params.")], axis=1)
