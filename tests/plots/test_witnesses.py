import numpy as np
import pytest
import torch

from lightning_robust import Threat
from lightning_robust.plots.witnesses import plot_witnesses


@pytest.mark.parametrize("channels", [1, 3])
def test_rows_show_the_clean_image_the_adversarial_one_and_their_difference(channels):
    clean = torch.tensor([[0.0, 200.0]]).expand(channels, 1, 2)
    attacked = clean + torch.tensor([10.0, 0.0])
    figure = plot_witnesses([(clean, attacked, 7, 1)], Threat("linf", 10))
    shown = [np.atleast_3d(axes.images[0].get_array())[0, :, 0] for axes in figure.axes]
    np.testing.assert_allclose(shown, [[0, 1], [0.05, 1], [1, 0.5]])
    assert [axes.get_title() for axes in figure.axes] == ["label 7", "predicted 1", ""]
