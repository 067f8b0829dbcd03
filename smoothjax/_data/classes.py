"""The names of classes, and the labels that they stand for."""

import collections
import numbers
from collections.abc import Iterable, Mapping

import numpy as np

from smoothjax._validation import warn

Classes = tuple[str, ...] | dict[str, int]  # Names in the order of the logits, or their labels.
ClassesLike = Iterable[str | int] | Mapping[str, int]


def check_classes(classes: ClassesLike) -> Classes:
    """Requires distinct names in an order, or a map from names to labels."""
    if isinstance(classes, str | bytes | set | frozenset) or not isinstance(classes, Iterable):
        raise TypeError(
            "`classes` must be a list of names in the order of the logits, or a dict from names "
            f"to labels, not a {type(classes).__name__}."
        )
    if isinstance(classes, Mapping):
        for name, label in classes.items():
            if not isinstance(label, numbers.Integral) or label < 0:
                raise ValueError(
                    f"`classes` must map names to labels from 0 up, but maps {name!r} to {label!r}."
                )
        return {str(name): int(label) for name, label in classes.items()}
    names = tuple(map(str, classes))
    if not names:
        raise ValueError("`classes` is empty.")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"`classes` has {repeated[0]!r} more than once, so its label is unclear.")
    return names


def label_map(classes: Classes) -> dict[str, int]:
    """The label of each name."""
    return classes if isinstance(classes, dict) else {name: i for i, name in enumerate(classes)}


def count_logits(classes: Classes) -> int:
    """The fewest logits that a model of these classes has."""
    return max(label_map(classes).values(), default=-1) + 1


def compare_classes(classes: object, labels: np.ndarray, num_logits: int) -> None:
    """Warns if the numbers of `classes` and logits differ, or raises if a label has no logit."""
    if not isinstance(classes, list | tuple) or len(classes) == num_logits:
        return
    problem = (
        f"The data set has {len(classes)} classes, but the model has {num_logits} logits, so the "
        "labels may be shifted. List the model's classes in the order of its logits, or map each "
        "folder to its label, with `classes=` of `image_folder` or with `--classes`."
    )
    if labels.dtype.kind in "iu" and np.any(labels >= num_logits):
        raise ValueError(problem)
    warn(problem)
