"""Labels as a classifier was fitted on them, such as words, or numbers that count from 1."""

from typing import Any

import numpy as np

from smoothjax._data.classes import candidate_labels, find_labels, some_names
from smoothjax._data.intake import intake_of
from smoothjax._devices.hosts import to_numpy
from smoothjax._functions.wrapping import FunctionModel


def as_class_indices(model: object, inputs: object, labels: Any) -> Any:
    """The labels of a data set, which for a classifier may be those that it was fitted on.

    Whole numbers could also be indices. Where both readings fit and differ, the user must choose.
    """
    classes = intake_of(model).classes if isinstance(model, FunctionModel) else None
    # A reader of files gives indices, and tells its inputs of which classes.
    if classes is None or labels is None or intake_of(inputs).classes is not None:
        return labels
    given = to_numpy(labels)
    if given.ndim != 1:  # They are one-hot.
        return labels
    values, places = np.unique(given.astype(str), return_inverse=True)
    names = values.tolist()
    could_be_indices = given.dtype.kind in "biuf" and np.isin(given, range(len(classes))).all()
    if could_be_indices and not all(candidate_labels(names, classes).values()):
        return labels
    indices = find_labels(names, classes, "`labels`")[places]
    if could_be_indices and (indices != given).any():
        raise ValueError(
            f"The model's classes are {some_names(list(classes))}, so `labels` could be those or "
            "their indices. For the classes, pass `labels.astype(str)`. For indices, pass them "
            f"one-hot, as `np.eye({len(classes)})[labels]`."
        )
    return indices
