"""The MNIST networks that the verification literature measures, with their test examples."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust import Threat, load_mnist

RADII = {"cnn_a_adv": 0.3, "conv_small": 0.12, "mlp_6_100": 0.026}


class Normalize(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("std", torch.full((1, 1, 1, 1), 0.3081))  # As auto_LiRPA needs it.

    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.1307) / self.std


def architecture(name: str) -> nn.Sequential:
    if name == "mlp_6_100":
        hidden = [m for n in (784, 100, 100, 100, 100) for m in (nn.Linear(n, 100), nn.ReLU())]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, 10))
    padding, side = (1, 7) if name == "cnn_a_adv" else (0, 5)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, padding), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, padding), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * side**2, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def load(name: str, count: int, data_dir: Path) -> tuple[nn.Module, Tensor, Tensor, Threat]:
    net = architecture(name).eval()
    net.load_state_dict(torch.load(data_dir / "networks" / f"{name}.pt"))
    if name == "cnn_a_adv":
        with np.load(data_dir / "networks" / "cnn_a_adv_inputs.npz") as saved:
            x, y = (torch.from_numpy(saved[key][:count]) for key in "xy")
    else:
        x, y = load_mnist(data_dir / "mnist")[1][:count]
    if name == "conv_small":
        net = nn.Sequential(Normalize(), *net).eval()
    return net, x.float().view(-1, 1, 28, 28), y.long(), Threat("linf", RADII[name], (0, 1))
