"""Data sets that give one item at a time, as those of PyTorch and Grain do.

`Items` shows such a data set as an array that is read on demand, so that nothing else needs to know
the difference. Labels, wherever they come from, become integers here too.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeGuard

import numpy as np

from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import MAX_COUNT, is_allowed

INPUT_NAMES = ("inputs", "input", "images", "image", "img", "pixel_values", "features", "data", "x")
LABEL_NAMES = ("labels", "label", "targets", "target", "y")
_EXACT = {"bfloat16": 2**8, "float16": 2**11}  # Below these, a float holds every whole number.


class DataSet(Protocol):
    """Each item is an input, a pair `(input, label)`, or a dict of the two."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


def has_items(inputs: object, labelled: bool) -> TypeGuard[DataSet]:
    """Whether the inputs are a data set. A plain list is one only if it must hold the labels."""
    if hasattr(inputs, "__array__") or (hasattr(inputs, "shape") and hasattr(inputs, "dtype")):
        return False
    if isinstance(inputs, list | tuple):
        return not labelled
    return hasattr(inputs, "__len__") and hasattr(inputs, "__getitem__")


def descends_from(value: object, class_name: str) -> bool:
    """Like `isinstance`, for a class of a library that we do not import."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def grain_steps(data: object) -> set[str]:
    """The names of the transformations that made a map-style data set of Grain's."""
    if not descends_from(data, "MapDataset"):
        return set()
    return {type(data).__name__}.union(*map(grain_steps, getattr(data, "parents", ())))


class Items:
    """Shows a data set as an array of inputs, and reads only the indices that are asked for.

    Inputs are floats, 8-bit pixels or, if allowed, other `integers`. An item must never change,
    unless it is for `training`.

    Attributes:
        labelled: Whether the labels were given apart from the items.
        labels: The given labels. Without any, those of the items read so far, and 0 for the rest.
    """

    def __init__(
        self,
        source: DataSet,
        labels: np.ndarray | None,
        first: int,
        *,
        integers: bool,
        training: bool = False,
    ) -> None:
        _check_indexable(source)
        self._source = source
        self._integers = integers
        self._training = training
        self._checksums: dict[int, int] = {}
        self.labelled = labels is not None
        self.labels = np.zeros(len(source), np.int64) if labels is None else labels
        self.classes = None if self.labelled else getattr(source, "classes", None)

        example = self._read(first)
        self.shape = (len(source), *example.shape)
        self.dtype = example.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = [self._read(index) for index in indices.tolist()]
        for index, row in zip(indices, rows, strict=True):
            has_integers = row.dtype.kind in "iu" or self.dtype.kind in "iu"
            if has_integers and row.dtype != self.dtype:
                raise TypeError(
                    f"`inputs[{index}]` is {row.dtype}, but the first input is {self.dtype}. "
                    "Integer inputs must all have one type."
                )
            if row.shape != self.shape[1:]:
                raise ValueError(
                    f"`inputs[{index}]` has shape {row.shape}, but the first input has "
                    f"{self.shape[1:]}. Resize them in the data set's transform."
                )
        return np.stack(rows)

    def _read(self, index: int) -> np.ndarray:
        name = f"`inputs[{index}]`"
        given, label = self._split(self._source[index], name)
        row = to_numpy(given).copy()  # The data set may write its next item to the same memory.
        if not (row.dtype == np.uint8 or is_allowed(row.dtype, self._integers)):
            raise TypeError(
                f"{name} must be floating point, not {row.dtype}: the noise is in its units. "
                "Convert it in the data set's transform. Only uint8 is read as 8-bit pixels."
            )
        number = None if self.labelled else _own_label(host_labels(label), row, name)
        if not self._training:
            self._check_unchanged(index, row, number)
        if number is not None:
            self.labels[index] = number
        return row

    def _check_unchanged(self, index: int, row: np.ndarray, label: int | None) -> None:
        checksum = zlib.crc32(row.tobytes() + repr(label).encode())
        if self._checksums.setdefault(index, checksum) != checksum:
            raise ValueError(
                f"`inputs[{index}]` changed between two reads, and a certificate is for one input. "
                "Turn off the data set's random transforms."
            )

    def _split(self, item: object, name: str) -> tuple[object, object]:
        """The input and the label of an item."""
        if isinstance(item, Mapping):
            label = None if self.labelled else named_field(item, LABEL_NAMES, name)
            return named_field(item, INPUT_NAMES, name), label
        if isinstance(item, tuple | list) and len(item) == 2:
            # Beside given labels, two parts of one shape are an input with two rows.
            if not self.labelled or np.shape(item[0]) != np.shape(item[1]):
                return item[0], item[1]
        elif not self.labelled:
            raise TypeError(
                f"With `labels=None`, {name} must be a pair (input, label) or a dict of the two, "
                f"not this {type(item).__name__}."
            )
        return item, None


