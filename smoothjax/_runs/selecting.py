"""Picking and joining the rows of runs, by their positions or by their data set indices.

A run is a dataclass, and each of its arrays has an entry for each row. That is all that is needed
here, so `Run` can use these functions itself.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from smoothjax._validation import Numbers

AnyRun = TypeVar("AnyRun", bound=Any)


def positions_in(index: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each of the wanted data set indices is in `index`, which must have them all."""
    order = np.argsort(index)
    return order[np.searchsorted(index, wanted, sorter=order)]


def selected_rows(name: str, index: np.ndarray, wanted: Numbers) -> np.ndarray:
    """The mask of the rows that a caller asks for. It raises if the run `name` lacks any."""
    missing = np.setdiff1d(wanted, index)
    if len(missing):
        raise ValueError(f"{name!r} lacks {len(missing)} of the indices: {missing[:5]}.")
    return np.isin(index, wanted)


def take(run: AnyRun, rows: np.ndarray) -> AnyRun:
    """Some rows of a run, by a mask or by their positions."""
    return _with_columns(run, lambda name: getattr(run, name)[rows])


def at_indices(run: AnyRun, indices: np.ndarray) -> AnyRun:
    """The rows of these data set indices, in their order. The run must have them all."""
    return take(run, positions_in(run.index, indices))


def joined(runs: Sequence[AnyRun]) -> AnyRun:
    """The rows of several runs, with the name and the settings of the first."""

    def column(name: str) -> np.ndarray:
        return np.concatenate([getattr(run, name) for run in runs])

    return _with_columns(runs[0], column)


def _with_columns(run: AnyRun, column: Callable[[str], np.ndarray]) -> AnyRun:
    """Replaces each array of the run by what `column` gives for its name."""
    names = [name for name, value in vars(run).items() if isinstance(value, np.ndarray)]
    return dataclasses.replace(run, **{name: column(name) for name in names})
