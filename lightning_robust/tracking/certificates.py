"""A certificate in a run."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from lightning_robust.results.certificate import Certificate
from lightning_robust.tracking.artifacts import log_text, writes_to_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.keys import numbered
from lightning_robust.tracking.threats import threat_prefix
from lightning_robust.tracking.timeouts import few_retries


def log_certificate(logger: Any, certificate: Certificate) -> None:
    """Log its figures, JSON and text. If the store fails, save it to a file and say where."""
    if not logger:
        return
    figures = {
        key: getattr(certificate, key) for key in ("bound", "empirical", "kl", "voter_bound")
    }
    figures["baseline_bound"] = certificate.baseline and certificate.baseline.bound
    try:
        with few_retries():
            name = _unused_name(logger, certificate)
            logger.log_metrics({f"{name}/{k}": v for k, v in figures.items() if v is not None})
            log_text(logger, certificate.to_json(), f"{name}.json", holds_rows=False)
            log_text(logger, f"{certificate}\n", f"{name}.txt", holds_rows=False)
            log_context(logger)
    except Exception as error:
        folder = "." if os.access(".", os.W_OK) else None
        rescue = Path(tempfile.mkdtemp(prefix="certificate-", dir=folder), "certificate.json")
        certificate.save(rescue)
        warnings.warn(
            f"could not log the certificate ({error}). It is saved as {rescue.resolve()}.",
            RuntimeWarning,
            stacklevel=3,
        )


def _unused_name(logger: Any, certificate: Certificate) -> str:
    """The prefix of its metrics, and its files' name. A repeat is `certificate2/…`, and so on."""
    form = "" if certificate.form in ("kl", "clopper_pearson") else f"/{certificate.form}"
    kind = certificate.risk + form
    if certificate.condition:
        kind = f"{certificate.condition.key}/{kind}"
    if certificate.own_boxes:
        kind = f"own_boxes/{kind}"
    stem = threat_prefix(logger, certificate.threat) + "certificate"
    logged = {}
    if writes_to_mlflow(logger):
        logged = logger.experiment.get_run(logger.run_id).data.metrics
    return numbered(stem, lambda name: f"{name}/{kind}/bound" not in logged) + f"/{kind}"
