"""Checkpoints: a bundled network with its weights, its preprocessing and its noise."""

import dataclasses
import warnings
from typing import Any

import jax.numpy as jnp
from flax import nnx

from smoothjax._noise.base import Noise, check_noise, rebuild_noise
from smoothjax._storage import (
    Format,
    PathLike,
    check_tensors,
    describe,
    read_tensors,
    versions,
    write_tensors,
)
from smoothjax.models._bandnet import BandNet
from smoothjax.models._base import variables
from smoothjax.models._convnet import ConvNet
from smoothjax.models._lenet import LeNet
from smoothjax.models._mlp import MLP
from smoothjax.models._resnet import ResNet
from smoothjax.models._vit import ViT

_FORMAT = Format("smoothjax checkpoint", 1)
_ARCHITECTURES: dict[str, Any] = {
    kind.__name__: kind for kind in (BandNet, ConvNet, LeNet, MLP, ResNet, ViT)
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What `load` returns.

    Attributes:
        model: The network, in evaluation mode.
        noise: The noise to certify it with.
    """

    model: Any = dataclasses.field(repr=False)
    noise: Noise


def save(path: PathLike, model: nnx.Module, noise: Noise) -> None:
    """Writes a network of `smoothjax.models`, and the noise it was trained for, as safetensors.

    The file is replaced in one step, so an interruption leaves the old one whole.
    """
    check_noise(noise)
    if type(model) not in _ARCHITECTURES.values():
        raise TypeError(
            f"`model` must be one of {', '.join(_ARCHITECTURES)}, not {type(model).__name__}: the "
            "file names the architecture. Save a network of your own with Orbax."
        )
    network: Any = model
    tensors = {name: variable[...] for name, variable in variables(model).items()}
    content = {
        "architecture": type(model).__name__,
        "settings": dict(network.settings),
        "noise": describe(noise),
        "versions": versions(),
    }
    _build(content, tensors, path)  # What could not be loaded must not replace a good file.
    write_tensors(path, tensors, _FORMAT, content)


def load(path: PathLike, *, noise: Noise | None = None) -> Checkpoint:
    """Reads what `save` wrote.

    Args:
        path: The file.
        noise: A noise to use instead of the stored one. It warns if the two differ.
    """
    tensors, header = read_tensors(path)
    content = _FORMAT.parse(header, path)
    trained = rebuild_noise(content["noise"])
    if noise is not None:
        check_noise(noise)
        if describe(noise) != content["noise"]:
            warnings.warn(
                f"{path} was trained for {trained or content['noise']}, not {noise}. The "
                "certificates will hold, but accuracy may suffer.",
                stacklevel=2,
            )
    if (chosen := noise or trained) is None:
        raise ValueError(f"{path} needs the noise {content['noise']}. Import its family first.")
    return Checkpoint(model=_build(content, tensors, path), noise=chosen)


def _build(content: dict[str, Any], tensors: dict[str, Any], path: PathLike) -> nnx.Module:
    if (architecture := _ARCHITECTURES.get(content["architecture"])) is None:
        raise ValueError(f"{path} holds a {content['architecture']}. Upgrade smoothjax to read it.")
    model = nnx.eval_shape(lambda: architecture(**content["settings"], rngs=nnx.Rngs(0)))
    slots = variables(model)
    check_tensors(tensors, slots, path)
    for name, variable in slots.items():
        variable.set_value(jnp.asarray(tensors[name]))
    model.eval()
    return model
