"""Augmentation for 28 × 28 images."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample


def jitter(image: Tensor, strength: float = 1.0) -> Tensor:
    """Turn, stretch and shift one image a little: up to 10°, 8% and 1.5 pixels at strength 1."""
    turn, wide, high, right, down = (strength * (2 * torch.rand(5) - 1)).tolist()
    cos, sin = math.cos(math.radians(10 * turn)), math.sin(math.radians(10 * turn))
    wide, high = 1 + 0.08 * wide, 1 + 0.08 * high
    matrix = [[cos * wide, -sin, right * 1.5 / 14], [sin, cos * high, down * 1.5 / 14]]
    grid = affine_grid(torch.tensor([matrix]), [1, *image.shape], align_corners=False)
    # Blending pixels would blur the strokes, which costs more of the margin than it teaches.
    return grid_sample(image[None], grid, mode="nearest", align_corners=False)[0]
