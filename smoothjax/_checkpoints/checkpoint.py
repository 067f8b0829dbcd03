"""Checkpoints: a network with its weights, its preprocessing and its noise."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from smoothjax._cascades.cascade import Cascade
from smoothjax._data.classes import Classes, ClassesLike, check_classes, count_logits
from smoothjax._data.intake import ImageOptions, Intake, in_model_order, intake_of, measured
from smoothjax._devices.hosts import to_numpy
from smoothjax._devices.placing import put_like
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import (
    Format,
    check_tensors,
    describe,
    read_tensors,
    versions,
    write_tensors,
)
from smoothjax._networks.bandnet import BandNet
from smoothjax._networks.convnet import ConvNet
from smoothjax._networks.fastnet import FastNet
from smoothjax._networks.lenet import LeNet
from smoothjax._networks.mlp import MLP
from smoothjax._networks.network import Network, variables
from smoothjax._networks.resnet import ResNet
from smoothjax._networks.vit import ViT
from smoothjax._noise.base import Noise, check_noise, rebuild_noise
from smoothjax._validation import is_key, warn

_FORMAT = Format("smoothjax checkpoint", 4, {"architecture": str, "settings": dict, "noise": dict})
# The fields of an `Intake` that are stored, each with the type of its entries if it is a list.
_INTAKE = {
    "images": None, "label_column": None, "columns": str, "shape": int, "low": float, "high": float,
}  # fmt: skip
_ARCHITECTURES: dict[str, Any] = {
    kind.__name__: kind for kind in (BandNet, ConvNet, FastNet, LeNet, MLP, ResNet, ViT)
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What `load` returns.

    Attributes:
        model: The network, in evaluation mode.
        noise: The noise to certify it with.
        classes: The class names that were saved, or None.
    """

    model: Any = dataclasses.field(repr=False)
    noise: Noise
    classes: Classes | None = dataclasses.field(default=None, repr=False)

    @property
    def intake(self) -> Intake:
        """How its inputs are read. `like=` of `image_folder` and `read_table` applies that."""
        return intake_of(self.model)


def save(
    path: PathLike,
    model: nnx.Module | Cascade,
    noise: Noise,
    *,
    classes: ClassesLike | None = None,
    inputs: ArrayLike | None = None,
) -> None:
    """Writes an NNX network, and the noise it was trained for, as safetensors.

    `load` can rebuild a network of `smoothjax.models` from the file alone. For any other network,
    the file holds only the arrays, and you pass the network to `load` as `model`.

    The file is replaced in one step, so an interruption leaves the old one whole.

    Args:
        path: The file to write.
        model: The network, or a `Cascade` of networks of `smoothjax.models`.
        noise: The noise that it was trained for.
        classes: The names of the classes in the order of the logits, or a map from names to labels.
            `smoothjax certify` labels a folder of images by them.
        inputs: What it was trained on: an array, or the `inputs` of `image_folder` or `read_table`.
            The file then keeps their shape, range and classes, and how they were read. Without
            them, it keeps what a loaded `model` already knows.
    """
    check_noise(noise)
    if type(model) is not Cascade:
        _check_module(model)
    intake = intake_of(model) if inputs is None else measured(in_model_order(model, inputs))
    if classes is not None:
        intake = dataclasses.replace(intake, classes=check_classes(classes))
    write_checkpoint(path, model, noise, intake, own=not _is_ours(model))


def write_checkpoint(
    path: PathLike, model: Any, noise: Noise, intake: Intake, *, own: bool
) -> None:
    """`save`. With `own`, it leaves out the settings that would rebuild the network."""
    path = Path(path).expanduser()
    content: dict[str, Any] = {
        **({"architecture": type(model).__name__, "settings": {}} if own else _described(model)),
        "noise": describe(noise),
        "versions": versions(),
        "intake": {name: value for name in _INTAKE if (value := getattr(intake, name))},
    }
    if intake.classes is not None:
        content["classes"] = intake.classes
    if own:
        write_tensors(path, _tensors_of(model), _FORMAT, content | {"own": True})
        return
    if intake.classes is not None:
        _check_fit(intake.classes, _first_settings(content)["num_classes"])
    tensors = _weights(model)
    _build(content, tensors, path)  # Checks that it loads, before it replaces a good file.
    write_tensors(path, tensors, _FORMAT, content)


