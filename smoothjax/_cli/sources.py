"""Reading what `--data` names.

`load_data` passes a named data set, a folder, a table or an `.npz` file to its reader, and notes on
the terminal what it found. `data_from_factory` calls a function of the user's instead.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from smoothjax import datasets
from smoothjax._cli.naming import call_factory
from smoothjax._cli.telling import flag_of, note
from smoothjax._data.admitting import off_scale, sample_of
from smoothjax._data.classes import (
    SORTED,
    Classes,
    class_pairs,
    count_logits,
    find_labels,
    misplaced_number,
    some_names,
    whole_number,
)
from smoothjax._data.intake import intake_of
from smoothjax._data.items import INPUT_NAMES, has_items, named_field
from smoothjax._data.loaders import is_loader
from smoothjax._devices.hosts import to_numpy
from smoothjax._noise.base import Noise
from smoothjax.datasets._columns import TABLE_SUFFIXES
from smoothjax.datasets._images import Images
from smoothjax.datasets._labels import label_cells
from smoothjax.datasets._npz import read_npz

Inputs = np.ndarray | Images

_DOWNLOADED: dict[str, Callable[..., datasets.Dataset]] = {
    "fashion-mnist": datasets.fashion_mnist,
    "mnist": datasets.mnist,
    "cifar10": datasets.cifar10,
}
_NAMED = ("digits", *_DOWNLOADED)
NAMES = ", ".join(_NAMED)
FOLDER_OPTIONS = (
    *("classes", "label_file", "label_column", "file_column", "header"),
    *("image_size", "resize", "crop", "channels", "background", "upright"),
)
TABLE_OPTIONS = (
    *("classes", "label_column", "columns", "ignore", "categorical"),
    *("decimal", "header", "titles", "like"),
)
_FLAT_IMAGE = 64  # From so many features, a flat input that reaches 255 is taken for pixels.
_ITEMS = 4  # Of a factory's data set, whose scale is looked at.


@dataclasses.dataclass(frozen=True)
class Source:
    """`--data`, with the options that say how to read it.

    Attributes:
        options: Those that are set, by their names in Python.
        as_is: Whether the user vouches for the inputs' units.
        axis_given: Whether `--channel-axis` is set.
    """

    name: str
    options: dict[str, Any]
    as_is: bool = False
    axis_given: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def has_subfolders(self) -> bool:
        """Whether its labels are the names of subfolders."""
        folder = self.name not in _NAMED and Path(self.name).is_dir()
        return folder and "label_file" not in self.options

    def with_classes(self, classes: Classes | str) -> "Source":
        """`--classes` overrides these."""
        return dataclasses.replace(self, options={"classes": classes} | self.options)

    def taking(self, kind: str, *names: str) -> dict[str, Any]:
        """The options. One that would be ignored is refused."""
        others = [flag_of(name) for name in self.options if name not in names]
        if others:
            raise ValueError(f"{self} is {kind}, so {', '.join(others)} would have no effect.")
        return self.options


def data_from_factory(source: Source, noise: Noise, model: object) -> Any:
    """The data set that `--data module:factory` returns. Its items hold their labels."""
    source.taking("a function of yours")
    data = call_factory("--data", source.name, "a data set")
    check_units(source, data, noise, model)
    return data


def load_data(
    source: Source, split: str, noise: Noise, model: object = None
) -> tuple[Inputs, np.ndarray]:
    """The inputs and labels of `--data`.

    Args:
        split: What to take from a named data set, or from a file with splits.
        noise: If it takes integers, those of an `.npz` file are left as they are.
        model: It may know its classes, and how its inputs are read.
    """
    path = Path(source.name)
    if source.name in _NAMED:
        return _read_named(source, split, intake_of(model).classes)
    if not path.exists():
        raise ValueError(f"--data {source} is no file or folder, and none of {NAMES}.")
    if path.is_dir():
        return _read_folder(source, model)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _read_table(source, noise, model)
    source.taking("no folder or table", "classes")
    inputs, labels = read_npz(path, split, noise.accepts_integer_inputs)
    if isinstance(inputs, Images):
        note(source, "8-bit pixels are scaled to [0, 1]")
    else:
        check_units(source, inputs, noise, model)
    return inputs, _relabel(source, labels, intake_of(model).classes)


def check_units(source: Source, inputs: object, noise: Noise, model: object) -> None:
    """Refuses images far outside [0, 1], unless the user or the model vouches for their units."""
    if source.as_is or intake_of(model).low:
        return
    if noise.norm == 0:  # A radius that counts features has no unit.
        return
    sample = sample_of(inputs) if isinstance(inputs, np.ndarray) else _first_inputs(inputs)
    if sample.dtype.kind != "f" or sample.ndim < 2:
        return
    problem = off_scale(sample)
    if problem and _seem_images(sample):
        raise ValueError(
            f"{source} seems to hold images, but {problem} If sigma and the radii are meant in "
            "these units, pass --as-is."
        )


def _seem_images(sample: np.ndarray) -> bool:
    """The fewer axes the inputs have, the more their values must look like pixels."""
    could_be_bytes = sample.min() >= 0 and sample.max() <= 255
    match sample.shape[1:]:
        case (size,):
            return bool(could_be_bytes and size >= _FLAT_IMAGE and sample.max() == 255)
        case (height, width):
            return bool(could_be_bytes or height == width)
    return sample.ndim == 4


def _first_inputs(data: Any) -> np.ndarray:
    """Of what a factory returned. A loader cannot be read twice, and so only its `dataset` is."""
    if is_loader(data):
        data = getattr(data, "dataset", None)
    if is_loader(data) or not has_items(data, labelled=False):
        return np.zeros(0)
    arrays = []
    for index in range(min(len(data), _ITEMS)):
        item = data[index]
        if isinstance(item, tuple | list):
            arrays.append(to_numpy(item[0]))
        elif isinstance(item, Mapping):
            arrays.append(to_numpy(named_field(item, INPUT_NAMES, "An item")))
    if not arrays:
        return np.zeros(0)
    return np.stack([array for array in arrays if array.shape == arrays[0].shape])


def _read_named(source: Source, split: str, stored: Classes | None) -> tuple[Inputs, np.ndarray]:
    """If the model's classes have names, they are matched with those of the data set."""
    if source.name == "digits":
        source.taking("a named data set", "classes")
        data = datasets.digits()
    else:
        folder = source.taking("a named data set", "classes", "data_dir").get("data_dir")
        data = _DOWNLOADED[source.name](folder=folder)
        note(source, "8-bit pixels are scaled to [0, 1]")
    inputs, labels = getattr(data, split)
    names = data.class_names
    classes = source.options.get("classes", stored)
    if classes in (None, SORTED) or all(whole_number(name) is not None for name in classes):
        return inputs, _relabel(source, labels, stored)
    try:
        return inputs, find_labels(names, classes, source)[labels].astype(labels.dtype)
    except ValueError as error:
        raise ValueError(
            f"{error} If the model has the same order, pass --classes 0..{len(names) - 1}."
        ) from error


