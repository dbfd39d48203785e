import io
import math

import pytest
import torch

from lightning_robust import Radii
from lightning_robust.plots.astuteness import plot_astuteness, plot_learning_curves

AWKWARD = r"_costs $5 \frac or $6"


def bracket(lower, upper, norm="linf"):
    ends = torch.tensor([lower, upper], dtype=torch.float64)
    return Radii(*ends, torch.zeros(len(lower), 2), norm)


def drawn(figure):
    return [(line.get_linestyle(), list(line.get_ydata())) for line in figure.axes[0].lines]


def test_an_open_bracket_is_a_band_under_the_ceiling():
    radii = bracket([0, 0.1, 0.2, 0.3], [0, 0.25, 0.2, math.inf])
    figure = plot_astuteness({"3-NN": radii}, [0.2, 0, 0.3], ceiling=[0.75, 1, 0.5])
    assert drawn(figure) == [
        ("-", [0.75, 0.25, 0]),
        ("--", [0.75, 0.5, 0.25]),
        (":", [1, 0.75, 0.5]),
    ]
    assert figure.axes[0].get_xlabel() == "L∞ radius"


def test_exact_radii_are_one_line():
    figure = plot_astuteness({"1-NN": bracket([0.1, 0.3], [0.1, 0.3])}, [0, 0.2])
    assert drawn(figure) == [("-", [1, 0.5])]


def test_learning_curves_show_the_mean_and_range_over_seeds():
    figure = plot_learning_curves([10, 100], {"astuteness": [[0.25, 0.5], [0.75, 1]]})
    assert drawn(figure) == [("-", [0.5, 0.75])]
    band = figure.axes[0].collections[0].get_paths()[0].vertices
    assert set(map(tuple, band)) == {(10, 0.25), (10, 0.75), (100, 0.5), (100, 1)}


@pytest.mark.parametrize(
    "plot",
    [
        lambda: plot_astuteness({AWKWARD: bracket([1], [1])}, [0, 1], title=AWKWARD),
        lambda: plot_learning_curves([1, 10], {AWKWARD: [0, 1]}, title=AWKWARD),
    ],
)
def test_names_stay_text(plot):
    figure = plot()
    figure.savefig(io.BytesIO())  # as a formula, the name would not parse
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [AWKWARD]


def test_mismatched_input_is_refused():
    one = bracket([1], [1])
    with pytest.raises(ValueError, match="one norm and box"):
        plot_astuteness({"a": one, "b": bracket([1], [1], "l2")}, [0])
    with pytest.raises(ValueError, match="one per radius"):
        plot_astuteness({"a": one}, [0, 1], ceiling=0.5)
    with pytest.raises(ValueError, match="one per size"):
        plot_learning_curves([1, 2, 3], {"a": [0, 1]})
