"""The tags that every run shares, so that MLflow can filter and compare runs."""

from importlib.metadata import version
from typing import Any

from lightning_robust import __version__
from lightning_robust.tracking.artifacts import writes_to_mlflow
from lightning_robust.tracking.threats import Threats, threat_prefix

# Format 2 added the keys of further threats, `weights.ckpt` and MLflow models. 1 had no tag.
RUN_FORMAT = 2
_FORMAT_TAG = "version.run_format"


def check_format(run: Any) -> None:
    """Refuse a run whose keys and files may mean something else than they do here."""
    found = int(run.data.tags.get(_FORMAT_TAG, 1))
    if found > RUN_FORMAT:
        raise ValueError(
            f"run {run.info.run_id} has the newer format {found}, and this version reads up to "
            f"{RUN_FORMAT}. Upgrade lightning_robust."
        )


def version_tags() -> dict[str, str]:
    """The versions of this package and of those that its figures depend on."""
    packages = ("torch", "pytorch_lightning", "numpy")
    return {"version.lightning_robust": __version__, _FORMAT_TAG: str(RUN_FORMAT)} | {
        f"version.{package}": version(package) for package in packages
    }


def log_context(
    logger: Any,
    *,
    threat: Threats | None = None,
    model_kind: str | None = None,
    fingerprint: str | None = None,
    seed: int | None = None,
    units: str | None = None,
) -> None:
    """Write the standard tags, and the metric `threat/radius`. What is None is left as it was.

    Args:
        logger: An MLflow logger. Nothing happens for None, another logger, or a rank other than 0.
        threat: Gives the tags `norm` and `threat`. Its radius is a metric, since MLflow filters
            tags and parameters only as text. A run's first threat stays, and others are numbered.
        model_kind: The tag `model_kind`.
        fingerprint: The tag `data_fingerprint`.
        seed: The tag `seed`.
        units: The tag `units`, for a radius that is not in the raw inputs' units.
    """
    if not writes_to_mlflow(logger):
        return
    from mlflow.entities import RunTag

    values = version_tags() | {
        "model_kind": model_kind,
        "data_fingerprint": fingerprint,
        "seed": seed,
        "units": units,
    }
    tags = [RunTag(key, str(value)) for key, value in values.items() if value is not None]
    logger.experiment.log_batch(logger.run_id, tags=tags)
    if threat is not None:
        threat_prefix(logger, threat)
