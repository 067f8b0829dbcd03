"""Images whose channels are on another axis than the model expects."""

import dataclasses
from typing import Any

import click
import numpy as np

from smoothjax._cli.options import Inputs, note
from smoothjax.datasets._images import Images
from smoothjax.models import MLP


def is_channels_first(inputs: Inputs) -> bool:
    """Whether they look like images shaped `[batch, channels, height, width]`."""
    return len(inputs.shape) == 4 and inputs.shape[1] in (1, 3) and inputs.shape[3] > 4


def note_channels_first(source: str, inputs: Inputs) -> None:
    """For a model that may want either order of the axes."""
    if is_channels_first(inputs):
        note(source, f"the shape {inputs.shape} looks channels first, and is left as it is")


def arrange_for(network: Any, source: str, inputs: Inputs) -> Inputs:
    """Moves the channels to where a checkpoint's network has them."""
    shape, settings = inputs.shape[1:], dict(network.settings)
    if len(shape) != 3:
        return inputs
    first, last = (shape[2], *shape[:2]), (*shape[1:], shape[0])
    if "input_shape" not in settings:
        fits = shape[0] == settings["channels"] != shape[2]
        return move_channels(source, inputs, 1, 3) if fits else inputs
    wanted = settings["input_shape"]
    if np.size(wanted) == 1:
        note_channels_first(source, inputs)
    # An MLP flattens its inputs, so the place of a single channel is nothing to it.
    if shape == wanted or (isinstance(network, MLP) and 1 in (shape[0], shape[2])):
        return inputs
    if wanted in (first, last):
        return move_channels(source, inputs, *((1, 3) if wanted == last else (3, 1)))
    return inputs


def move_channels(source: str, inputs: Inputs, old: int, new: int) -> Inputs:
    """Moves an axis, and says so. Images that are read on demand stay so."""
    shape = np.moveaxis(np.broadcast_to(0, inputs.shape), old, new).shape
    order = "first" if old == 1 else "last"
    if click.get_current_context().params["channel_axis"] is not None:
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
