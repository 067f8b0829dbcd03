"""From a bundled network to settings and tensors, and back.

A network remembers the arguments of its constructor, but it may have been changed since: given a
new head, say. So `stored_form` reads what it can from the network as it is now, and
`rebuilds_alike` then checks that a network built from that description computes the same.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._cascades.cascade import Cascade
from smoothjax._checkpoints.of_classifier import describe_preparation, with_preparation
from smoothjax._checkpoints.of_quantized import flatten_quantized, rebuild_quantized
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import check_tensors
from smoothjax._networks.bandnet import BandNet
from smoothjax._networks.convnet import ConvNet
from smoothjax._networks.deepnet import DeepNet
from smoothjax._networks.fastnet import FastNet
from smoothjax._networks.lenet import LeNet
from smoothjax._networks.mlp import MLP
from smoothjax._networks.network import Network, plain_setting, variables
from smoothjax._networks.prepared import Classifier
from smoothjax._networks.resnet import ResNet
from smoothjax._networks.vit import ViT
from smoothjax._quantization.quantized_model import Quantized

Description = dict[str, Any]  # An "architecture" and its "settings", as the file has them.
Tensors = dict[str, Any]

# A file names a class and never its module, so classes may move.
_ARCHITECTURES: dict[str, Any] = {
    kind.__name__: kind for kind in (BandNet, ConvNet, DeepNet, FastNet, LeNet, MLP, ResNet, ViT)
}
_PUBLIC_SETTINGS = ("input_shape", "mirror", "pooling")  # A network reads these on each call.
_ANY_SIDE = 32  # Of the images with which a network is traced if it takes every size.
# What code raises when it is given settings or layers that do not fit.
_MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def is_bundled(model: object) -> bool:
    """Whether it is a network of `smoothjax.models`. A subclass is not."""
    return type(model) in _ARCHITECTURES.values()


def stored_form(model: Any) -> tuple[Description, Tensors]:
    """What a file holds of a model that `rebuilds_alike`."""
    if type(model) is Quantized:
        settings, tensors = flatten_quantized(model)
    elif type(model) is Classifier:
        description, own = stored_form(model.network)
        settings = {"network": description} | describe_preparation(model)
        tensors = {f"network.{name}": tensor for name, tensor in own.items()}
    elif type(model) is Cascade:
        settings = {"stages": [], "average": model.average}
        tensors = {"margins": model.margins}
        for number, (description, own) in enumerate(map(stored_form, model.models)):
            settings["stages"].append(description)
            tensors |= {f"{number}.{name}": tensor for name, tensor in own.items()}
    else:
        settings = _present_settings(model)
        tensors = {name: variable[...] for name, variable in variables(model).items()}
    return {"architecture": type(model).__name__, "settings": settings}, tensors


def rebuilds_alike(model: Any) -> bool:
    """Whether `rebuild` gives a model that computes the same, operation for operation."""
    if type(model) is Cascade:
        return all(map(rebuilds_alike, model.models))
    if type(model) is Classifier:
        return type(model.network) in (ResNet, ViT) and rebuilds_alike(model.network)
    if not is_bundled(model):
        return type(model) is Quantized
    try:
        rebuilt = rebuild(*stored_form(model), "the model")
        return str(_traced(rebuilt)) == str(_traced(model))
    except _MISFITS:
        return False


def count_outputs(model: Any) -> int | None:
    """The logits that a bundled network or a cascade now gives. None if it cannot be told."""
    if type(model) is Cascade:
        return count_outputs(model.models[0])
    if type(model) is Classifier:
        return count_outputs(model.network)
    if type(model) is Quantized:
        return model._program.output.shape[-1]
    if not is_bundled(model):
        return None
    try:
        return _traced(model).out_avals[0].shape[-1]
    except _MISFITS:
        return None


def rebuild(
    description: Description, tensors: Tensors, path: PathLike, dtype: DTypeLike | None = None
) -> Network | Classifier | Cascade | Quantized:
    """The described model with these weights, in evaluation mode. Errors blame `path`."""
    if description["architecture"] == "Cascade":
        return _rebuild_cascade(description["settings"], tensors, path, dtype)
    if description["architecture"] == "Quantized":
        return _rebuild_quantized(description["settings"], tensors, path, dtype)
    if description["architecture"] == "Classifier":
        return _rebuild_classifier(description["settings"], tensors, path, dtype)
    architecture = _ARCHITECTURES.get(description["architecture"])
    if architecture is None:
        raise ValueError(
            f"{path} holds a {description['architecture']}. Upgrade smoothjax to read it."
        )
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(
            f"`dtype` must be a type of float, not {jnp.dtype(dtype).name}. For int8, pass the "
            "loaded model to `quantize`."
        )
    settings = dict(description["settings"])
    if architecture is FastNet:
        settings.setdefault("mirror", False)  # Release 0.3.0 wrote it only where it was true.
    chosen = settings if dtype is None else settings | {"dtype": jnp.dtype(dtype).name}
    with reading("settings", path):
        _check_sizes(architecture, settings, tensors)
        model = nnx.eval_shape(lambda: architecture(**chosen, rngs=nnx.Rngs(0)))
    slots = variables(model)
    check_tensors(tensors, slots, path)
    check_complete("settings", settings, dict(model.settings), path)
    for name, variable in slots.items():
        variable.set_value(jnp.asarray(tensors[name], _type_when_loaded(name, tensors[name])))
    model.eval()
    return model


@contextlib.contextmanager
def reading(entry: str, path: PathLike) -> Iterator[None]:
    """Blames the file for an error in building something from one of its entries."""
    try:
        yield
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        reason = f"{error} is missing." if isinstance(error, KeyError) else error
        raise ValueError(f"`{entry}` in {path} cannot be used: {reason}") from error


def check_complete(entry: str, stored: dict[str, Any], used: Iterable[str], path: PathLike) -> None:
    """No tensor shows a setting such as `heads` or `levels`, so a wrong default would pass."""
    gaps = [name for name in used if name not in stored]
    if gaps:
        raise ValueError(f"`{entry}` in {path} is damaged: it lacks {', '.join(gaps)}.")


def _present_settings(network: Any) -> dict[str, Any]:
    """The constructor's arguments, brought up to date with the usual changes to a network."""
    settings = dict(network.settings)
    for name in settings.keys() & vars(network).keys() & set(_PUBLIC_SETTINGS):
        settings[name] = plain_setting(name, getattr(network, name))
    if hasattr(network, "layers"):
        *hidden, settings["num_classes"] = (layer.kernel.shape[-1] for layer in network.layers)
        settings["hidden"] = tuple(hidden)
    else:
        settings["num_classes"] = network.head.kernel.shape[-1]
    if isinstance(network, ViT):
        settings["depth"] = len(network.blocks)
    return settings


