"""`smoothjax certify` and `smoothjax estimate`, which run a model on a test set."""

from pathlib import Path
from typing import Any

import click
import numpy as np

from smoothjax._certification.stopping import Stop, StopAtRadii, StopWithin
from smoothjax._cli import options, units
from smoothjax._cli.options import COUNT
from smoothjax._cli.preparing import prepare, sampling_options
from smoothjax._cli.telling import explain_table, note
from smoothjax._data.intake import columns_of
from smoothjax._data.matching import in_model_order
from smoothjax._estimates.estimating import estimate
from smoothjax._logs import Logged
from smoothjax._reports.report import report
from smoothjax._runs.dataset import certify_dataset
from smoothjax._runs.forecast import DEFAULT_BUDGET
from smoothjax._runs.run import Run
from smoothjax._runs.units import Ruler, Unit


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
@units.unit_options
def certify_command(stop_at: list[float] | None, stop_within: float | None, **given: Any) -> None:
    """Certify a test set, and write a log. After an interruption, the same command resumes."""
    _stopping_rule(stop_at, stop_within)  # A mistake shows before the model is opened.
    unit = units.take_unit(given)
    out = given["out"]
    if given["reuse"] and Path(given["reuse"]).resolve() == out.resolve():
        raise click.UsageError("--out must differ from --reuse: the earlier log is left as it is.")
    arguments = prepare(**given)
    stop = _stopping_rule(stop_at, stop_within, _factor(unit, arguments))
    run = certify_dataset(**arguments, stop=stop)
    _show_table(run, unit)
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
@units.unit_options
def estimate_command(**given: Any) -> None:
    """Estimate the table that `certify` would give, from about a hundredth of its samples.

    The same command resumes, and with a larger --budget it keeps every sample of the log.
    """
    unit = units.take_unit(given)
    arguments = prepare(**given)
    factor = _factor(unit, arguments)
    if arguments["radii"] is not None:
        arguments["radii"] = [radius / factor for radius in arguments["radii"]]
        unit = unit or "inputs"
    found = estimate(**arguments)
    _show_table(found, unit)
    taken = found.num_samples.sum() / max(len(found), 1)
    note(
        str(given["out"]),
        f"it is an estimate under {found.noise}, from {taken:,.0f} samples for each input on "
        "average. It certifies no input",
    )


def _factor(unit: Unit | None, arguments: dict[str, Any]) -> float:
    """From the units of the inputs to this one. It refuses an unknown column before any sample."""
    if unit is None:
        return 1.0
    inputs = in_model_order(arguments["model"], arguments["inputs"])
    ruler = Ruler(
        name=arguments["path"].name,
        noise=arguments["noise"],
        shape=tuple(inputs.shape[1:]) if hasattr(inputs, "shape") else None,
        columns=columns_of(arguments["model"]) or columns_of(inputs),
    )
    return ruler.factor(unit)


def _stopping_rule(
    stop_at: list[float] | None, stop_within: float | None, factor: float = 1.0
) -> Stop | None:
    if stop_at is not None and stop_within is not None:
        raise click.UsageError("Pass --stop-at or --stop-within, not both.")
    if stop_at is not None:
        return StopAtRadii([radius / factor for radius in stop_at])
    if stop_within is not None:
        return StopWithin(stop_within / factor)
    return None


def _show_table(found: Logged, unit: Unit | None) -> None:
    if "shard" in found.settings:
        click.echo(f"This shard has {len(found):,} rows. `smoothjax merge` joins it to the others.")
        return
    table = report(found, unit=unit)
    click.echo(table, nl=False)
    explain_table()
    if table._table.unit_mark:
        units.explain_unit(unit)


def _note_details(run: Run, out: Path) -> None:
    note(str(out), f"it is certified under {run.noise}")
    if run.stage_shares:
        shares = ", ".join(f"{share:.1%}" for share in run.stage_shares)
        note(str(out), f"the stages ran on {shares} of the samples")

    measures_radius = run.task is None and run._stopped_at is None
    unanimous = run.correct & (run.count == run.settings["num_samples"])
    if measures_radius and np.sum(unanimous) > len(run) / 2:
        note(str(out), "most votes are unanimous, so more samples would give larger radii")
