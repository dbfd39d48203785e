"""Not waiting long for a tracking server that is down, but waiting for one that is slow."""

import contextlib
import os
from collections.abc import Iterator

# MLflow's defaults try a refused request again for four minutes.
_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
OPENING_SECONDS = 30


@contextlib.contextmanager
def few_retries(timeout: int | None = None) -> Iterator[None]:
    """Give up within seconds on a server that refuses. The user's own variables stand.

    Args:
        timeout: Seconds to wait for an answer, in place of MLflow's two minutes. It is only for
            requests whose failure loses nothing.
    """
    settings = dict(_RETRIES)
    if timeout is not None:
        settings["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(timeout)
    ours = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)
