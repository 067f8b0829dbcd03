"""The options that several commands share, and what they turn into.

A command gets its options as keywords. `take_source` and `take_noise_options` each remove their own
from those, and the rest go on to a function of the library under the same names.
"""

import csv
import dataclasses
import functools
import importlib
import itertools
import os
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from smoothjax._cli.sources import FOLDER_OPTIONS, NAMES, TABLE_OPTIONS, Source, flag_of
from smoothjax._data.intake import Intake
from smoothjax._hub.repository import is_hub_name
from smoothjax._noise.ablation import Ablation
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise, families
from smoothjax._noise.gaussian import Gaussian
from smoothjax.datasets._text import read_classes
from smoothjax.models._shipped import SHIPPED


class _Path(click.Path):
    """A shell leaves `~` as it is in `--out=~/run.tsv`, and inside quotes."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


FILE = _Path(dir_okay=False, path_type=Path)
LOG = _Path(exists=True, dir_okay=False)
COUNT = click.IntRange(min=1)
BOUND = click.Choice(["one_vs_rest", "runner_up"])

# `weights/net.pt` could be a name on Hugging Face, but with such an ending it is meant as a file.
_FILE_ENDINGS = (".bin", ".ckpt", ".onnx", ".pt", ".pth", ".py", ".safetensors")
# The options that set a field of some noise families, each with what chooses such a family.
_NOISE_FIELDS = {
    "levels": "--noise quantized-gaussian",
    "fill": "--keep or --band",
    "channel_axis": "--keep",
}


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


def shared_options(command: Callable) -> Callable:
    """Gives a command the data, the noise and the seed."""
    # Decorators apply from the bottom up, so this keeps their order in `--help`.
    for option in reversed([_DATA_OPTION, *_READING_OPTIONS, *_NOISE_OPTIONS, *_OTHER_OPTIONS]):
        command = option(command)
    return command


def reading_options(command: Callable) -> Callable:
    """Only those that say how to read the data, for a command with a `--data` of its own."""
    for option in reversed(_READING_OPTIONS):
        command = option(command)
    return command


def take_source(options: dict[str, Any]) -> Source:
    """Removes the options that describe the data from a command's."""
    return Source(
        name=os.path.expanduser(options.pop("data")),
        options=_take(options, [*FOLDER_OPTIONS, *TABLE_OPTIONS, "data_dir"]),
        as_is=options.pop("as_is"),
        axis_given=options["channel_axis"] is not None,
    )


def take_noise_options(options: dict[str, Any]) -> dict[str, Any]:
    """Likewise for those of `make_noise`."""
    return _take(options, ["sigma", "sigma_share", "family", "keep", "band", *_NOISE_FIELDS])


