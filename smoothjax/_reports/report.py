"""The figures of several runs, side by side."""

import math
from typing import Literal, overload

import numpy as np

from smoothjax._reports import grouping
from smoothjax._reports.grouping import Entry, Runs, all_runs, by_method, by_sigma, comparable
from smoothjax._reports.measures import PROBABILITIES, best_accuracy, scores
from smoothjax._reports.pairing import SeedScores, paired_difference, scored
from smoothjax._reports.tables import Cell, Report, Row, Table, TableFormat, render
from smoothjax._runs.run import Run
from smoothjax._validation import Numbers, warn

ENVELOPE = "upper envelope"
_NORMAL_INPUTS = 30  # With fewer, the normal approximation for the ACR's interval is too poor.


def report(
    runs: Runs,
    *,
    radii: Numbers | None = None,
    show: Literal["accuracy", "top_probability"] = "accuracy",
    group: bool = False,
    baseline: str | None = None,
    envelope: bool = False,
    intervals: bool = True,
    format: TableFormat = "text",
) -> Report:
    """A table with a row for each run: its inputs, abstentions, and average certified radius (ACR).

    Further columns give the certified accuracy at each radius. Shares are in percent. A figure
    that a run did not measure, as after `StopAtRadii`, is blank. It warns if the runs are of
    different data sets or cover different inputs, or have too few samples for a radius.

    The result is a string. A notebook shows it as a table, and its `to_frame()` gives a DataFrame.

    Args:
        runs: A run, several, or a dictionary that names them. With `group`, the dictionary may
            hold a list of runs for each method.
        radii: The radii of the columns. By default, those of `StopAtRadii` if a run used it, or
            else round steps up to the largest radius.
        show: `"accuracy"` for certified accuracy by radius. `"top_probability"` for the share of
            inputs that are correct with at least a given share of the votes. If any run has no
            votes, as in a published log, all Gaussian runs instead use the lower bound that their
            radii imply for that share.
        group: Arranges the rows by sigma and method. In Markdown and LaTeX, the best figures at
            each sigma are bold. A run named `macer-0.25` is of the method `macer`. Its sigma is
            that of its noise, or else the one in its name, which is checked against its radii.
            Runs of one method at one sigma, such as `macer-0.25-seed1` and `macer-0.25-seed2`, are
            its seeds, and share a row with their mean and standard deviation.
        baseline: The name of a run, or with `group` of a method. The other runs get their
            difference from it at the same sigma, paired by index, and its standard error. That
            covers the choice of inputs, and with seeds the randomness of training too.
        envelope: Adds a row with the best certified accuracy of any run at each radius, as
            `upper_envelope` gives it. With `group`, each method gets such a row.
        intervals: Adds 95% confidence intervals for single runs, which treat the inputs as a
            random sample.
        format: `"text"`, `"markdown"`, `"csv"`, `"latex"`, or `"booktabs"` for LaTeX with the
            rules of that package.
    """
    if show not in ("accuracy", "top_probability"):
        raise ValueError(f'`show` must be "accuracy" or "top_probability", not {show!r}.')
    envelope = envelope and show == "accuracy"
    entries = comparable(runs, group=group, envelope=envelope, baseline=baseline)
    if show == "top_probability":
        entries, steps = grouping.on_equal_terms(entries), None
        titles = [f"p>={p}" for p in PROBABILITIES]
    else:
        steps = _round_radii(entries) if radii is None else np.ravel(radii).astype(float)
        titles = [f"r={radius:g}" for radius in steps]
        _warn_of_settings(entries, steps)
    counts = ["runs"] * grouping.has_seeds(entries) + ["inputs", "abstain"]  # Never ranked.
    blocks = [_rows(block, steps, baseline, intervals, counts) for block in by_sigma(entries)]
    if envelope and steps is not None:
        blank = [Cell("")] * (len(counts) + 1)
        rows = [
            Row(ENVELOPE, blank + [_cell(1, 100 * s) for s in best_accuracy(own, steps)], method)
            for method, own in (by_method(entries) if group else {"": entries}).items()
        ]
        rows.sort(key=lambda row: row.method != baseline)
        blocks = [*blocks, rows] if group else [blocks[0] + rows]
    if group:
        blocks = [_mark_best(block, len(counts)) for block in blocks]
    return render(Table([*counts, "ACR", *titles], blocks, group, baseline or ""), format)


@overload
def upper_envelope(runs: Runs, radii: Numbers, *, group: Literal[False] = False) -> np.ndarray: ...
@overload
def upper_envelope(
    runs: Runs, radii: Numbers, *, group: Literal[True]
) -> dict[str, np.ndarray]: ...
def upper_envelope(
    runs: Runs, radii: Numbers, *, group: bool = False
) -> np.ndarray | dict[str, np.ndarray]:
    """The best certified accuracy of any one run at each radius.

    Papers report this curve, the upper envelope, for a method that was run at several sigmas. No
    single classifier attains it if the runs' curves cross. The best run is chosen for each radius,
    and never for each input, which would be unsound. With `group`, seeds count as their mean. It
    raises a `ValueError` at a radius that some run did not measure.

    Args:
        runs: As for `report`.
        radii: The radii at which to evaluate the curve.
        group: Returns a dictionary with the envelope of each method, as `report` groups them.
    """
    entries = comparable(runs, group=group, envelope=True)
    for run in all_runs(entries):
        run._require("the certified accuracy at other radii", radii)
    if not group:
        return best_accuracy(entries, radii)
    return {method: best_accuracy(own, radii) for method, own in by_method(entries).items()}


