"""Choosing the examples to certify, from any kind of data.

Certifying reads an input several times, and in any order. Arrays and data sets allow that as they
are. A loader does not, so it is read once, and its chosen inputs are kept in a temporary file.
"""

import dataclasses
import tempfile
import weakref
from collections.abc import Iterable

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.items import has_items
from smoothjax._data.labelled import DataLike, Examples, Readable, rows_at, scaled
from smoothjax._data.loaders import count_batches, is_loader, read_batches, refuse_beside_loader
from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import MAX_COUNT, Context, Numbers, check_count


def choose_examples(
    inputs: DataLike,
    labels: ArrayLike | None,
    context: Context,
    *,
    every: int,
    indices: Numbers | None,
    integers: bool,
) -> tuple[Examples, np.ndarray]:
    """The examples, with class indices as labels and with pixels scaled, and the chosen indices."""
    every = check_count("every", every)
    wanted = _checked_indices(indices, every)
    if is_loader(inputs):
        refuse_beside_loader(labels=labels, context=context)
        examples = _collect(inputs, every, wanted, integers)
    else:
        # An item is read for its shape, and only a chosen one may be. An empty or an endless data
        # set gets its error from `Examples`.
        first = 0
        if has_items(inputs, labelled=labels is not None) and 0 < len(inputs) <= MAX_COUNT:
            first = int(next(iter(_choose(len(inputs), every, wanted)), 0))
        examples = Examples.of(inputs, labels, context, integers=integers, first=first)
    ready = dataclasses.replace(examples, inputs=_Scaled(examples.inputs, integers))
    return ready.with_class_indices(), _choose(len(examples), every, wanted)


class _Scaled:
    """Inputs that are read in any order, and in the units of the noise."""

    def __init__(self, source: Readable, integers: bool) -> None:
        self._source = source
        self._integers = integers
        self.shape = source.shape
        self.dtype = scaled(np.zeros(0, source.dtype), integers).dtype
        self.classes = getattr(source, "classes", None)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return scaled(rows_at(self._source, indices), self._integers)


class _Kept:
    """The chosen inputs of a loader, at their indices. They wait in a temporary file."""

    def __init__(self, like: Readable, loader: object) -> None:
        self.classes = getattr(getattr(loader, "dataset", None), "classes", None)
        self.shape = (0, *like.shape[1:])
        self.dtype = like.dtype
        self._offsets: dict[int, int] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def extend(self, inputs: Readable, chosen: np.ndarray) -> None:
        """Counts all the rows of a batch, and stores the chosen ones."""
        for row, values in zip(chosen.tolist(), inputs[chosen], strict=True):
            self._offsets[len(self) + row] = self._file.tell()
            self._file.write(values.astype(self.dtype, casting="safe").tobytes())
        self.shape = (len(self) + len(inputs), *self.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        for row, index in enumerate(indices.tolist()):
            if index not in self._offsets:
                raise ValueError(
                    f"Input {index} is needed, but of a loader only the chosen inputs are kept. "
                    "Choose it too, or pass the loader's data set."
                )
            self._file.seek(self._offsets[index])
            row_bytes = rows[row : row + 1].reshape(-1).view(np.uint8)
            self._file.readinto(row_bytes.data)
        return rows


def _collect(
    loader: Iterable[object], every: int, wanted: np.ndarray | None, integers: bool
) -> Examples:
    """Reads a loader once, and numbers its inputs in the order in which they come."""
    if wanted is None and count_batches(loader) is None:
        raise TypeError(
            "`inputs` has no length, so it may never end. Say which of its inputs to certify, as "
            "with `indices=range(1000)`."
        )
    kept = None
    labels = []
    contexts = []
    for batch, positions in read_batches(loader, integers):
        if kept is None:
            kept = _Kept(batch.inputs, loader)
        numbers = len(kept) + np.arange(len(batch))
        if positions is not None and not np.array_equal(positions, numbers):
            raise ValueError(
                f'"index" must count from 0 in the order of the batches, but the one that starts '
                f"at input {len(kept)} has {positions!s:.40}. Turn off the loader's shuffling."
            )
        is_chosen = numbers % every == 0 if wanted is None else np.isin(numbers, wanted)
        kept.extend(batch.inputs, np.flatnonzero(is_chosen))
        # These are copied, since the loader may write its next batch to the same memory.
        labels.append(batch.with_class_indices().labels.copy())
        contexts.append(jax.tree.map(lambda array: to_numpy(array).copy(), batch.context))
        if wanted is not None and len(kept) > wanted.max(initial=-1):
            break
    if kept is None:
        raise ValueError("`inputs` gave no batch. An iterator can be read only once.")
    context = jax.tree.map(lambda *parts: np.concatenate(parts), *contexts)
    return Examples(kept, np.concatenate(labels), context)


def _checked_indices(indices: Numbers | None, every: int) -> np.ndarray | None:
    if indices is None:
        return None
    if every != 1:
        raise ValueError("Pass `every` or `indices`, not both.")
    wanted = to_numpy(indices)
    if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
        raise TypeError("`indices` must be a list of integers. For a mask, use `np.flatnonzero`.")
    return wanted.astype(np.int64)


def _choose(size: int, every: int, wanted: np.ndarray | None) -> np.ndarray:
    if wanted is None:
        return np.arange(0, size, every, dtype=np.int64)
    if np.any((wanted < 0) | (wanted >= size)) or len(np.unique(wanted)) < len(wanted):
        raise ValueError(f"`indices` must be distinct, and from 0 to {size - 1}.")
    return wanted
