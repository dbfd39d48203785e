import io

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from lightning_robust import Radii
from lightning_robust.plots.regions import plot_regions
from tests.plots.test_astuteness import AWKWARD

X, Y = np.array([[0.0, 0], [0, 10], [1, 1]]), np.array([0, 1, 1])
MODEL = KNeighborsClassifier(1).fit(X[:2], Y[:2])


def test_regions_lie_under_the_points_of_their_class():
    axes = plot_regions(MODEL, X, Y, resolution=10).axes[0]
    [image] = axes.images
    blue = image.get_array()[..., 2] > image.get_array()[..., 0]
    assert image.origin == "lower"
    assert image.get_extent() == pytest.approx([-0.1, 1.1, -1, 11])
    assert blue[:5].all()
    assert not blue[5:].any()


def test_pruned_points_and_found_witnesses_are_marked():
    witness = torch.tensor([[0, 5.0], [np.nan, np.nan]])
    radii = Radii(torch.ones(2), torch.ones(2), witness, "l2")
    keep = torch.tensor([True, True, False])
    figure = plot_regions(MODEL, X, Y, keep, radii, origins=X[:2], resolution=4)
    first, second, pruned, lines, origins, found = figure.axes[0].collections
    marks = [marks.get_offsets().tolist() for marks in (first, second, pruned, origins, found)]
    assert marks == [[[0, 0]], [[0, 10]], [[1, 1]], [[0, 0]], [[0, 5]]]
    assert np.array_equal(lines.get_segments(), [[[0, 0], [0, 5]]])


def test_the_legend_stays_readable_when_the_points_are_tiny():
    figure = plot_regions(MODEL, np.tile(X, (1000, 1)), np.tile(Y, 1000), resolution=4)
    assert [marker.get_sizes()[0] for marker in figure.legends[0].legend_handles] == [25, 25]
    assert figure.axes[0].collections[0].get_sizes()[0] < 5


def test_names_stay_text():
    names = {"feature_names": [AWKWARD] * 2, "class_names": [AWKWARD, "b"], "title": AWKWARD}
    figure = plot_regions(MODEL, X, Y, resolution=4, **names)
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [AWKWARD, "b"]


def test_mismatched_input_is_refused():
    with pytest.raises(ValueError, match=r"two features, but has shape \(3, 5\)"):
        plot_regions(MODEL, np.zeros((3, 5)), Y)
    with pytest.raises(ValueError, match="3 witnesses, but 2 origins"):
        plot_regions(MODEL, X, Y, witnesses=X, origins=X[:2])