def _warn_of_settings(entries: list[Entry], radii: np.ndarray) -> None:
    """Warns of radii that a run could not reach, except those that only larger sigmas reach."""
    blocks = by_sigma(entries)
    for block in blocks:
        reach = max(run.radius.max(initial=0) for run in all_runs(block))
        for entry in block:
            entry.runs[0]._warn_of(radii if block is blocks[-1] else radii[radii <= reach])


def _rows(
    block: list[Entry],
    radii: np.ndarray | None,
    baseline: str | None,
    intervals: bool,
    counts: list[str],
) -> list[Row]:
    """The rows at one sigma. Without radii, they give the shares by top-class probability."""

    def paired(entry: Entry) -> SeedScores:
        return scored(_name(entry), entry.runs, [scores(run, radii) for run in entry.runs])

    base = next((entry for entry in block if entry.method == baseline), None)
    if base is not None and base.sigma is not None:
        block = sorted(block, key=lambda entry: entry is not base)
    if base is None and baseline is not None:
        warn(f"{baseline} has no run at sigma {block[0].sigma:g}, so those rows lack differences.")
    rows, theirs = [], None if base is None else paired(base)
    for entry in block:
        abstain, *cells = _figures(entry.runs, radii, intervals)
        if theirs is not None and entry is not base:
            cells = _with_differences(cells, *paired_difference(paired(entry), theirs))
        sizes = sorted(map(len, entry.runs))
        inputs = Cell(f"{sizes[0]}" if sizes[0] == sizes[-1] else f"{sizes[0]} to {sizes[-1]}")
        first = [Cell(str(len(sizes))), inputs, abstain][-len(counts) :]
        sigma = "" if entry.sigma is None else f"{entry.sigma:g}"
        task = f" ({entry.runs[0].task})" if entry.runs[0].task else ""
        rows.append(Row(_name(entry) + task, first + cells, entry.method + task, sigma))
    return rows


def _name(entry: Entry) -> str:
    return entry.runs[0].name if len(entry.runs) == 1 else f"{entry.method}-{entry.sigma:g}"


def _figures(runs: list[Run], radii: np.ndarray | None, intervals: bool) -> list[Cell]:
    """The abstentions, the ACR and the shares: means with their spread, or one run's own."""
    abstain = [100 * run.abstention_rate() if run._decided(0) else np.nan for run in runs]
    each = np.c_[abstain, [scores(run, radii).sum(0) / run._size for run in runs]]
    means, (low, high, spread) = each.mean(0), np.full((3, each.shape[1]), np.nan)
    if len(runs) > 1:
        spread = each.std(0, ddof=1)
    elif intervals:
        run = runs[0]
        if len(run) >= _NORMAL_INPUTS and len(np.unique(run._earned)) > 1:
            margin = 1.96 * run._earned.std(ddof=1) / math.sqrt(len(run))
            most = run._settings.ceiling if run._settings else np.inf
            low[1], high[1] = np.clip([means[1] - margin, means[1] + margin], 0, most)
        if radii is not None:
            low[2:], high[2:] = 100 * np.array(run._interval(radii, 0.95))
    digits = [1] * len(means)
    digits[1] = 2 - math.floor(math.log10(means[1])) if 0 < means[1] < 0.1 else 3
    return list(map(_cell, digits, means, low, high, spread))


def _cell(digits: int, value: float, *others: float) -> Cell:
    """A value, perhaps with the ends of its interval and its spread. NaN is blank."""
    if math.isnan(value):
        return Cell("")
    texts = ["" if math.isnan(number) else f"{number:.{digits}f}" for number in others]
    low, high, spread = texts or ("", "", "")
    return Cell(f"{value:.{digits}f}", low, high, spread=spread)


def _with_differences(cells: list[Cell], means: np.ndarray, errors: np.ndarray) -> list[Cell]:
    """Adds differences with the digits of each figure. A nonzero error is never rounded to 0."""
    marked = []
    for cell, mean, error in zip(cells, means, errors, strict=True):
        digits = len(cell.value.partition(".")[2])
        error = max(error, 10.0**-digits) if error > 1e-12 * abs(mean) else 0
        full = cell._replace(difference=f"{mean:+z.{digits}f}", error=f"{error:.{digits}f}")
        marked.append(cell if math.isnan(mean) else full)
    return marked


def _mark_best(rows: list[Row], unranked: int) -> list[Row]:
    """Marks the largest of each column as printed, with its ties.

    Zero is never the best, and neither is any figure in a column that some run did not measure.
    """
    if len(rows) < 2:
        return rows
    printed = np.array([[float(c.value or "nan") for c in row.cells[unranked:]] for row in rows])
    best = np.pad((printed == printed.max(0)) & (printed > 0), [(0, 0), (unranked, 0)])
    return [
        row._replace(cells=[c._replace(best=b) for c, b in zip(row.cells, marks, strict=True)])
        for row, marks in zip(rows, best.tolist(), strict=True)
    ]


def _round_radii(entries: list[Entry]) -> np.ndarray:
    """The radii at which any run stopped, or else up to eight round ones."""
    runs = all_runs(entries)
    if targets := [radius for run in runs for radius in run._stopped_at or ()]:
        return np.unique([0, *targets])
    largest = max(run._earned.max(initial=0) for run in runs)
    if not largest:
        return np.zeros(1)
    unit = 10.0 ** math.floor(math.log10(largest / 8))
    step = next(unit * m for m in (1, 2, 2.5, 5, 10, 20) if largest < 8 * unit * m)
    step = step if runs[0].norm else math.ceil(step)  # Features and patches are counted whole.
    return np.array([float(f"{step * k:.6g}") for k in range(int(largest / step) + 1)])
