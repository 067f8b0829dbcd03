"""Labelled data whose rows can be read in any order, for training and for certification alike.

`Examples` joins the inputs, in any of their forms, with the arrays that have a row for each. Shapes
and types are checked at once. Values are checked when the model's logits are known, and those of
inputs on a disk only as they are read.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.items import DataSet, Items, from_one_hot, has_items, host_labels
from smoothjax._devices.hosts import to_numpy
from smoothjax._devices.placing import off_mesh
from smoothjax._noise.base import Shape
from smoothjax._validation import (
    Context,
    check_batch,
    check_context,
    check_labels,
    check_masks,
    check_no_wrapping,
    check_one_array,
    check_positive,
    is_key,
    is_soft,
    top_labels,
)

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)


class Readable(Protocol):
    """An array, which may be on a disk. It gives its rows at an ascending array of indices."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


# What a caller may pass as `inputs`. An iterable is a loader, which gives whole batches.
DataLike = ArrayLike | Readable | DataSet | Iterable[object]


class Minibatch(NamedTuple):
    """Some inputs, with a row for each in every other array. They may be on a device."""

    inputs: Any
    labels: Any
    context: Context
    sample_weights: Any | None
    positions: Any | None  # In the data set.


@dataclasses.dataclass(frozen=True)
class Examples:
    """Inputs, each with its label, its context and its weight. They stay on the host or the disk.

    Attributes:
        labels: For items that hold their labels, those of the items read so far, and 0 elsewhere.
    """

    inputs: Readable
    labels: np.ndarray
    context: Context = None
    sample_weights: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        inputs: Any,
        labels: object,
        context: Context = None,
        sample_weights: ArrayLike | None = None,
        *,
        integers: bool,
        training: bool = False,
        first: int = 0,
    ) -> Self:
        """Checks shapes and types. Sharded arrays are gathered here, once.

        Args:
            integers: Whether the noise takes integer inputs.
            training: Whether an item may differ from one read to the next.
            first: The item of a data set that is read for its shape.
        """
        check_one_array(inputs)
        with jax.set_mesh(None):  # A caller's mesh must not shard what is gathered here.
            given = None if labels is None else _numeric_labels(labels)
            if has_items(inputs, labelled=given is not None):
                inputs = Items(inputs, given, first, integers=integers, training=training)
                given = inputs.labels
            elif given is None:
                raise TypeError(
                    "`labels` can be None only for a data set or a loader that holds them. Pass "
                    "the labels, or unpack what `image_folder` returns: `*folder`."
                )
            elif not is_on_demand(inputs):
                inputs = to_numpy(inputs)

            are_pixels = inputs.dtype == np.uint8 and bool(inputs.shape)
            if not are_pixels:
                check_batch(inputs, integers=integers)
            context = jax.tree.map(_on_host, check_context(context, len(inputs)))
            return cls(inputs, given, context, _checked_weights(sample_weights, len(inputs)))

    def __len__(self) -> int:
        return len(self.inputs)

    def with_class_indices(self, num_classes: int | None = None) -> Self:
        """The same, with one index in place of each one-hot label."""
        labels = from_one_hot(self.labels, "`labels`")
        check_labels(labels, len(self), num_classes)
        return dataclasses.replace(self, labels=labels)

    def checked(self, logits: Shape) -> Self:
        """With the labels that a row of logits calls for. Inputs on a disk are not looked at."""
        if isinstance(self.inputs, np.ndarray):
            _check_values(self.inputs)
        if len(logits) > 1:
            check_pixel_labels(self.labels, self.inputs.shape, logits)
            return self
        (num_classes,) = logits
        if is_soft(self.labels) and self.labels.shape[1] > 1:
            check_labels(top_labels(self.labels, num_classes), len(self))
            return dataclasses.replace(self, labels=self.labels.astype(np.float32, copy=False))
        return self.with_class_indices(num_classes)

    def take(self, rows: np.ndarray, logits: Shape | None = None) -> Minibatch:
        """Copies some rows. With `logits`, those from a disk get the checks of `checked`."""
        inputs = rows_at(self.inputs, rows)  # First, since reading an item fills in its label.
        labels = self.labels[rows]
        if logits is not None and not isinstance(self.inputs, np.ndarray):
            Examples(inputs, labels).checked(logits)
        return Minibatch(
            inputs=inputs,
            labels=labels,
            context=jax.tree.map(lambda array: array[rows], self.context),
            sample_weights=None if self.sample_weights is None else self.sample_weights[rows],
            positions=rows.astype(np.int32),
        )


def check_pixel_labels(labels: np.ndarray | jax.Array, inputs: Shape, logits: Shape) -> None:
    """Requires a label for each pixel of a row of logits, whose last axis is the classes.

    Where the labels fit either way, channels first in the inputs mean classes first too.
    """
    pixels = labels.shape[1:]
    fits_classes_first = pixels == logits[1:]
    fits_classes_last = pixels == logits[:-1]
    channels_first = pixels == inputs[2:] and pixels != inputs[1:-1]
    if fits_classes_first and (channels_first or not fits_classes_last):
        raise ValueError(
            f"The logits of one input have shape {logits}, which has the classes first for labels "
            f"of shape {pixels}. They must be last: return `jnp.moveaxis(logits, 1, -1)`. If they "
            "are already, pass the inputs with their channels last."
        )
    check_masks(labels, (inputs[0], *logits[:-1]), logits[-1])


def rows_at(array: Readable, indices: np.ndarray) -> np.ndarray:
    """The rows at indices in any order, which HDF5 does not give by itself."""
    if isinstance(array, np.ndarray):
        return array[indices]
    ascending, order = np.unique(indices, return_inverse=True)
    return np.asarray(array[ascending])[order]


def scaled(inputs: AnyArray, integers: bool) -> AnyArray:
    """Brings 8-bit pixels to [0, 1], unless the noise takes `integers` as they are."""
    if inputs.dtype != np.uint8 or integers:
        return inputs
    return inputs.astype(np.float32) / np.float32(255)


def _numeric_labels(labels: object) -> np.ndarray:
    array = host_labels(labels)
    if array.dtype.kind in "OSU":
        raise TypeError(f"`labels` must be integers, not {array.dtype}. Number the classes.")
    return array


def _on_host(array: Any) -> Any:
    """NumPy has no type for random keys, so those only leave their mesh."""
    return off_mesh(array) if is_key(array) else to_numpy(array)


def _check_values(inputs: np.ndarray) -> None:
    check_no_wrapping("`inputs`", inputs)
    # The two ends show any NaN or infinity, and need no second array of this size.
    if inputs.size and not np.isfinite([inputs.min(), inputs.max()]).all():
        raise ValueError("`inputs` holds NaN or infinity. Fill in or drop those rows.")


def is_on_demand(inputs: object) -> bool:
    """Whether it is an array that is read piece by piece, such as a folder of images."""
    if hasattr(inputs, "__dlpack__") or hasattr(inputs, "iloc"):  # A tensor, or pandas' Series.
        return False
    return isinstance(getattr(inputs, "dtype", None), np.dtype) and hasattr(inputs, "__getitem__")


def _checked_weights(weights: ArrayLike | None, num_inputs: int) -> np.ndarray | None:
    if weights is None:
        return None
    array = to_numpy(weights)
    if array.shape != (num_inputs,):
        raise ValueError(
            f"`sample_weights` must hold a number for each of the {num_inputs} inputs, but has "
            f"shape {array.shape}."
        )
    array = array.astype(np.float32)
    check_positive("sample_weights", array, or_zero=True)
    return array
