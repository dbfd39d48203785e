"""A classifier's decision regions in the plane."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure

from lightning_robust.neighbors.arrays import as_labels, as_points
from lightning_robust.plots.text import literal
from lightning_robust.results.radii import Radii

MARGIN = 0.1
TINT = 0.25
PALETTE = np.array(colormaps["tab10"](range(10)))[:, :3]


def plot_regions(
    model: Any,
    x: Any,
    y: Any,
    keep: Any = None,
    witnesses: Any = None,
    *,
    origins: Any = None,
    title: str = "",
    feature_names: Sequence[str] = ("", ""),
    class_names: Sequence[str] | None = None,
    resolution: int = 300,
) -> Figure:
    """Plot what a model predicts around points with two features. Colours repeat after ten classes.

    Args:
        model: Anything whose `predict` maps (N, 2) points to class indices.
        x: (N, 2) points to draw, usually the training set.
        y: (N,) their class indices.
        keep: (N,) mask, such as `model.pruning.keep`. The other points are drawn as crosses.
        witnesses: A `Radii`, or (M, 2) misclassified points. Rows of NaN are left out.
        origins: (M, 2) points that the witnesses belong to. A line joins each to its witness.
        title: The figure's title.
        feature_names: The labels of the two axes.
        class_names: A name per class index, for the legend.
        resolution: The number of predictions along each axis.
    """
    points = _in_plane(x, "x")
    if len(points) == 0:
        raise ValueError("there are no points to plot.")
    labels = as_labels(y, len(points))
    kept = np.ones(len(points), bool) if keep is None else as_labels(keep, len(points)) > 0
    found, starts = _found_witnesses(witnesses, origins)
    figure = Figure(figsize=(5.6, 5.2), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=feature_names[0], ylabel=feature_names[1])

    shown = np.vstack([points, found, starts])
    spans = np.ptp(shown, axis=0)
    margin = MARGIN * np.where(spans > 0, spans, 1)
    (left, bottom), (right, top) = shown.min(axis=0) - margin, shown.max(axis=0) + margin
    centres = (np.arange(resolution) + 0.5) / resolution
    grid = np.meshgrid(left + (right - left) * centres, bottom + (top - bottom) * centres)
    predicted = as_labels(model.predict(np.dstack(grid).reshape(-1, 2)), resolution**2)
    colours = PALETTE[predicted.reshape(resolution, resolution) % len(PALETTE)]
    extent = (left, right, bottom, top)
    axes.imshow(1 - TINT * (1 - colours), origin="lower", extent=extent, aspect="auto")

    size = float(np.clip(6000 / len(points), 3, 25))

    def mark(rows: np.ndarray, **style: Any) -> PathCollection:
        return axes.scatter(rows[:, 0], rows[:, 1], **style)

    legend = []
    for label in np.unique(labels):
        name = f"class {label}" if class_names is None else class_names[label]
        colour = PALETTE[label % len(PALETTE)]
        own = points[kept & (labels == label)]
        legend.append((mark(own, s=size, color=colour, linewidths=0), name))
    if len(legend) > len(PALETTE):
        legend.clear()
    if not kept.all():
        dark = 0.55 * PALETTE[labels[~kept] % len(PALETTE)]
        crosses = mark(points[~kept], s=size + 8, c=dark, marker="x", linewidths=0.6)
        legend.append((crosses, "pruned"))
    if len(starts):
        lines = LineCollection(list(np.stack([starts, found], 1)), colors="black", linewidths=0.6)
        axes.add_collection(lines)
        legend.append((mark(starts, s=14, c="white", edgecolors="black"), "attacked"))
    if len(found):
        legend.append((mark(found, s=16, c="black", marker="*"), "witness"))
    if legend:
        handles, names = zip(*legend, strict=True)
        key = figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
        for marker in key.findobj(PathCollection):
            marker.set_sizes([25])
    return literal(figure)


def _in_plane(x: Any, name: str) -> np.ndarray:
    points = as_points(x)
    if points.shape[1] != 2:
        raise ValueError(f"{name} must hold points of two features, but has shape {points.shape}.")
    return points


def _found_witnesses(witnesses: Any, origins: Any) -> tuple[np.ndarray, np.ndarray]:
    """The witnesses that exist, and their origins if those are given."""
    none = np.empty((0, 2))
    if witnesses is None:
        return none, none
    rows = np.asarray(witnesses.witness if isinstance(witnesses, Radii) else witnesses, float)
    _in_plane(np.nan_to_num(rows), "witnesses")
    rows = rows.reshape(-1, 2)
    exists = ~np.isnan(rows).any(axis=1)
    if origins is None:
        return rows[exists], none
    starts = _in_plane(origins, "origins")
    if len(starts) != len(rows):
        raise ValueError(f"there are {len(rows)} witnesses, but {len(starts)} origins.")
    return rows[exists], starts[exists]
