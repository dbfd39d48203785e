"""A run that you fill yourself, around Trainers or without any."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.threat import Threat
from lightning_robust.tracking import artifacts
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.logger import child_logger, tracked
from lightning_robust.tracking.threats import log_under, threat_prefix

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TrackedRun:
    """A `with` block that tags a run, keeps it RUNNING, and ends it FINISHED, FAILED or KILLED.

    Blocks on one logger may nest, and the outermost ends the run.

    Args:
        logger: An MLflow logger. Another logger gets only the metrics, and None gets nothing.
        threat: The threat under which the block's metrics and files hold.
        model_kind: The tag `model_kind`.
        data: Tensors or arrays, such as (x, y), whose hash is the tag `data_fingerprint`.
        seed: The tag `seed`.

    Attributes:
        logger: The logger, for Trainers and for `log_hyperparams`.
    """

    def __init__(
        self,
        logger: Any,
        *,
        threat: Threat | None = None,
        model_kind: str | None = None,
        data: Sequence[Any] | None = None,
        seed: int | None = None,
    ) -> None:
        self.logger = logger
        self._threat = threat
        self._blocks: list[AbstractContextManager[None]] = []
        content = None if data is None else fingerprint(*data)
        log_context(logger, threat=threat, model_kind=model_kind, fingerprint=content, seed=seed)

    def __enter__(self) -> Self:
        self._blocks.append(tracked(self.logger))
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().__exit__(*error)

    def child(self, name: str, **about: Any) -> "TrackedRun":
        """A new run, nested under this one. It takes the keywords of `TrackedRun`."""
        return TrackedRun(child_logger(self.logger, name), **about)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log numbers, under the block's threat."""
        if self._threat is not None:
            log_under(self.logger, self._threat, metrics, step)
        elif self.logger:
            self.logger.log_metrics(metrics, step)

    def log_figure(self, figure: "Figure", name: str) -> None:
        """Attach a Matplotlib figure, as a PNG unless the name ends in .svg or .pdf."""
        artifacts.log_figure(self.logger, figure, self._path(name), holds_rows=False)

    def log_text(self, text: str, name: str) -> None:
        """Attach text as the file `name`."""
        artifacts.log_text(self.logger, text, self._path(name), holds_rows=False)

    def log_model(self, module: Any, example: Any = None) -> None:
        """Attach one of this package's fitted modules, for `load_run`.

        One that holds rows goes to a shared store only with `mlflow_logger(share_rows=True)`.

        Args:
            module: A vote, a non-parametric module or an `EstimatorModule`.
            example: A few rows of inputs. With them it is logged as an MLflow model too.
        """
        artifacts.log_model(self.logger, module, example)

    def _path(self, name: str) -> str:
        return name if self._threat is None else threat_prefix(self.logger, self._threat) + name
