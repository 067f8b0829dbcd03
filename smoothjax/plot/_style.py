"""What all pictures share: figures, colours and plain labels."""

from typing import Any

from smoothjax._validation import import_extra

Axes = Any
Figure = Any

SIZE = (6, 4)  # Of a figure with one panel, in inches.

# The palette of Okabe and Ito, which is safe for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666")
_DASHES = ("-", "--", "-.", ":")


def pyplot_figure(**options: Any) -> Figure:
    return import_extra("matplotlib.pyplot", "examples").figure(**options)


def labelled_axes(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        ax = pyplot_figure(figsize=SIZE, layout="constrained").subplots()
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def line_style(number: int) -> dict[str, str]:
    return {"color": colour(number), "linestyle": _DASHES[number % len(_DASHES)]}


def literal(name: object) -> str:
    """Matplotlib reads `$` as mathematics, and hides labels that start with `_`."""
    text = str(name).replace("$", r"\$")
    return " " + text if text.startswith("_") else text