def load(
    path: PathLike,
    *,
    noise: Noise | None = None,
    model: Any = None,
    dtype: DTypeLike | None = None,
) -> Checkpoint:
    """Reads what `save` wrote.

    The model remembers how its inputs are read, and certifying refuses data that do not fit.

    Args:
        path: The file.
        noise: A noise to use instead of the stored one. It warns if the two differ.
        model: A network with the structure of the saved one. The result holds a copy of it with the
            stored weights. A network of your own needs this, since loading never imports code.
        dtype: The type to multiply in, such as `"bfloat16"`, in place of the stored one. That is
            another model, with certificates of its own.
    """
    if model is not None:
        if dtype is not None:
            raise ValueError("`dtype` is for networks of `smoothjax.models`. Give yours its own.")
        _check_module(model)
    tensors, header = read_tensors(path := Path(path).expanduser())
    content = _FORMAT.parse(header, path)
    with _reading("noise", path):
        trained = rebuild_noise(content["noise"])
    if noise is not None:
        check_noise(noise)
        if describe(noise) != content["noise"]:
            warn(
                f"{path} was trained for {trained or content['noise']}, not {noise}. The "
                "certificates will hold, but accuracy may suffer.",
            )
    if (chosen := noise or trained) is None:
        raise ValueError(
            f"{path} needs the noise {content['noise']}. Import the module that defines it first."
        )
    classes, own = None, model is not None
    if model is None:
        model = _build(content, tensors, path, dtype)
    else:
        model = _filled(model, tensors, path)
    if "classes" in content:
        with _reading("classes", path):
            classes = check_classes(content["classes"])
            if not own:
                _check_fit(classes, _first_settings(content)["num_classes"])
    _check_complete(content, "noise", describe(trained) or {}, path)
    with _reading("intake", path):
        intake = _parse_intake(content.get("intake", {}), classes)
    if intake != Intake():
        model.intake = intake
    return Checkpoint(model=model, noise=chosen, classes=classes)


def _is_ours(model: object) -> bool:
    """Whether `load` can build it from its settings. A cascade that it cannot is refused."""
    if type(model) is Cascade and not all(map(_is_ours, model.models)):
        raise TypeError(
            "A cascade can be saved only if each stage is a network of `smoothjax.models`. Save "
            "the others by themselves, and note the cascade's `margins`."
        )
    return type(model) in (Cascade, *_ARCHITECTURES.values())


def _described(model: Any) -> dict[str, Any]:
    if type(model) is not Cascade:
        return {"architecture": type(model).__name__, "settings": dict(model.settings)}
    stages = list(map(_described, model.models))
    return {"architecture": "Cascade", "settings": {"stages": stages, "average": model.average}}


def _weights(model: Any) -> dict[str, Any]:
    if type(model) is not Cascade:
        return {name: variable[...] for name, variable in variables(model).items()}
    stages = enumerate(map(_weights, model.models))
    named = {f"{number}.{name}": x for number, own in stages for name, x in own.items()}
    return named | {"margins": model.margins}


def _first_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Those of the network, or of a cascade's first."""
    settings = content["settings"]
    return _first_settings(settings["stages"][0]) if "stages" in settings else settings


def _check_complete(content: dict[str, Any], key: str, used: Iterable[str], path: PathLike) -> None:
    """No tensor shows a setting such as `heads` or `levels`, so a wrong default would pass."""
    if gaps := [name for name in used if name not in content[key]]:
        raise ValueError(f"`{key}` in {path} is damaged: it lacks {', '.join(gaps)}.")


def _parse_intake(stored: dict[str, Any], classes: Classes | None) -> Intake:
    fields: dict[str, Any] = {
        name: value if (kind := _INTAKE[name]) is None else tuple(map(kind, value))
        for name, value in dict(stored).items()
    }
    intake = Intake(classes=classes, **fields)
    if unknown := dict(intake.images).keys() - ImageOptions.__annotations__.keys():
        raise ValueError(f"images have no option {min(unknown)!r}.")
    if not len(intake.low) == len(intake.high) in (0, len(intake.columns) or 1):
        raise ValueError("`low` and `high` must have an entry for each column.")
    return intake


