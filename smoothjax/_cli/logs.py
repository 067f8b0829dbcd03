"""`smoothjax report` and `smoothjax merge`, which read logs."""

import functools
import io
import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np

from smoothjax._cli import options
from smoothjax._files.atomic import write_atomically
from smoothjax._reports.grouping import Runs
from smoothjax._reports.report import report
from smoothjax._reports.sigmas import with_sigma
from smoothjax._reports.tables import FORMATS
from smoothjax._runs.merging import merge_runs
from smoothjax._runs.reading import read_run
from smoothjax._runs.run import Run
from smoothjax._validation import import_extra
from smoothjax.plot._curves import draw_accuracy, draw_probability


@click.command()
@click.argument("logs", nargs=-1, required=True, type=options.LOG)
@click.option(
    "--name", "names", multiple=True,
    help="Give once for each log, to name its run, or with --group its method.",
)  # fmt: skip
@click.option("--group", is_flag=True, help="Arrange by method, sigma and seed: macer-0.25-seed1.")
@click.option("--baseline", metavar="NAME", help="Add paired differences from this run or method.")
@click.option("--radii", type=options.numbers, metavar="RADII", help="Such as 0,0.5,1.")
@click.option("--format", type=click.Choice(FORMATS), default="text")
@click.option("--show", type=click.Choice(["accuracy", "top_probability"]), default="accuracy")
@click.option(
    "--sigma", "sigmas", type=options.numbers, metavar="SIGMAS",
    help="The noise of published logs: one for all, or one for each log, such as 0.25,0.5.",
)  # fmt: skip
@click.option("--alpha", type=float, help="Read our logs again at this alpha.")
@click.option("--bound", type=options.BOUND, help="Read our logs again with this bound.")
@click.option("--common", is_flag=True, help="Use only the inputs that all logs have.")
@click.option("--every", type=options.COUNT, default=1, help="Use only indices divisible by k.")
@click.option("--envelope", is_flag=True, help="Add the best accuracy at each radius.")
@click.option("--intervals/--no-intervals", default=True, help="95% confidence intervals.")
@click.option("--plot", type=options.FILE, help="Also draw the curves, to a .png, .pdf or .svg.")
def report_command(
    logs: tuple[str, ...],
    names: tuple[str, ...],
    sigmas: list[float] | None,
    alpha: float | None,
    bound: Any,
    common: bool,
    every: int,
    plot: Path | None,
    **passed_on: Any,
) -> None:
    """Print the table for one or more logs, ours or published."""
    if names and len(names) != len(logs):
        raise click.UsageError(f"Give --name once for each of the {len(logs)} logs, or not at all.")
    if plot is not None and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise click.UsageError(f"--plot must end in .png, .pdf or .svg, unlike {plot}.")
    if sigmas and len(sigmas) not in (1, len(logs)):
        raise click.UsageError(f"Give --sigma one number, or one for each of the {len(logs)} logs.")
    methods = names if passed_on["group"] else ()
    if methods or not names:
        names = logs if len({Path(log).name for log in logs}) < len(logs) else ()
    listed = [
        read_run(
            log,
            name=names[place] if names else None,
            sigma=sigmas[place % len(sigmas)] if sigmas else None,
        )
        for place, log in enumerate(logs)
    ]
    if alpha is not None or bound is not None:
        listed = [run.reanalyze(alpha=alpha, bound=bound) for run in listed]
    if passed_on["group"]:  # All of a log's radii bear on its sigma, not only those that are kept.
        listed = [
            with_sigma(run, method)
            for run, method in zip(listed, methods or [run.name for run in listed], strict=True)
        ]
    listed = _select(listed, common, every)
    runs = _by_method(listed, methods) if methods else listed
    click.echo(report(runs, **passed_on), nl=False)
    options.explain_table()
    if listed[0].task or not listed[0].norm:
        click.echo(f"r is the {listed[0]._unit}.", err=True)
    if any(run._stopped_at is not None for run in listed):
        click.echo("A blank was not measured, because its run stopped early.", err=True)
    if passed_on["baseline"] is not None:
        click.echo("Differences are paired by index. s.e. is their standard error.", err=True)
    if plot is not None:
        _draw(runs, plot, passed_on["show"], passed_on["envelope"], passed_on["group"])


@click.command()
@click.argument("logs", nargs=-1, required=True, type=options.LOG)
@click.option("--out", type=options.FILE, required=True, help="The merged log.")
def merge_command(logs: tuple[str, ...], out: Path) -> None:
    """Join the logs of `certify --shard` into that of the unsplit run."""
    shards = [log for log in logs if not (log.endswith(".json") and log[:-5] in logs)]
    click.echo(report(merge_runs(shards, path=out)), nl=False)


def _select(runs: list[Run], common: bool, every: int) -> list[Run]:
    shared = functools.reduce(np.intersect1d, (run.index for run in runs)) if common else None
    selected = []
    for run in runs:
        indices = run.index if shared is None else shared
        selected.append(run.select(indices[indices % every == 0]))
        if not len(selected[-1]):
            raise ValueError(f"--common and --every leave none of the inputs of {run.name}.")
    return selected


def _by_method(runs: list[Run], methods: tuple[str, ...]) -> Runs:
    grouped: dict[str, list[Run]] = {}
    for method, run in zip(methods, runs, strict=True):
        grouped.setdefault(method, []).append(run)
    return grouped


def _draw(runs: Runs, path: Path, show: str, envelope: bool, group: bool) -> None:
    """Draws without pyplot, which would look for a screen."""
    new = import_extra("matplotlib.figure", "examples").Figure
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The table gave them.
        if show == "accuracy":
            axes = draw_accuracy(runs, new, envelope=envelope, group=group, ceiling=None)
        else:
            axes = draw_probability(runs, new, group=group)
    picture = io.BytesIO()
    np.ravel(axes)[0].figure.savefig(picture, format=path.suffix[1:].lower(), dpi=150)
    write_atomically(path, picture.getvalue())
