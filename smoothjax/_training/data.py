"""Examples that can be read in any order: arrays, and data sets of items."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.items import Items, has_items
from smoothjax._devices.hosts import digest, to_numpy
from smoothjax._noise.base import Shape
from smoothjax._training.placement import local
from smoothjax._training.step import Batch
from smoothjax._validation import (
    Context,
    check_batch,
    check_context,
    check_labels,
    check_masks,
    check_one_array,
    check_positive,
    is_key,
)

_SMALL = 2**28  # Entries. An array on a disk that has no more is read into memory once.
_WITNESSES = 64  # The items that stand for a data set in its fingerprint.


@dataclasses.dataclass(frozen=True)
class Examples:
    """Inputs, each with its label, its context and its weight. They stay on the host or the disk.

    Attributes:
        inputs: A NumPy array, or something that gives one for an ascending array of indices.
        labels: For items that hold their labels, those of the items read so far, and 0 elsewhere.
    """

    inputs: Any
    labels: np.ndarray
    context: Context
    sample_weights: np.ndarray | None

    @classmethod
    def of(
        cls,
        inputs: Any,
        labels: ArrayLike | None,
        context: Context = None,
        sample_weights: ArrayLike | None = None,
        *,
        integers: bool,
    ) -> Self:
        """Checks shapes and types. Sharded arrays are gathered here, once."""
        check_one_array(inputs)
        with jax.set_mesh(None):
            y = None if labels is None else to_numpy(labels)
            if has_items(inputs, labelled=y is not None):
                if y is not None and y.ndim < 2:
                    check_labels(y, len(inputs))
                inputs = Items(inputs, y, first=0, integers=integers, training=True)
                y = inputs.labels
            elif y is None:
                raise TypeError("`labels` can be None only for data that holds them, not an array.")
            elif not _is_large_and_lazy(inputs):
                inputs = to_numpy(inputs)
            if inputs.dtype != np.uint8 or not inputs.shape:
                check_batch(inputs, integers=integers)
            context = check_context(context, len(inputs))
            context = jax.tree.map(lambda a: (local if is_key(a) else to_numpy)(a), context)
            return cls(inputs, y, context, _checked_weights(sample_weights, len(inputs)))

    def __len__(self) -> int:
        return len(self.inputs)

    def check_values(self, logits: Shape) -> None:
        """Checks what is in memory against a row of logits. `batches` checks the rest later."""
        x = self.inputs
        if len(logits) > 1:
            check_masks(self.labels, (len(x), *logits[:-1]), logits[-1])
        else:
            check_labels(self.labels, len(x), logits[0])
        if isinstance(x, np.ndarray) and x.size and not np.isfinite([x.min(), x.max()]).all():
            raise ValueError("`inputs` holds NaN or infinity. Fill in or drop those rows.")

    def take(self, rows: np.ndarray) -> Batch:
        if isinstance(self.inputs, np.ndarray):
            inputs = self.inputs[rows]
        else:  # HDF5 reads only ascending indices.
            ascending, order = np.unique(rows, return_inverse=True)
            inputs = np.asarray(self.inputs[ascending])[order]
        others = jax.tree.map(lambda a: a[rows], (self.labels, self.context, self.sample_weights))
        return Batch._make([inputs, *others, rows.astype(np.int32)])

    def checked(self, rows: np.ndarray, logits: Shape) -> Batch:
        """Like `take`, with the checks that `check_values` had to leave."""
        batch = self.take(rows)
        if not isinstance(self.inputs, np.ndarray):
            Examples(batch.inputs, np.asarray(batch.labels), None, None).check_values(logits)
        return batch

    def batches(
        self, seed: np.ndarray, epochs: range, steps: int, size: int, logits: Shape
    ) -> Iterator[Batch]:
        """The batches of these epochs. Their order depends only on the epoch and the seed."""
        for epoch in epochs:
            order = np.random.default_rng([*seed, epoch]).permutation(len(self))
            for rows in order[: steps * size].reshape(steps, size):
                yield self.checked(rows, logits)

    def fingerprints(self) -> dict[str, str | None]:
        """Digests, read in pieces. State files store them, so what they cover must never change."""
        pieces = np.array_split(np.arange(len(self)), len(self) // 1024 + 1)
        context = (to_numpy(a)[rows] for a in jax.tree.leaves(self.context) for rows in pieces)
        found = {
            "context": digest(context) if jax.tree.leaves(self.context) else None,
            "sample_weights": None
            if self.sample_weights is None
            else digest([self.sample_weights]),
        }
        if isinstance(self.inputs, Items):
            return self._witnesses(self.inputs) | found
        inputs, labels = (self.inputs[rows] for rows in pieces), [self.labels.astype(np.int64)]
        return {"inputs": digest(inputs), "labels": digest(labels)} | found

    def _witnesses(self, items: Items) -> dict[str, str | None]:
        """Digests of a few items, since reading all could take hours. Random inputs get none."""
        rows = np.unique(np.linspace(0, len(self) - 1, _WITNESSES).astype(int))
        first, again = digest([items[rows]]), digest([items[rows]])
        labels = self.labels if items.labelled else self.labels[rows]
        return {
            "inputs": f"{items.shape} {first if first == again else 'random'}",
            "labels": digest([labels.astype(np.int64)]),
        }


def _is_large_and_lazy(inputs: Any) -> bool:
    """Whether it is an array that is read on demand, such as a folder of images, and must be."""
    lazy = isinstance(getattr(inputs, "dtype", None), np.dtype) and hasattr(inputs, "__getitem__")
    in_memory = hasattr(inputs, "__dlpack__") or hasattr(inputs, "iloc")
    return lazy and not in_memory and math.prod(inputs.shape) > _SMALL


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
