"""Keeping each figure under its own threat, in a run that meets several.

The first threat owns the run's plain keys and its tag `threat`. The figures and files of a second
go under `threat2/`, with the tag `threat2`, and so on.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.tracking.artifacts import writes_to_mlflow
from lightning_robust.tracking.keys import numbered, write_metrics

# Named attacks under different threats have no single one, and give theirs by name.
Threats = Threat | Mapping[str, Threat]


def threat_prefix(logger: Any, threat: Threats) -> str:
    """Record a threat in the run, and return the prefix of its keys: "", "threat2/", ….

    It is "" for None, another logger, or a rank other than 0.
    """
    if not writes_to_mlflow(logger):
        return ""
    from mlflow.entities import RunTag

    if isinstance(threat, Mapping) and len(set(threat.values())) == 1:
        [threat] = set(threat.values())
    digest = _digest(threat)
    tags = logger.experiment.get_run(logger.run_id).data.tags

    def is_free_or_ours(slot: str) -> bool:
        if f"{slot}_fingerprint" in tags:
            return tags[f"{slot}_fingerprint"] == digest
        # The first release kept only the title.
        return slot not in tags or (isinstance(threat, Threat) and tags[slot] == threat.title)

    slot = numbered("threat", is_free_or_ours)
    prefix = "" if slot == "threat" else f"{slot}/"
    if f"{slot}_fingerprint" not in tags:
        new = {f"{slot}_fingerprint": digest}
        if isinstance(threat, Threat):
            new |= {
                slot: threat.title,
                f"{prefix}norm": threat.norm if threat.is_ball else "budgets",
            }
            write_metrics(logger, {f"{slot}/radius": threat.radius}, step=0)
        else:
            new |= {f"{slot}/{name}": each.title for name, each in threat.items()}
        logger.experiment.log_batch(logger.run_id, tags=[RunTag(*tag) for tag in new.items()])
    return prefix


def log_under(
    logger: Any, threat: Threats, figures: Mapping[str, float], step: int | None = None
) -> None:
    """Log figures that hold under a threat, to any logger or None."""
    if logger:
        prefix = threat_prefix(logger, threat)
        logger.log_metrics({prefix + key: value for key, value in figures.items()}, step)


def file_under(logger: Any, threat: Threats, keys: Iterable[str]) -> None:
    """Say under which threat the keys hold that a module is about to `log`.

    Only MLflow sees the prefix. The Trainer's results and its monitors keep the plain keys.
    """
    if not writes_to_mlflow(logger):
        return
    if not isinstance(logger.log_metrics, _Routing):
        logger.log_metrics = _Routing(logger)
    prefix = threat_prefix(logger, threat)
    logger.log_metrics.routes |= {key: prefix + key for key in keys}


class _Routing:
    """Stands in for `log_metrics`, on Lightning's own MLflow loggers as well as on ours."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.routes: dict[str, str] = {}

    def __call__(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # A route serves once, so that it cannot catch what is logged later under another threat.
        routed = {self.routes.pop(key, key): value for key, value in metrics.items()}
        if not getattr(self.logger, "keeps_unicode", False):
            beyond_ascii = {key: routed.pop(key) for key in list(routed) if not key.isascii()}
            write_metrics(self.logger, beyond_ascii, step or 0)
        type(self.logger).log_metrics(self.logger, routed, step)


def _digest(threat: Threats) -> str:
    """A threat's title is rounded and shortened, so it cannot tell two apart."""
    if isinstance(threat, Threat):
        values = threat_to_dict(threat)
    else:
        values = {name: threat_to_dict(each) for name, each in sorted(threat.items())}
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:16]
