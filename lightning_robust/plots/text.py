"""Keeps users' words in a figure as they were written."""

from matplotlib.figure import Figure
from matplotlib.text import Text


def literal(figure: Figure) -> Figure:
    """Stop matplotlib from reading the figure's titles and labels as formulas between $ signs."""
    texts: list[Text] = [text for legend in figure.legends for text in legend.get_texts()]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
    for text in texts:
        text.set(parse_math=False, usetex=False)
    return figure