class MappedItems:
    """A data set whose items have had a function applied to their inputs."""

    def __init__(self, source: DataSet, function: Callable[[Any], Any]) -> None:
        _check_indexable(source)
        self._source = source
        self._function = function
        self.classes = getattr(source, "classes", None)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> object:
        return map_input(self._function, self._source[index])


def map_input(function: Callable[[Any], Any], item: object) -> object:
    """The item, or the batch, with a function applied to its input."""
    if isinstance(item, Mapping):
        return {
            name: function(value) if name in INPUT_NAMES else value for name, value in item.items()
        }
    if isinstance(item, tuple | list) and len(item) == 2:
        return function(item[0]), item[1]
    return function(item)


def _check_indexable(source: DataSet) -> None:
    """Requires a finite number of indices, each with an item."""
    if not len(source):
        raise ValueError("`inputs` is an empty data set.")
    if len(source) > MAX_COUNT:
        raise ValueError(
            f"`inputs` has over {MAX_COUNT:,} items. If it repeats for ever, leave out its "
            "`.repeat()`: `fit` repeats the data itself, and an input is certified once."
        )
    if "FilterMapDataset" in grain_steps(source):
        raise ValueError(
            "`inputs` is filtered, so some of its indices have no item. Pass `list(inputs)`, "
            "or the batches of `inputs.to_iter_dataset().batch(128)`."
        )


def named_field(item: Mapping[str, object], names: tuple[str, ...], name: str) -> object:
    """The one entry of a dict that has any of these names."""
    found = [key for key in names if key in item]
    if len(found) != 1:
        raise ValueError(
            f"{name} must have exactly one of the keys {', '.join(names)}, but has {list(item)}. "
            "Map the data set to pairs (input, label)."
        )
    return item[found[0]]


def from_one_hot(labels: np.ndarray, name: str) -> np.ndarray:
    """Class indices from one-hot rows or from a single column. Other shapes pass unchanged."""
    if labels.ndim != 2:
        return labels
    if labels.shape[1] == 1:
        return labels[:, 0]
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
        raise ValueError(
            f"{name} has {labels.shape[1]} columns, but not a single 1 among zeros in each row. "
            "Give one class index for each input."
        )
    return labels.argmax(1)


def host_labels(given: object) -> np.ndarray:
    """Labels on the host. Booleans, and floats that hold whole numbers, become integers."""
    labels = to_numpy(given)
    if labels.dtype.kind == "O":  # As from a column of pandas.
        labels = np.array(labels.tolist())
    if is_allowed(labels.dtype, integers=False):
        # A narrow tensor of PyTorch's has been widened by now, so its own type is asked for.
        kind = str(getattr(given, "dtype", labels.dtype)).removeprefix("torch.")
        exact = _EXACT.get(kind, 2**24)
        labels = labels.astype(float)
        if np.any(labels.round() != labels):
            return labels  # They may be soft labels.
        if np.any(abs(labels) >= exact):
            raise ValueError(
                f"Labels of {exact:,} or more may have been rounded, since they are {kind}. Keep "
                "labels as integers from the start."
            )
    return labels.astype(np.int64) if labels.dtype.kind in "bf" else labels


def _own_label(label: np.ndarray, row: np.ndarray, name: str) -> int:
    """The class index of an item."""
    one_hot = np.isin(label, (0, 1)).all() and np.count_nonzero(label) == 1
    if label.size > 1 and label.shape[:1] == row.shape[:1] and not one_hot:
        raise TypeError(
            f"{name} looks like a whole batch, or has a label for each pixel, but a list or a data "
            "set must hold single examples of one class each. For batches, pass an iterable such "
            "as `itertools.cycle(batches)` or a data loader."
        )
    array = from_one_hot(label[None], f"The label of {name}")
    if array.shape != (1,) or array.dtype.kind not in "iu":
        raise TypeError(f"The label of {name} must be a class index, not {label.tolist()!r:.80}.")
    return int(array[0])
