"""How a model's inputs are read, and the refusal of data that were read in another way."""

import dataclasses
import math
from typing import Any, TypedDict

import jax
import numpy as np
from flax import nnx

from smoothjax._data.classes import Classes, candidate_labels, whole_number
from smoothjax._data.loaders import is_loader
from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import is_traced

GEOMETRY = ("resize", "crop", "image_size")
BILINEAR, BICUBIC = 2, 3  # The values of `resample`.
_SLACK = 0.5  # Pixels may be so far outside [0, 1], as after a perturbation or a sharp resizing.
_SAMPLE = 256  # Inputs by which the scale of a data set is judged.
_ENOUGH = 32  # Entries from which it is no accident that all lie in [0, 1].
_AS_IS = (
    "If these inputs are what you mean, pass `--as-is`, or in Python set `model.intake = None`."
)


class ImageOptions(TypedDict, total=False):
    """The options of `image_folder` that decide the pixels.

    Attributes:
        resize: A preprocessor of Hugging Face may also give a height and a width.
        resample: Pillow's number for the filter of such a preprocessor.
    """

    resize: int | list[int]
    crop: int
    image_size: int
    channels: int
    background: str
    upright: bool
    resample: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Intake:
    """How some inputs were read. A model keeps that of its training data as `intake`.

    Attributes:
        guessed: Whether the classes are the data's own names, sorted for lack of anything better.
        columns: The columns of a table, in the order of the features.
        shape: That of one input.
        low: The least entry, or for a table that of each column. `high` is the greatest.
    """

    classes: Classes | None = None
    guessed: bool = False
    images: ImageOptions = dataclasses.field(default_factory=lambda: ImageOptions())
    columns: tuple[str, ...] = ()
    label_column: str | None = None
    shape: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    def __hash__(self) -> int:  # It is a static part of a module.
        return hash((self.columns, self.shape, self.low, self.high))

    def check_pixels(self, inputs: jax.Array | np.ndarray) -> None:
        """Refuses images far outside [0, 1] if the model's own were inside.

        A few entries may be, as after an attack.
        """
        if not self.low or self.columns or self.low[0] < 0 or self.high[0] > 1:
            return
        with jax.ensure_compile_time_eval():
            many = inputs.ndim == 4 and inputs.size and (abs(inputs - 0.5) > 1).mean() > 0.05
            problem = many and off_scale(inputs)
        if problem:
            raise ValueError(f"The model takes pixels from 0 to 1, but {problem} {_AS_IS}")


PIXELS = Intake(low=(0.0,), high=(1.0,))


def scaled_size(height: int, width: int, resize: int | list[int]) -> tuple[int, int]:
    """The size after `resize`. As in torchvision, the longer side is rounded down."""
    if isinstance(resize, list):
        return resize[0], resize[1]
    return resize * height // min(height, width), resize * width // min(height, width)


def intake_of(holder: object) -> Intake:
    """That of a model, a checkpoint or a data set. It is blank if they have none."""
    if isinstance(holder, nnx.Sequential) and holder.layers and not hasattr(holder, "intake"):
        last = intake_of(holder.layers[-1])
        return dataclasses.replace(intake_of(holder.layers[0]), classes=last.classes)
    found = getattr(holder, "intake", None)
    return found if isinstance(found, Intake) else Intake()


def admitted(model: object, inputs: Any) -> Any:
    """The inputs as the model takes them. Each public function that runs a model starts here."""
    if hasattr(inputs, "ndim") and not is_traced(inputs):
        intake_of(model).check_pixels(inputs)
    return inputs


def intake_like(model: object) -> Intake:
    """That of a loader's argument `like`."""
    if model is not None and not (callable(model) or hasattr(model, "intake")):
        raise TypeError(f"`like` must be a model or a checkpoint, not a {type(model).__name__}.")
    return intake_of(model)


def measured(inputs: Any) -> Intake:
    """What a checkpoint keeps of the inputs that its model was trained on."""
    if not hasattr(inputs, "shape"):
        raise TypeError(
            "`inputs` must be an array, or the `inputs` of `image_folder` or `read_table`, not a "
            f"{type(inputs).__name__}."
        )
    intake = dataclasses.replace(intake_of(inputs), shape=tuple(inputs.shape[1:]), guessed=False)
    if intake.low or (array := np.asarray(inputs)).dtype.kind != "f" or not array.size:
        return intake
    axis = 0 if intake.columns else None
    low, high = (tuple(np.ravel(end(array, axis)).tolist()) for end in (np.nanmin, np.nanmax))
    return dataclasses.replace(intake, low=low, high=high)


def off_scale(pixels: jax.Array | np.ndarray) -> str | None:
    """The end of an error message, if images are far outside [0, 1]."""
    if not pixels.size:
        return None
    low, high = float(pixels.min()), float(pixels.max())
    if not (low < -_SLACK or high > 1 + _SLACK) or not math.isfinite(high - low):
        return None
    advice = "Divide them by 255, or save them as uint8."
    if low < 0 or high > 255:
        advice = (
            "Noise on normalised images gives radii in other units than pixels. Pass the pixels, "
            "and normalise inside the model, as `from_transformers` does."
        )
    return f"the inputs run from {low:.3g} to {high:.3g}. {advice}"


