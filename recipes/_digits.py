"""Handwritten digits: naming a task, a small set that needs no download, and augmentation."""

import math
import re

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torch.utils.data import Subset, TensorDataset, random_split


def parse_classes(task: str) -> tuple[int, ...]:
    """The classes of a task such as "4v9" or "all"."""
    if task.lower() == "all":
        return tuple(range(10))
    if not re.fullmatch(r"\d(v\d)+", task.lower()):
        raise ValueError(f"name the digits like 4v9, or all, not {task!r}.")
    return tuple(map(int, task[::2]))


def small_digits() -> list[Subset]:
    """scikit-learn's 8 × 8 digits in [0, 1], split at random into 1,500 and 297."""
    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
    return random_split(digits, [1500, 297])


def jitter(image: Tensor, strength: float = 1.0) -> Tensor:
    """Turn, stretch and shift one image a little: up to 10°, 8% and 1.5 pixels at strength 1."""
    turn, wide, high, right, down = (strength * (2 * torch.rand(5) - 1)).tolist()
    cos, sin = math.cos(math.radians(10 * turn)), math.sin(math.radians(10 * turn))
    wide, high = 1 + 0.08 * wide, 1 + 0.08 * high
    matrix = [[cos * wide, -sin, right * 1.5 / 14], [sin, cos * high, down * 1.5 / 14]]
    grid = affine_grid(torch.tensor([matrix]), [1, *image.shape], align_corners=False)
    # Blending pixels would blur the strokes, which costs more of the margin than it teaches.
    return grid_sample(image[None], grid, mode="nearest", align_corners=False)[0]
