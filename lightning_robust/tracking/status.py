"""A run's status. It lives in the store, so every process and logger of a run agrees on it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from lightning_robust.tracking.timeouts import few_retries

_UNSUCCESSFUL = ("FAILED", "KILLED")


def set_status(logger: Any, status: str, *, resuming: bool = False) -> None:
    """Change a run's status. A failure stands until training resumes from a checkpoint."""
    client = logger.experiment
    run_id = logger.run_id
    if client.get_run(run_id).info.status in _UNSUCCESSFUL and not resuming:
        return
    if status == "RUNNING":
        client.update_run(run_id, status)
    else:
        client.set_terminated(run_id, status)


def failure_status(error: BaseException | None) -> str:
    """KILLED for Ctrl-C and for SIGTERM, which Lightning raises as a SystemExit; else FAILED."""
    return "KILLED" if isinstance(error, KeyboardInterrupt | SystemExit) else "FAILED"


@contextlib.contextmanager
def best_effort(what: str) -> Iterator[None]:
    """Turn a store's failure into a warning, where it would cost a result or hide an error."""
    try:
        with few_retries():
            yield
    except Exception as error:
        warnings.warn(f"could not log {what} to MLflow: {error}", RuntimeWarning, stacklevel=3)
