"""Checkpoints: a network with its weights, its preprocessing and its noise."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from smoothjax._evaluation.labels import Classes, ClassesLike, check_classes, count_logits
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
from smoothjax.models._base import Network, variables
from smoothjax.models._convnet import ConvNet
from smoothjax.models._lenet import LeNet
from smoothjax.models._mlp import MLP
from smoothjax.models._own import filled, tensors_of
from smoothjax.models._resnet import ResNet
from smoothjax.models._vit import ViT

_FORMAT = Format("smoothjax checkpoint", 3, {"architecture": str, "settings": dict, "noise": dict})
_ARCHITECTURES: dict[str, Any] = {
    kind.__name__: kind for kind in (BandNet, ConvNet, LeNet, MLP, ResNet, ViT)
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What `load` returns.

    Attributes:
        model: The network, in evaluation mode.
        noise: The noise to certify it with.
        classes: The names of its classes as they were saved, for `image_folder`, or None.
    """

    model: Any = dataclasses.field(repr=False)
    noise: Noise
    classes: Classes | None = dataclasses.field(default=None, repr=False)


def save(
    path: PathLike, model: nnx.Module, noise: Noise, *, classes: ClassesLike | None = None
) -> None:
    """Writes an NNX network, and the noise it was trained for, as safetensors.

    `load` builds a network of `smoothjax.models` from the file alone. Of any other, the file holds
    only the arrays, and `load` must be given the network.

    The file is replaced in one step, so an interruption leaves the old one whole.

    Args:
        classes: The names of the classes in the order of the logits, or a map from names to labels.
            `smoothjax certify` labels a folder of images by them.
    """
    check_noise(noise)
    _check_module(model)
    if type(model) not in _ARCHITECTURES.values():
        save_arrays(path, model, noise, classes=classes)
        return
    network: Any = model
    tensors = {name: variable[...] for name, variable in variables(model).items()}
    content: dict[str, Any] = {
        "architecture": type(model).__name__,
        "settings": dict(network.settings),
        "noise": describe(noise),
        "versions": versions(),
    }
    if classes is not None:
        content["classes"] = _check_fit(check_classes(classes), content["settings"]["num_classes"])
    _build(content, tensors, path)  # What could not be loaded must not replace a good file.
    # A reader of version 1 would pass over the classes and mislabel a folder. It can read the rest.
    write_tensors(path, tensors, _FORMAT._replace(version=1 if classes is None else 2), content)


def save_arrays(
    path: PathLike, model: nnx.Module, noise: Noise, *, classes: ClassesLike | None = None
) -> None:
    """Writes a network so that `load` must be given it."""
    own = {"architecture": type(model).__name__, "own": True, "settings": {}}
    own |= {"noise": describe(noise), "versions": versions()}
    own |= {} if classes is None else {"classes": check_classes(classes)}
    write_tensors(path, tensors_of(model), _FORMAT, own)


def load(
    path: PathLike, *, noise: Noise | None = None, model: nnx.Module | None = None
) -> Checkpoint:
    """Reads what `save` wrote.

    Args:
        path: The file.
        noise: A noise to use instead of the stored one. It warns if the two differ.
        model: A network like the one that was saved, with any weights. A copy of it gets the stored
            ones. A network of your own needs this, since no file makes the library import code.
    """
    if model is not None:
        _check_module(model)
    tensors, header = read_tensors(path)
    content = _FORMAT.parse(header, path)
    with _reading("noise", path):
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
    classes, settings = None, {}
    if model is None:
        model = _build(content, tensors, path)
        settings = dict(model.settings)
    else:
        model = filled(model, tensors, path)
    if "classes" in content:
        with _reading("classes", path):
            classes = check_classes(content["classes"])
            if settings:
                _check_fit(classes, settings["num_classes"])
    # No tensor shows a setting such as `heads` or `levels`, so a default may be wrong unnoticed.
    for key, used in {"settings": settings, "noise": describe(trained) or {}}.items():
        if gaps := [f"{name}={used[name]}" for name in used if name not in content[key]]:
            warnings.warn(
                f"`{key}` in {path} is incomplete, so it is read with {', '.join(gaps)}.",
                stacklevel=2,
            )
    return Checkpoint(model=model, noise=chosen, classes=classes)


def _check_module(model: object) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a Flax NNX module, not {type(model).__name__}. Keep the weights of "
            "any other with Orbax."
        )


@contextlib.contextmanager
def _reading(key: str, path: PathLike) -> Iterator[None]:
    """Blames the file for an error in building something from one of its entries."""
    try:
        yield
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        reason = f"{error} is missing." if isinstance(error, KeyError) else error
        raise ValueError(f"`{key}` in {path} cannot be used: {reason}") from error


def _check_fit(classes: Classes, num_logits: int) -> Classes:
    """A list names every logit. A map may leave some out."""
    needed = count_logits(classes)
    if needed > num_logits or (needed < num_logits and not isinstance(classes, dict)):
        raise ValueError(f"`classes` is for {needed} logits, but the model has {num_logits}.")
    return classes


def _build(content: dict[str, Any], tensors: dict[str, Any], path: PathLike) -> Network:
    if content.get("own"):
        raise ValueError(
            f"{path} holds the weights of a network of your own, but not"
            " its code. Build it again: `load(path, model=network)`, or `--model "
            f"module:factory --checkpoint {path}`."
        )
    if (architecture := _ARCHITECTURES.get(content["architecture"])) is None:
        raise ValueError(f"{path} holds a {content['architecture']}. Upgrade smoothjax to read it.")
    with _reading("settings", path):
        _check_sizes(architecture, content["settings"], tensors)
        model = nnx.eval_shape(lambda: architecture(**content["settings"], rngs=nnx.Rngs(0)))
    slots = variables(model)
    check_tensors(tensors, slots, path)
    for name, variable in slots.items():
        variable.set_value(jnp.asarray(tensors[name]))
    model.eval()
    return model


def _check_sizes(architecture: type, settings: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Holds the settings that cost time or memory, even without weights, against the tensors.

    Each layer has a tensor, `Normalize` makes real arrays, and `BandNet` lists its bands, each of
    which has a row in a kernel.
    """
    entries = max((tensor.size for tensor in tensors.values()), default=0)
    shape = [int(side) for side in np.ravel(settings.get("input_shape", 0))]
    features = math.prod(shape if architecture is MLP else shape[2:])
    claims = [
        ("depth", settings.get("depth", 0), len(tensors)),
        ("hidden", np.size(settings.get("hidden", ())), len(tensors)),
        ("channels", settings.get("channels", 0), entries),
        ("input_shape", features, entries),
    ]
    if architecture is BandNet:
        side = max((max(tensor.shape, default=0) for tensor in tensors.values()), default=0)
        claims.append(("input_shape", shape[0] // settings.get("band", 8), side))
    for name, needed, held in claims:
        if name in settings and needed > held:
            raise ValueError(
                f"`{name}` is {settings[name]!s:.40}, which needs more weights than the file's "
                f"{len(tensors)} tensors hold."
            )
