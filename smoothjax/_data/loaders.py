"""Loaders: iterables that give whole batches, in an order of their own."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import TypeGuard

import numpy as np

from smoothjax._data.items import INPUT_NAMES, LABEL_NAMES, grain_steps, host_labels, named_field
from smoothjax._data.labelled import Examples
from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import MAX_COUNT

Loaded = tuple[Examples, np.ndarray | None]  # A batch, and its "index" if it has one.


def is_loader(inputs: object) -> TypeGuard[Iterable[object]]:
    """Whether it gives batches, or can only be iterated over, as PyTorch's iterable data sets."""
    if not isinstance(inputs, Iterable) or hasattr(inputs, "__array__"):
        return False
    iterable = any(kind.__name__ == "IterableDataset" for kind in type(inputs).__mro__)
    iterable |= "BatchMapDataset" in grain_steps(inputs)
    return iterable or not (hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__"))


def count_batches(loader: Iterable[object]) -> int | None:
    """Its length, if it knows that. Grain gives a huge one to what repeats for ever."""
    try:
        return len(loader) if isinstance(loader, Sized) and len(loader) <= MAX_COUNT else None
    except TypeError:  # PyTorch's loader asks its data set, which may have none.
        return None


def refuse_beside_loader(**arguments: object) -> None:
    """Requires that the arguments are None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"`{name}` comes from the batches themselves when `inputs` is an iterable. Pass "
                "None."
            )


def read_batches(batches: Iterable[object], integers: bool) -> Iterator[Loaded]:
    """Checks each batch. Its arrays may still be memory that the loader will use again."""
    first = None
    for batch in batches:
        examples, index = _read(batch, integers)
        x = examples.inputs
        kind = x.shape[1:], "floats" if x.dtype.kind not in "iu" else x.dtype.name
        if kind != (first := first or kind):
            raise ValueError(
                f"A batch of `inputs` has rows of shape {kind[0]} that hold {kind[1]}, but the "
                f"first had {first[0]} and {first[1]}. Only the number of rows may differ."
            )
        yield examples, index


def _read(batch: object, integers: bool) -> Loaded:
    name = "Each batch of `inputs`"
    if isinstance(batch, tuple | list) and len(batch) == 2:
        batch = {"inputs": batch[0], "labels": batch[1]}
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"{name} must be a pair (inputs, labels) or a dict, not this {type(batch).__name__}."
        )
    inputs = to_numpy(named_field(batch, INPUT_NAMES, name))
    labels = host_labels(named_field(batch, LABEL_NAMES, name))
    if not labels.ndim or not len(labels):
        raise ValueError(
            "`inputs` must give whole batches, but gave a single example or none. Add Grain's "
            "`.batch(128)`, or put a data loader around it."
        )
    extras = batch.get("context"), batch.get("sample_weights")
    examples = Examples.of(inputs, labels, *extras, integers=integers)
    return examples, to_numpy(batch["index"]) if "index" in batch else None
