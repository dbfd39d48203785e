import numpy as np
import pytest
import torch

from lightning_robust.neighbors.arrays import as_labels, as_points


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.uint8])
def test_images_of_any_type_become_flat_float64(dtype):
    points = as_points(torch.arange(8).reshape(2, 1, 2, 2).to(dtype))
    assert points.dtype == np.float64
    assert points.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_vector_is_points_on_a_line():
    assert as_points([0.5, 2]).tolist() == [[0.5], [2]]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[0, 1], [np.nan, 0]], "NaN or infinity, first in row 1"),
        ([[-np.inf]], "NaN or infinity"),
        ([[1e200]], "Rescale"),
        ([["a"]], "must be numbers"),
        ([[1j]], "complex"),
        (3.0, "single value"),
        (np.zeros((3, 0)), "no features"),
        (np.broadcast_to(0.0, (2**20, 2**20)), "exceed the limit"),
    ],
)
def test_bad_points_are_refused(x, message):
    with pytest.raises(ValueError, match=message):
        as_points(x)


@pytest.mark.parametrize(
    "y", [[False, True], [0.0, 1.0], [[0], [1]], np.eye(2), torch.tensor([0, 1])]
)
def test_labels_may_come_in_any_numeric_form(y):
    assert as_labels(y, 2).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([-1, 1], "pass y > 0"),
        ([0.5, 1], "whole numbers"),
        ([0, np.nan], "NaN"),
        ([0, 1, 1], "2 inputs but 3 labels"),
        (np.ones((2, 2)), r"shape \(2, 2\)"),
        (["cat", "dog"], "class indices"),
        ([0, 10**9], "Renumber"),
    ],
)
def test_bad_labels_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        as_labels(y, 2)
