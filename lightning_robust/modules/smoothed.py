"""Randomised smoothing (Cohen et al., 2019): an L2 guarantee for any network."""

from dataclasses import asdict
from typing import Any, NoReturn

from torch import Tensor, nn

from lightning_robust.core.checks import check_count
from lightning_robust.networks.calling.outputs import check_outputs
from lightning_robust.search.model import RobustModel
from lightning_robust.smoothing.model import SmoothedModel
from lightning_robust.smoothing.settings import Smoothing, check_sigma
from lightning_robust.threat.region import Normalization, plain_normalization
from lightning_robust.trainer.batches import entry
from lightning_robust.trainer.checkpoints import CheckpointedModule
from lightning_robust.trainer.strategies import check_strategy


class SmoothedModule(CheckpointedModule):
    """The classifier that answers with the likeliest class of `net` under Gaussian noise.

    Pass it to `verify`, `robust_radii` or `certify_network`, or test it with an `AttackCallback`.
    Their results are about the exact smoothed classifier, and each example's holds with
    probability 1 - alpha. An L∞ radius r in d dimensions is proved by way of the L2 radius r√d.

    Args:
        net: Any module from inputs to class scores that is deterministic in eval mode. It is
            shared, not copied. Train it on noise first, with `NoiseTraining`.
        sigma: The noise's standard deviation, in the threat's units. Noisy inputs are not clipped.
        alpha: The probability that one example's prediction, verdict or radius is wrong.
        samples: The most noisy copies that one example may take. It sets `max_radius`.
        batch_size: The most copies that `net` gets at once. The default follows the input's size.
        seed: Together with an example's position in its data set, it decides the noise.
        normalized: (mean, std), each a number or one per channel. It says that the inputs are
            already normalised, while sigma and the threat are in raw units.
        outputs: "logits" or "probabilities", for a network whose output could be either.

    >>> import torch
    >>> smoothed = SmoothedModule(nn.Identity(), sigma=0.5)
    >>> smoothed.predict(torch.tensor([[2.0, 0.0], [0.0, 1.0], [1.0, 1.0]]))
    tensor([ 0,  1, -1])
    """

    holds_rows = False

    def __init__(
        self,
        net: nn.Module,
        sigma: float,
        alpha: float = 0.001,
        *,
        samples: int = 100_000,
        batch_size: int | None = None,
        seed: int = 0,
        normalized: Normalization | None = None,
        outputs: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module, not a {type(net).__name__}.")
        if isinstance(net, SmoothedModule):
            raise ValueError("net is already smoothed. Wrap its network, smoothed.net, instead.")
        self.net = net
        self._outputs = check_outputs(outputs)
        self._settings = Smoothing(
            sigma=check_sigma(sigma),
            alpha=float(alpha),
            samples=check_count("samples", samples),
            batch_size=None if batch_size is None else check_count("batch_size", batch_size),
            seed=int(seed),
            normalized=plain_normalization(normalized),
        )
        self.save_hyperparameters({**asdict(self._settings), "outputs": outputs})

    @property
    def sigma(self) -> float:
        """The noise's standard deviation."""
        return self._settings.sigma

    @property
    def alpha(self) -> float:
        """The probability that one example's answer is wrong."""
        return self._settings.alpha

    @property
    def max_radius(self) -> float:
        """The largest L2 radius that `samples` copies can prove."""
        return self._settings.max_radius

    def predict(self, x: Tensor) -> Tensor:
        """(N,), int64: the classes, with -1 where the votes are too close to call."""
        return self._model().predict(x).to(getattr(x, "device", "cpu"))

    def forward(self, x: Tensor) -> Tensor:
        """(N, C): each class's share of the votes behind `predict`. It is only an estimate."""
        return self._model().shares(x).to(getattr(x, "device", "cpu"))

    def as_robust_model(self) -> RobustModel:
        """What `verify` and the other measurements work with."""
        return self._model()

    def _model(self) -> SmoothedModel:
        return SmoothedModel(self.net, self._settings, self._outputs)

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer, self)

    def configure_optimizers(self, *args: Any) -> NoReturn:
        raise ValueError(
            "a SmoothedModule is not trained. Fit your own module with "
            "Trainer(callbacks=[NoiseTraining(sigma)]), and then wrap it."
        )

    training_step = configure_optimizers

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """An `AttackCallback` does the measuring."""

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.predict(batch if isinstance(batch, Tensor) else entry(batch, 0))
