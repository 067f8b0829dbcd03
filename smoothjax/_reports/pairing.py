"""Whether runs are of the same inputs, and their differences input by input."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from smoothjax._runs.run import Run
from smoothjax._validation import warn

# A row for each input of a run, with a column for each figure. The figures are the means.
Scores = Callable[[Run], np.ndarray]


def check_same_data(runs: list[Run], *, needed_for: str | None = None) -> None:
    """Warns, once for each cause, if the runs are not of the same inputs.

    Different labels prove that the data differ. That is an error if `needed_for` names a figure
    that requires the same data. Different fingerprints only give a warning, since the same images
    may have their axes in another order.
    """
    pairs = list(itertools.combinations(runs, 2))
    if reason := _first(_other_labels, pairs):
        if needed_for:
            raise ValueError(f"{reason} For {needed_for}, pass runs of one data set.")
        warn(f"{reason} Their figures cannot be compared, or joined in an envelope.")
    elif reason := _first(_other_fingerprints, pairs):
        warn(reason)
    shards = (_only_a_shard(run) for run in runs if "shard" in run.settings)
    if reason := next(shards, None) or _first(_other_indices, pairs[: len(runs) - 1]):
        warn(reason)


def paired_difference(run: Run, baseline: Run, scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each score minus the baseline's at the same index, and its standard error."""
    own, theirs = _shared(run, baseline)
    if len(own) < 2:
        raise ValueError(
            f"{run.name} and the baseline {baseline.name} have {len(own)} inputs in common, and a "
            "paired difference with its standard error needs at least 2."
        )
    if len(own) < max(len(run), len(baseline)):
        warn(
            f"The differences between {run.name} and {baseline.name} use only the "
            f"{len(own):,} inputs that both have, so they may not equal the differences between "
            "the figures in the table."
        )
    gaps = scores(run)[own] - scores(baseline)[theirs]
    return gaps.mean(axis=0), gaps.std(axis=0, ddof=1) / math.sqrt(len(gaps))


def _shared(one: Run, other: Run) -> tuple[np.ndarray, np.ndarray]:
    """Where each run has the indices that both have."""
    _, own, theirs = np.intersect1d(one.index, other.index, return_indices=True)
    return own, theirs


def _first(find: Callable[[Run, Run], str | None], pairs: list[tuple[Run, Run]]) -> str | None:
    return next(filter(None, itertools.starmap(find, pairs)), None)


def _other_labels(one: Run, other: Run) -> str | None:
    own, theirs = _shared(one, other)
    if not (count := np.sum(one.label[own] != other.label[theirs])):
        return None
    return (
        f"{one.name} and {other.name} are of different data sets: their labels differ on "
        f"{count:,} of the {len(own):,} indices that both have."
    )


def _other_fingerprints(one: Run, other: Run) -> str | None:
    """A fingerprint covers all chosen inputs, so it is compared only if the indices are equal."""
    indices, inputs = ([run.settings.get(k) for run in (one, other)] for k in ("indices", "inputs"))
    if not all(indices + inputs) or indices[0] != indices[1] or inputs[0] == inputs[1]:
        return None
    return (
        f"{one.name} and {other.name} have different inputs at the same indices. Either the "
        "data sets differ, or their scale, type or order of axes does. The runs can be compared "
        "only if a radius means the same in both."
    )


def _only_a_shard(run: Run) -> str:
    number, count = run.settings["shard"]
    return (
        f"The run {run.name!r} is only shard {number} of {count}. For the figures of the whole "
        "run, join the shards with `merge_runs` or `smoothjax merge`."
    )


def _other_indices(one: Run, other: Run) -> str | None:
    if not len(np.setxor1d(one.index, other.index)):
        return None
    return (
        f"{one.name} and {other.name} cover different inputs, and a subset can be easier than the "
        "whole. Compare on the same ones, with `Run.select` or `--common`."
    )
