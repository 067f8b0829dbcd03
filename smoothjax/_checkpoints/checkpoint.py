"""`save` and `load`: a network with its weights, its preprocessing and its noise, in one file.

The file is safetensors, with JSON in its header. That describes a bundled network well enough to
rebuild it, and so it does a quantised model. Of any other network only the arrays are kept, since
loading never runs a file's code.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from smoothjax._cascades.cascade import Cascade
from smoothjax._checkpoints.rebuilding import (
    check_complete,
    count_outputs,
    dotted_name,
    is_bundled,
    reading,
    rebuild,
    rebuilds_alike,
    stored_form,
)
from smoothjax._data.classes import Classes, ClassesLike, check_classes, count_logits
from smoothjax._data.intake import ImageOptions, Intake, has_room_for_intake, intake_of, measured
from smoothjax._data.matching import for_training
from smoothjax._data.suiting import check_kept_clean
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
from smoothjax._noise.base import Noise, check_noise, rebuild_noise
from smoothjax._program.foreign import refuse_estimator
from smoothjax._quantization.quantized_model import Quantized
from smoothjax._validation import is_key, warn

_FORMAT = Format("smoothjax checkpoint", 5, {"architecture": str, "settings": dict, "noise": dict})
# The fields of an `Intake` that are stored, each with the type of its entries if it is a list.
_INTAKE: dict[str, Callable[[Any], Any] | None] = {
    "images": None,
    "label_column": None,
    "columns": str,
    "categories": lambda texts: tuple(map(str, texts)),
    "titles": str,
    "spread": float,
    "context": str,
    "shape": int,
    "low": float,
    "high": float,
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
    model: nnx.Module | Cascade | Quantized,
    noise: Noise,
    *,
    classes: ClassesLike | None = None,
    inputs: ArrayLike | None = None,
) -> None:
    """Writes an NNX network or a quantised model, and its noise, as safetensors.

    `load` can rebuild three kinds of model from the file alone: a network of `smoothjax.models`,
    even with a new head; a model of `from_transformers` that runs in JAX; and what `quantize` made
    of any JAX model. For any other network, the file holds only the arrays, and you pass the
    network to `load` as `model`. That is also the case if you have changed one of our networks into
    something that its constructor cannot build, and you then get a warning.

    The file is replaced in one step, so an interruption leaves the old one whole.

    Args:
        path: The file to write.
        model: The network, a `Quantized`, or a `Cascade` of those or of networks of
            `smoothjax.models`.
        noise: The noise that it was trained for.
        classes: The names of the classes in the order of the logits, or a map from names to labels.
            `smoothjax certify` labels a folder of images by them.
        inputs: What it was trained on: an array, or the `inputs` of `image_folder` or `read_table`.
            The file then keeps their shape, range, categories and classes, and how they were read.
            Without them, it keeps what a loaded `model` already knows.
    """
    check_noise(noise)
    if type(model) not in (Cascade, Quantized):
        _check_module(model)
    intake = intake_of(model) if inputs is None else measured(for_training(model, inputs))
    intake = dataclasses.replace(intake, context=intake_of(model).context)
    check_kept_clean(intake, noise)
    if classes is not None:
        intake = dataclasses.replace(intake, classes=check_classes(classes))
    if intake.classes is not None:
        num_logits = count_outputs(model)
        inherited = classes is None and inputs is None
        if inherited and not _name_the_logits(intake.classes, num_logits):
            intake = dataclasses.replace(intake, classes=None)  # They were those of an old head.
        _check_names(intake.classes, num_logits)

    own = not rebuilds_alike(model)
    if own and type(model) is Cascade:
        raise TypeError(
            "A cascade can be saved only if each stage is quantised, or is a network of "
            "`smoothjax.models` as its constructor builds it. Save each by itself, and note the "
            "cascade's `margins`."
        )
    write_checkpoint(path, model, noise, intake, own=own)
    if own and is_bundled(model):
        warn(
            f"This {type(model).__name__} was changed into a network that its constructor cannot "
            f"build, so {path} holds only its weights. To load them, make the same changes, and "
            "call `load(path, model=network)`."
        )


def write_checkpoint(
    path: PathLike, model: Any, noise: Noise, intake: Intake, *, own: bool
) -> None:
    """Writes the file. With `own`, it leaves out the settings that would rebuild the network."""
    content: dict[str, Any]
    if own:
        content = {"architecture": type(model).__name__, "settings": {}, "own": True}
        tensors = {name: to_numpy(leaf) for name, leaf in _named(nnx.state(model)).items()}
    else:
        content, tensors = stored_form(model)
    content["noise"] = describe(noise)
    content["versions"] = versions()
    content["intake"] = {name: getattr(intake, name) for name in _INTAKE if getattr(intake, name)}
    if intake.classes is not None:
        content["classes"] = intake.classes
    write_tensors(Path(path).expanduser(), tensors, _FORMAT, content)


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
    path = Path(path).expanduser()
    tensors, header = read_tensors(path)
    content = _FORMAT.parse(header, path)
    noise = _chosen_noise(noise, content["noise"], path)

    num_logits = None
    if model is not None:
        if content["architecture"] == "Quantized" and not content.get("own"):
            raise ValueError(
                f"{path} holds a whole quantised model. Open it by itself, with `load(path)` or "
                f"`--model {path}`."
            )
        model = _filled(model, tensors, path)
    elif content.get("own"):
        raise ValueError(
            f"{path} holds the weights of a network of your own, but not its code. Pass the "
            "network too, with `load(path, model=network)` or `--model module:factory "
            f"--checkpoint {path}`."
        )
    else:
        model = rebuild(content, tensors, path, dtype)
        num_logits = _stored_num_logits(content["settings"])

    classes = None
    if "classes" in content:
        with reading("classes", path):
            classes = check_classes(content["classes"])
            _check_names(classes, num_logits)
    with reading("intake", path):
        intake = _parse_intake(content.get("intake", {}), classes)
    if intake != Intake() and has_room_for_intake(model):
        model.intake = intake
    return Checkpoint(model=model, noise=noise, classes=classes)


def _chosen_noise(given: Noise | None, stored: dict[str, Any], path: Path) -> Noise:
    with reading("noise", path):
        trained = rebuild_noise(stored)  # None for a family that has not been imported.
    check_complete("noise", stored, describe(trained) or {}, path)
    if given is None:
        if trained is None:
            raise ValueError(
                f"{path} needs the noise {stored}. Import the module that defines it first."
            )
        return trained
    check_noise(given)
    if describe(given) != stored:
        warn(
            f"{path} was trained for {trained or stored}, not {given}. The certificates will "
            "hold, but accuracy may suffer.",
        )
    return given


def _stored_num_logits(settings: dict[str, Any]) -> int:
    """That of the network, which may be inside a classifier or the first of a cascade."""
    if "stages" in settings:
        return _stored_num_logits(settings["stages"][0]["settings"])
    if "network" in settings:
        return _stored_num_logits(settings["network"]["settings"])
    return settings["num_classes"]


def _parse_intake(stored: dict[str, Any], classes: Classes | None) -> Intake:
    fields: dict[str, Any] = {}
    for name, value in dict(stored).items():
        kind = _INTAKE[name]
        fields[name] = value if kind is None else tuple(map(kind, value))
    intake = Intake(classes=classes, **fields)
    unknown = dict(intake.images).keys() - ImageOptions.__annotations__.keys()
    if unknown:
        raise ValueError(f"images have no option {min(unknown)!r}.")
    if not len(intake.low) == len(intake.high) in (0, len(intake.columns) or 1):
        raise ValueError("`low` and `high` must have an entry for each column.")
    if {len(intake.categories), len(intake.spread)} - {0, len(intake.columns)}:
        raise ValueError("`categories` and `spread` must have an entry for each column.")
    return intake


def _check_module(model: object) -> None:
    refuse_estimator(model)
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a Flax NNX module, not {type(model).__name__}. Use Orbax to save "
            "the weights of other kinds of model."
        )


def _name_the_logits(classes: Classes, num_logits: int | None) -> bool:
    """A list of classes must name every logit. A map may leave some out."""
    if num_logits is None:
        return True
    if isinstance(classes, dict):
        return count_logits(classes) <= num_logits
    return count_logits(classes) == num_logits


def _check_names(classes: Classes | None, num_logits: int | None) -> None:
    if classes is not None and not _name_the_logits(classes, num_logits):
        raise ValueError(
            f"`classes` is for {count_logits(classes)} logits, but the model has {num_logits}."
        )


def _filled(model: nnx.Module, tensors: dict[str, np.ndarray], path: PathLike) -> nnx.Module:
    """A copy of the model that holds these arrays, in evaluation mode."""
    structure, state = nnx.split(model)
    leaves = _named(state)
    # A random key is stored as its raw key data.
    wanted = {
        name: jax.typeof(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for name, leaf in leaves.items()
    }
    check_tensors(tensors, wanted, path)
    arrays = [put_like(leaf, tensors[name]) for name, leaf in leaves.items()]
    copy = nnx.merge(structure, jax.tree.unflatten(jax.tree.structure(state), arrays), copy=True)
    copy.eval()
    return copy


def _named(state: nnx.State) -> dict[str, jax.Array]:
    named = {dotted_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    if len(named) < len(jax.tree.leaves(state)):
        raise ValueError("Two arrays of `model` have the same path. Use no dots in its dict keys.")
    return named
