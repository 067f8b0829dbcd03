"""The figures of several runs, side by side."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from smoothjax._evaluation.run import Run
from smoothjax._evaluation.tables import Cell, Row, render
from smoothjax._noise.gaussian import Gaussian
from smoothjax._validation import Numbers

Runs = Run | Iterable[Run] | Mapping[str, Run]

ENVELOPE = "upper envelope"
_PROBABILITIES = (0.6, 0.9, 0.99, 0.999, 0.9999)


def report(
    runs: Runs,
    *,
    radii: Numbers | None = None,
    show: Literal["accuracy", "top_probability"] = "accuracy",
    envelope: bool = False,
    intervals: bool = True,
    format: Literal["text", "markdown", "csv", "latex"] = "text",
) -> str:
    """A table with a row for each run: its inputs, abstentions, and average certified radius (ACR).

    Shares are in percent. It warns where runs cover different inputs, and where a run's settings
    hold a figure down.

    Args:
        runs: A run, several, or a dictionary that names them.
        radii: The radii of the columns. By default, round steps up to the largest radius.
        show: `"accuracy"` for certified accuracy by radius. `"top_probability"` for the share of
            inputs that are correct with at least a given share of the votes. Beside a published
            log, which has no votes, every run gives the lower bound behind its radii instead.
        envelope: Adds the `upper_envelope` of the runs to the table of accuracy.
        intervals: Adds 95% confidence intervals, for the choice of inputs.
        format: `"text"`, `"markdown"`, `"csv"` or `"latex"`.
    """
    if show not in ("accuracy", "top_probability"):
        raise ValueError(f'`show` must be "accuracy" or "top_probability", not {show!r}.')
    listed = comparable(runs)
    header = ["run", "inputs", "abstain", "ACR"]
    if show == "top_probability":
        header += [f"p>={p}" for p in _PROBABILITIES]
        rows = [Row(r.name, _summary(r) + _probabilities(r)) for r in on_equal_terms(listed)]
        return render(header, rows, format, intervals)
    steps = _round_radii(listed) if radii is None else np.ravel(radii).astype(float)
    rows = [Row(run.name, _summary(run) + _accuracies(run, steps)) for run in listed]
    if envelope:
        best = [Cell(f"{100 * share:.1f}") for share in upper_envelope(listed, steps)]
        rows.append(Row(ENVELOPE, [Cell("")] * 3 + best))
    return render(header + [f"r={radius:g}" for radius in steps], rows, format, intervals)


def upper_envelope(runs: Runs, radii: Numbers) -> np.ndarray:
    """The best certified accuracy of any one run at each radius, as papers give it over sigmas.

    No single classifier attains the whole curve. It never picks the best run for each input,
    which would be unsound.
    """
    return np.max([run._hits(radii) / run._size for run in _listed(runs)], axis=0)


def comparable(runs: Runs) -> list[Run]:
    """Lists the runs, and warns if their inputs differ."""
    first, *others = listed = _listed(runs)
    for run in others:
        if len(np.setxor1d(first.index, run.index)):
            warnings.warn(
                f"{first.name} and {run.name} cover different inputs, and a subset can be easier "
                "than the whole. Compare on the same ones, with `Run.select` or `--common`.",
                stacklevel=3,
            )
            break
    return listed


def on_equal_terms(runs: list[Run]) -> list[Run]:
    """Drops the votes of all if one has none: a share of votes would outshine a lower bound."""
    if all(run.count is not None for run in runs):
        return runs
    return [
        dataclasses.replace(run, count=None) if isinstance(run.noise, Gaussian) else run
        for run in runs
    ]


def _listed(runs: Runs) -> list[Run]:
    if isinstance(runs, Mapping):
        runs = [dataclasses.replace(run, name=str(name)) for name, run in runs.items()]
    listed = [runs] if isinstance(runs, Run) else list(runs)
    if not listed or not all(isinstance(run, Run) for run in listed):
        raise TypeError("`runs` must be one or more results of `certify_dataset` or `read_run`.")
    if len({run.norm for run in listed}) > 1:
        raise ValueError("`runs` have radii in different norms, which cannot share an axis.")
    return listed


def _summary(run: Run) -> list[Cell]:
    average = run.average_radius()
    margin = 1.96 * run._earned.std(ddof=1) / math.sqrt(len(run)) if len(run) > 1 else math.nan
    ends = (max(average - margin, 0), average + margin)
    digits = 3 if not 0 < average < 0.1 else 2 - math.floor(math.log10(average))
    radius = Cell(*(f"{value:.{digits}f}" for value in (average, *ends)))
    return [Cell(str(len(run))), Cell(f"{100 * run.abstention_rate():.1f}"), radius]


def _accuracies(run: Run, radii: np.ndarray) -> list[Cell]:
    figures = zip(run.certified_accuracy(radii), *run.accuracy_interval(radii), strict=True)
    return [Cell(*(f"{100 * share:.1f}" for share in figure)) for figure in figures]


def _probabilities(run: Run) -> list[Cell]:
    shares = run.top_probability()[run.correct]
    return [Cell(f"{100 * np.sum(shares >= p) / run._size:.1f}") for p in _PROBABILITIES]


def _round_radii(runs: list[Run]) -> np.ndarray:
    """The radii at which a run stopped, or else up to eight round ones."""
    for run in runs:
        if targets := (run.settings.get("stop") or {}).get("radii"):
            return np.unique([0, *targets])
    largest = max(run._earned.max(initial=0) for run in runs) or 1
    unit = 10.0 ** math.floor(math.log10(largest / 8))
    step = next(unit * m for m in (1, 2, 2.5, 5, 10, 20) if largest < 8 * unit * m)
    return np.array([float(f"{step * k:.6g}") for k in range(int(largest / step) + 1)])
