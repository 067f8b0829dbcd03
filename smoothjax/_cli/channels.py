"""Moving the channels of `--data` to where a network of ours has them, and saying so."""

import dataclasses
from typing import Any

import numpy as np

from smoothjax._cascades.cascade import Cascade
from smoothjax._cli.sources import Inputs, Source
from smoothjax._cli.telling import note
from smoothjax._data.intake import intake_of
from smoothjax._networks.mlp import MLP
from smoothjax._quantization.quantized_model import Quantized
from smoothjax._validation import is_channels_first
from smoothjax.datasets._images import Images


def note_channels_first(source: Source, inputs: Inputs) -> None:
    """For a model that may want either order of the axes."""
    if is_channels_first(inputs.shape):
        note(source, f"the shape {inputs.shape} looks channels first, and is left as it is")


def arrange_for(network: Any, source: Source, inputs: Inputs) -> Inputs:
    """Moves the channels to where a network of ours has them."""
    if isinstance(network, Cascade):
        return arrange_for(network.models[0], source, inputs)
    shape = inputs.shape[1:]
    if len(shape) != 3:
        return inputs
    settings: dict[str, Any] = dict(getattr(network, "settings", intake_of(network).images))
    if isinstance(network, Quantized):
        settings = {"input_shape": network._takes[0].shape}
    if "input_shape" not in settings:  # It takes images of any size, with their channels last.
        channels = settings.get("channels", 3)
        if shape[0] == channels and shape[2] != channels:
            return channels_last(source, inputs)
        return inputs

    wanted = settings["input_shape"]
    if np.size(wanted) == 1:
        note_channels_first(source, inputs)
    # An MLP flattens its inputs, so the place of a single channel is nothing to it.
    if shape == wanted or (isinstance(network, MLP) and 1 in (shape[0], shape[2])):
        return inputs
    if wanted == (*shape[1:], shape[0]):
        return channels_last(source, inputs)
    if wanted == (shape[2], *shape[:2]):
        return _move_channels(source, inputs, old=3, new=1)
    return inputs


def channels_last(source: Source, inputs: Inputs) -> Inputs:
    """For images whose channels come first."""
    return _move_channels(source, inputs, old=1, new=3)


def _move_channels(source: Source, inputs: Inputs, *, old: int, new: int) -> Inputs:
    """Moves an axis, and says so. Images that are read on demand stay so."""
    shape = np.moveaxis(np.broadcast_to(0, inputs.shape), old, new).shape
    order = "first" if old == 1 else "last"
    if source.axis_given:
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
