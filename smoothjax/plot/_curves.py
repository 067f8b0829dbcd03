"""The curves of runs: all on one pair of axes, or on a panel for each sigma.

The runs are arranged and checked as for a table, and give the same figures. One that was not
measured is NaN, which Matplotlib leaves out. So a curve ends at its run's ceiling.
"""

import math
from typing import NamedTuple

import numpy as np

import smoothjax.plot._style as style
from smoothjax._reports import figures, grouping
from smoothjax._reports.ceilings import Ceiling
from smoothjax._reports.converted import ConvertedResult
from smoothjax._reports.grouping import Entry, Runs, all_results, by_method, by_sigma, comparable
from smoothjax._reports.results import Result
from smoothjax._reports.tables import ENVELOPE, ESTIMATE_MARK
from smoothjax._runs.units import Unit
from smoothjax.plot._panels import CEILING_LABEL, NewFigure, Panels
from smoothjax.plot._style import Axes

_ENVELOPE_BAND = {"color": "black", "alpha": 0.2, "linewidth": 6, "zorder": 1}
_ENVELOPE_POINTS = _ENVELOPE_BAND | {"linestyle": "", "marker": "o", "markersize": 12, "mew": 0}
_LEVELS = 1 - np.geomspace(0.5, 1e-4, 400)
_LEVEL_TICKS = [0.5, 0.9, 0.99, 0.999, 0.9999]


def certified_accuracy(
    runs: Runs,
    *,
    envelope: bool = False,
    group: bool = False,
    ceiling: Ceiling = None,
    unit: Unit | None = None,
    ax: Axes = None,
) -> Axes:
    """Certified accuracy by radius, up to the ceiling that each run's samples allow.

    After `StopAtRadii`, a run has points at those radii and no curve. With `group`, the seeds of a
    method give their mean, in a band of one standard deviation either way. An `Estimate` is marked
    as one. Its curve joins the radii that it measured best, in a band of one standard error.

    Args:
        runs: A run, several, or a dictionary that names them, as for `report`.
        envelope: Also draws the `upper_envelope`. With `group`, a last panel has each method's.
        group: Draws a panel for each sigma and a colour for each method, as `report` groups them.
            It returns an array of axes, and `ax` must hold one for each panel if it is given.
        ceiling: Ends all curves at this radius, or with `"lowest"` at the lowest ceiling in their
            panel.
        unit: That of the radii and of `ceiling`: `"inputs"`, `"sigmas"` or a column's `Allowance`.
            By default it is chosen as for `report`, except that your own `ax`, which may hold other
            curves, gets the units of the inputs.
    """
    if unit is None and ax is not None:
        unit = "inputs"
    return draw_accuracy(
        runs, style.pyplot_figure, envelope=envelope, group=group, ceiling=ceiling, unit=unit, ax=ax
    )


def top_probability(runs: Runs, *, group: bool = False, ax: Axes = None) -> Axes:
    """The share of inputs that are correct with at least each probability of the top class.

    A published log has no votes. If one is among the runs, each curve shows the lower bound on that
    probability which the radii imply. `group` draws a panel for each sigma, as in
    `certified_accuracy`. A curve ends where there are too few samples to measure the probability,
    and a run with `StopAtRadii` has none.
    """
    return draw_probability(runs, style.pyplot_figure, group=group, ax=ax)


def draw_accuracy(
    runs: Runs,
    new_figure: NewFigure,
    *,
    envelope: bool,
    group: bool,
    ceiling: Ceiling,
    unit: Unit | None,
    ax: Axes = None,
) -> Axes:
    """`certified_accuracy`, on a figure from `new_figure` unless there are axes."""
    entries = comparable(runs, group=group, envelope=envelope, ceiling=ceiling, unit=unit)
    panels = Panels(
        entries,
        ax,
        new_figure,
        xlabel=_radius_label(all_results(entries)),
        ylabel="certified accuracy",
        extra_title="upper envelopes" if envelope and group else None,
    )
    for panel, block in zip(panels.axes, by_sigma(entries), strict=False):
        axis = _set_radius_axis(panel, all_results(block))
        for entry in block:
            drawn = _radii_to_draw([entry], axis)
            by_seed = np.array([figures.accuracy_at(seed, drawn.radii) for seed in entry.results])
            errors = figures.accuracy_errors(entry, drawn.radii) if entry.is_estimate else None
            panels.plot(
                panel, entry.method, drawn.radii, by_seed, as_points=drawn.as_points, errors=errors
            )
        if envelope and not group:
            _draw_envelope_band(panel, block, axis)
        _mark_ceilings(panel, all_results(block))
    if envelope and group:
        _draw_envelopes(panels, entries)
    return panels.finish()


