"""The figures of several runs, side by side."""

import math
from typing import Literal, overload

import numpy as np

from smoothjax._reports.grouping import Entry, Runs, by_method, by_sigma, comparable, on_equal_terms
from smoothjax._reports.pairing import paired_difference
from smoothjax._reports.tables import Cell, Row, Table, TableFormat, render
from smoothjax._runs.run import Run
from smoothjax._validation import Numbers, warn

ENVELOPE = "upper envelope"
_PROBABILITIES = (0.6, 0.9, 0.99, 0.999, 0.9999)
_UNRANKED = ["inputs", "abstain"]  # These columns come first, and have no best or difference.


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
) -> str:
    """A table with a row for each run: its inputs, abstentions, and average certified radius (ACR).

    Further columns give the certified accuracy at each radius. Shares are in percent. It warns if
    the runs are of different data sets or cover different inputs, and if a run's settings, such as
    too few samples, limit one of its figures.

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
        baseline: The name of a run, or with `group` of a method. The other runs get their
            difference from it at the same sigma, paired by index, and its standard error.
        envelope: Adds a row with the best certified accuracy of any run at each radius, as
            `upper_envelope` gives it. With `group`, each method gets such a row.
        intervals: Adds 95% confidence intervals, which treat the inputs as a random sample.
        format: `"text"`, `"markdown"`, `"csv"`, `"latex"`, or `"booktabs"` for LaTeX with the
            rules of that package.
    """
    if show not in ("accuracy", "top_probability"):
        raise ValueError(f'`show` must be "accuracy" or "top_probability", not {show!r}.')
    envelope = envelope and show == "accuracy"
    entries = comparable(runs, group=group, envelope=envelope, baseline=baseline)
    if show == "top_probability":
        entries, steps = on_equal_terms(entries), None
        titles = [f"p>={p}" for p in _PROBABILITIES]
    else:
        steps = _round_radii(entries) if radii is None else np.ravel(radii).astype(float)
        titles = [f"r={radius:g}" for radius in steps]
        _warn_of_settings(entries, steps)
    blocks = [_rows(block, steps, baseline, intervals) for block in by_sigma(entries)]
    if envelope and steps is not None:
        rows = _envelope_rows(entries, steps, group)
        if group and baseline is not None:
            rows.sort(key=lambda row: row.method != baseline)
        blocks = [*blocks, rows] if group else [blocks[0] + rows]
    if group:
        blocks = [_mark_best(block) for block in blocks]
    return render(Table([*_UNRANKED, "ACR", *titles], blocks, group, baseline or ""), format)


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
    and never for each input, which would be unsound.

    Args:
        runs: As for `report`.
        radii: The radii at which to evaluate the curve.
        group: Returns a dictionary with the envelope of each method, as `report` groups them.
    """
    entries = comparable(runs, group=group, envelope=True)
    if not group:
        return best_accuracy([entry.run for entry in entries], radii)
    return {method: best_accuracy(own, radii) for method, own in by_method(entries).items()}


def best_accuracy(runs: list[Run], radii: Numbers) -> np.ndarray:
    """The envelope of runs that have been checked."""
    return np.max([run._hits(radii) / run._size for run in runs], axis=0)


def _warn_of_settings(entries: list[Entry], radii: np.ndarray) -> None:
    """Warns of radii that a run could not reach, except those that only larger sigmas reach."""
    *smaller, largest = by_sigma(entries)
    for block in smaller:
        reach = max(entry.run.radius.max(initial=0) for entry in block)
        for entry in block:
            entry.run._warn_of(radii[radii <= reach])
    for entry in largest:
        entry.run._warn_of(radii)


def _rows(
    block: list[Entry], radii: np.ndarray | None, baseline: str | None, intervals: bool
) -> list[Row]:
    """The rows at one sigma. Without radii, they give the shares by top-class probability."""
    base = next((entry for entry in block if entry.method == baseline), None)
    if base is not None and base.sigma is not None:
        block = sorted(block, key=lambda entry: entry is not base)
    if base is None and baseline is not None:
        warn(f"{baseline} has no run at sigma {block[0].sigma:g}, so those rows lack differences.")
    rows = []
    for entry in block:
        run = entry.run
        shares = _probabilities(run) if radii is None else _accuracies(run, radii, intervals)
        cells = [_average_radius(run, intervals), *shares]
        if base is not None and entry is not base:
            scores = _scores(run, radii), _scores(base.run, radii)
            cells = _with_differences(cells, *paired_difference(run, base.run, *scores))
        counts = [Cell(str(len(run))), Cell(f"{100 * run.abstention_rate():.1f}")]
        sigma = "" if entry.sigma is None else f"{entry.sigma:g}"
        task = f" ({run.task})" if run.task else ""
        rows.append(Row(run.name + task, counts + cells, entry.method + task, sigma))
    return rows


def _envelope_rows(entries: list[Entry], radii: np.ndarray, group: bool) -> list[Row]:
    methods = by_method(entries) if group else {"": [entry.run for entry in entries]}
    blank = [Cell("")] * (len(_UNRANKED) + 1)
    return [
        Row(ENVELOPE, blank + [Cell(f"{100 * s:.1f}") for s in best_accuracy(runs, radii)], method)
        for method, runs in methods.items()
    ]


def _average_radius(run: Run, intervals: bool) -> Cell:
    """The interval is the normal approximation, so equal radii give none."""
    average, ends = run.average_radius(), []
    if intervals and len(np.unique(run._earned)) > 1:
        margin = 1.96 * run._earned.std(ddof=1) / math.sqrt(len(run))
        ends = [
            max(average - margin, 0),
            min(average + margin, run._settings.ceiling if run._settings else np.inf),
        ]
    digits = 3 if not 0 < average < 0.1 else 2 - math.floor(math.log10(average))
    return _cell(digits, average, *ends)


def _accuracies(run: Run, radii: np.ndarray, intervals: bool) -> list[Cell]:
    shares = [run._hits(radii) / run._size, *(run.accuracy_interval(radii) if intervals else ())]
    return [_cell(1, *figure) for figure in 100 * np.transpose(shares)]


def _probabilities(run: Run) -> list[Cell]:
    return [_cell(1, 100 * hits / run._size) for hits in _hits(run, None).sum(axis=0)]


def _cell(digits: int, *figure: float) -> Cell:
    """A value, or a value and the ends of its interval."""
    value, low, high, *_ = [f"{number:.{digits}f}" for number in figure] + ["", ""]
    return Cell(value, low, high)


def _hits(run: Run, radii: np.ndarray | None) -> np.ndarray:
    """Whether each input counts in each column of shares."""
    if radii is None:
        return run.correct[:, None] & (run.top_probability()[:, None] >= _PROBABILITIES)
    return run.correct[:, None] & (run.radius[:, None] >= radii)


def _scores(run: Run, radii: np.ndarray | None) -> np.ndarray:
    return np.column_stack([run._earned, 100 * _hits(run, radii)])


def _with_differences(cells: list[Cell], means: np.ndarray, errors: np.ndarray) -> list[Cell]:
    """Adds differences with the digits of each figure. A nonzero error is never rounded to 0."""
    marked = []
    for cell, mean, error in zip(cells, means, errors, strict=True):
        digits = len(cell.value.partition(".")[2])
        error = max(error, 10.0**-digits) if error > 1e-12 * abs(mean) else 0
        marked.append(cell._replace(difference=f"{mean:+z.{digits}f}", error=f"{error:.{digits}f}"))
    return marked


def _mark_best(rows: list[Row]) -> list[Row]:
    """Marks the largest of each column as printed, with its ties. Zero is never the best."""
    if len(rows) < 2:
        return rows
    printed = np.array([[float(cell.value or 0) for cell in row.cells] for row in rows])
    best = (printed == np.fmax.reduce(printed, axis=0)) & (printed > 0)
    best[:, : len(_UNRANKED)] = False
    return [
        row._replace(cells=[c._replace(best=b) for c, b in zip(row.cells, marks, strict=True)])
        for row, marks in zip(rows, best.tolist(), strict=True)
    ]


def _round_radii(entries: list[Entry]) -> np.ndarray:
    """The radii at which a run stopped, or else up to eight round ones."""
    runs = [entry.run for entry in entries]
    for run in runs:
        if targets := run._stopped_at:
            return np.unique([0, *targets])
    largest = max(run._earned.max(initial=0) for run in runs)
    if not largest:
        return np.zeros(1)
    unit = 10.0 ** math.floor(math.log10(largest / 8))
    step = next(unit * m for m in (1, 2, 2.5, 5, 10, 20) if largest < 8 * unit * m)
    step = step if runs[0].norm else math.ceil(step)  # Features and patches are counted whole.
    return np.array([float(f"{step * k:.6g}") for k in range(int(largest / step) + 1)])
