"""The figures of several runs, side by side.

`report` arranges the runs, makes a row of cells for each entry, and adds the envelopes.
"""

import dataclasses
import functools
import math
from typing import Literal, overload

import numpy as np

from smoothjax._display import format_radius
from smoothjax._reports import figures, grouping
from smoothjax._reports.ceilings import Ceiling, warn_of_unequal_ceilings
from smoothjax._reports.cell_text import (
    figure_cell,
    mean_cell,
    radius_digits,
    with_best_marked,
    with_difference,
    with_interval,
    with_mean_rounded_down,
    with_own_error,
)
from smoothjax._reports.grouping import Entry, Runs, all_results, by_method, by_sigma, comparable
from smoothjax._reports.pairing import paired_difference, standard_errors
from smoothjax._reports.results import NORMAL_95, Result, RunResult
from smoothjax._reports.tables import (
    ENVELOPE,
    ESTIMATE_MARK,
    Cell,
    Report,
    Row,
    Table,
    TableFormat,
    render,
)
from smoothjax._runs.units import Unit
from smoothjax._validation import Numbers, warn

_NORMAL_INPUTS = 30  # With fewer, the normal approximation for the ACR's interval is too poor.
_PERCENT_DIGITS = 1  # After the point.


def report(
    runs: Runs,
    *,
    radii: Numbers | None = None,
    unit: Unit | None = None,
    show: Literal["accuracy", "top_probability"] = "accuracy",
    group: bool = False,
    baseline: str | None = None,
    envelope: bool = False,
    ceiling: Ceiling = None,
    intervals: bool = True,
    format: TableFormat = "text",
) -> Report:
    """A table with a row for each run: its inputs, abstentions, and average certified radius (ACR).

    Further columns give the certified accuracy at each radius. Shares are in percent. A figure
    that a run did not measure is blank, as after `StopAtRadii`. So is a radius above a run's
    ceiling, which is the most that its samples can certify. It warns if the runs are of different
    data sets or cover different inputs, or have too few samples for a radius.

    A run whose model multiplied in another type than float32 has that after its name, as `(int8)`.
    An `Estimate` is marked as one, and always has its standard errors below it. A radius that too
    few of its inputs reached is blank, and a warning names the budget that it needs.

    The result is a string. A notebook shows it as a table, and its `to_frame()` gives a DataFrame.

    Args:
        runs: A run or an estimate, several, or a dictionary that names them. With `group`, it may
            hold a list of runs for each method.
        radii: The radii of the columns. By default, those of `StopAtRadii` or of the estimates,
            or else round steps up to the largest radius.
        unit: That of `radii`, of `ceiling` and of the ACR: `"inputs"`, `"sigmas"`, or a column's
            `Allowance`. With either of the last two, the unit is shown after each run's name, and
            the ACR is rounded down. By default the unit is that of the inputs. But if the runs
            share a noise with a different sigma for each column, and you have given no radius, the
            table is printed in sigmas. CSV and `to_frame()`, which programs read, change their unit
            only if you ask.
        show: `"accuracy"` for certified accuracy by radius. `"top_probability"` for the share of
            inputs that are correct with at least a given share of the votes. A published log has no
            votes. If one is among the runs, all Gaussian runs use the lower bound on that share
            which their radii imply.
        group: Arranges the rows by sigma and method. In Markdown and LaTeX, the best figures at
            each sigma are bold. A run named `macer-0.25` is of the method `macer`. Its sigma is
            that of its noise, or else the one in its name, which is checked against its radii.
            Runs of one method at one sigma, such as `macer-0.25-seed1` and `macer-0.25-seed2`, are
            its seeds, and share a row with their mean and standard deviation. Seeds that were
            certified in different ways, or that repeat one run, are refused.
        baseline: The name of a run, or with `group` of a method. The other runs get their
            difference from it at the same sigma, paired by index, and its standard error. That
            covers the choice of inputs, and with seeds the randomness of training too.
        envelope: Adds a row with the best certified accuracy of any run at each radius, as
            `upper_envelope` gives it. With `group`, each method gets such a row.
        ceiling: Cuts every radius down to this one, so that more samples do not give a run a
            higher ACR. `"lowest"` takes the lowest ceiling of the runs, with `group` at each sigma.
        intervals: Adds 95% confidence intervals for single runs, which treat the inputs as a
            random sample.
        format: `"text"`, `"markdown"`, `"csv"`, `"latex"`, or `"booktabs"` for LaTeX with the
            rules of that package.
    """
    if show not in ("accuracy", "top_probability"):
        raise ValueError(f'`show` must be "accuracy" or "top_probability", not {show!r}.')
    envelope = envelope and show == "accuracy"
    if unit is None and (radii is not None or format == "csv"):
        unit = "inputs"
    entries = comparable(
        runs, group=group, envelope=envelope, baseline=baseline, ceiling=ceiling, unit=unit
    )
    if show == "top_probability":
        entries = grouping.on_equal_terms(entries)

    def columns_for(entries: list[Entry]) -> _Columns:
        shown_radii = None
        if show == "accuracy":
            shown_radii = (
                figures.radii_to_show(entries) if radii is None else figures.flat_radii(radii)
            )
        return _Columns(
            radii=shown_radii,
            has_seeds=any(len(entry.results) > 1 for entry in entries),
            has_ceiling=ceiling is not None,
            has_intervals=intervals,
        )

    tabulate = functools.partial(_table, group=group, baseline=baseline, envelope=envelope)
    columns = columns_for(entries)
    plain = grouping.in_units_of_inputs(entries)
    if columns.radii is not None:
        _warn_of_shortfalls(entries, columns.radii)
    if ceiling is None:
        warn_of_unequal_ceilings(all_results(plain))
    shown = tabulate(entries, columns)
    if unit is None and entries[0].results[0].unit_mark:
        return render(shown, format, for_programs=tabulate(plain, columns_for(plain)))
    return render(shown, format, for_programs=shown)