def _take(options: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Removes the named options, and returns those of them that are set."""
    taken = {name: options.pop(name) for name in dict.fromkeys(names)}
    return {name: value for name, value in taken.items() if value is not None}


def make_noise(given: dict[str, Any], stored: Noise | None = None) -> Noise:
    """The noise that the options ask for. What they leave out comes from `stored`.

    For a table, `for_table` must follow, since only that knows the columns.
    """
    kind, scale = _kind_and_scale(given, stored)
    if scale is None:
        # A share of kept features, or the width of a band, is no scale for another family.
        if stored is None or (stored.norm == 0 and kind is not type(stored)):
            raise ValueError(
                "--sigma is needed, unless a checkpoint supplies it. For a table, --sigma-share "
                "does too. To certify weights from `smoothjax train --model`, pass them as "
                "--checkpoint."
            )
        scale = stored.scale_as_given

    _, *other_fields = [field.name for field in dataclasses.fields(kind) if field.init]
    values = {name: getattr(stored, name) for name in other_fields if hasattr(stored, name)}
    for name in given.keys() & _NOISE_FIELDS.keys():
        if name not in other_fields:
            raise ValueError(f"{flag_of(name)} needs {_NOISE_FIELDS[name]}.")
        values[name] = given[name]
    return kind(scale, **values)


def for_table(noise: Noise, given: dict[str, Any], table: Intake) -> Noise:
    """The noise with --sigma-share of each column's spread, and with none on categorical columns.

    --sigma may give one number, one for each column, or one for each numeric column.
    """
    share = given.get("sigma_share")
    if share is not None and not table.spread:
        raise ValueError("--sigma-share needs a table as --data, such as a .csv file. Use --sigma.")
    if share is None and (not table.categories or noise.norm == 0):
        return noise
    is_numeric = ~table.is_categorical
    if not is_numeric.any() or (share is not None and not any(table.spread)):
        raise ValueError(
            "The table has no numeric column that varies, and so none to add noise to. To certify "
            "that some categories may change, hide columns at random, as with --keep 0.5."
        )
    if not noise.scale_per_feature:
        raise ValueError(
            f"{type(noise).__name__} has one scale for all columns. For --sigma-share or for "
            "categorical columns, use --noise gaussian, laplace or uniform."
        )

    scale = np.zeros(len(table.columns))
    if share is not None:
        scale = share * np.array(table.spread)
    elif np.size(noise.scale_as_given) in (1, is_numeric.sum()):
        scale[is_numeric] = noise.scale_as_given
    else:
        _check_sigma_for_each(np.ravel(noise.scale_as_given), table)
        return noise
    family: Any = noise  # Every family is a dataclass, though their base class is not.
    return dataclasses.replace(family, **{noise.scale_field_name: scale})


def _check_sigma_for_each(sigmas: np.ndarray, table: Intake) -> None:
    if len(sigmas) != len(table.columns) or sigmas[table.is_categorical].any():
        numeric = list(itertools.compress(table.columns, ~table.is_categorical))
        raise ValueError(
            f"Categorical columns get no noise. Give --sigma one number, or one for each of the "
            f"{len(numeric)} numeric columns, {numeric!s:.300}, or use --sigma-share."
        )


def explain_sigmas(noise: Noise, table: Intake) -> None:
    """Names the sigma of each column, if they have their own."""
    if not table.columns or np.shape(noise.scale_as_given) != (len(table.columns),):
        return
    sigmas = dict(zip(table.columns, noise.scale_as_given, strict=True))
    noisy = ", ".join(f"{title!r} {sigma:g}" for title, sigma in sigmas.items() if sigma)
    clean = ", ".join(repr(title) for title, sigma in sigmas.items() if not sigma)
    click.echo(f"The {noise.scale_field_name} of each column: {_cut(noisy)}.", err=True)
    if clean:
        click.echo(
            f"These get no noise, so no certificate lets them change: {_cut(clean)}.", err=True
        )


def _cut(text: str) -> str:
    return textwrap.shorten(text, 500, placeholder=" and more")


def _kind_and_scale(given: dict[str, Any], stored: Noise | None) -> tuple[Any, Any]:
    """The family, and its first argument if an option gives that."""
    if "family" in given:
        kind = _family(given["family"])
    else:
        kind = Gaussian if stored is None else type(stored)
    if "sigma" in given and "sigma_share" in given:
        raise ValueError("Pass --sigma or --sigma-share, not both.")
    scale = np.squeeze(given["sigma"]) if "sigma" in given else given.get("sigma_share")

    # These two families have an option of their own in place of --sigma.
    for name, family in {"keep": Ablation, "band": Bands}.items():
        if name in given:
            if scale is not None or ("family" in given and kind is not family):
                raise ValueError(f"--{name} chooses the noise. Pass no --sigma or other noise too.")
            kind = family
            scale = given[name]
        elif kind is family and (scale is not None or type(stored) is not family):
            raise ValueError(f"{family.__name__} takes --{name}. For another noise, name --noise.")
    return kind, scale


def checkpoint_path(name: str) -> Path:
    """The file of this name if there is one, or else that of a shipped model."""
    return Path(name) if Path(name).is_file() else SHIPPED.get(name, Path(name))


def is_on_hub(name: str) -> bool:
    """Whether --model names a repository of Hugging Face."""
    return "/" in name and is_hub_name(name) and Path(name).suffix not in _FILE_ENDINGS


def check_revision(revision: str | None, model: str | None) -> None:
    """Refuses a --revision that would have no effect."""
    if revision is not None and not is_on_hub(model or ""):
        raise click.UsageError("--revision needs the name of a model on Hugging Face as --model.")


def _import_object(option: str, spec: str) -> Any:
    """Finds `module:name`, looking in the working directory first."""
    module, _, name = spec.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        found = importlib.import_module(module.removesuffix(".py"))
        return functools.reduce(getattr, name.split("."), found)
    except Exception as error:
        raise ValueError(f"{option} {spec} failed: {type(error).__name__}: {error}") from error


def call_factory(option: str, spec: str, product: str) -> Any:
    """Calls `module:factory`. Only the command line ever names one, and never a file."""
    factory = _import_object(option, spec)
    try:
        return factory()
    except Exception as error:
        raise ValueError(
            f"{option} {spec} must return {product} when called without arguments, but raised "
            f"{type(error).__name__}: {error}"
        ) from error


def call_model_factory(spec: str) -> Any:
    """Calls the factory of `--model`, which must return a model."""
    model = call_factory("--model", spec, "a model")
    if not callable(model):
        raise ValueError(
            f"--model {spec} returned a {type(model).__name__}. It must build the network, load "
            "any weights into it, and return the network."
        )
    return model


def explain_table() -> None:
    """Follows a table of runs."""
    click.echo("ACR is the average certified radius. Shares of inputs are in percent.", err=True)


def _family(name: str) -> type:
    if ":" in name:
        found = _import_object("--noise", name)
    else:
        known = {title.lower(): family for title, family in families().items()}
        found = known.get(name.replace("-", "").lower())
    if not (isinstance(found, type) and issubclass(found, Noise)):
        raise ValueError(
            f"--noise {name} is no noise family. Use gaussian, laplace, uniform, "
            "quantized-gaussian, or module:Class for your own."
        )
    return found