def _check_module(model: object) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a Flax NNX module, not {type(model).__name__}. Use Orbax to save "
            "the weights of other kinds of model."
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
    """Requires that a list of classes names every logit. A map may leave some out."""
    needed = count_logits(classes)
    if needed > num_logits or (needed < num_logits and not isinstance(classes, dict)):
        raise ValueError(f"`classes` is for {needed} logits, but the model has {num_logits}.")
    return classes


def _build(
    content: dict[str, Any], tensors: dict[str, Any], path: PathLike, dtype: DTypeLike | None = None
) -> Network | Cascade:
    if content.get("own"):
        raise ValueError(
            f"{path} holds the weights of a network of your own, but not its code. Pass the "
            "network too, with `load(path, model=network)` or `--model module:factory "
            f"--checkpoint {path}`."
        )
    if content["architecture"] == "Cascade":
        with _reading("settings", path):
            stages = [
                _build(stage, _under(f"{number}.", tensors), path, dtype)
                for number, stage in enumerate(content["settings"]["stages"])
            ]
            return Cascade(stages, tensors["margins"], average=bool(content["settings"]["average"]))
    settings = content["settings"] | ({} if dtype is None else {"dtype": jnp.dtype(dtype).name})
    if (architecture := _ARCHITECTURES.get(content["architecture"])) is None:
        raise ValueError(f"{path} holds a {content['architecture']}. Upgrade smoothjax to read it.")
    with _reading("settings", path):
        _check_sizes(architecture, content["settings"], tensors)
        model = nnx.eval_shape(lambda: architecture(**settings, rngs=nnx.Rngs(0)))
    slots = variables(model)
    halved = (k for k, x in tensors.items() if k.endswith("kernel") and x.dtype == np.float16)
    tensors = tensors | {name: tensors[name].astype(np.float32) for name in halved}
    check_tensors(tensors, slots, path)
    _check_complete(content, "settings", dict(model.settings), path)
    for name, variable in slots.items():
        variable.set_value(jnp.asarray(tensors[name]))
    model.eval()
    return model


def _under(prefix: str, tensors: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _check_sizes(architecture: type, settings: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Refuses settings too large for the file's tensors, before time or memory is spent on them.

    Even without weights, building a network makes its layers, the arrays of `Normalize` and the
    list of `BandNet`'s bands. In a valid file each layer has a tensor, and each band a kernel row.
    """
    entries = max((tensor.size for tensor in tensors.values()), default=0)
    shape = [int(side) for side in np.ravel(settings.get("input_shape", 0))]
    features = math.prod(shape if architecture is MLP else shape[2:])
    claims = [
        ("depth", settings.get("depth", 0), len(tensors)),
        ("hidden", np.size(settings.get("hidden", ())), len(tensors)),
        ("blocks", settings.get("blocks", 0) + np.size(settings.get("features", ())), len(tensors)),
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


def _tensors_of(model: nnx.Module) -> dict[str, np.ndarray]:
    """Every array of the model. A random key is stored as its raw key data."""
    return {name: to_numpy(leaf) for name, leaf in _named(nnx.state(model)).items()}


def _filled(model: nnx.Module, tensors: dict[str, np.ndarray], path: PathLike) -> nnx.Module:
    """A copy of the model that holds these arrays, in evaluation mode."""
    graph, state = nnx.split(model)
    leaves = _named(state)
    words = {name: jax.random.key_data(x) if is_key(x) else x for name, x in leaves.items()}
    check_tensors(tensors, {name: jax.typeof(x) for name, x in words.items()}, path)
    arrays = [put_like(leaf, tensors[name]) for name, leaf in leaves.items()]
    copy = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), arrays), copy=True)
    copy.eval()
    return copy


def _named(state: nnx.State) -> dict[str, jax.Array]:
    named = {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
    if len(named) < len(jax.tree.leaves(state)):
        raise ValueError("Two arrays of `model` have the same path. Use no dots in its dict keys.")
    return named
