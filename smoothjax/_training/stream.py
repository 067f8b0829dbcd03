"""Examples that come in batches, in an order of their own: iterators and data loaders."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from smoothjax._data.items import INPUT_NAMES, LABEL_NAMES, named_field
from smoothjax._devices.hosts import to_numpy
from smoothjax._noise.base import Shape
from smoothjax._training.data import Examples
from smoothjax._training.step import Batch
from smoothjax._validation import check_count


def is_stream(inputs: object) -> bool:
    """Whether it can only be iterated over. PyTorch's iterable data sets refuse any index."""
    if not isinstance(inputs, Iterable) or hasattr(inputs, "__array__"):
        return False
    iterable = any(kind.__name__ == "IterableDataset" for kind in type(inputs).__mro__)
    return iterable or not (hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__"))


class Stream:
    """Batches from an iterable, which is started again whenever it ends.

    Attributes:
        first: The first batch. It gives the shapes, and stands for the data in fingerprints.
        steps: The batches of an epoch.
    """

    def __init__(
        self, source: Iterable, steps: int | None, num_inputs: int | None, integers: bool
    ) -> None:
        if steps is None:
            try:
                steps = len(source)  # type: ignore[arg-type]
            except TypeError:
                raise TypeError("`inputs` has no length, so pass `steps_per_epoch`.") from None
        self.steps, self._num_inputs = check_count("steps_per_epoch", steps), num_inputs
        items, self._integers = _repeated(source), integers
        self.first, _ = _read(head := next(items), integers)
        self._items = itertools.chain([head], items)

    def batches(self, epochs: range, logits: Shape) -> Iterator[Batch]:
        """The batches of these epochs. Those of earlier ones are read and passed over."""
        start, stop = epochs.start * self.steps, epochs.stop * self.steps
        for item in itertools.islice(self._items, start, stop):
            examples, index = _read(item, self._integers)
            examples.check_values(logits)
            if examples.inputs.shape[1:] != self.first.inputs.shape[1:]:
                raise ValueError(
                    f"A batch of `inputs` has shape {examples.inputs.shape}, but the first had "
                    f"{self.first.inputs.shape}. Only the number of rows may differ."
                )
            batch = examples.take(np.arange(len(examples)))  # A copy: loaders reuse their memory.
            yield batch._replace(positions=self._checked(index, len(examples)))

    def _checked(self, index: np.ndarray | None, size: int) -> np.ndarray | None:
        if self._num_inputs is None:
            return None
        if index is None or index.shape != (size,) or index.dtype.kind not in "iu":
            raise ValueError(
                'With `num_inputs`, each batch must be a dict whose "index" holds the position of '
                "each of its inputs in the data set."
            )
        if index.min() < 0 or index.max() >= self._num_inputs:
            raise ValueError(
                f'"index" runs from {index.min()} to {index.max()} in a batch, but `num_inputs` '
                f"is {self._num_inputs}."
            )
        return index.astype(np.int32)


def _repeated(source: Iterable) -> Iterator[Any]:
    while True:
        empty = True
        for item in source:
            empty = False
            yield item
        if empty:
            raise ValueError(
                "`inputs` ran out of batches. An iterator must last for all the epochs: repeat "
                "it, or pass something that can be iterated over again, such as a data loader."
            )


def _read(item: Any, integers: bool) -> tuple[Examples, np.ndarray | None]:
    """A batch's examples, and their positions in the data set if it gives them."""
    name = "Each batch of `inputs`"
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {"inputs": item[0], "labels": item[1]}
    if not isinstance(item, Mapping):
        raise TypeError(
            f"{name} must be a pair (inputs, labels) or a dict, not this {type(item).__name__}."
        )
    inputs, labels = (to_numpy(named_field(item, n, name)) for n in (INPUT_NAMES, LABEL_NAMES))
    if not labels.ndim or not len(labels):
        raise ValueError("`inputs` must give whole batches, but gave a single example or none.")
    extras = item.get("context"), item.get("sample_weights")
    examples = Examples.of(inputs, labels, *extras, integers=integers)
    return examples, to_numpy(item["index"]) if "index" in item else None
