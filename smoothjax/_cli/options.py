"""The options that several commands share.

A command gets its options as keywords. `take_source` and `noises.take_noise_options` each remove
their own from those, and the rest go on to a function of the library under the same names.
"""

import csv
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from smoothjax._cli.sources import FOLDER_OPTIONS, NAMES, TABLE_OPTIONS, Source
from smoothjax.datasets._text import read_classes


class _Path(click.Path):
    """A shell leaves `~` as it is in `--out=~/run.tsv`, and inside quotes."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


FILE = _Path(dir_okay=False, path_type=Path)
LOG = _Path(exists=True, dir_okay=False)
COUNT = click.IntRange(min=1)
BOUND = click.Choice(["one_vs_rest", "runner_up"])


def stacked(*options: Callable) -> Callable[[Callable], Callable]:
    """One decorator for all of these options."""

    def decorate(command: Callable) -> Callable:
        # Decorators apply from the bottom up, so this keeps their order in `--help`.
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def numbers(text: str) -> list[float]:
    """Parses `0.25,0.5`."""
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or numbers with commas between.") from None


def _titles(text: str) -> list[str]:
    """Parses `mass,age`. A title that holds a comma goes in quotes."""
    return [title.strip() for title in next(csv.reader([text]), [])]


_DATA_OPTION = click.option(
    "--data",
    required=True,
    help=f"{NAMES}, an .npz file, a .csv or .parquet table, a folder of images, or "
    "module:factory for a function of yours that returns a data set.",
)
_READING_OPTIONS = [
    click.option("--data-dir", help="A folder with the files of the named data set."),
    click.option(
        "--classes",
        type=read_classes,
        metavar="CLASSES",
        help="The model's classes, in the order of its logits: ant,bee or 0..119, a file with "
        "a name on each line, a .json list or map, or `sorted` for the data's own, as text.",
    ),
    click.option("--label-file", type=FILE, help="A table of a folder's files and labels."),
    click.option(
        "--label-column",
        metavar="COLUMN",
        help="A table's column of labels: its title, or its number from 1.",
    ),
    click.option("--file-column", metavar="COLUMN", help="The names in a --label-file."),
    click.option("--columns", type=_titles, metavar="COLUMNS", help="A table's features."),
    click.option("--ignore", type=_titles, metavar="COLUMNS", help="Columns to leave out."),
    click.option(
        "--categorical",
        type=_titles,
        metavar="COLUMNS",
        help="Columns of codes, which get no noise. Columns of words need no mention.",
    ),
    click.option(
        "--titles",
        type=_titles,
        metavar="TITLES",
        help="A title for each column of a table without a header.",
    ),
    click.option(
        "--like",
        type=LOG,
        metavar="TABLE",
        help="The table that a model of your own was trained on, for its columns and categories.",
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether a table's first row holds titles, if the table does not show it.",
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="A table's decimal mark."),
    click.option(
        "--as-is",
        is_flag=True,
        help="Accept inputs of any scale or size. Sigma and the radii are in their units.",
    ),
    click.option("--resize", type=COUNT, help="Scale the shorter side of a folder's images."),
    click.option("--crop", type=COUNT, help="Cut out a central square."),
    click.option("--image-size", type=COUNT, help="Scale and crop images to this square."),
    click.option("--channels", type=int, help="Read a folder as grey (1) or as RGB (3)."),
    click.option("--background", metavar="COLOUR", help="The colour of transparent pixels."),
    click.option(
        "--upright/--no-upright",
        default=None,
        help="Turn photos by their EXIF data. It is on, except with --resize or --crop.",
    ),
]
_NOISE_OPTIONS = [
    click.option(
        "--sigma",
        "--scale",
        type=numbers,
        metavar="NUMBER",
        help="The scale of the noise. With commas, one for each channel or column. A column "
        "with 0 gets no noise, and may not change.",
    ),
    click.option(
        "--sigma-share",
        type=click.FloatRange(0, min_open=True),
        metavar="SHARE",
        help="Give each numeric column of a table this share of its standard deviation as sigma.",
    ),
    click.option(
        "--noise",
        "family",
        metavar="FAMILY",
        help="gaussian (the default), laplace, uniform, quantized-gaussian or module:Class.",
    ),
    click.option("--levels", type=COUNT, help="The grid of quantized-gaussian, if not 256."),
    click.option("--keep", type=float, help="Hide features, but keep this share on average."),
    click.option("--band", type=COUNT, help="Certify patches, with bands of so many columns."),
    click.option("--fill", type=float, help="The value of hidden features, if not 0."),
    click.option("--channel-axis", type=int, help="For --keep, the channel axis of one input."),
]
_OTHER_OPTIONS = [
    click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        default=0,
        help="Of all that is random. Training and certifying draw different noise from it.",
    ),
    click.option("--quiet", is_flag=True, help="Show no progress bar."),
]
shared_options = stacked(_DATA_OPTION, *_READING_OPTIONS, *_NOISE_OPTIONS, *_OTHER_OPTIONS)
reading_options = stacked(*_READING_OPTIONS)  # For a command with a `--data` of its own.
revision_option = click.option(
    "--revision", help="The branch, tag or commit of a model on Hugging Face."
)


def take_source(options: dict[str, Any]) -> Source:
    """Removes the options that describe the data from a command's."""
    return Source(
        name=os.path.expanduser(options.pop("data")),
        options=take(options, [*FOLDER_OPTIONS, *TABLE_OPTIONS, "data_dir"]),
        as_is=options.pop("as_is"),
        axis_given=options["channel_axis"] is not None,
    )


def take(options: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Removes the named options, and returns those of them that are set."""
    taken = {name: options.pop(name) for name in dict.fromkeys(names)}
    return {name: value for name, value in taken.items() if value is not None}
