"""Choosing the examples to certify, from any kind of data."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.items import has_items
from smoothjax._data.labelled import DataLike, Examples, Readable, rows_at, scaled
from smoothjax._data.loaders import count_batches, is_loader, read_batches, refuse_beside_loader
from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import Context, Numbers, check_count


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
    every, wanted = check_count("every", every), _checked_indices(indices, every)
    if is_loader(inputs):
        refuse_beside_loader(labels=labels, context=context)
        examples = _collect(inputs, every, wanted, integers)
    else:
        first = 0
        if has_items(inputs, labelled=labels is not None) and len(inputs):
            first = int(next(iter(_choose(len(inputs), every, wanted)), 0))
        examples = Examples.of(inputs, labels, context, integers=integers, first=first)
    ready = dataclasses.replace(examples, inputs=_Scaled(examples.inputs, integers))
    return ready.with_class_indices(), _choose(len(examples), every, wanted)


class _Scaled:
    """Inputs that are read in any order, and in the units of the noise."""

    def __init__(self, source: Readable, integers: bool) -> None:
        self._source, self._integers = source, integers
        self.shape, self.dtype = source.shape, scaled(np.zeros(0, source.dtype), integers).dtype
        self.classes = getattr(source, "classes", None)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return scaled(rows_at(self._source, indices), self._integers)


class _Kept:
    """The chosen inputs of a loader, at their indices among all of its inputs."""

    def __init__(self, rows: dict[int, np.ndarray], size: int, like: Readable) -> None:
        self._rows, self.shape, self.dtype = rows, (size, *like.shape[1:]), like.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        if absent := [index for index in indices.tolist() if index not in self._rows]:
            raise ValueError(
                f"Input {absent[0]} is needed, but of a loader only the chosen inputs are kept. "
                "Choose it too, or pass the loader's data set."
            )
        return np.stack([self._rows[index] for index in indices.tolist()])


def _collect(
    loader: Iterable[object], every: int, wanted: np.ndarray | None, integers: bool
) -> Examples:
    """Reads a loader once, and numbers its inputs in the order in which they come."""
    if wanted is None and count_batches(loader) is None:
        raise TypeError(
            "`inputs` has no length, so it may never end. Say which of its inputs to certify, as "
            "with `indices=range(1000)`."
        )
    rows, others, size = dict[int, np.ndarray](), [], 0
    for batch, index in read_batches(loader, integers):
        numbers = size + np.arange(len(batch))
        if index is not None and not np.array_equal(index, numbers):
            raise ValueError(
                f'"index" must count from 0 in the order of the batches, but the one that starts '
                f"at input {size} has {index!s:.40}. Turn off the loader's shuffling."
            )
        chosen = np.flatnonzero(
            numbers % every == 0 if wanted is None else np.isin(numbers, wanted)
        )
        rows.update(zip(numbers[chosen].tolist(), batch.inputs[chosen], strict=True))
        small = batch.with_class_indices().labels, batch.context
        others.append(jax.tree.map(lambda array: to_numpy(array).copy(), small))
        size += len(batch)
        if wanted is not None and size > wanted.max(initial=-1):
            break
    if not size:
        raise ValueError("`inputs` gave no batch. An iterator can be read only once.")
    labels, context = jax.tree.map(lambda *parts: np.concatenate(parts), *others)
    return Examples(_Kept(rows, size, batch.inputs), labels, context)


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
