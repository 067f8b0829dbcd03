"""The refusal of data whose labels, size or scale are not those that a model is for.

The public functions compare their inputs with the model's `Intake` before anything runs. `admitted`
does so for a batch. For a data set, `in_model_order` comes first and `check_data` follows.
"""

import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np

from smoothjax._data.classes import Classes, candidate_labels, whole_number
from smoothjax._data.intake import AS_IS, GEOMETRY, ImageOptions, Intake, intake_of
from smoothjax._data.matching import in_model_order
from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import from_tensor, is_traced

_SLACK = 0.5  # Pixels may be so far outside [0, 1], as after a perturbation or a sharp resizing.
_SAMPLE = 256  # Inputs by which the scale of a data set is judged.
_ENOUGH = 32  # Entries from which it is no accident that all lie in [0, 1].


def admitted(model: object, inputs: Any) -> Any:
    """The inputs as the model takes them. Each public function that runs a model starts here.

    A table's columns are matched with the model's by name. Images on another scale than the
    model's are refused. Traced inputs pass as they are.
    """
    inputs = in_model_order(model, inputs)
    if intake_of(model).takes_pixels and not is_traced(inputs):
        array = from_tensor(inputs)
        if isinstance(array, list):
            array = to_numpy(array)
        if isinstance(array, np.ndarray | jax.Array):
            check_pixel_range(model, array)
    return inputs


def check_pixel_range(model: object, inputs: jax.Array | np.ndarray) -> None:
    """Refuses images far outside [0, 1] if the model's own were inside.

    A few entries may be, as after an attack.
    """
    if not intake_of(model).takes_pixels or inputs.ndim != 4 or not inputs.size:
        return
    with jax.ensure_compile_time_eval():  # The inputs may be a constant under `jit`.
        share_outside = (abs(inputs - 0.5) > 0.5 + _SLACK).mean()
        problem = off_scale(inputs) if share_outside > 0.05 else None
    if problem:
        raise ValueError(f"The model takes pixels from 0 to 1, but {problem} {AS_IS}")


def off_scale(pixels: jax.Array | np.ndarray) -> str | None:
    """The end of an error message, if images are far outside [0, 1]."""
    if not pixels.size:
        return None
    low = float(pixels.min())
    high = float(pixels.max())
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
        inputs: As the caller gave them, after `in_model_order`.
        listed: The `classes` of a data set whose items bring their labels, as in torchvision.
    """
    wanted = intake_of(model)
    given = intake_of(inputs)
    if given.classes is None and isinstance(listed, list | tuple):
        given = dataclasses.replace(given, classes=tuple(map(str, listed)), guessed=True)
    if isinstance(given.classes, tuple) and given.classes != wanted.classes:
        _check_class_order(given.classes, given.guessed, wanted.classes, num_logits)
    if wanted.shape and hasattr(inputs, "shape"):
        _check_size(wanted, given.images, tuple(inputs.shape[1:]))
    if not wanted.low or not getattr(inputs, "is_fully_addressable", True):
        return
    shape = getattr(inputs, "shape", ())
    if given.low or getattr(inputs, "dtype", None) == np.uint8:
        # These are scaled to [0, 1]. The part of it that the model knows stands for them.
        darkest = np.clip(wanted.low[0], 0, 1)
        brightest = min(*wanted.high, 1)
        _check_scale(wanted, np.linspace(darkest, brightest, _ENOUGH))
    elif hasattr(inputs, "__array__") and shape and all(shape):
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
    """Refuses images that were read without the model's options, or that have another size."""
    trained_geometry = _geometry(wanted.images)
    geometry = _geometry(given)
    needed = ["background", "upright"]
    # Scaling would not change images that have the size already.
    is_scaled = shape == wanted.shape and trained_geometry == {"image_size": shape[0]}
    if not geometry and not is_scaled:
        needed += GEOMETRY
    forgotten = [name for name in needed if name in wanted.images and name not in given]
    if given and forgotten:
        raise ValueError(
            f"The model's own images were read with `{'`, `'.join(forgotten)}`, but these are not. "
            "Pass `like=model` to `image_folder`."
        )
    are_images = len(shape) == len(wanted.shape) == 3
    resized_on_purpose = geometry not in ({}, trained_geometry)
    # Sorted, since the channels may be first or last.
    if are_images and not resized_on_purpose and sorted(shape) != sorted(wanted.shape):
        raise ValueError(
            f"The model was trained on inputs of shape {wanted.shape}, but these have {shape}. "
            f"`--image-size` or `image_size=` scales a folder's images. {AS_IS}"
        )


def _geometry(options: ImageOptions) -> dict[str, object]:
    return {name: value for name, value in options.items() if name in GEOMETRY}


def _check_scale(wanted: Intake, sample: np.ndarray) -> None:
    """A few outliers pass. Another unit moves many entries, or most of one column."""
    if sample.dtype.kind != "f":
        return
    if wanted.columns and sample.shape[1:] == (len(wanted.low),):
        _check_column_units(wanted, sample)
    if wanted.categories:  # Codes have no scale, and each other column has been judged by itself.
        return

    least = min(wanted.low)
    most = max(wanted.high)
    slack = _SLACK * (most - least)
    outside = (sample < least - slack) | (sample > most + slack)
    too_large = outside.sum() > max(sample.size / 100, 1)

    # Pixels in [0, 1] lie within the range of a model for bytes or for normalised images.
    in_unit_range = sample.size >= _ENOUGH and sample.min() >= 0 and 0 < sample.max() <= 1
    normalised = len(wanted.shape) == 3 and least < -_SLACK
    too_small = in_unit_range and (most >= 16 or normalised)
    if too_large or too_small:
        raise ValueError(
            f"The model was trained on inputs from {least:.3g} to {most:.3g}, but these run from "
            f"{sample.min():.3g} to {sample.max():.3g}. Scale them in the same way. {AS_IS}"
        )


def _check_column_units(wanted: Intake, sample: np.ndarray) -> None:
    """Refuses a column most of whose values are a whole range away from the model's range."""
    ranges = zip(wanted.columns, wanted.low, wanted.high, sample.T, strict=True)
    for title, low, high, values in itertools.compress(ranges, ~wanted.is_categorical):
        width = high - low if high > low else math.inf
        outside = (values < low - width) | (values > high + width)
        if outside.sum() > max(len(values) / 2, 1):
            raise ValueError(
                f"The model was trained on {title!r} from {low:.3g} to {high:.3g}, but these "
                f"values run from {values.min():.3g} to {values.max():.3g}. Give the column the "
                f"same unit. {AS_IS}"
            )
