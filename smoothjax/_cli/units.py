"""The options that choose the unit of the radii, and what a command says about it."""

from typing import Any

import click

from smoothjax._cli.options import stacked
from smoothjax._cli.telling import say
from smoothjax._runs.units import Allowance, Unit

unit_options = stacked(
    click.option(
        "--unit",
        type=click.Choice(["inputs", "sigmas"]),
        help="That of all radii, given and shown. By default, a table with a sigma for each column "
        "is shown in sigmas, unless you give a radius.",
    ),
    click.option(
        "--allowance",
        metavar="COLUMN",
        help="Measure radii by how far this column may move, while the others stay as they are.",
    ),
    click.option(
        "--at-once", is_flag=True, help="With --allowance, all columns move at the same time."
    ),
)


def take_unit(given: dict[str, Any]) -> Unit | None:
    """Removes these options from a command's. None leaves the choice to `report`."""
    unit = given.pop("unit")
    column = given.pop("allowance")
    at_once = given.pop("at_once")
    if column is None and at_once:
        raise click.UsageError("--at-once needs --allowance, with the title of a column.")
    if column is not None and unit is not None:
        raise click.UsageError("Pass --unit or --allowance, not both.")
    return unit if column is None else Allowance(column, at_once=at_once)


def explain_unit(unit: Unit | None) -> None:
    """Follows a table that is not in the units of the inputs."""
    if not isinstance(unit, Allowance):
        text = (
            "Radii are multiples of the noise's scale: at r=2, any one feature may move by less "
            "than twice its own. For a table, --allowance COLUMN gives them in that column's unit."
        )
    elif unit.at_once:
        text = (
            f"Radii are how far {unit.column!r} may move while every other noisy column moves too, "
            "each by as many of its own sigmas."
        )
    else:
        text = f"Radii are how far {unit.column!r} may move while no other column does."
    say(text)
