"""A first certificate, on data that needs no download."""

from typing import TYPE_CHECKING

from lightning_robust.core.checks import check_count
from lightning_robust.core.printing import printable

if TYPE_CHECKING:
    from lightning_robust.results.certificate import Certificate

_TRAIN_ROWS = 1500
_BOUND_ROWS = 600


def demo(radius: float = 0.05, epochs: int = 100, seed: int = 0) -> "Certificate":
    """Train a vote of networks on handwritten digits, and certify it against any attack.

    Args:
        radius: How far each pixel may move. Pixels run from 0 to 1.
        epochs: The epochs that the prior trains for.
        seed: It decides the split, the initial weights and all else.
    """
    import torch
    from sklearn.datasets import load_digits
    from torch import nn
    from torch.utils.data import TensorDataset, random_split

    from lightning_robust.core.seeds import seeded
    from lightning_robust.pac_bayes.fit_and_certify import fit_and_certify
    from lightning_robust.threat import Threat
    from lightning_robust.tracking.logger import mlflow_logger
    from lightning_robust.trainer.quiet import quiet_lightning

    threat = Threat("linf", radius, bounds=(0, 1))
    check_count("epochs", epochs)
    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
    with seeded("demo", seed):
        train_set, test_set = random_split(digits, [_TRAIN_ROWS, len(digits) - _TRAIN_ROWS])
        net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    print("Training a vote of small networks on scikit-learn's digits...\n", flush=True)
    with quiet_lightning():
        run = fit_and_certify(
            net,
            train_set,
            test_set,
            threat,
            bound_size=_BOUND_ROWS,
            prior_epochs=epochs,
            seed=seed,
            logger=mlflow_logger("demo", run_name=f"digits, {threat.title}"),
            prior_kwargs={"pick_last": 1, "learning_rate": 0.01},
            trainer_kwargs={"accelerator": "cpu", "devices": 1, "enable_progress_bar": False},
        )
    print(printable(f"{run}\n\nTo see the run in MLflow: lightning-robust ui"))
    return run.certificate
