"""Labels, class names, and the signs that they do not fit the model."""

import collections
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from smoothjax._evaluation.run import Run

Classes = tuple[str, ...] | dict[str, int]  # Names in the order of the logits, or their labels.
ClassesLike = Iterable[str | int] | Mapping[str, int]

_ENOUGH = 100  # Inputs after which accuracy near chance is reported.
_LOPSIDED = 0.1  # How far the largest class's share of them may exceed that in the whole run.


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
    warnings.warn(problem, stacklevel=3)


def rows_to_judge(labels: np.ndarray) -> int:
    """How many of the first inputs are enough to judge accuracy: more if sorted by class."""
    largest_share = np.unique(labels, return_counts=True)[1].max(initial=0) / max(len(labels), 1)
    counts, most = collections.Counter[int](), 0
    for rows, label in enumerate(labels.tolist(), 1):
        counts[label] += 1
        most = max(most, counts[label])
        if rows >= _ENOUGH and most / rows <= largest_share + _LOPSIDED:
            return rows
    return len(labels)


def warn_near_chance(run: Run, num_logits: int) -> None:
    """Warns if guessing, or the model's own answers in a random order, would do about as well."""
    if len(run) < _ENOUGH // 4:
        return
    labels = np.bincount(run.label, minlength=num_logits)
    answers = np.bincount(run.prediction[run.prediction >= 0], minlength=num_logits)
    varied = len(run) - labels.max() >= _ENOUGH // 10
    chance = max(1 / num_logits, varied * float(labels @ answers) / len(run) ** 2)
    margin = max(2.5 * math.sqrt(chance * (1 - chance) / len(run)), 0.03 * (1 - chance))
    if (accuracy := run.correct.mean()) < chance + margin:
        warnings.warn(
            f"Accuracy is {accuracy:.0%} on the first {len(run)} inputs, where chance is "
            f"{chance:.1%}. The usual causes: the pixel scale ([0, 1] or [0, 255]), channels first "
            "or last, normalisation that is missing from the model, the label order, weights that "
            "were not loaded, or a model not trained with noise.",
            stacklevel=4,
        )
