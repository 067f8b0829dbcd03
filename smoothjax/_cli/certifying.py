"""`smoothjax certify` and `smoothjax estimate`, which run a model on a test set."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from smoothjax._certification.stopping import Stop, StopAtRadii, StopWithin
from smoothjax._cli import options, sources
from smoothjax._cli.options import COUNT
from smoothjax._cli.preparing import prepare, sampling_options
from smoothjax._estimates.estimating import estimate
from smoothjax._logs import Logged
from smoothjax._reports.report import report
from smoothjax._runs.dataset import certify_dataset
from smoothjax._runs.forecast import DEFAULT_BUDGET
from smoothjax._runs.run import Run


@click.command()
@sampling_options
@click.option(
    "--reuse",
    type=options.LOG,
    help="An earlier log. Only new inputs and new samples are run.",
)
@click.option(
    "--bound",
    type=options.BOUND,
    default="one_vs_rest",
    help="runner_up also bounds the second class.",
)
@click.option(
    "--stop-at", type=options.numbers, metavar="RADII", help="Stop once these radii are decided."
)
@click.option("--stop-within", type=float, help="Stop once the radius is about this close.")
@click.option("--top-k", type=COUNT, help="Certify that the label stays among so many classes.")
def certify_command(stop_at: list[float] | None, stop_within: float | None, **given: Any) -> None:
    """Certify a test set, and write a log. After an interruption, the same command resumes."""
    stop = _stopping_rule(stop_at, stop_within)
    out = given["out"]
    if given["reuse"] and Path(given["reuse"]).resolve() == out.resolve():
        raise click.UsageError("--out must differ from --reuse: the earlier log is left as it is.")
    run = certify_dataset(**prepare(**given), stop=stop)
    _show_table(run)
    _note_details(run, out)


@click.command()
@sampling_options
@click.option(
    "--budget", type=COUNT, default=DEFAULT_BUDGET, help="Samples for each input, on average."
)
@click.option(
    "--radii",
    type=options.numbers,
    metavar="RADII",
    help="Those to measure best. By default, every half sigma.",
)
def estimate_command(**given: Any) -> None:
    """Estimate the table that `certify` would give, from about a hundredth of its samples.

    The same command resumes, and with a larger --budget it keeps every sample of the log.
    """
    found = estimate(**prepare(**given))
    _show_table(found)
    taken = found.num_samples.sum() / max(len(found), 1)
    sources.note(
        str(given["out"]),
        f"it is an estimate under {found.noise}, from {taken:,.0f} samples for each input on "
        "average. It certifies no input",
    )


def _stopping_rule(stop_at: list[float] | None, stop_within: float | None) -> Stop | None:
    if stop_at is not None and stop_within is not None:
        raise click.UsageError("Pass --stop-at or --stop-within, not both.")
    if stop_at is not None:
        return StopAtRadii(stop_at)
    if stop_within is not None:
        return StopWithin(stop_within)
    return None


def _show_table(found: Logged) -> None:
    if "shard" in found.settings:
        click.echo(f"This shard has {len(found):,} rows. `smoothjax merge` joins it to the others.")
    else:
        click.echo(report(found), nl=False)
        options.explain_table()


def _note_details(run: Run, out: Path) -> None:
    sources.note(str(out), f"it is certified under {run.noise}")
    if run.stage_shares:
        shares = ", ".join(f"{share:.1%}" for share in run.stage_shares)
        sources.note(str(out), f"the stages ran on {shares} of the samples")

    measures_radius = run.task is None and run._stopped_at is None
    unanimous = run.correct & (run.count == run.settings["num_samples"])
    if measures_radius and np.sum(unanimous) > len(run) / 2:
        sources.note(str(out), "most votes are unanimous, so more samples would give larger radii")
