"""Astuteness against the radius, and against the size of the training set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_robust.plots.text import literal
from lightning_robust.results.radii import Radii
from lightning_robust.threat import Threat
from lightning_robust.threat.condition import in_common


def plot_astuteness(
    brackets: Mapping[str, Radii], radii: Any, ceiling: Any = None, *, title: str = ""
) -> Figure:
    """Plot each model's astuteness against the radius, as the band that the truth lies in.

    A solid line is the share of points proved astute. A dashed one, drawn where the two differ,
    is the share that no witness refutes.

    Args:
        brackets: For each model's name, its `robust_radii`. All share one norm or set of budgets,
            and one box.
        radii: The radii at which to count.
        ceiling: For each radius, `prune(x, y, threat).ceiling` on the same test points.
        title: The figure's title.
    """
    if not isinstance(brackets, Mapping):
        raise TypeError("give each model's radii a name, as in {'CNN': robust_radii(...)}.")
    threats = {_searched_under(bracket).with_radius(0) for bracket in brackets.values()}
    if len(threats) != 1:
        found = " and ".join(sorted(threat.family for threat in threats)) or "none"
        raise ValueError(f"expected brackets under one norm and box, but got {found}.")
    [threat] = threats
    radii = np.asarray(radii, float).ravel()
    order = radii.argsort()
    radii = radii[order]
    _, within, box = threat.family.rpartition(" within ") if threat.bounds else ("", "", "")
    chance = max(bracket.alpha for bracket in brackets.values())
    note = f" (α = {chance:g} for each example)" if chance else ""
    condition = in_common(bracket.condition for bracket in brackets.values())
    share = "Astuteness" if condition is None else f"Share where\n{condition}"
    figure, axes = _share_axes(title, threat.unit + within + box, share + note)
    legend: list[tuple[Artist, str]] = []
    any_open = False
    for name, bracket in brackets.items():
        lower = [bracket.proved(radius).double().mean().item() for radius in radii]
        upper = [(~bracket.refuted(radius)).double().mean().item() for radius in radii]
        [line] = axes.plot(radii, lower, marker="o" if len(radii) == 1 else "", label=name)
        legend.append((line, name))
        if lower != upper:
            any_open = True
            axes.plot(radii, upper, "--", color=line.get_color(), linewidth=1)
            axes.fill_between(radii, lower, upper, color=line.get_color(), alpha=0.15, linewidth=0)
    if any_open:
        legend.append((Line2D([], [], color="grey"), "lower bound (proved)"))
        legend.append((Line2D([], [], color="grey", linestyle="--"), "upper bound (attacked)"))
    if ceiling is not None:
        ceiling = np.asarray(ceiling, float).ravel()
        if len(ceiling) != len(radii):
            raise ValueError(f"expected {len(radii)} ceilings, one per radius, not {len(ceiling)}.")
        [line] = axes.plot(radii, ceiling[order], ":", color="black")
        legend.append((line, "ceiling of this sample"))
    return _finish(figure, legend)


def plot_learning_curves(sizes: Any, curves: Mapping[str, Any], *, title: str = "") -> Figure:
    """Plot shares, such as accuracy and astuteness, against the size of the training set.

    Args:
        sizes: The training sizes, in increasing order.
        curves: For each name, a share per size, or a row of them per seed. The line is the mean
            over the seeds, and the band their range.
        title: The figure's title.
    """
    figure, axes = _share_axes(title, "Training points", "Share of test points")
    axes.set_xscale("log")
    legend: list[tuple[Artist, str]] = []
    for name, curve in curves.items():
        shares = np.atleast_2d(np.asarray(curve, float))
        if shares.shape[1:] != (len(sizes),):
            raise ValueError(
                f"expected rows of {len(sizes)} values, one per size, but {name!r} has shape "
                f"{shares.shape}."
            )
        [line] = axes.plot(sizes, shares.mean(axis=0), marker=".")
        low, high = shares.min(axis=0), shares.max(axis=0)
        axes.fill_between(sizes, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        legend.append((line, name))
    return _finish(figure, legend)


def _searched_under(bracket: Radii) -> Threat:
    if not isinstance(bracket, Radii):
        raise TypeError(f"a bracket comes from robust_radii, and is no {type(bracket).__name__}.")
    return bracket.threat or Threat(bracket.norm, 0, bracket.bounds)


def _share_axes(title: str, xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, 4.2), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=xlabel, ylabel=ylabel, ylim=(-0.02, 1.02))
    axes.grid(alpha=0.25)
    return figure, axes


def _finish(figure: Figure, legend: list[tuple[Artist, str]]) -> Figure:
    handles, labels = [entry[0] for entry in legend], [entry[1] for entry in legend]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return literal(figure)
