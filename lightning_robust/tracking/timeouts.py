"""Not waiting long for a tracking server that is down."""

import contextlib
import os
from collections.abc import Iterator

# MLflow's defaults wait four minutes for each request that is refused, and longer for silence.
_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """Give up on a server within seconds. MLflow's variables stand where the user has set them."""
    ours = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)
