"""A callback's settings as a run's parameters, so that two runs show how they differ."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.spec import attack_to_dict
from lightning_robust.threat import Threat
from lightning_robust.tracking.artifacts import is_mlflow, writes_to_mlflow
from lightning_robust.tracking.keys import Keys, write_parameters
from lightning_robust.tracking.status import best_effort


def log_settings(trainer: Any, callback: Any, **settings: Any) -> None:
    """Log each setting as the parameter `<the callback's class>/<name>`, in every logger.

    Call it from `setup`. Attacks, records and mappings are spelled out, one parameter a field.
    """
    if not trainer.enable_autolog_hparams:
        return
    parameters = dict(_spelled_out(type(callback).__name__, settings))
    for logger in trainer.loggers:
        with best_effort("the callback's settings"):
            if writes_to_mlflow(logger):
                keys = Keys()
                write_parameters(logger, {keys.of(k): v for k, v in parameters.items()})
            elif not is_mlflow(logger):
                logger.log_hyperparams(parameters)


def _spelled_out(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Attack):
        value = attack_to_dict(value) | {"threat": value.threat}
    elif dataclasses.is_dataclass(value) and not isinstance(value, Threat | type):
        value = {"name": type(value).__name__, **vars(value)}
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _spelled_out(f"{key}/{name}".rstrip("/"), part)
    elif isinstance(value, Threat):
        yield key, value.title
    elif isinstance(value, bool | int | float | str | None):
        yield key, value
    elif callable(value) or type(value).__repr__ is object.__repr__:
        # By name, since the usual text holds an address, which differs from run to run.
        yield key, getattr(value, "__qualname__", type(value).__name__)
    else:
        yield key, str(value)
