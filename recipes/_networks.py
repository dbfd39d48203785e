"""The architectures that the recipes use."""

from torch import Tensor, nn


def mlp(features: int, classes: int, hidden: int = 256) -> nn.Module:
    """One hidden layer, or none if it has no units."""
    if hidden == 0:
        return nn.Sequential(nn.Flatten(), nn.Linear(features, classes))
    return nn.Sequential(
        nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes)
    )


def small_cnn(classes: int) -> nn.Module:
    """Two strided convolutions and 100 hidden units, for 28 × 28 images."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 100),
        nn.ReLU(),
        nn.Linear(100, classes),
    )


class SoftThreshold(nn.Module):
    """Pushes each pixel to black or white, which flattens most pixels' intervals to a point."""

    def forward(self, x: Tensor) -> Tensor:
        # Any steeper, and float32 loses the gradient at pixels that a radius of 0.3 can flip.
        return (50 * (x - 0.5)).sigmoid()


def thresholded_cnn(classes: int) -> nn.Module:
    """The small network, for images that are nearly black and white."""
    return nn.Sequential(SoftThreshold(), *small_cnn(classes).children())


def madry_cnn(classes: int) -> nn.Module:
    """The network of Madry et al. (2018), with leaky ReLUs as in Viallard et al."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 5, padding=2),
        nn.LeakyReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.LeakyReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 1024),
        nn.LeakyReLU(),
        nn.Linear(1024, classes),
    )


def dense(classes: int) -> nn.Module:
    """For L2. Intervals let each patch of a convolution take the whole radius, which is loose."""
    return mlp(28 * 28, classes, hidden=128)


NETWORKS = {"small": small_cnn, "thresholded": thresholded_cnn, "madry": madry_cnn, "dense": dense}