@overload
def upper_envelope(
    runs: Runs, radii: Numbers, *, group: Literal[False] = False, ceiling: Ceiling = None
) -> np.ndarray: ...
@overload
def upper_envelope(
    runs: Runs, radii: Numbers, *, group: Literal[True], ceiling: Ceiling = None
) -> dict[str, np.ndarray]: ...
def upper_envelope(
    runs: Runs, radii: Numbers, *, group: bool = False, ceiling: Ceiling = None
) -> np.ndarray | dict[str, np.ndarray]:
    """The best certified accuracy of any one run at each radius.

    Papers report this curve, the upper envelope, for a method that was run at several sigmas. No
    single classifier attains it if the runs' curves cross. The best run is chosen for each radius,
    and never for each input, which would be unsound. With `group`, seeds count as their mean.

    It is NaN at a radius above the ceilings of all the runs, which is the most that their samples
    can certify. It raises a `ValueError` at a radius that a run skipped under `StopAtRadii`.

    Args:
        runs: As for `report`, but no estimates.
        radii: The radii at which to evaluate the curve.
        group: Returns a dictionary with the envelope of each method, as `report` groups them.
        ceiling: As for `report`.
    """
    entries = comparable(runs, group=group, envelope=True, ceiling=ceiling)
    flat = figures.flat_radii(radii)
    for result in all_results(entries):
        if not isinstance(result, RunResult):
            raise TypeError(
                "An envelope of estimates must show its errors, which an array cannot. Use "
                "`report` or `plot.certified_accuracy` with `envelope=True`."
            )
        result.require_radii(flat)

    def envelope_of(own: list[Entry]) -> np.ndarray:
        # For one radius, `[()]` gives a number in place of an array without axes.
        return figures.best_accuracy(own, flat).reshape(np.shape(radii))[()]

    if not group:
        return envelope_of(entries)
    return {method: envelope_of(own) for method, own in by_method(entries).items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Columns:
    """What a table shows. Without radii, its shares are by the probability of the top class."""

    radii: np.ndarray | None
    has_seeds: bool
    has_ceiling: bool
    has_intervals: bool

    @property
    def unranked(self) -> list[str]:
        """The titles of the first columns, in which no run is the best."""
        titles = ["inputs", "abstain"]
        if self.has_seeds:
            titles.insert(0, "runs")
        if self.has_ceiling:
            titles.append("ceiling")
        return titles

    @property
    def titles(self) -> list[str]:
        if self.radii is None:
            shares = [f"p>={level}" for level in figures.PROBABILITIES]
        else:
            shares = [f"r={radius:g}" for radius in self.radii]
        return [*self.unranked, "ACR", *shares]


def _table(
    entries: list[Entry], columns: _Columns, *, group: bool, baseline: str | None, envelope: bool
) -> Table:
    blocks = [_rows(block, columns, baseline) for block in by_sigma(entries)]
    if envelope and group:
        methods = sorted(by_method(entries).items(), key=lambda pair: pair[0] != baseline)
        blocks.append([_envelope_row(own, columns, method) for method, own in methods])
    elif envelope:
        blocks[0].append(_envelope_row(entries, columns, method=""))
    if group:
        blocks = [with_best_marked(block, len(columns.unranked)) for block in blocks]
    return Table(columns.titles, blocks, group, baseline or "", entries[0].results[0].unit_mark)


def _warn_of_shortfalls(entries: list[Entry], radii: np.ndarray) -> None:
    """Warns of radii that a run could not reach, except those that only larger sigmas reach."""
    blocks = by_sigma(entries)
    for block in blocks:
        expected = radii
        if block is not blocks[-1]:
            reach = max(result.largest_radius for result in all_results(block))
            expected = radii[radii <= reach]
        if not len(expected):
            continue
        for entry in block:
            # Runs that are seeds have the same settings, but estimates may reach different radii.
            for result in entry.results:
                if reason := result.shortfall(expected):
                    warn(f"{result.name}: {reason}")
                    break


def _rows(block: list[Entry], columns: _Columns, baseline: str | None) -> list[Row]:
    """The rows at one sigma."""
    base = next((entry for entry in block if entry.method == baseline), None)
    if base is None:
        if baseline is not None:
            warn(
                f"{baseline} has no run at sigma {block[0].sigma:g}, so those rows lack "
                "differences."
            )
        return [_row(entry, columns, None) for entry in block]

    if base.sigma is not None:  # In a grouped table, the baseline comes first.
        block = sorted(block, key=lambda entry: entry is not base)
    return [_row(entry, columns, None if entry is base else base) for entry in block]


def _row(entry: Entry, columns: _Columns, base: Entry | None) -> Row:
    ranked = _ranked_cells(entry.results, columns)
    if entry.is_estimate:
        errors = standard_errors(figures.side(entry, _name(entry), columns.radii))
        ranked = list(map(with_own_error, ranked, errors))
    if base is not None:
        own_side = figures.side(entry, _name(entry), columns.radii, beside=base)
        base_side = figures.side(base, _name(base), columns.radii, beside=entry)
        differences, errors = paired_difference(own_side, base_side)
        ranked = list(map(with_difference, ranked, differences, errors))
    task = entry.results[0].task
    suffix = f" ({task})" if task else ""
    suffix += _precision_mark([entry]) + entry.results[0].unit_mark
    if entry.is_estimate:
        suffix += ESTIMATE_MARK
    return Row(
        name=_name(entry) + suffix,
        cells=_unranked_cells(entry.results, columns) + ranked,
        method=entry.method + suffix,
        sigma="" if entry.sigma is None else f"{entry.sigma:g}",
    )


def _precision_mark(entries: list[Entry]) -> str:
    """Such as ` (int8)`. Float32 is what a reader expects, and needs none."""
    precisions = {result.precision for result in all_results(entries) if result.precision}
    return "" if precisions <= {"float32"} else f" ({', '.join(sorted(precisions))})"


def _envelope_row(entries: list[Entry], columns: _Columns, method: str) -> Row:
    assert columns.radii is not None
    blanks = [Cell("")] * (len(columns.unranked) + 1)  # An envelope has no ACR either.
    shares = figures.best_accuracy(entries, columns.radii)
    cells = [figure_cell(100 * share, _PERCENT_DIGITS) for share in shares]
    mark = _precision_mark(entries) + entries[0].results[0].unit_mark
    if not any(entry.is_estimate for entry in entries):
        return Row(ENVELOPE + mark, blanks + cells, method + mark)
    errors = figures.errors_of_best(entries, columns.radii)
    cells = list(map(with_own_error, cells, 100 * errors))
    mark += ESTIMATE_MARK
    return Row(ENVELOPE + mark, blanks + cells, method + mark)


def _name(entry: Entry) -> str:
    if len(entry.results) == 1:
        return entry.results[0].name
    return f"{entry.method}-{entry.sigma:g}"


def _unranked_cells(seeds: list[Result], columns: _Columns) -> list[Cell]:
    fewest = min(map(len, seeds))
    most = max(map(len, seeds))
    abstentions = np.array([100 * figures.abstention_share(seed) for seed in seeds])
    ceiling = min(seed.ceiling for seed in seeds)
    cells = {
        "runs": Cell(str(len(seeds))),
        "inputs": Cell(f"{most}" if fewest == most else f"{fewest} to {most}"),
        "abstain": mean_cell(abstentions, _PERCENT_DIGITS),
        "ceiling": Cell(format_radius(ceiling) if math.isfinite(ceiling) else ""),
    }
    return [cells[title] for title in columns.unranked]


def _ranked_cells(seeds: list[Result], columns: _Columns) -> list[Cell]:
    """The ACR and the shares: of seeds with their spread, or of one run with its intervals."""
    contributions = [figures.table_contributions(seed, columns.radii) for seed in seeds]
    by_seed = np.array([figures.mean_over_inputs(own) for own in contributions])
    averages, *shares = by_seed.T
    digits = radius_digits(averages.mean())
    average_cell = mean_cell(averages, digits)
    if seeds[0].unit_mark and average_cell.value:
        average_cell = with_mean_rounded_down(average_cell, averages)
    share_cells = [mean_cell(share, _PERCENT_DIGITS) for share in shares]
    # An estimate shows its standard errors instead.
    if len(seeds) > 1 or not columns.has_intervals or seeds[0].is_estimate:
        return [average_cell, *share_cells]

    (result,) = seeds
    average_cell = with_interval(average_cell, *_average_interval(result))
    if columns.radii is not None:
        lows, highs = result.accuracy_interval(columns.radii)
        share_cells = list(map(with_interval, share_cells, 100 * lows, 100 * highs))
    return [average_cell, *share_cells]


def _average_interval(result: Result) -> tuple[float, float]:
    """A 95% interval for the ACR, or NaN where the normal approximation would mislead."""
    earned = result.earned_radius()
    if len(earned) < _NORMAL_INPUTS or np.ptp(earned) == 0:
        return math.nan, math.nan
    mean = earned.mean()
    margin = NORMAL_95 * earned.std(ddof=1) / math.sqrt(len(earned))
    return max(mean - margin, 0), min(mean + margin, result.ceiling)