def sample_of(inputs: Any) -> np.ndarray:
    """Evenly spaced rows of an array."""
    return to_numpy(inputs[:: len(inputs) // _SAMPLE + 1])


def check_data(model: object, inputs: Any, listed: object, num_logits: int) -> None:
    """Refuses a data set whose labels, size or scale are not those that the model is for.

    Args:
        inputs: As the caller gave them.
        listed: The `classes` of a data set whose items bring their labels, as in torchvision.
    """
    wanted, given = intake_of(model), intake_of(inputs)
    if is_loader(inputs):
        listed = getattr(getattr(inputs, "dataset", None), "classes", None)
    if given.classes is None and isinstance(listed, list | tuple):
        given = dataclasses.replace(given, classes=tuple(map(str, listed)), guessed=True)
    if isinstance(given.classes, tuple) and given.classes != wanted.classes:
        _check_class_order(given.classes, given.guessed, wanted.classes, num_logits)
    if wanted.columns and given.columns and wanted.columns != given.columns:
        raise ValueError(
            f"The table has the columns {given.columns}, but the model was trained on "
            f"{wanted.columns}. Pass `like=model` to `read_table`, and choose no others. {_AS_IS}"
        )
    if wanted.shape and hasattr(inputs, "shape"):
        _check_size(wanted, given.images, tuple(inputs.shape[1:]))
    if not wanted.low or not getattr(inputs, "is_fully_addressable", True):
        return
    if given.low or getattr(inputs, "dtype", None) == np.uint8:  # These are scaled to [0, 1].
        _check_scale(
            wanted, np.linspace(np.clip(wanted.low[0], 0, 1), min(*wanted.high, 1), _ENOUGH)
        )
    elif hasattr(inputs, "__array__") and all(getattr(inputs, "shape", ()) or [0]):
        _check_scale(wanted, sample_of(inputs))


def _check_class_order(
    names: tuple[str, ...], guessed: bool, known: Classes | None, num_logits: int
) -> None:
    advice = (
        "List all of the model's classes in the order of its logits, or map each name to its "
        "label, with `--classes`, or with `classes=` of `image_folder` or `read_table`. For "
        "another kind of data set, pass `labels`."
    )
    if guessed and known is not None:
        found = candidate_labels(names, known)
        for label, name in enumerate(names):
            if found[name] and label not in found[name]:
                raise ValueError(
                    f"The data give {name!r} the label {label}, but the model gives it "
                    f"{min(found[name])}. Read them with `like=model`. Or: {advice}"
                )
    if len(names) == num_logits:
        return
    if guessed or any(whole_number(name) != label for label, name in enumerate(names)):
        raise ValueError(
            f"The data set has {len(names)} classes, but the model has {num_logits} logits, so the "
            f"labels may be shifted. {advice}"
        )


def _check_size(wanted: Intake, given: ImageOptions, shape: tuple[int, ...]) -> None:
    old, new = ({k: v for k, v in x.items() if k in GEOMETRY} for x in (wanted.images, given))
    needed = ["background", "upright", *([] if new else GEOMETRY)]
    forgotten = [name for name in needed if name in wanted.images and name not in given]
    if given and forgotten:
        raise ValueError(
            f"The model's own images were read with `{'`, `'.join(forgotten)}`, but these are not. "
            "Pass `like=model` to `image_folder`."
        )
    images = len(shape) == len(wanted.shape) == 3
    if images and new in ({}, old) and sorted(shape) != sorted(wanted.shape):
        raise ValueError(
            f"The model was trained on inputs of shape {wanted.shape}, but these have {shape}. "
            f"`--image-size` or `image_size=` scales a folder's images. {_AS_IS}"
        )


def _check_scale(wanted: Intake, sample: np.ndarray) -> None:
    """A few outliers pass. Another unit moves many entries, or most of one column."""
    if sample.dtype.kind != "f":
        return
    low, high = np.array(wanted.low), np.array(wanted.high)
    if wanted.columns and sample.shape[1:] == low.shape:
        width = np.where(high > low, high - low, np.inf)
        outside = (sample < low - width) | (sample > high + width)
        if len(moved := np.flatnonzero(outside.sum(0) > max(len(sample) / 2, 1))):
            i = moved[0]
            raise ValueError(
                f"The model was trained on {wanted.columns[i]!r} from {low[i]:.3g} to "
                f"{high[i]:.3g}, but these values run from {sample[:, i].min():.3g} to "
                f"{sample[:, i].max():.3g}. Give the column the same unit. {_AS_IS}"
            )
    least, most = low.min(), high.max()
    slack = _SLACK * (most - least)
    outside = (sample < least - slack) | (sample > most + slack)
    larger = outside.sum() > max(sample.size / 100, 1)
    inside = sample.size >= _ENOUGH and sample.min() >= 0 and 0 < sample.max() <= 1
    normalised = len(wanted.shape) == 3 and least < -_SLACK
    if larger or (inside and (most >= 16 or normalised)):
        raise ValueError(
            f"The model was trained on inputs from {least:.3g} to {most:.3g}, but these run from "
            f"{sample.min():.3g} to {sample.max():.3g}. Scale them in the same way. {_AS_IS}"
        )
