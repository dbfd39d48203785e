"""The networks that the verification literature measures, with their test examples."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust import Threat, load_mnist

RADII = {
    "cnn_a_adv": 0.3,
    "conv_small": 0.12,
    "mlp_6_100": 0.026,
    "cifar_cnn_a_adv": 2 / 255,
    "cifar_cnn_a_mix": 2 / 255,
    "cifar_resnet2b": 2 / 255,
    "cifar_resnet4b": 1 / 255,
    # These two have random weights. Their radii are near the largest that CROWN proves.
    "cifar_cnn7": 1e-4,
    "cifar_resnet20": 1e-4,
}
SDP_UNITS = (np.array([125.3, 123.0, 113.9]) / 255, np.array([63.0, 62.1, 66.7]) / 255)
RESNET_UNITS = ([0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616])


class Normalize(nn.Module):
    def __init__(self, mean, std) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float().view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).float().view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def convolution(inputs: int, outputs: int, size: int, stride: int, norm: bool) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=not norm)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs)) if norm else layer


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: bool) -> None:
        super().__init__()
        self.conv1 = convolution(inputs, outputs, 3, stride, norm)
        self.conv2 = convolution(outputs, outputs, 3, 1, norm)
        projection = [convolution(inputs, outputs, 1, stride, norm)] if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


def stage(inputs: int, outputs: int, blocks: int, stride: int, norm: bool) -> nn.Sequential:
    rest = (Block(outputs, outputs, 1, norm) for _ in range(blocks - 1))
    return nn.Sequential(Block(inputs, outputs, stride, norm), *rest)


class SmallResNet(nn.Module):
    """`resnet2b` has one stage, and `resnet4b` two."""

    def __init__(self, stages: int) -> None:
        super().__init__()
        width = 8 * stages
        self.conv1 = convolution(3, width, 3, 2, False)
        self.layer1 = stage(width, 2 * width, 2, 2, False)
        self.layer2 = stage(32, 32, 2, 2, False) if stages == 2 else nn.Identity()
        self.linear1 = nn.Linear(1024 // stages, 100)
        self.linear2 = nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.layer2(self.layer1(self.conv1(x).relu()))
        return self.linear2(self.linear1(features.flatten(1)).relu())


def two_convolutions(channels: int, padding: int, side: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 4, 2, padding), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, 2, padding), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * side**2, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def mlp() -> nn.Sequential:
    hidden = [m for n in (784, 100, 100, 100, 100) for m in (nn.Linear(n, 100), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, 10))


def cnn7() -> nn.Sequential:
    sizes = [(3, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1)]
    layers = [m for a, b, stride in sizes for m in (convolution(a, b, 3, stride, True), nn.ReLU())]
    head = [nn.Linear(128 * 16**2, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


def resnet20() -> nn.Sequential:
    stages = [stage(16, 16, 3, 1, True), stage(16, 32, 3, 2, True), stage(32, 64, 3, 2, True)]
    head = [nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(convolution(3, 16, 3, 1, True), nn.ReLU(), *stages, *head)


ARCHITECTURES = {
    "cnn_a_adv": lambda: two_convolutions(1, 1, 7),
    "conv_small": lambda: two_convolutions(1, 0, 5),
    "mlp_6_100": mlp,
    "cifar_cnn_a_adv": lambda: two_convolutions(3, 1, 8),
    "cifar_cnn_a_mix": lambda: two_convolutions(3, 1, 8),
    "cifar_resnet2b": lambda: SmallResNet(1),
    "cifar_resnet4b": lambda: SmallResNet(2),
    "cifar_cnn7": cnn7,
    "cifar_resnet20": resnet20,
}
UNTRAINED = ("cifar_cnn7", "cifar_resnet20")


def images(name: str, count: int, data_dir: Path) -> tuple[Tensor, Tensor]:
    if name.startswith("cifar"):
        with np.load(data_dir / "networks" / "cifar_inputs.npz") as saved:
            x, y = (torch.from_numpy(saved[key][:count]) for key in "xy")
        return x / 255, y.long()
    if name == "cnn_a_adv":
        with np.load(data_dir / "networks" / "cnn_a_adv_inputs.npz") as saved:
            x, y = (torch.from_numpy(saved[key][:count]) for key in "xy")
    else:
        x, y = load_mnist(data_dir / "mnist")[1][:count]
    return x.float().view(-1, 1, 28, 28), y.long()


def load(name: str, count: int, data_dir: Path) -> tuple[nn.Module, Tensor, Tensor, Threat]:
    """An untrained network gets BatchNorm's statistics from real images, and its own labels."""
    torch.manual_seed(0)
    net = ARCHITECTURES[name]()
    if name not in UNTRAINED:
        net.load_state_dict(torch.load(data_dir / "networks" / f"{name}.pt"))
    if name == "conv_small":
        net = nn.Sequential(Normalize([0.1307], [0.3081]), net)
    elif name.startswith("cifar"):
        net = nn.Sequential(Normalize(*(SDP_UNITS if "cnn_a" in name else RESNET_UNITS)), net)
    x, y = images(name, count, data_dir)
    if name in UNTRAINED:
        with torch.no_grad():
            torch.optim.swa_utils.update_bn([images(name, 64, data_dir)[0]], net)
            y = net.eval()(x).argmax(1)
    return net.eval(), x, y, Threat("linf", RADII[name], (0, 1))
