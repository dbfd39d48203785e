"""Names that MLflow accepts, and that never take the place of an earlier figure or setting."""

import itertools
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

PARAMETER_LENGTH = 250  # Where Lightning cuts a parameter's value.


def numbered(stem: str, fits: Callable[[str], bool]) -> str:
    """The first of `stem`, `stem2`, `stem3`, … that fits.

    >>> numbered("threat", lambda name: name not in {"threat", "threat2"})
    'threat3'
    """
    return next(filter(fits, (f"{stem}{n if n > 1 else ''}" for n in itertools.count(1))))


class Keys:
    """Replaces what MLflow refuses in a key, and keeps apart the names that this would merge.

    >>> keys = Keys()
    >>> [keys.of(name) for name in ("α", "ε≤1", "ε≥1", "ε≤1")]
    ['α', 'ε_1', 'ε_1_2', 'ε_1']
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def of(self, name: str) -> str:
        allowed = re.sub(r"[^\w/. -]", "_", name)
        for n in itertools.count(1):
            key = allowed if n == 1 else f"{allowed}_{n}"
            if self._names.setdefault(key, name) == name:
                break
        return key


def write_metrics(logger: Any, metrics: Mapping[str, float], step: int) -> None:
    """Log through the client, since Lightning deletes all but ASCII from a key."""
    from mlflow.entities import Metric

    now = int(time.time() * 1000)
    points = [Metric(key, float(value), now, step) for key, value in metrics.items()]
    logger.experiment.log_batch(logger.run_id, metrics=points)


def write_parameters(logger: Any, parameters: Mapping[str, Any]) -> None:
    """A parameter cannot change, so a stage that disagrees with an earlier one gets a prefix."""
    from mlflow.entities import Param

    logged = logger.experiment.get_run(logger.run_id).data.params
    values = {key: str(value)[:PARAMETER_LENGTH] for key, value in parameters.items()}

    def under(stage: str) -> dict[str, str]:
        return values if stage == "stage" else {f"{stage}/{k}": v for k, v in values.items()}

    stage = numbered("stage", lambda s: all(logged.get(k, v) == v for k, v in under(s).items()))
    logger.experiment.log_batch(logger.run_id, params=[Param(*p) for p in under(stage).items()])
