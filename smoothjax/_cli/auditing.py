"""`smoothjax audit`, which turns a log into the auditor's page.

A log keeps no names of files or rows, since it may be published and they may be private. To name
the inputs, this command reads the data again. It uses their names only if they have the log's
fingerprint, so that no input is ever given another's name.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

from smoothjax import datasets
from smoothjax._auditor.page import auditor_page, check_page
from smoothjax._cli import options, sources
from smoothjax._cli.channels import arrange_for
from smoothjax._cli.preparing import open_for_reading
from smoothjax._cli.sources import FOLDER_OPTIONS, Source
from smoothjax._data.classes import SORTED
from smoothjax._data.intake import intake_of
from smoothjax._devices.hosts import digest
from smoothjax._logs import read_run
from smoothjax._runs.inputs import Data
from smoothjax._runs.run import Run
from smoothjax.datasets._columns import TABLE_SUFFIXES
from smoothjax.datasets._table import read_row_names


@click.command()
@click.argument("log", type=options.LOG)
@click.option("--out", type=options.FILE, required=True, help="The page, such as report.html.")
@click.option("--title", help="Its heading. By default, it names the log.")
@click.option(
    "--num-listed", type=options.COUNT, default=10, help="The most inputs in each of its lists."
)
@click.option(
    "--data", help="The folder or table that was certified, to call the inputs by their names."
)
@click.option(
    "--name-column",
    metavar="COLUMN",
    help="The column that names a table's rows, if not their lines.",
)
@click.option("--model", help="As for `certify`, if the model said how to read --data.")
@options.reading_options
def audit_command(
    log: str,
    out: Path,
    title: str | None,
    num_listed: int,
    name_column: str | None,
    model: str | None,
    **reading: Any,
) -> None:
    """Write a log as one HTML page for an auditor: the guarantee, the figures, the weakest inputs.

    The log is enough. To name the inputs, add --data, and the options that `certify` read it with.
    """
    run = read_run(log)
    check_page(run, out)
    assert isinstance(run, Run)
    names = None
    if reading["data"] is not None:
        source = options.take_source(reading | {"channel_axis": None})
        names = _names(run, source, name_column, model)
    elif name_column is not None or model is not None:
        raise click.UsageError("--name-column and --model serve only to name the inputs of --data.")
    auditor_page(run, out, names=names, title=title, num_listed=num_listed)
    click.echo(f"Wrote {out}.")


def _names(run: Run, source: Source, name_column: str | None, model: str | None) -> Sequence[Any]:
    """A name for each input of the data, which must be those of the run."""
    path = Path(source.name)
    if run._settings is None or run.noise is None:
        raise ValueError(
            f"{run.name} has no settings, or a noise that is not imported, so nothing shows that "
            f"it is a log of {source}. Leave out --data."
        )
    is_table = path.is_file() and path.suffix.lower() in TABLE_SUFFIXES
    if not (is_table or path.is_dir()):
        raise ValueError(f"--data {source} is no folder or table, so it has no names to give.")
    if name_column is not None and not is_table:
        raise click.UsageError(f"--name-column is for a table, and {source} is a folder.")

    network = None if model is None else open_for_reading(model, run.noise)
    source = dataclasses.replace(source, as_is=True)  # The fingerprint is the only check it needs.
    if is_table:
        inputs, _ = sources.load_data(source, "test", run.noise, network)
        _check_same_inputs(run, source, inputs, network)
        label_column = source.options.get("label_column", intake_of(network).label_column)
        header = source.options.get("header")
        titles = intake_of(inputs).titles
        return read_row_names(
            path, name_column, label_column=label_column, header=header, titles=titles
        )

    given = source.with_classes(SORTED).taking("a folder", *FOLDER_OPTIONS)
    folder = datasets.image_folder(path, like=network, **given)
    arranged = arrange_for(network, source, folder.inputs)
    _check_same_inputs(run, source, arranged, network)
    return [file.relative_to(path).as_posix() for file in folder.paths]


def _check_same_inputs(run: Run, source: Source, inputs: Any, network: Any) -> None:
    assert run._settings is not None and run.noise is not None
    chosen = _chosen_indices(run)
    if chosen.max() < len(inputs):
        data = Data.of(
            jax.random.key(0),  # Neither the key nor the labels bear on the inputs' fingerprint.
            network,
            inputs,
            np.zeros(len(inputs), int),
            run.noise,
            context=None,
            every=1,
            indices=chosen,
            share_noise=True,
        )
        if data.describe(chosen, run.noise, pooling=1)["inputs"] == run._settings.inputs:
            return
    raise ValueError(
        f"{source} does not hold the inputs that {run.name} certified, so its names would be "
        "wrong. Pass the --data, the --model and the options for reading that `certify` had."
    )


def _chosen_indices(run: Run) -> np.ndarray:
    """Those of the whole run, which its fingerprint covers even if the log has only some."""
    settings = run._settings
    assert settings is not None
    number, count = settings.part
    # With --every, row k of the whole run has the index `k * every`.
    last_row = number + count * (len(run) - 1)
    every = int(run.index[-1]) // last_row if last_row else 1
    for chosen in run.index, every * np.arange(settings.num_inputs):
        if digest([chosen]) == settings.indices:
            return chosen
    raise ValueError(
        f"{run.name} has only some of its inputs, and does not show which the others are. So they "
        "cannot be compared with --data. Finish the run, or leave out --data."
    )
