"""`smoothjax report` and `smoothjax merge`, which read logs.

The table goes to standard output and its explanations to standard error, so that `> table.tex`
keeps only the table.
"""

import functools
import io
import warnings
from pathlib import Path
from typing import Any, Literal

import click
import numpy as np

from smoothjax._cli import options, units
from smoothjax._cli.telling import explain_table, say
from smoothjax._files.atomic import write_atomically
from smoothjax._logs import Logged, merge_runs, read_run
from smoothjax._reports.ceilings import Ceiling
from smoothjax._reports.grouping import Runs
from smoothjax._reports.report import report
from smoothjax._reports.sigmas import with_sigma
from smoothjax._reports.tables import FORMATS, Report, TableFormat
from smoothjax._runs.run import Run
from smoothjax._runs.units import Unit
from smoothjax._validation import import_extra
from smoothjax.plot._curves import draw_accuracy, draw_probability


def _parse_ceiling(text: str) -> Ceiling:
    if text == "lowest":
        return "lowest"
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither `lowest` nor a radius.") from None


@click.command()
@click.argument("logs", nargs=-1, required=True, type=options.LOG)
@click.option(
    "--name",
    "names",
    multiple=True,
    help="Give once for each log, to name its run, or with --group its method.",
)
@click.option("--group", is_flag=True, help="Arrange by method, sigma and seed: macer-0.25-seed1.")
@click.option("--baseline", metavar="NAME", help="Add paired differences from this run or method.")
@click.option("--radii", type=options.numbers, metavar="RADII", help="Such as 0,0.5,1.")
@units.unit_options
@click.option(
    "--input",
    "index",
    type=click.IntRange(min=0),
    metavar="INDEX",
    help="In place of the table, say how far each column of this input may move.",
)
@click.option("--format", type=click.Choice(FORMATS), default="text")
@click.option("--show", type=click.Choice(["accuracy", "top_probability"]), default="accuracy")
@click.option(
    "--sigma",
    "sigmas",
    type=options.numbers,
    metavar="SIGMAS",
    help="The noise of published logs: one for all, or one for each log, such as 0.25,0.5.",
)
@click.option("--alpha", type=float, help="Read our logs again at this alpha.")
@click.option("--bound", type=options.BOUND, help="Read our logs again with this bound.")
@click.option("--common", is_flag=True, help="Use only the inputs that all logs have.")
@click.option(
    "--ceiling",
    type=_parse_ceiling,
    metavar="lowest|RADIUS",
    help="Cut all radii to one ceiling, to compare runs with different numbers of samples.",
)
@click.option("--every", type=options.COUNT, default=1, help="Use only indices divisible by k.")
@click.option("--envelope", is_flag=True, help="Add the best accuracy at each radius.")
@click.option("--intervals/--no-intervals", default=True, help="95% confidence intervals.")
@click.option("--plot", type=options.FILE, help="Also draw the curves, to a .png, .pdf or .svg.")
def report_command(
    logs: tuple[str, ...],
    names: tuple[str, ...],
    group: bool,
    baseline: str | None,
    radii: list[float] | None,
    index: int | None,
    format: TableFormat,
    show: Literal["accuracy", "top_probability"],
    sigmas: list[float] | None,
    alpha: float | None,
    bound: Any,
    common: bool,
    ceiling: Ceiling,
    every: int,
    envelope: bool,
    intervals: bool,
    plot: Path | None,
    **unit_options: Any,
) -> None:
    """Print the table for one or more logs: runs, estimates or published ones."""
    unit = units.take_unit(unit_options)
    if names and len(names) != len(logs):
        raise click.UsageError(f"Give --name once for each of the {len(logs)} logs, or not at all.")
    if plot is not None and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise click.UsageError(f"--plot must end in .png, .pdf or .svg, unlike {plot}.")
    if sigmas and len(sigmas) not in (1, len(logs)):
        raise click.UsageError(f"Give --sigma one number, or one for each of the {len(logs)} logs.")

    # With --group, a name is that of a method, and each run keeps the name of its file.
    methods = names if group else ()
    listed = _read_logs(logs, () if group else names, sigmas)
    if alpha is not None or bound is not None:
        listed = [_reanalyzed(run, alpha, bound) for run in listed]
    if index is not None:
        _describe_input(listed, index)
        return
    if group:  # All of a log's radii bear on its sigma, not only those that are selected below.
        labels = methods or [run.name for run in listed]
        listed = [
            with_sigma(run, label) if isinstance(run, Run) else run
            for run, label in zip(listed, labels, strict=True)
        ]
    listed = _select(listed, common, every)
    runs = _by_method(listed, methods) if methods else listed

    table = report(
        runs,
        radii=radii,
        unit=unit,
        show=show,
        group=group,
        baseline=baseline,
        envelope=envelope,
        ceiling=ceiling,
        intervals=intervals,
        format=format,
    )
    click.echo(table, nl=False)
    _explain(table, listed[0], has_baseline=baseline is not None)
    if table._table.unit_mark:
        units.explain_unit(unit)
    else:
        unit = "inputs"  # The plot must agree with the table.
    if plot is not None:
        _draw(runs, plot, show=show, envelope=envelope, group=group, ceiling=ceiling, unit=unit)


