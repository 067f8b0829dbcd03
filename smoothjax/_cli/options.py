"""The options that several commands share, and what they turn into."""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from smoothjax import datasets
from smoothjax._noise.base import Noise, families
from smoothjax._noise.gaussian import Gaussian
from smoothjax.datasets._files import ScaledImages, read_image_folder, read_npz

FILE = click.Path(dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)

_DOWNLOADED: dict[str, Callable[..., datasets.Dataset]] = {
    "fashion-mnist": datasets.fashion_mnist,
    "mnist": datasets.mnist,
    "cifar10": datasets.cifar10,
}
_NAMES = ", ".join(["digits", *_DOWNLOADED])


def numbers(text: str) -> list[float]:
    """Parses `0.25,0.5`."""
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or numbers with commas between.") from None


def shared_options(command: Callable) -> Callable:
    """The data, the noise and the seed."""
    options = [
        click.option("--data", required=True, help=f"{_NAMES}, an .npz file or a folder."),
        click.option("--data-dir", help="A folder with the files of the named data set."),
        click.option("--image-size", type=COUNT, help="Resize a folder's images to this square."),
        click.option(
            "--sigma", "--scale", type=numbers, metavar="NUMBER",
            help="The scale of the noise. With commas, one for each channel or column.",
        ),
        click.option(
            "--noise", "family", metavar="FAMILY",
            help="gaussian (the default), laplace, uniform, quantized-gaussian or module:Class.",
        ),
        click.option("--levels", type=COUNT, help="The grid of quantized-gaussian, if not 256."),
        click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0),
        click.option("--quiet", is_flag=True, help="Show no progress bar."),
    ]  # fmt: skip
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def load_data(
    source: str, folder: str | None, image_size: int | None, split: str
) -> tuple[Any, np.ndarray]:
    """The inputs and labels of `--data`. A named data set gives its `split`."""
    path = Path(source)
    if source == "digits":
        return getattr(datasets.digits(), split)
    if source in _DOWNLOADED:
        data = _DOWNLOADED[source](folder=folder)
        click.echo(f"{source}: 8-bit pixels are scaled to [0, 1].", err=True)
        return getattr(data, split)
    if path.is_dir():
        inputs, labels, names = read_image_folder(path, image_size)
        first = ", ".join(f"{label} is {name!r}" for label, name in enumerate(names[:3]))
        click.echo(f"{source}: {len(names)} classes in sorted order ({first}).", err=True)
    elif path.exists():
        inputs, labels = read_npz(path)
    else:
        raise ValueError(f"--data {source} is no file or folder, and none of {_NAMES}.")
    if isinstance(inputs, ScaledImages):
        click.echo(f"{source}: 8-bit pixels are scaled to [0, 1].", err=True)
    return inputs, labels


def make_noise(
    family: str | None, scale: list[float] | None, levels: int | None, stored: Noise | None = None
) -> Noise:
    """The noise that the options ask for. What they leave out comes from `stored`."""
    kind = _family(family) if family else type(stored) if stored else Gaussian
    if scale is None and stored is None:
        raise ValueError("--sigma is needed: only a checkpoint knows its own noise.")
    fields = [field.name for field in dataclasses.fields(kind) if field.init]
    values = {name: getattr(stored, name) for name in fields[1:] if hasattr(stored, name)}
    if levels is not None:
        if "levels" not in fields:
            raise ValueError("--levels needs --noise quantized-gaussian.")
        values["levels"] = levels
    return kind(
        stored.scale_as_given if stored and not scale else np.squeeze(scale or []), **values
    )


def import_object(option: str, spec: str) -> Any:
    """Finds `module:name`, looking in the working directory first."""
    module, _, name = spec.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        found = importlib.import_module(module.removesuffix(".py"))
        return functools.reduce(getattr, name.split("."), found)
    except Exception as error:
        raise ValueError(f"{option} {spec} failed: {type(error).__name__}: {error}") from error


def _family(name: str) -> type:
    if ":" in name:
        found = import_object("--noise", name)
    else:
        found = {k.lower(): v for k, v in families().items()}.get(name.replace("-", "").lower())
    if not (isinstance(found, type) and issubclass(found, Noise)):
        raise ValueError(
            f"--noise {name} is no noise family. Use gaussian, laplace, uniform, "
            "quantized-gaussian, or module:Class for your own."
        )
    return found
