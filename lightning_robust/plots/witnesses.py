"""Clean images beside the adversarial ones that a model gets wrong."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_robust.plots.text import literal
from lightning_robust.threat import Threat


def plot_witnesses(witnesses: Sequence[tuple[Tensor, Tensor, int, int]], threat: Threat) -> Figure:
    """One column per witness: the clean image, the adversarial one, and their difference.

    Args:
        witnesses: (clean, adversarial, label, prediction), with images of shape (1 or 3, H, W).
        threat: The threat, in the images' units.
    """
    clean = torch.stack([witness[0] for witness in witnesses])
    attacked = torch.stack([witness[1] for witness in witnesses])
    low, high = torch.aminmax(torch.cat([clean, attacked]))
    change = attacked - clean
    largest = float(change.abs().max())
    span = float(high - low) or 1.0
    rows = {
        "clean": (clean - low) / span,
        "adversarial": (attacked - low) / span,
        f"difference\n(±{largest:.2g})": 0.5 + change / (2 * largest or 1.0),
    }
    figure = Figure(figsize=(max(4.0, 0.6 + 1.3 * len(witnesses)), 4.7), layout="constrained")
    figure.suptitle(f"Witnesses at {threat}")
    grid = figure.subplots(3, len(witnesses), squeeze=False)
    for line, (title, images), colours in zip(
        grid, rows.items(), ("gray", "gray", "RdBu_r"), strict=True
    ):
        line[0].set_ylabel(title)
        for axes, image in zip(line, images, strict=True):
            pixels = image.permute(1, 2, 0).squeeze(2).clamp(0, 1).numpy()
            axes.imshow(pixels, cmap=colours, vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
    for column, (_, _, label, prediction) in zip(grid.T, witnesses, strict=True):
        column[0].set_title(f"label {label}", fontsize="medium")
        column[1].set_title(f"predicted {prediction}", fontsize="medium")
    return literal(figure)