@click.command()
@click.argument("logs", nargs=-1, required=True, type=options.LOG)
@click.option("--out", type=options.FILE, required=True, help="The merged log.")
def merge_command(logs: tuple[str, ...], out: Path) -> None:
    """Join the logs of `certify --shard` or `estimate --shard` into that of the unsplit call."""
    # A pattern such as `shard*` also matches the settings beside each log.
    settings = {f"{log}.json" for log in logs}
    shards = [log for log in logs if log not in settings]
    click.echo(report(merge_runs(shards, path=out)), nl=False)


def _read_logs(
    logs: tuple[str, ...], names: tuple[str, ...], sigmas: list[float] | None
) -> list[Logged]:
    file_names = {Path(log).name for log in logs}
    if not names and len(file_names) < len(logs):
        names = logs  # Only their folders tell them apart.
    if sigmas and len(sigmas) == 1:
        sigmas = sigmas * len(logs)
    runs = []
    for place, log in enumerate(logs):
        name = names[place] if names else None
        sigma = sigmas[place] if sigmas else None
        runs.append(read_run(log, name=name, sigma=sigma))
    return runs


def _reanalyzed(run: Logged, alpha: float | None, bound: Any) -> Run:
    if not isinstance(run, Run):
        raise ValueError(f"{run.name} is an estimate, so --alpha and --bound cannot change it.")
    return run.reanalyze(alpha=alpha, bound=bound)


def _describe_input(runs: list[Logged], index: int) -> None:
    run = runs[0]
    if len(runs) > 1 or not isinstance(run, Run):
        raise click.UsageError("--input needs exactly one log, and one that is no estimate.")
    click.echo(run.describe_allowances(index))


def _select(runs: list[Logged], common: bool, every: int) -> list[Logged]:
    shared = functools.reduce(np.intersect1d, (run.index for run in runs)) if common else None
    selected = []
    for run in runs:
        indices = run.index if shared is None else shared
        indices = indices[indices % every == 0]
        if not len(indices):
            raise ValueError(f"--common and --every leave none of the inputs of {run.name}.")
        selected.append(run.select(indices))
    return selected


def _by_method(runs: list[Logged], methods: tuple[str, ...]) -> Runs:
    grouped: dict[str, list[Logged]] = {}
    for method, run in zip(methods, runs, strict=True):
        grouped.setdefault(method, []).append(run)
    return grouped


def _explain(table: Report, first: Logged, *, has_baseline: bool) -> None:
    explain_table()
    if isinstance(first, Run) and (first.task or first.norm == 0):
        say(f"r is the {first._unit}.")
    if table._table.has_blanks:
        say("A blank was not measured: its run stopped early, or had too few samples to reach it.")
    if has_baseline:
        say("Differences are paired by index. s.e. is their standard error.")


def _draw(
    runs: Runs,
    path: Path,
    *,
    show: str,
    envelope: bool,
    group: bool,
    ceiling: Ceiling,
    unit: Unit | None,
) -> None:
    """Draws without pyplot, which would look for a screen."""
    new_figure = import_extra("matplotlib.figure", "examples").Figure
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The table gave them.
        if show == "accuracy":
            axes = draw_accuracy(
                runs, new_figure, envelope=envelope, group=group, ceiling=ceiling, unit=unit
            )
        else:
            axes = draw_probability(runs, new_figure, group=group)
    picture = io.BytesIO()
    figure = np.ravel(axes)[0].figure
    figure.savefig(picture, format=path.suffix.removeprefix(".").lower(), dpi=150)
    write_atomically(path, picture.getvalue())