def _traced(network: Any) -> Any:
    """The operations of a bundled network in evaluation mode, with its weights as arguments."""
    settings = dict(network.settings)
    shape = getattr(network, "input_shape", settings.get("input_shape"))
    if shape is None:
        shape = (_ANY_SIDE, _ANY_SIDE, settings["channels"])
    structure, state = nnx.split(network)

    def abstract(path: Any, array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, _type_when_loaded(dotted_name(path), array))

    def call(state: nnx.State, *arguments: jax.Array) -> jax.Array:
        copy = nnx.merge(structure, state, copy=True)
        copy.eval()
        return copy(*arguments)

    arguments = [jax.ShapeDtypeStruct((2, *np.ravel(shape).tolist()), jnp.float32)]
    if settings.get("context_size"):
        arguments.append(jax.ShapeDtypeStruct((2, settings["context_size"]), jnp.float32))
    return jax.make_jaxpr(call)(jax.tree.map_with_path(abstract, state), *arguments)


def dotted_name(path: Any) -> str:
    """The name in a file, such as `layers.0.kernel`, of the leaf at this path of an `nnx.State`."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _type_when_loaded(name: str, tensor: Any) -> np.dtype:
    """A kernel may be stored in float16 to halve the file, and is still used in float32."""
    if name.endswith("kernel") and tensor.dtype == np.float16:
        return np.dtype(np.float32)
    return jax.dtypes.canonicalize_dtype(tensor.dtype)


def _rebuild_cascade(
    settings: dict[str, Any], tensors: Tensors, path: PathLike, dtype: DTypeLike | None
) -> Cascade:
    with reading("settings", path):
        stages = [
            rebuild(stage, _under(f"{number}.", tensors), path, dtype)
            for number, stage in enumerate(settings["stages"])
        ]
        return Cascade(stages, tensors["margins"], average=bool(settings["average"]))


def _rebuild_classifier(
    settings: dict[str, Any], tensors: Tensors, path: PathLike, dtype: DTypeLike | None
) -> Classifier:
    with reading("settings", path):
        description = settings["network"]
        if description["architecture"] not in ("ResNet", "ViT"):
            raise ValueError("`network` must be a ResNet or a ViT.")
        network = rebuild(description, _under("network.", tensors), path, dtype)
        return with_preparation(network, settings)


def _rebuild_quantized(
    settings: dict[str, Any], tensors: Tensors, path: PathLike, dtype: DTypeLike | None
) -> Quantized:
    with reading("settings", path):
        model = rebuild_quantized(settings, tensors)
    if dtype is not None and jnp.dtype(dtype).name != model.dtype:
        raise ValueError(
            f"{path} holds a model that was quantised to {model.dtype}, which takes no other "
            "`dtype`. Leave that out, or start from the original."
        )
    return model


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _check_sizes(architecture: type, settings: dict[str, Any], tensors: Tensors) -> None:
    """Refuses settings too large for the file's tensors, before time or memory is spent on them.

    Even without weights, building a network makes its layers, the arrays of `Normalize` and the
    list of `BandNet`'s bands. In a valid file each layer has a tensor, and each band a kernel row.
    """

    def require(name: str, *, needed: int, held: int) -> None:
        if name in settings and needed > held:
            raise ValueError(
                f"`{name}` is {settings[name]!s:.40}, which needs more weights than the file's "
                f"{len(tensors)} tensors hold."
            )

    convolutions = settings.get("blocks", 0) + np.size(settings.get("features", ()))
    require("depth", needed=settings.get("depth", 0), held=len(tensors))
    require("depths", needed=sum(settings.get("depths", ())), held=len(tensors))
    require("hidden", needed=np.size(settings.get("hidden", ())), held=len(tensors))
    require("blocks", needed=convolutions, held=len(tensors))

    most_entries = max((tensor.size for tensor in tensors.values()), default=0)
    shape = [int(side) for side in np.ravel(settings.get("input_shape", 0))]
    normalised = shape if architecture is MLP else shape[2:]  # The others do it by channel.
    require("context_size", needed=settings.get("context_size", 0), held=most_entries)
    require("channels", needed=settings.get("channels", 0), held=most_entries)
    require("input_shape", needed=math.prod(normalised), held=most_entries)
    if architecture is BandNet:
        longest = max((max(tensor.shape, default=0) for tensor in tensors.values()), default=0)
        require("input_shape", needed=shape[0] // settings.get("band", 8), held=longest)
