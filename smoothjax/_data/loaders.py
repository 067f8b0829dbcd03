"""Loaders: iterables that give whole batches, in an order of their own.

They are recognised by what they can do and by the names of their classes, so that neither PyTorch
nor Grain has to be imported. Each batch is checked as it comes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from smoothjax._data.items import (
    INPUT_NAMES,
    LABEL_NAMES,
    descends_from,
    grain_steps,
    host_labels,
    map_input,
    named_field,
)
from smoothjax._data.labelled import Examples
from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import MAX_COUNT

_EACH = "Each batch of `inputs`"


class Loaded(NamedTuple):
    """A batch, and its `"index"` if it has one."""

    examples: Examples
    positions: np.ndarray | None


class MappedLoader:
    """A loader whose batches have had a function applied to their inputs."""

    def __init__(self, loader: Any, function: Callable[[Any], Any]) -> None:
        self._loader = loader
        self._function = function
        self.dataset = getattr(loader, "dataset", None)  # PyTorch's, which may list the classes.

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        return (map_input(self._function, batch) for batch in self._loader)


def is_loader(inputs: object) -> TypeGuard[Iterable[object]]:
    """Whether it gives batches, or can only be iterated over, as PyTorch's iterable data sets."""
    if not isinstance(inputs, Iterable) or hasattr(inputs, "__array__"):
        return False
    if descends_from(inputs, "IterableDataset") or "BatchMapDataset" in grain_steps(inputs):
        return True
    return not (hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__"))


def count_batches(loader: Iterable[object]) -> int | None:
    """Its length, if it knows that. Grain gives a huge one to what repeats for ever."""
    if not isinstance(loader, Sized):
        return None
    try:
        length = len(loader)
    except TypeError:  # PyTorch's loader asks its data set, which may have none.
        return None
    return length if length <= MAX_COUNT else None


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
        loaded = _read(batch, integers)
        form = _form_of_rows(loaded.examples)
        if first is None:
            first = form
        if form != first:
            raise ValueError(
                f"A batch of `inputs` has rows of shape {form.shape} that hold {form.content}, but "
                f"the first had {first.shape} and {first.content}. Only the number of rows may "
                "differ."
            )
        yield loaded


class _RowForm(NamedTuple):
    shape: tuple[int, ...]
    content: str


def _form_of_rows(examples: Examples) -> _RowForm:
    """Floats of any width are alike. The type of an integer decides whether it is a pixel."""
    dtype = examples.inputs.dtype
    return _RowForm(examples.inputs.shape[1:], dtype.name if dtype.kind in "iu" else "floats")


def _as_fields(batch: object) -> Mapping[str, Any]:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, labels = batch
        return {"inputs": inputs, "labels": labels}
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"{_EACH} must be a pair (inputs, labels) or a dict, not this {type(batch).__name__}."
        )
    return batch


def _read(batch: object, integers: bool) -> Loaded:
    fields = _as_fields(batch)
    inputs = to_numpy(named_field(fields, INPUT_NAMES, _EACH))
    labels = host_labels(named_field(fields, LABEL_NAMES, _EACH))
    if not labels.ndim or not len(labels):
        raise ValueError(
            "`inputs` must give whole batches, but gave a single example or none. Add Grain's "
            "`.batch(128)`, or put a data loader around it."
        )
    examples = Examples.of(
        inputs, labels, fields.get("context"), fields.get("sample_weights"), integers=integers
    )
    return Loaded(examples, to_numpy(fields["index"]) if "index" in fields else None)
