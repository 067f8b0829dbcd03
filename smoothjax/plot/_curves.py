"""The curves of runs: all on one pair of axes, or on a panel for each sigma."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import smoothjax.plot._style as style
from smoothjax._reports import grouping
from smoothjax._reports.grouping import Entry, Runs, all_runs, by_method, by_sigma, comparable
from smoothjax._reports.measures import accuracies, best_accuracy, confident_shares
from smoothjax._reports.report import ENVELOPE
from smoothjax._runs.run import Run
from smoothjax._validation import warn
from smoothjax.plot._style import Axes, Figure

NewFigure = Callable[..., Figure]

_PANEL = (3.8, 3.1)  # In inches.
_MARKERS = "os^Dv"
_CEILING = "most that the samples allow"


def certified_accuracy(
    runs: Runs, *, envelope: bool = False, group: bool = False, ax: Axes = None
) -> Axes:
    """Certified accuracy by radius, with the ceiling that each run's samples allow.

    After `StopAtRadii`, a run has points at those radii and no curve. With `group`, the seeds of a
    method give their mean, in a band of one standard deviation either way.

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
    `group` draws a panel for each sigma, as in `certified_accuracy`. A curve ends where there are
    too few samples to measure the probability, and a run with `StopAtRadii` has none.
    """
    return draw_probability(runs, group, ax, style.pyplot_figure)


def draw_accuracy(runs: Runs, envelope: bool, group: bool, ax: Axes, new: NewFigure) -> Axes:
    """`certified_accuracy`, on a figure from `new` unless there are axes."""
    entries = comparable(runs, group=group, envelope=envelope)
    every = all_runs(entries)
    units = {run._unit for run in every}
    unit = units.pop() if len(units) == 1 else f"l{every[0].norm:g} radius"
    labels = unit, "certified accuracy"
    panels = _Panels(entries, ax, new, labels, last="upper envelopes" if group and envelope else "")
    for panel, block in zip(panels.axes, by_sigma(entries), strict=False):
        span = _span(panel, all_runs(block))
        for entry in block:
            radii, points = _measured([entry], span)
            panels.plot(panel, entry.method, radii, accuracies(entry, radii), points)
        if envelope and not group:
            radii, points = _measured(block, span)
            band = {"color": "black", "alpha": 0.2, "linewidth": 6, "zorder": 1}
            band |= {"linestyle": "", "marker": "o", "markersize": 12, "mew": 0} if points else {}
            panel.plot(radii, best_accuracy(block, radii), label=ENVELOPE, **band)
        _mark_ceilings(panel, all_runs(block))
    if envelope and group:
        span = _span(panels.axes[-1], every)
        for method, own in by_method(entries).items():
            radii, points = _measured(own, span)
            panels.plot(panels.axes[-1], method, radii, best_accuracy(own, radii)[None], points)
    return panels.finish()


def draw_probability(runs: Runs, group: bool, ax: Axes, new: NewFigure) -> Axes:
    """`top_probability`, on a figure from `new` unless there are axes."""
    entries = grouping.on_equal_terms(comparable(runs, group=group))
    labels = "probability of the top class", "share correct, with at least that"
    panels = _Panels(entries, ax, new, labels)
    levels, ticks = 1 - np.geomspace(0.5, 1e-4, 400), [0.5, 0.9, 0.99, 0.999, 0.9999]
    for panel, block in zip(panels.axes, by_sigma(entries), strict=True):
        for entry in block:
            shares = np.array([confident_shares(run, levels) for run in entry.runs])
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
        self.methods = {method: number for number, method in enumerate(by_method(entries))}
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

    def plot(
        self, panel: Axes, method: str, x: np.ndarray, ys: np.ndarray, points: bool = False
    ) -> None:
        """Draws the mean of a row of figures for each seed, and their spread. NaN is left out."""
        number = self.methods[method] if self.grouped else len(self.lines)
        y, look = ys.mean(0), dict[str, Any](style.line_style(number))
        if np.isnan(y).all():
            warn(
                f"{method} stopped early without measuring any point of this plot, and is left out."
            )
            return
        look |= (
            {"linestyle": "", "marker": _MARKERS[number % len(_MARKERS)], "clip_on": False}
            if points
            else {}
        )
        (line,) = panel.plot(x, y, label=style.literal(method), **look)
        self.lines[number], spread = line, ys.std(0, ddof=1) if len(ys) > 1 else 0
        if len(ys) > 1 and points:
            panel.vlines(x, y - spread, y + spread, look["color"], linewidth=1)
        elif len(ys) > 1:
            panel.fill_between(x, y - spread, y + spread, color=look["color"], alpha=0.2, lw=0)
        self.highest = max(self.highest, np.nanmax(y + spread))

    def finish(self) -> Axes:
        if not self.lines:
            raise ValueError("No run measured any point of this plot. Certify without `stop`.")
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


def _measured(entries: list[Entry], span: np.ndarray) -> tuple[np.ndarray, bool]:
    """The radii at which to draw, and whether they are single points."""
    lists = [run._stopped_at for run in all_runs(entries) if run._stopped_at is not None]
    radii = np.unique([radius for own in lists for radius in own])
    return (radii[radii <= span[-1]], True) if lists else (span, False)


def _mark_ceilings(ax: Axes, runs: list[Run]) -> None:
    """Each line ends a little above the curves, which leaves the top corner to the legend."""
    if ceilings := _ceilings(runs):
        below = np.max([run._hits(0.99 * np.array(ceilings)) / run._size for run in runs], axis=0)
        tops = np.minimum(below + 0.1, 1)
        ax.vlines(ceilings, 0, tops, "grey", ":", linewidth=1, label=_CEILING)
