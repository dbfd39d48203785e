import numpy as np
import pytest
import torch

from lightning_robust.core.labels import class_indices


@pytest.mark.parametrize(
    "y",
    [
        [1, 0],
        np.array([[True], [False]]),
        torch.tensor([[1.0], [0.0]], dtype=torch.bfloat16),
        torch.tensor([1, 0], dtype=torch.uint8),
        [0.9, 0.1],
        torch.tensor([[0, 1], [1, 0]]),
        [[0.2, 0.5, 0.3], [0.4, 0.3, 0.3]],
    ],
)
def test_every_form_gives_the_same_indices(y):
    assert torch.equal(class_indices(y, 2), torch.tensor([1, 0]))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([[1, 1], [0, 1]], "only one class"),
        ([[0.5, 0.5], [0, 1]], "several likeliest"),
        ([0.5, 1], "other than 0.5"),
        ([1.5, 0], "whole numbers"),
        ([1e30, 0], "Renumber"),
        (np.zeros((2, 2, 2)), "shape"),
    ],
)
def test_what_names_no_class_is_refused(y, message):
    with pytest.raises(ValueError, match=message):
        class_indices(y, 2)


def test_ties_can_be_allowed():
    assert class_indices([[0, 0.5, 0.5]], allow_ties=True).tolist() == [1]
