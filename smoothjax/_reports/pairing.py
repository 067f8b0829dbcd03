"""Whether runs are of the same inputs, and their differences input by input."""

import functools
from typing import NamedTuple

import numpy as np

from smoothjax._runs.run import Run
from smoothjax._validation import warn


def check_same_data(runs: list[Run], *, needed_for: str | None = None) -> None:
    """Warns, once for each cause, if the runs are not of the same inputs.

    Different labels prove that the data differ. That is an error if `needed_for` names a figure
    that requires the same data. Different fingerprints only give a warning, since the same images
    may have their axes in another order.
    """
    if reason := _other_labels(runs):
        if needed_for:
            raise ValueError(f"{reason} For {needed_for}, pass runs of one data set.")
        warn(f"{reason} Their figures cannot be compared.")
    elif reason := _other_fingerprints(runs):
        warn(reason)
    if shards := [(r.name, *r._settings.part) for r in runs if r._settings and r._settings.shard]:
        warn(
            "The run {!r} is only shard {} of {}. For the figures of the whole run, join the "
            "shards with `merge_runs` or `smoothjax merge`.".format(*shards[0])
        )
    elif others := [run.name for run in runs if len(np.setxor1d(runs[0].index, run.index))]:
        warn(
            f"{runs[0].name} and {others[0]} cover different inputs, and a subset can be easier "
            "than the whole. Compare on the same ones, with `Run.select` or `--common`."
        )


class SeedScores(NamedTuple):
    """The scores of a method's seeds on the inputs that all of them have.

    Attributes:
        mean: Over the seeds, with a row for each input and a column for each figure.
        variance: Of each figure from seed to seed, beyond what the choice of inputs explains.
        most: The inputs of the largest run.
    """

    name: str
    shared: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    seeds: int
    most: int


def scored(name: str, runs: list[Run], scores: list[np.ndarray]) -> SeedScores:
    """Splits the variance as a two-way analysis does, with seeds and inputs both random."""
    index = functools.reduce(np.intersect1d, (run.index for run in runs), runs[0].index)
    places = (np.intersect1d(run.index, index, return_indices=True)[1] for run in runs)
    table = np.array([own[rows] for own, rows in zip(scores, places, strict=True)])
    (seeds, size, columns), mean = table.shape, table.mean(0)
    variance = np.zeros(columns)
    if seeds > 1 and size > 1:
        residual = (table - mean).var(1, ddof=1).sum(0) / (seeds - 1)
        variance = np.maximum(table.mean(1).var(0, ddof=1) - residual / size, 0)
    return SeedScores(name, index, mean, variance, seeds, max(map(len, runs)))


def paired_difference(own: SeedScores, base: SeedScores) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each score minus the baseline's at the same index, and its standard error.

    A side with one seed is taken to vary as much as the other does.
    """
    _, ours, theirs = np.intersect1d(own.shared, base.shared, return_indices=True)
    if len(ours) < 2:
        raise ValueError(
            f"{own.name} and the baseline {base.name} have {len(ours)} inputs in common, and a "
            "paired difference with its standard error needs at least 2."
        )
    if len(ours) < max(own.most, base.most):
        warn(
            f"The differences between {own.name} and {base.name} use only the "
            f"{len(ours):,} inputs that both have, so they may not equal the differences between "
            "the figures in the table."
        )
    gaps = own.mean[ours] - base.mean[theirs]
    training = sum(
        (a if a.seeds > 1 else b).variance / a.seeds for a, b in [(own, base), (base, own)]
    )
    return gaps.mean(0), np.sqrt(gaps.var(0, ddof=1) / len(gaps) + training)


def _shared(one: Run, other: Run) -> tuple[np.ndarray, np.ndarray]:
    """Where each run has the indices that both have."""
    _, own, theirs = np.intersect1d(one.index, other.index, return_indices=True)
    return own, theirs


def _other_labels(runs: list[Run]) -> str | None:
    """Compares each label with the first that any run has at its index."""
    owners = np.repeat(np.arange(len(runs)), [len(run) for run in runs])
    index, label = np.concatenate([[run.index, run.label] for run in runs], axis=1)
    _, firsts, places = np.unique(index, return_index=True, return_inverse=True)
    if not len(rows := np.flatnonzero(label != label[firsts[places]])):
        return None
    one, other = runs[owners[firsts[places[rows[0]]]]], runs[owners[rows[0]]]
    own, theirs = _shared(one, other)
    return (
        f"{one.name} and {other.name} are of different data sets: their labels differ on "
        f"{np.sum(one.label[own] != other.label[theirs]):,} of the {len(own):,} shared indices."
    )


def _other_fingerprints(runs: list[Run]) -> str | None:
    """A fingerprint covers all chosen inputs, so it is compared only if the indices are equal."""
    firsts: dict[str, tuple[str, str]] = {}
    for name, own in ((run.name, run._settings) for run in runs if run._settings):
        first, inputs = firsts.setdefault(own.indices, (name, own.inputs))
        if inputs != own.inputs:
            return (
                f"{first} and {name} have different inputs at the same indices. Either the data "
                "sets differ, or their scale, type or order of axes does. The runs can be "
                "compared only if a radius means the same in both."
            )
    return None
