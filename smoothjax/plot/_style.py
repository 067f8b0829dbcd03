"""What all pictures share: figures, colours, plain labels, and legends that cover no line."""

import math
from typing import Any

from smoothjax._validation import import_extra

# Matplotlib is an extra, so it is imported only when something is drawn.
Axes = Any
Figure = Any

SIZE = (6, 4)  # Of a figure with one panel, in inches.

# The palette of Okabe and Ito, which is safe for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666")
_DASHES = ("-", "--", "-.", ":")
LEGEND_LOOK = {"frameon": False, "fontsize": "small"}
_CORNERS = ("upper right", "lower left", "upper left", "lower right", "center right")
_LEGEND_ROWS = 16  # The most in one column of a legend beside the axes.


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


def add_legend(ax: Axes, handles: list[Any] | None = None, *, widen: bool = False) -> Axes:
    """Puts the legend in a corner that no line crosses, or else beside the axes.

    Args:
        ax: The axes.
        handles: What the legend lists. By default, all on the axes that has a label.
        widen: Whether the figure may grow to make room. If not, the axes shrink.
    """
    handles = handles or ax.get_legend_handles_labels()[0]
    for corner in _CORNERS:
        if _is_clear(ax, ax.legend(handles=handles, loc=corner, **LEGEND_LOOK)):
            return ax
    columns = math.ceil(len(handles) / _LEGEND_ROWS)
    legend = ax.legend(
        handles=handles, loc="upper left", bbox_to_anchor=(1, 1), ncols=columns, **LEGEND_LOOK
    )
    figure = ax.figure
    width = legend.get_window_extent().width
    if widen:
        figure.set_figwidth(figure.get_figwidth() + width / figure.dpi)
    elif figure.figure.get_layout_engine() is None:
        # Nothing else would make room. `figure.figure` is the whole one, if this is a subfigure.
        share_kept = max(1 - width / ax.bbox.width, 0.3)
        ax.set_position(ax.get_position().shrunk(share_kept, 1))
    return ax


def add_shared_legend(figure: Figure, handles: list[Any]) -> None:
    """Puts one legend under all panels, in as few rows as fit, and grows the figure by it."""
    for rows in range(1, len(handles) + 1):
        columns = math.ceil(len(handles) / rows)
        legend = figure.legend(
            handles=handles, loc="outside lower center", ncols=columns, **LEGEND_LOOK
        )
        box = legend.get_window_extent()
        if box.width <= 0.98 * figure.bbox.width or columns == 1:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)


def _is_clear(ax: Axes, legend: Any) -> bool:
    """Whether the legend lies inside the axes, away from all that is drawn there."""
    # Limits that are automatic are settled only when they are read.
    ax.get_xlim()
    ax.get_ylim()
    box = legend.get_window_extent()
    if not (ax.bbox.contains(box.x0, box.y0) and ax.bbox.contains(box.x1, box.y1)):
        return False
    drawn = [(line, line.get_path()) for line in ax.lines]
    drawn += [(shapes, path) for shapes in ax.collections for path in shapes.get_paths()]
    room = box.padded(0.03 * ax.figure.dpi)
    return not any(
        artist.get_transform().transform_path(path).intersects_bbox(room, filled=False)
        for artist, path in drawn
    )
