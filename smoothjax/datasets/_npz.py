"""A user's own arrays, as the command line takes them: an `.npz` file.

The inputs and the labels are found by their names. No pickled array is ever read.
"""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from smoothjax._data.items import INPUT_NAMES, LABEL_NAMES, from_one_hot
from smoothjax.datasets._images import Images


def read_npz(
    path: Path, split: str, integers: bool = False
) -> tuple[np.ndarray | Images, np.ndarray]:
    """The inputs and labels, of `split` if the file has splits.

    As in `fit`, 8-bit inputs are scaled to [0, 1] unless `integers` says that the noise takes them.
    """
    if not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not an .npz file, and its name does not end in .csv or .parquet. If it "
            "is a table, rename it so."
        )
    with _reading(path):
        file = np.load(path, allow_pickle=False)
    with file:
        inputs_key, labels_key = _choose_keys(path, file.files, split)
        with _reading(path):
            inputs = np.asarray(file[inputs_key])
            labels = np.asarray(file[labels_key])
    if not inputs.ndim or inputs.shape[:1] != labels.shape[:1]:
        raise ValueError(
            f"{path} must have a label for each input, but `{inputs_key}` has shape {inputs.shape} "
            f"and `{labels_key}` has shape {labels.shape}."
        )
    labels = _class_indices(labels, f"`{labels_key}` in {path}")
    if inputs.dtype == np.uint8 and not integers:
        return Images(inputs.__getitem__, inputs.shape), labels
    return inputs, labels


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} does not hold plain arrays of numbers: {error}") from error


def _choose_keys(path: Path, keys: list[str], split: str) -> tuple[str, str]:
    """The names of the inputs and the labels. Those of the split come before general ones."""
    if {"inputs", "labels"} <= set(keys):
        return "inputs", "labels"
    if keys == ["arr_0", "arr_1"]:  # From `np.savez(path, x, y)`.
        return "arr_0", "arr_1"
    inputs = _keys_of_split(keys, INPUT_NAMES, split)
    labels = _keys_of_split(keys, LABEL_NAMES, split)
    if not inputs and not labels:
        inputs = [key for key in keys if key.lower() in INPUT_NAMES]
        labels = [key for key in keys if key.lower() in LABEL_NAMES]
    if len(inputs) == len(labels) == 1:
        return inputs[0], labels[0]
    raise ValueError(
        f"{path} must hold one array of inputs and one of labels, named like `inputs` and `labels` "
        f"or `x_{split}` and `y_{split}`, but holds {keys[:9]}."
    )


def _keys_of_split(keys: list[str], names: tuple[str, ...], split: str) -> list[str]:
    """Those such as `x_test` and `test_images`."""
    wanted = {f"{name}_{split}" for name in names} | {f"{split}_{name}" for name in names}
    return [key for key in keys if key.lower() in wanted]


def _class_indices(labels: np.ndarray, name: str) -> np.ndarray:
    if labels.dtype.kind not in "iubf":
        raise ValueError(f"{name} must hold class indices, not {labels.dtype}. Number the classes.")
    labels = from_one_hot(labels, name)
    if not np.all(np.isfinite(labels) & (labels == labels.round())):
        raise ValueError(f"{name} must hold class indices, but has fractions or missing values.")
    return labels if labels.dtype.kind in "iu" else labels.astype(np.int64)
