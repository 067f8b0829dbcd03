"""The curves of runs: all on one pair of axes, or on a panel for each sigma."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import smoothjax.plot._style as style
from smoothjax._reports.grouping import Entry, Runs, by_method, by_sigma, comparable, on_equal_terms
from smoothjax._reports.report import ENVELOPE, best_accuracy
from smoothjax._runs.run import Run
from smoothjax.plot._style import Axes, Figure

NewFigure = Callable[..., Figure]

_PANEL = (3.8, 3.1)  # In inches.
_CEILING = "most that the samples allow"


def certified_accuracy(
    runs: Runs, *, envelope: bool = False, group: bool = False, ax: Axes = None
) -> Axes:
    """Certified accuracy by radius, with the ceiling that each run's samples allow.

    Args:
        runs: A run, several, or a dictionary that names them, as for `report`.
        envelope: Also draws the `upper_envelope`. With `group`, a last panel has each method's.
        group: Draws a panel for each sigma and a colour for each method, as `report` groups them.
            It returns an array of axes, and `ax` must hold one for each panel if it is given.
    """
    return draw_accuracy(runs, envelope, group, ax, style.pyplot_figure)


def top_probability(runs: Runs, *, group: bool = False, ax: Axes = None) -> Axes:
    """The share of inputs that are correct with at least each probability of the top class.

    Beside a published log, which has no votes, every run gives the lower bound behind its radii.
    `group` draws a panel for each sigma, as in `certified_accuracy`.
    """
    return draw_probability(runs, group, ax, style.pyplot_figure)


def draw_accuracy(runs: Runs, envelope: bool, group: bool, ax: Axes, new: NewFigure) -> Axes:
    """`certified_accuracy`, on a figure from `new` unless there are axes."""
    entries = comparable(runs, group=group, envelope=envelope)
    every = [entry.run for entry in entries]
    units = {run._unit for run in every}
    unit = units.pop() if len(units) == 1 else f"l{every[0].norm:g} radius"
    labels = unit, "certified accuracy"
    panels = _Panels(entries, ax, new, labels, last="upper envelopes" if group and envelope else "")
    for panel, block in zip(panels.axes, by_sigma(entries), strict=False):
        own = [entry.run for entry in block]
        radii = _span(panel, own)
        for entry in block:
            entry.run._warn_of(None)
            panels.plot(panel, entry.method, radii, best_accuracy([entry.run], radii))
        if envelope and not group:
            band = {"color": "black", "alpha": 0.2, "linewidth": 6, "zorder": 1}
            panel.plot(radii, best_accuracy(own, radii), label=ENVELOPE, **band)
        _mark_ceilings(panel, own)
    if envelope and group:
        radii = _span(panels.axes[-1], every)
        for method, own in by_method(entries).items():
            panels.plot(panels.axes[-1], method, radii, best_accuracy(own, radii))
    return panels.finish()


def draw_probability(runs: Runs, group: bool, ax: Axes, new: NewFigure) -> Axes:
    """`top_probability`, on a figure from `new` unless there are axes."""
    entries = on_equal_terms(comparable(runs, group=group))
    labels = "probability of the top class", "share correct, with at least that"
    panels = _Panels(entries, ax, new, labels)
    levels, ticks = 1 - np.geomspace(0.5, 1e-4, 400), [0.5, 0.9, 0.99, 0.999, 0.9999]
    for panel, block in zip(panels.axes, by_sigma(entries), strict=True):
        for entry in block:
            ordered = np.sort(entry.run.top_probability()[entry.run.correct])
            shares = (len(ordered) - np.searchsorted(ordered, levels)) / entry.run._size
            panels.plot(panel, entry.method, levels, shares)
        panel.set(xscale="logit", xlim=(levels[0], levels[-1]))
        panel.set_xticks(ticks, map(str, ticks))
        panel.minorticks_off()
    return panels.finish()


class _Panels:
    """Axes with one style of line for each method, and one legend."""

    def __init__(
        self,
        entries: list[Entry],
        ax: Axes,
        new: NewFigure,
        labels: tuple[str, str],
        last: str = "",
    ) -> None:
        self.grouped, self.own_figure = entries[0].sigma is not None, ax is None
        self.methods = list(by_method(entries))
        self.lines: dict[int, Any] = {}
        self.highest = 0.0
        if not self.grouped:
            ax = new(figsize=style.SIZE, layout="constrained").subplots() if ax is None else ax
            self.axes = [style.labelled_axes(ax, *labels)]
            return
        titles = [rf"$\sigma$ = {block[0].sigma:g}" for block in by_sigma(entries)]
        titles += [last] if last else []
        self.axes = _grid(len(titles), new) if ax is None else list(np.ravel(ax))
        if len(self.axes) != len(titles):
            raise ValueError(
                f"`ax` must hold {len(titles)} axes, one for each panel, not {len(self.axes)}."
            )
        for panel, title in zip(self.axes, titles, strict=True):
            style.labelled_axes(panel, *labels).set_title(title, fontsize="medium")

    def plot(self, panel: Axes, method: str, x: np.ndarray, y: np.ndarray) -> None:
        number = self.methods.index(method) if self.grouped else len(self.lines)
        (self.lines[number],) = panel.plot(
            x, y, label=style.literal(method), **style.line_style(number)
        )
        self.highest = max(self.highest, y.max())

    def finish(self) -> Axes:
        if not self.grouped:
            self.axes[0].set_ylim(0, 1.02 if self.highest > 0.99 else 1)  # Or the frame hides it.
            return style.add_legend(self.axes[0], widen=self.own_figure)
        top = min(math.ceil(10 * self.highest + 0.1) / 10, 1)  # Small panels have no room to waste.
        for panel in self.axes:
            panel.set_ylim(0, top)
        marks = [c for panel in self.axes for c in panel.collections if c.get_label() == _CEILING]
        handles = [line for _, line in sorted(self.lines.items())] + marks[:1]
        if self.own_figure:
            style.add_shared_legend(self.axes[0].figure, handles)
        else:
            style.add_legend(self.axes[-1], handles)
        return np.array(self.axes)


def _grid(count: int, new: NewFigure) -> list[Axes]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = style.SIZE if count == 1 else (_PANEL[0] * columns, _PANEL[1] * rows)
    figure = new(figsize=size, layout="constrained")
    figure.get_layout_engine().set(wspace=0.06, hspace=0.06)
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _ceilings(runs: list[Run]) -> list[float]:
    return sorted({run._settings.ceiling for run in runs if run._settings})


def _span(ax: Axes, runs: list[Run]) -> np.ndarray:
    """Sets the axis to a little more than the runs reach, and returns radii along it."""
    end = 1.04 * max([*_ceilings(runs), *(run.radius.max(initial=0) for run in runs)]) or 1
    ax.set_xlim(0, end)
    return np.linspace(0, end, 1000)


def _mark_ceilings(ax: Axes, runs: list[Run]) -> None:
    """Each line ends a little above the curves, which leaves the top corner to the legend."""
    if ceilings := _ceilings(runs):
        tops = np.minimum(best_accuracy(runs, 0.99 * np.array(ceilings)) + 0.1, 1)
        ax.vlines(ceilings, 0, tops, "grey", ":", linewidth=1, label=_CEILING)
