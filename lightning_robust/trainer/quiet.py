"""Whole jobs print their own results, and none of their Trainers' notices."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_ADVICE = ("does not have many workers", "smaller than the logging interval", "LeafSpec")
_UNUSED_DEVICE = "available but not used"


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop what every Trainer announces, and advice that does not fit small data."""
    names = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
    loggers = [logging.getLogger(f"{name}.utilities.rank_zero") for name in names]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            for message in (*_ADVICE, _UNUSED_DEVICE):
                warnings.filterwarnings("ignore", f".*{message}")
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
