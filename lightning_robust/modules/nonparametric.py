"""k-NN, kernel and histogram classifiers, with exact or bracketed robust radii."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.checks import check_seconds
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.modules.lazy_learner import LazyLearner
from lightning_robust.neighbors import pruning as adversarial
from lightning_robust.neighbors.arrays import as_labels, as_points
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.condition import weight_condition
from lightning_robust.neighbors.histogram import HistogramWeights
from lightning_robust.neighbors.weights import (
    BuiltinWeights,
    KernelWeights,
    KNNWeights,
    WeightFunction,
)
from lightning_robust.results.pruning import Pruning
from lightning_robust.results.radii import Radii
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.tracking.artifacts import log_figure, log_model, writes_to_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.status import best_effort

if TYPE_CHECKING:
    from lightning_robust.neighbors.model import NeighborsModel


class NonParametricModule(LazyLearner):
    """A vote of the training points under any weight function.

    The class with the most weight wins, and a tie goes to the lowest class index.

    Args:
        weight_function: The rule that weighs the training points. It is copied, and a checkpoint
            does not store it: pass it again to `load_from_checkpoint`.
        prune: Fit on the largest subset that is separated under this threat (RobustNonPar).

    Attributes:
        pruning: What the last fit dropped, or None without `prune`.
    """

    def __init__(self, weight_function: WeightFunction, prune: Threat | None = None) -> None:
        super().__init__()
        if isinstance(prune, Mapping):  # as a checkpoint stores it
            prune = Threat(**prune)
        if not isinstance(prune, Threat | None):
            raise TypeError(f"prune must be a Threat, such as Threat('linf', 0.1), not {prune!r}.")
        if not isinstance(weight_function, WeightFunction):
            raise TypeError(f"weight_function must be a WeightFunction, not {weight_function!r}.")
        self.pruning: Pruning | None = None
        self._weight_function = weight_function
        self._prune = prune
        self._vote: WeightedVote | None = None
        self._training_set = np.empty((0, 0)), np.empty(0, dtype=np.int64)
        # Logged after the fit instead, when k and the bandwidth are known.
        self._log_hyperparams = False
        self.hparams["prune"] = None if prune is None else threat_to_dict(prune)

    def fit(self, x: Any, y: Any) -> Self:
        """Fit without a Trainer, replacing any earlier fit, and return the model.

        Args:
            x: (n, ...) inputs, as a tensor or an array. They are flattened and copied.
            y: (n,) class indices.
        """
        points = as_points(x, copy=True)
        if len(points) == 0:
            raise ValueError("there are no training points to fit on.")
        labels = as_labels(y, len(points))
        pruning = None
        if self._prune is not None:
            # Budgets may name a DataFrame's columns. A ball moves all that the model reads.
            rows = points.reshape(np.shape(x)) if self._prune.is_ball else x
            pruning = adversarial.prune(rows, labels, self._prune)
        self._remember(points, labels, pruning)
        return self

    def forward(self, x: Any) -> Tensor:
        """The class weights (N, C), in float64. Each row sums to 1."""
        vote = self._fitted()
        return _like(vote.class_weights(vote.inputs(x)), x)

    def predict(self, x: Any) -> Tensor:
        """The class indices (N,) of the inputs x (N, ...)."""
        vote = self._fitted()
        return _like(vote.predict(vote.inputs(x), progress=True), x)

    def robust_radii(
        self,
        x: Any,
        y: Any,
        norm: str = "linf",
        bounds: tuple[Any, Any] | None = None,
        max_radius: float | None = None,
        *,
        time_budget: float | None = None,
        tolerance: float | None = None,
        progress: bool = True,
    ) -> Radii:
        """Bracket each input's distance to a point that is not classified as y.

        The bracket is exact for Euclidean 1-NN and for histograms. For k-NN and non-increasing
        kernels it is closed to `tolerance` in up to three dimensions.

        Args:
            x: (N, ...) inputs.
            y: (N,) class indices.
            norm: The threat's norm: "linf", "l2" or "l1". It may differ from the metric.
            bounds: The (lowest, highest) value that the attacker may give a feature: numbers, or
                arrays with a value for each feature.
            max_radius: Stop once the closed ball of this radius is proved safe, which leaves
                `lower > max_radius`. Inexact methods also stop at a witness inside it.
            time_budget: Seconds for the whole call. Time that the usual effort leaves over goes
                to the brackets that are still open. Without it, results are reproducible.
            tolerance: The width at which a bracket counts as closed. The default is 1e-4 times
                the widest range of a training feature.
            progress: Whether long work shows a progress bar.
        """
        from lightning_robust.neighbors.radii.problem import NO_LIMIT

        limit = math.inf if max_radius is None else float(max_radius)
        if not limit >= 0:
            raise ValueError(f"max_radius must not be negative, but is {max_radius}.")
        if tolerance is not None and not 0 < tolerance < math.inf:
            raise ValueError(f"tolerance must be a finite number above 0, not {tolerance}.")
        deadline = Deadline(check_seconds(time_budget))
        search = Search(deadline=deadline, tolerance=tolerance, progress=progress)
        threat = Threat(norm, min(limit, NO_LIMIT), bounds)
        radii = self.as_robust_model().radii(x, y, threat, search, decide=limit < math.inf)
        return replace(radii, threat=threat.with_radius(0))

    def as_robust_model(self) -> "NeighborsModel":
        """The model, as `verify`, `robust_radii` and `AttackCallback` measure it."""
        # Imported here, so that Numba loads only when something is measured.
        from lightning_robust.neighbors.model import NeighborsModel

        weighting = self._weight_function
        subject = weighting.title if isinstance(weighting, BuiltinWeights) else "weighted vote"
        replaced = getattr(self.predict, "__func__", None) is not NonParametricModule.predict
        own_predict = self.predict if replaced else None
        return NeighborsModel(self._fitted, subject, lambda: self._training_set[0], own_predict)

    def weight_condition(
        self, a: float, b: float, x: Any = None, *, norm: str | None = None, seed: int = 0
    ) -> float:
        """Estimate the weight that inputs near x can put on distant training points.

        It is the mean over x of the largest weight that a point within `a` of x puts on training
        points farther than `b` from itself. The method is r-consistent if this tends to 0 with n
        for all 0 < a < b (Bhattacharjee and Chaudhuri, Theorems 12 and 18). The largest weight is
        searched by sampling, so the estimate errs low.

        Args:
            a: The radius to search. 0 gives Stone's locality condition.
            b: The distance beyond which a training point is distant; above `a`.
            x: Fresh inputs, for Theorem 12. The default is up to 500 of the training points that
                pruning kept, for Theorem 18.
            norm: The norm of both distances. The default is the metric, or L∞ if there is none.
            seed: Seeds the search.
        """
        return weight_condition(self._fitted(), a, b, x, norm, seed)

    def get_extra_state(self) -> dict[str, Any]:
        # Not buffers, which `.half()` would round and DDP would broadcast.
        if self._vote is None:
            return {}
        x, y = self._training_set
        state: dict[str, Any] = {"x": torch.from_numpy(x), "y": torch.from_numpy(y)}
        pruning = self.pruning
        if pruning is not None:
            state["pruning"] = vars(pruning) | {"threat": threat_to_dict(pruning.threat)}
        return state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if not state:
            self._vote = self.pruning = None
            return
        pruning = None
        saved = state.get("pruning")
        if saved:
            restored = {"threat": Threat(**saved["threat"]), "keep": saved["keep"].cpu()}
            pruning = Pruning(**saved | restored)
        points = as_points(state["x"])
        self._remember(points, as_labels(state["y"], len(points)), pruning)

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._vote is not None:
            for logger in self.loggers:
                with best_effort("the fitted model's summary"):
                    self.log_fit(logger)

    def log_fit(self, logger: Any) -> None:
        """Log the settings, the pruning and the model, as a Trainer does after its fit."""
        x, y = self._training_set
        logger.log_hyperparams(dict(self.hparams))
        pruning = self.pruning
        if pruning is not None:
            names = ("kept", "dropped", "exact", "ceiling")
            counts = {f"pruning/{name}": float(getattr(pruning, name)) for name in names}
            logger.log_metrics(counts, step=self.global_step)
        if not writes_to_mlflow(logger):
            return
        log_context(logger, model_kind=type(self).__name__, fingerprint=fingerprint(x, y))
        log_model(logger, self, example=x[:2])
        if x.shape[1] == 2:
            from lightning_robust.plots.regions import plot_regions

            keep = None if pruning is None else pruning.keep
            log_figure(logger, plot_regions(self, x, y, keep=keep), "decision_regions")

    def _fitted(self) -> WeightedVote:
        if self._vote is None:
            raise RuntimeError(
                f"this {type(self).__name__} is not fitted yet. "
                "Call model.fit(x, y) or Trainer.fit(model, loader) first."
            )
        return self._vote

    def _remember(self, x: np.ndarray, y: np.ndarray, pruning: Pruning | None) -> None:
        keep = slice(None) if pruning is None else pruning.keep.numpy()
        weighting = copy.deepcopy(self._weight_function)  # a failed fit leaves the last one whole
        self._vote = WeightedVote(weighting, x[keep], y[keep], int(y.max()) + 1)
        self._training_set = (x, y)
        self.pruning = pruning
        self.hparams.update(self._vote.settings)


class KNNModule(NonParametricModule):
    """k nearest neighbours. A tie in distance goes to the lowest training index.

    Args:
        k: The number of neighbours, or a function of the number n of points left after pruning,
            whose value is rounded up.
        metric: "l2", "linf" or "l1".
        prune: Fit on the largest subset that is separated under this threat (RobustNonPar).

    >>> model = KNNModule(k=1).fit([[0.0, 0.0], [1.0, 0.0]], [0, 1])
    >>> model.predict([[0.2, 0.3], [0.9, 0.0]])
    tensor([0, 1])
    """

    def __init__(
        self, k: int | Callable[[int], float] = 1, metric: str = "l2", prune: Threat | None = None
    ) -> None:
        super().__init__(KNNWeights(k, metric), prune)
        self.hparams.update(k=None if callable(k) else int(k), metric=metric)


class KernelModule(NonParametricModule):
    """Weights K(distance / bandwidth), computed in log space.

    Args:
        bandwidth: A number, or a function of the number n of points left after pruning.
        kernel: "gaussian" for exp(-u²/2), "exponential" for exp(-u), or a function from a float64
            tensor u to K(u) >= 0. Pass a function again to `load_from_checkpoint`.
        metric: "l2", "linf" or "l1".
        prune: Fit on the largest subset that is separated under this threat (RobustNonPar).
        non_increasing: Your promise that your own kernel never rises with distance. Lower bounds
            on its radii rest on it, and are 0 without it.
    """

    def __init__(
        self,
        bandwidth: float | Callable[[int], float],
        kernel: str | Callable[[Tensor], Tensor] = "gaussian",
        metric: str = "l2",
        prune: Threat | None = None,
        non_increasing: bool = False,
    ) -> None:
        super().__init__(KernelWeights(bandwidth, kernel, metric, non_increasing), prune)
        self.hparams.update(
            bandwidth=None if callable(bandwidth) else float(bandwidth),
            kernel="custom" if callable(kernel) else kernel,
            metric=metric,
            non_increasing=bool(non_increasing),
        )


class HistogramModule(NonParametricModule):
    """A cube that is split into 2^d equal cells for as long as a cell holds more than k points.

    Empty cells and the outside of the cube predict class 0.

    Args:
        k: The most points in a cell, or a function of the number n of points left after pruning,
            whose value is rounded up. The default is √n.
        root: The (low, high) of every side of the cube. The default is the smallest cube that is
            centred on the data.
        prune: Fit on the largest subset that is separated under this threat (RobustNonPar).
    """

    def __init__(
        self,
        k: int | Callable[[int], float] | None = None,
        root: tuple[float, float] | None = None,
        prune: Threat | None = None,
    ) -> None:
        super().__init__(HistogramWeights(np.sqrt if k is None else k, root), prune)
        self.hparams.update(
            k=None if k is None or callable(k) else int(k),
            root=None if root is None else [float(end) for end in root],
        )


def _like(result: np.ndarray, x: Any) -> Tensor:
    """On the inputs' device, unless that is Apple's MPS and the result is float64."""
    device = x.device if isinstance(x, Tensor) else torch.device("cpu")
    unfit = device.type == "mps" and result.dtype == np.float64
    return torch.from_numpy(result).to("cpu" if unfit else device)
