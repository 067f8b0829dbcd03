"""The axes on which the curves of runs are drawn, with one style for each method and one legend."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import smoothjax.plot._style as style
from smoothjax._reports.grouping import Entry, by_method, by_sigma
from smoothjax._reports.tables import ESTIMATE_MARK
from smoothjax._validation import warn
from smoothjax.plot._style import Axes, Figure

NewFigure = Callable[..., Figure]

CEILING_LABEL = "most that the samples allow"
_PANEL_WIDTH = 3.8  # In inches.
_PANEL_HEIGHT = 3.1
_MARKERS = "os^Dv"


class Panels:
    """One pair of axes, or for grouped entries a panel for each sigma.

    Args:
        entries: All that will be drawn.
        ax: The caller's axes. Without any, `new_figure` is called.
        extra_title: Adds a last panel with this title.
    """

    def __init__(
        self,
        entries: list[Entry],
        ax: Axes,
        new_figure: NewFigure,
        *,
        xlabel: str,
        ylabel: str,
        extra_title: str | None = None,
    ) -> None:
        self._grouped = entries[0].sigma is not None
        self._owns_figure = ax is None
        self._method_numbers = {method: number for number, method in enumerate(by_method(entries))}
        self._lines: dict[int, Any] = {}  # One of each style, for the legend.
        self._estimated: set[int] = set()  # The styles that an estimate has been drawn in.
        self._highest = 0.0

        if self._grouped:
            titles = [rf"$\sigma$ = {block[0].sigma:g}" for block in by_sigma(entries)]
            if extra_title is not None:
                titles.append(extra_title)
            self.axes = _titled_axes(titles, ax, new_figure)
        elif ax is None:
            self.axes = [new_figure(figsize=style.SIZE, layout="constrained").subplots()]
        else:
            self.axes = [ax]
        for panel in self.axes:
            style.labelled_axes(panel, xlabel, ylabel)

    def plot(
        self,
        panel: Axes,
        method: str,
        x: np.ndarray,
        by_seed: np.ndarray,
        *,
        as_points: bool = False,
        errors: np.ndarray | None = None,
    ) -> None:
        """Draws the mean of figures shaped `[seeds, x]`, and their spread. NaN is left out.

        An estimate has `errors`. They widen the spread, and mark it as an estimate.
        """
        mean = by_seed.mean(axis=0)
        if np.isnan(mean).all():
            warn(
                f"{method} stopped early without measuring any point of this plot, and is left out."
            )
            return

        # Without grouping, two runs may have the same name, and still need styles of their own.
        number = self._method_numbers[method] if self._grouped else len(self._lines)
        look: dict[str, Any] = style.line_style(number)
        if as_points:
            marker = _MARKERS[number % len(_MARKERS)]
            look |= {"linestyle": "", "marker": marker, "clip_on": False}
        if errors is not None:
            self._estimated.add(number)
            look |= {"marker": ".", "clip_on": False}
        mark = ESTIMATE_MARK if number in self._estimated else ""
        (self._lines[number],) = panel.plot(x, mean, label=style.literal(method + mark), **look)

        spread = by_seed.std(axis=0, ddof=1) if len(by_seed) > 1 else None
        if errors is not None:
            spread = errors if spread is None else np.hypot(spread, errors)
        top = mean
        if spread is not None:
            bottom = mean - spread
            top = mean + spread
            if as_points:
                panel.vlines(x, bottom, top, look["color"], linewidth=1)
            else:
                panel.fill_between(x, bottom, top, color=look["color"], alpha=0.2, linewidth=0)
        self._highest = max(self._highest, np.nanmax(top))

    def finish(self) -> Axes:
        """Sets the heights and adds the legend. Returns the axes, in an array if grouped."""
        if not self._lines:
            raise ValueError("No run measured any point of this plot. Certify without `stop`.")
        if not self._grouped:
            (ax,) = self.axes
            ax.set_ylim(0, 1.02 if self._highest > 0.99 else 1)  # The frame would hide a line at 1.
            return style.add_legend(ax, widen=self._owns_figure)

        # Small panels have no room to waste, so they end at the next tenth above the curves.
        top = min(math.ceil(10 * self._highest + 0.1) / 10, 1)
        for panel in self.axes:
            panel.set_ylim(0, top)
        if self._owns_figure:
            style.add_shared_legend(self.axes[0].figure, self._legend_handles())
        else:
            style.add_legend(self.axes[-1], self._legend_handles())
        return np.array(self.axes)

    def _legend_handles(self) -> list[Any]:
        lines = [self._lines[number] for number in sorted(self._lines)]
        ceilings = [
            marks
            for panel in self.axes
            for marks in panel.collections
            if marks.get_label() == CEILING_LABEL
        ]
        return lines + ceilings[:1]


def _titled_axes(titles: list[str], ax: Axes, new_figure: NewFigure) -> list[Axes]:
    axes = _new_grid(len(titles), new_figure) if ax is None else list(np.ravel(ax))
    if len(axes) != len(titles):
        raise ValueError(f"`ax` must hold {len(titles)} axes, one for each panel, not {len(axes)}.")
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title, fontsize="medium")
    return axes


def _new_grid(count: int, new_figure: NewFigure) -> list[Axes]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = style.SIZE if count == 1 else (_PANEL_WIDTH * columns, _PANEL_HEIGHT * rows)
    figure = new_figure(figsize=size, layout="constrained")
    figure.get_layout_engine().set(wspace=0.06, hspace=0.06)
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
