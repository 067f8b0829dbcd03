"""What `--data` names, read and arranged for the model."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from smoothjax import datasets
from smoothjax._data.classes import Classes, label_map
from smoothjax._noise.base import Noise
from smoothjax._validation import warn
from smoothjax.datasets._images import Images
from smoothjax.datasets._npz import read_npz
from smoothjax.models import MLP

Inputs = np.ndarray | Images

_DOWNLOADED: dict[str, Callable[..., datasets.Dataset]] = {
    "fashion-mnist": datasets.fashion_mnist,
    "mnist": datasets.mnist,
    "cifar10": datasets.cifar10,
}
NAMES = ", ".join(["digits", *_DOWNLOADED])


def names_factory(source: str) -> bool:
    """Whether `--data` is `module:factory`, and not a path."""
    return bool(re.fullmatch(r"[^:]+:[\w.]+", source)) and not Path(source).exists()


def load_data(
    source: str,
    data_dir: str | None,
    folder_options: dict[str, Any] | None,
    split: str,
    noise: Noise,
    trained_on: Classes | None = None,
) -> tuple[Inputs, np.ndarray]:
    """The inputs and labels of `--data`.

    Args:
        split: What to take from a named data set, or from a file with splits.
        noise: If it takes integers, those of an `.npz` file are left as they are.
        trained_on: The model's classes, which label a folder unless `--classes` is given.
    """
    path, named = Path(source), source == "digits" or source in _DOWNLOADED
    if not named and not path.exists():
        raise ValueError(f"--data {source} is no file or folder, and none of {NAMES}.")
    if folder_options and (named or not path.is_dir()):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in folder_options)
        warn(f"{source} is not a folder of images, so it ignores {flags}.")
    if source == "digits":
        return getattr(datasets.digits(), split)
    if named:
        inputs, labels = getattr(_DOWNLOADED[source](folder=data_dir), split)
    elif path.is_dir():
        inputs, labels = _read_folder(source, folder_options or {}, trained_on)
    else:
        inputs, labels = read_npz(path, split, noise.accepts_integer_inputs)
    if named or isinstance(inputs, Images):
        note(source, "8-bit pixels are scaled to [0, 1]")
    return inputs, labels


def _read_folder(
    source: str, options: dict[str, Any], trained_on: Classes | None
) -> datasets.ImageFolder:
    settings: dict[str, Any] = {"classes": trained_on, **options}
    folder = datasets.image_folder(source, **settings)
    order = "the given" if "classes" in options else "the checkpoint's" if trained_on else "sorted"
    labels = label_map(folder.classes)
    first = ", ".join(f"{label} is {name!r}" for name, label in list(labels.items())[:3])
    note(source, f"{len(folder.paths):,} images, {len(labels)} classes in {order} order ({first})")
    return folder


def note(source: str, text: str) -> None:
    """Says how the data are read."""
    click.echo(f"{source}: {text}.", err=True)


def is_channels_first(inputs: Inputs) -> bool:
    """Whether they look like images shaped `[batch, channels, height, width]`."""
    return len(inputs.shape) == 4 and inputs.shape[1] in (1, 3) and inputs.shape[3] > 4


def note_channels_first(source: str, inputs: Inputs) -> None:
    """For a model that may want either order of the axes."""
    if is_channels_first(inputs):
        note(source, f"the shape {inputs.shape} looks channels first, and is left as it is")


def arrange_for(network: Any, source: str, inputs: Inputs, axis_given: bool) -> Inputs:
    """Moves the channels to where a checkpoint's network has them."""
    shape, settings = inputs.shape[1:], dict(network.settings)
    if len(shape) != 3:
        return inputs
    first, last = (shape[2], *shape[:2]), (*shape[1:], shape[0])
    if "input_shape" not in settings:
        fits = shape[0] == settings["channels"] != shape[2]
        return move_channels(source, inputs, 1, 3, axis_given) if fits else inputs
    wanted = settings["input_shape"]
    if np.size(wanted) == 1:
        note_channels_first(source, inputs)
    # An MLP flattens its inputs, so the place of a single channel is nothing to it.
    if shape == wanted or (isinstance(network, MLP) and 1 in (shape[0], shape[2])):
        return inputs
    if wanted in (first, last):
        return move_channels(source, inputs, *((1, 3) if wanted == last else (3, 1)), axis_given)
    return inputs


def move_channels(source: str, inputs: Inputs, old: int, new: int, axis_given: bool) -> Inputs:
    """Moves an axis, and says so. Images that are read on demand stay so."""
    shape = np.moveaxis(np.broadcast_to(0, inputs.shape), old, new).shape
    order = "first" if old == 1 else "last"
    if axis_given:
        raise ValueError(
            f"{source} has its channels {order}, and the model gets them as {shape}, so "
            "--channel-axis could mean either. Leave it out, or save the data in the model's order."
        )
    note(source, f"the shape {inputs.shape} is channels {order}, and the model gets {shape}")
    if not isinstance(inputs, Images):
        return np.moveaxis(inputs, old, new)
    return dataclasses.replace(
        inputs, _read=lambda some: np.moveaxis(inputs._read(some), old, new), shape=shape
    )