def draw_probability(runs: Runs, new_figure: NewFigure, *, group: bool, ax: Axes = None) -> Axes:
    """`top_probability`, on a figure from `new_figure` unless there are axes."""
    entries = grouping.on_equal_terms(comparable(runs, group=group))
    panels = Panels(
        entries,
        ax,
        new_figure,
        xlabel="probability of the top class",
        ylabel="share correct, with at least that",
    )
    for panel, block in zip(panels.axes, by_sigma(entries), strict=True):
        for entry in block:
            by_seed = np.array([figures.confident_shares(seed, _LEVELS) for seed in entry.results])
            panels.plot(panel, entry.method, _LEVELS, by_seed)
        panel.set(xscale="logit", xlim=(_LEVELS[0], _LEVELS[-1]))
        panel.set_xticks(_LEVEL_TICKS, map(str, _LEVEL_TICKS))
        panel.minorticks_off()
    return panels.finish()


class _Drawn(NamedTuple):
    """The radii at which to draw, and whether they are single points with no line between them."""

    radii: np.ndarray
    as_points: bool


def _radii_to_draw(entries: list[Entry], axis: np.ndarray) -> _Drawn:
    stopped_at = figures.stopping_radii(entries)
    if stopped_at is not None:
        return _Drawn(stopped_at[stopped_at <= axis[-1]], as_points=True)
    estimated_at = figures.estimated_radii(entries)
    if estimated_at is not None:  # Between these, an estimate is too jagged to be of use.
        return _Drawn(estimated_at[estimated_at <= axis[-1]], as_points=False)
    return _Drawn(axis, as_points=False)


def _draw_envelope_band(panel: Axes, entries: list[Entry], axis: np.ndarray) -> None:
    """One envelope, as a broad grey line behind the curves."""
    drawn = _radii_to_draw(entries, axis)
    look = _ENVELOPE_POINTS if drawn.as_points else _ENVELOPE_BAND
    label = ENVELOPE + ESTIMATE_MARK if any(entry.is_estimate for entry in entries) else ENVELOPE
    panel.plot(drawn.radii, figures.best_accuracy(entries, drawn.radii), label=label, **look)


def _draw_envelopes(panels: Panels, entries: list[Entry]) -> None:
    """The envelope of each method, on the last panel."""
    panel = panels.axes[-1]
    axis = _set_radius_axis(panel, all_results(entries))
    for method, own in by_method(entries).items():
        drawn = _radii_to_draw(own, axis)
        best = figures.best_accuracy(own, drawn.radii)
        errors = None
        if any(entry.is_estimate for entry in own):
            errors = figures.errors_of_best(own, drawn.radii)
        panels.plot(
            panel, method, drawn.radii, best[None], as_points=drawn.as_points, errors=errors
        )


def _radius_label(results: list[Result]) -> str:
    first = results[0]
    if all(result.unit == first.unit for result in results):
        return style.literal(first.unit)  # It may hold the title of a column.
    if isinstance(first, ConvertedResult):
        return style.literal(first.conversion.label)
    return f"l{first.norm:g} radius"


def _set_radius_axis(ax: Axes, results: list[Result]) -> np.ndarray:
    """Sets the axis to a little more than the runs reach, and returns radii along it."""
    reach = max([*_known_ceilings(results), *(result.largest_radius for result in results)])
    end = 1.04 * reach if reach > 0 else 1
    ax.set_xlim(0, end)
    return np.linspace(0, end, 1000)


def _known_ceilings(results: list[Result]) -> list[float]:
    return sorted({result.ceiling for result in results if math.isfinite(result.ceiling)})


def _mark_ceilings(ax: Axes, results: list[Result]) -> None:
    """Each line ends a little above the curves, which leaves the top corner to the legend."""
    ceilings = np.array(_known_ceilings(results))
    if not len(ceilings):
        return
    just_below = 0.99 * ceilings
    heights = [figures.mean_over_inputs(result.certified(just_below)) for result in results]
    tops = np.minimum(np.max(heights, axis=0) + 0.1, 1)
    ax.vlines(ceilings, 0, tops, "grey", ":", linewidth=1, label=CEILING_LABEL)