def _read_folder(source: Source, model: object) -> tuple[Inputs, np.ndarray]:
    options = source.taking("a folder", *FOLDER_OPTIONS)
    folder = datasets.image_folder(source.name, like=model, **options)
    size = " by ".join(map(str, folder.inputs.shape[1:3]))
    note(source, f"{len(folder.paths):,} images of {size} pixels{_say_labels(folder)}")
    note(source, "8-bit pixels are scaled to [0, 1]")
    return folder.inputs, folder.labels


def _read_table(source: Source, noise: Noise, model: object) -> tuple[Inputs, np.ndarray]:
    options = dict(source.taking("a table", *TABLE_OPTIONS))
    training_file = options.pop("like", None)
    if training_file is None:
        table = datasets.read_table(source.name, like=model, **options)
    elif intake_of(model).columns:
        raise ValueError("The model knows its own columns and categories. Leave out --like.")
    else:
        training = datasets.read_table(training_file, like=model, **options)
        table = datasets.read_table(source.name, like=training, **options)
        spread = tuple(training.spread.tolist())
        table.inputs.intake = dataclasses.replace(table.inputs.intake, spread=spread)
    features = f"{len(table.columns)} features ({some_names(table.columns)})"
    note(source, f"{len(table.labels):,} rows of {features}{_say_labels(table)}")
    if table.categories:
        counts = ", ".join(f"{title!r} ({len(each):,})" for title, each in table.categories.items())
        note(source, f"categorical columns, with their number of categories: {counts:.500}")
    check_units(source, table.inputs, noise, model)
    return table.inputs, table.labels


def _say_labels(data: datasets.ImageFolder | datasets.TableFile) -> str:
    present = set(data.labels.tolist())
    named = (
        f"{label} is {name!r}"
        for name, label in class_pairs(data.classes or ())
        if label in present
    )
    first = ", ".join(itertools.islice(named, 3))
    count = f", in {len(present):,} classes"
    return f"{count} ({first})" if first else count


def _relabel(source: Source, labels: np.ndarray, stored: Classes | None) -> np.ndarray:
    """An array's labels are used as they are, unless the classes are named by other numbers."""
    classes = source.options.get("classes")
    if classes is None and stored:
        _check_numbered_alike(source, stored)
    if classes is None or labels.ndim != 1:
        return labels
    if classes == SORTED and stored:
        classes = stored
    values, places = np.unique(labels, return_inverse=True)
    cells = {f"label {value}": str(value) for value in values}
    return label_cells(cells, classes, None, Path(source.name)).labels[places]


def _check_numbered_alike(source: Source, stored: Classes) -> None:
    misplaced = misplaced_number(stored)
    if misplaced:
        name, label = misplaced
        raise ValueError(
            f"The labels of {source} are in doubt: the model calls its label {label} {name!r}. If "
            f"they are the model's labels, pass --classes 0..{count_logits(stored) - 1}. If they "
            f"are those names, pass --classes {SORTED}."
        )
