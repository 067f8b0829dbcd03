"""A digest of what an estimator has learned, by which a log knows it.

Two fits on alike data agree on nearly every row, so their votes alone would not tell them apart. A
pickle would, but its bytes also change with timings, threads and the padding of records. So this
walks through the estimator's state, and takes its arrays, and its public numbers and text.
"""

import hashlib
import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from smoothjax._functions.boosters import stored_trees

# These differ between two fits that give the same model.
_INCIDENTAL = {
    "cv_results_",
    "device",
    "device_type",
    "memory",
    "n_jobs",
    "nthread",
    "pre_dispatch",
    "refit_time_",
    "verbose",
    "verbosity",
}
_GENERATORS = (np.random.RandomState, np.random.Generator)


def learned_digest(estimator: object) -> bytes:
    digest = hashlib.sha256()
    for part in _parts(estimator, {}):
        digest.update(part)
    return digest.digest()


def _parts(value: Any, enclosing: dict[int, object]) -> Iterator[bytes]:
    """`enclosing` has the values that the walk is inside of, since a state may refer to itself."""
    if id(value) in enclosing:
        return
    trees = stored_trees(value)
    if trees is not None:
        yield trees
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject and not value.dtype.names:
        yield repr(value.shape).encode() + value.tobytes()
    elif isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from _parts_of_entry(str(name), value[name], enclosing | {id(value): value})
    else:
        for inner in _inside(value):
            yield from _parts(inner, enclosing | {id(value): value})


def _parts_of_entry(name: str, value: object, enclosing: dict[int, object]) -> Iterator[bytes]:
    if name in _INCIDENTAL:
        return
    yield from _parts(value, enclosing)
    if name.startswith("_"):  # It may be a counter, a release, or a seed that is not used.
        return
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, numbers.Real):
            yield repr(float(item)).encode()
        elif isinstance(item, str):
            yield repr(str(item)).encode()


def _inside(value: Any) -> list[object]:
    """The fields of an array of records, the items of a container, or an object's state."""
    if isinstance(value, np.ndarray):
        return [value[name] for name in value.dtype.names or ()] or list(value.flat)
    if isinstance(value, list | tuple):
        return list(value)
    is_code = inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)
    if is_code or isinstance(value, (str, bytes, numbers.Number, *_GENERATORS)) or value is None:
        return []
    try:
        return [value.__getstate__()]
    except (AttributeError, RuntimeError, TypeError, ValueError):  # As for an open file or a lock.
        return []
