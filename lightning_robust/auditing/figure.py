"""The audit's figure. Each model has a panel of its own, so that no bracket hides another."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from lightning_robust.auditing.wording import CONSTANT, weakest_class
from lightning_robust.plots.text import literal
from lightning_robust.results.radii import Radii

_PROVED = "#0b62a4"
_UNBROKEN = "#c2571a"
_CLASS = "#7b3fa0"
_GREY = "#6b7280"
_STEPS = 1024  # About one for each pixel, and the threat's own radius is among them.
_PANELS_IN_A_ROW = 5


def draw_brackets(
    results: Mapping[str, Any], radii: Mapping[str, Radii], classes: np.ndarray
) -> Figure:
    """The subject's bracket against the radius, above smaller panels for the other models.

    `classes` names the class of each test row.
    """
    subject = results["subject"]
    threat = results["threat"]
    others = [name for name in results["models"] if name not in (subject, CONSTANT)]
    lines = math.ceil(len(others) / _PANELS_IN_A_ROW)
    columns = max(3, math.ceil(len(others) / lines)) if others else 1
    figure = Figure(figsize=(8.4, 4 + 1.6 * lines), layout="constrained")
    grid = figure.add_gridspec(1 + lines, columns, height_ratios=[2.4] + [1] * lines)

    units = f", in {threat['units']}" if threat["is_ball"] else ""
    main = figure.add_subplot(grid[0, :], title=subject + units, ylabel="Astuteness")
    main.set_xlabel(threat["axis"][0].upper() + threat["axis"][1:])
    # A rare class hardly shows in the share of all rows.
    weakest = weakest_class(results["models"][subject])[0]
    _draw(main, radii[subject], results, weakest, classes == weakest)
    for at, name in enumerate(others):
        axes = figure.add_subplot(grid[1 + at // columns, at % columns])
        axes.set_title(name, fontsize=10)
        _draw(axes, radii[name], results, weakest, classes == weakest)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.tick_params(labelsize=8, labelleft=at % columns == 0)
    handles, labels = main.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return literal(figure)


def _share_beyond(distances: Tensor, radii: np.ndarray) -> np.ndarray:
    within = np.searchsorted(np.sort(distances.numpy()), radii, side="right")
    return (len(distances) - within) / len(distances)


def _draw(
    axes: Axes, radii: Radii, results: Mapping[str, Any], weakest: str, its_rows: np.ndarray
) -> None:
    """In steps, since a row is lost at one radius: all that a category breaks go at once."""
    curves = results["curves"]
    at = np.unique(curves["radii"][-1] * np.linspace(0, 1, _STEPS + 1))
    lower = _share_beyond(radii.lower, at)
    upper = _share_beyond(
        radii.upper if radii.witness_distance is None else radii.witness_distance, at
    )
    style: dict[str, Any] = {"where": "post", "marker": "o" if len(at) == 1 else ""}
    axes.step(at, lower, color=_PROVED, zorder=4, label="proved (lower bound)", **style)
    axes.step(at, upper, "--", color=_UNBROKEN, zorder=3, label="not broken (upper bound)", **style)
    axes.fill_between(
        at, lower, upper, step="post", color=_GREY, alpha=0.18, lw=0, label="undecided"
    )
    if not its_rows.all():
        of_class = _share_beyond(radii.lower[its_rows], at)
        label = f"proved, of class {weakest[:20]!r}"
        axes.step(at, of_class, color=_CLASS, lw=1, label=label, **style)
    # A ceiling holds at every larger radius.
    axes.step(
        curves["radii"],
        curves["ceiling"],
        ":",
        color="black",
        label="ceiling for any classifier",
        **style,
    )
    constant = results["models"][CONSTANT]["accuracy"]
    axes.axhline(constant, color=_GREY, ls="-.", lw=1, label="constant classifier")
    axes.axvline(
        results["threat"]["radius"], color="#e0b100", alpha=0.5, lw=3, zorder=0, label="the threat"
    )
    axes.set(ylim=(-0.03, 1.03))
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
