"""`smoothjax report`."""

import functools
import io
from pathlib import Path
from typing import Any

import click
import numpy as np

import smoothjax as sj
from smoothjax._cli import options
from smoothjax._storage import write_atomically
from smoothjax._validation import import_extra


@click.command()
@click.argument("logs", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("--name", "names", multiple=True, help="Give once for each log, to name its run.")
@click.option("--radii", type=options.numbers, metavar="RADII", help="Such as 0,0.5,1.")
@click.option("--format", type=click.Choice(["text", "markdown", "csv", "latex"]), default="text")
@click.option("--show", type=click.Choice(["accuracy", "top_probability"]), default="accuracy")
@click.option("--sigma", type=float, help="The noise of published logs, for top_probability.")
@click.option("--common", is_flag=True, help="Use only the inputs that all logs have.")
@click.option("--every", type=options.COUNT, default=1, help="Use only indices divisible by k.")
@click.option("--envelope", is_flag=True, help="Add the best accuracy at each radius.")
@click.option("--intervals/--no-intervals", default=True, help="95% confidence intervals.")
@click.option("--plot", type=options.FILE, help="Also draw the curves, to a .png, .pdf or .svg.")
def report(
    logs: tuple[str, ...],
    names: tuple[str, ...],
    sigma: float | None,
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
    if not names and len({Path(log).name for log in logs}) < len(logs):
        names = logs
    runs = [
        sj.read_run(log, name=name, sigma=sigma)
        for log, name in zip(logs, names or [None] * len(logs), strict=True)
    ]
    shared = functools.reduce(np.intersect1d, (run.index for run in runs)) if common else None
    for place, run in enumerate(runs):
        indices = run.index if shared is None else shared
        runs[place] = run.select(indices[indices % every == 0])
        if not len(runs[place]):
            raise ValueError(f"--common and --every leave none of the inputs of {run.name}.")
    click.echo(sj.report(runs, **passed_on), nl=False)
    click.echo("ACR is the average certified radius. Shares of inputs are in percent.", err=True)
    if plot is not None:
        figure = import_extra("matplotlib.figure", "examples").Figure((6, 4), layout="constrained")
        if passed_on["show"] == "accuracy":
            sj.plot.certified_accuracy(runs, envelope=passed_on["envelope"], ax=figure.subplots())
        else:
            sj.plot.top_probability(runs, ax=figure.subplots())
        figure.savefig(picture := io.BytesIO(), format=plot.suffix[1:].lower(), dpi=150)
        write_atomically(plot, picture.getvalue())
