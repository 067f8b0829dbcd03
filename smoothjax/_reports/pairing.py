"""Whether runs are of the same inputs, and their differences input by input.

Hard inputs are hard for every method. A difference that is taken for each input and then averaged
is free of that, so its standard error is far below that of either figure.
"""

import functools
from typing import NamedTuple

import numpy as np

from smoothjax._estimates.weighing import Figures
from smoothjax._reports.results import Result
from smoothjax._runs.selecting import positions_in
from smoothjax._validation import warn


def common_indices(results: list[Result]) -> np.ndarray:
    """The data set indices that all results have, from the smallest up."""
    return functools.reduce(np.intersect1d, (result.index for result in results), results[0].index)


def check_same_data(results: list[Result], *, needed_for: str | None = None) -> None:
    """Warns, once for each cause, if the runs are not of the same inputs.

    Different labels prove that the data differ. That is an error if `needed_for` names a figure
    that requires the same data. Different fingerprints only give a warning, since the same images
    may have their axes in another order.
    """
    other_labels = _other_labels(results)
    if other_labels and needed_for:
        raise ValueError(f"{other_labels} For {needed_for}, pass runs of one data set.")
    if other_labels:
        warn(f"{other_labels} Their figures cannot be compared.")
    else:
        _warn_of_other_fingerprints(results)
    _warn_of_other_indices(results)


def _other_labels(results: list[Result]) -> str | None:
    """Compares each label with the first that any run has at its index, in one pass."""
    owners = np.repeat(np.arange(len(results)), [len(result) for result in results])
    index = np.concatenate([result.index for result in results])
    label = np.concatenate([result.label for result in results])
    _, firsts, places = np.unique(index, return_index=True, return_inverse=True)
    first_with_index = firsts[places]
    conflicts = np.flatnonzero(label != label[first_with_index])
    if not len(conflicts):
        return None

    one = results[owners[first_with_index[conflicts[0]]]]
    other = results[owners[conflicts[0]]]
    shared = common_indices([one, other])
    own_labels = one.label[positions_in(one.index, shared)]
    other_labels = other.label[positions_in(other.index, shared)]
    differing = np.sum(own_labels != other_labels)
    return (
        f"{one.name} and {other.name} are of different data sets: their labels differ on "
        f"{differing:,} of the {len(shared):,} shared indices."
    )


def _warn_of_other_fingerprints(results: list[Result]) -> None:
    """A fingerprint covers all chosen inputs, so it is compared only if the indices are equal."""
    first_with_indices: dict[str, tuple[str, str]] = {}
    for result in results:
        settings = result.settings
        if settings is None:
            continue
        name, inputs = first_with_indices.setdefault(
            settings.indices, (result.name, settings.inputs)
        )
        if inputs != settings.inputs:
            warn(
                f"{name} and {result.name} have different inputs at the same indices. Either the "
                "data sets differ, or their scale, type or order of axes does. The runs can be "
                "compared only if a radius means the same in both."
            )
            return


def _warn_of_other_indices(results: list[Result]) -> None:
    for result in results:
        if result.settings is not None and result.settings.shard:
            number, count = result.settings.part
            warn(
                f"The run {result.name!r} is only shard {number} of {count}. For the figures of "
                "the whole run, join the shards with `merge_runs` or `smoothjax merge`."
            )
            return
    first = results[0]
    for result in results:
        if len(np.setxor1d(first.index, result.index)):
            warn(
                f"{first.name} and {result.name} cover different inputs, and a subset can be "
                "easier than the whole. Compare on the same ones, with `Run.select` or `--common`."
            )
            return


class Side(NamedTuple):
    """One side of a paired difference: a method's seeds, on the inputs that all of them have.

    Attributes:
        indices: The data set indices of those inputs.
        contributions: Their mean over the seeds, as `[inputs, figures]`.
        unseen_variance: Of that mean, beyond what the contributions show.
        seed_variance: Of each figure from seed to seed, beyond what the choice of inputs explains.
        most_inputs: The inputs of the largest run.
    """

    name: str
    indices: np.ndarray
    contributions: np.ndarray
    unseen_variance: np.ndarray
    seed_variance: np.ndarray
    num_seeds: int
    most_inputs: int


def side_of(
    name: str, seeds: list[Result], contributions: list[np.ndarray], unseen: list[np.ndarray]
) -> Side:
    """Averages the seeds, whose contributions are each shaped `[inputs, figures]`.

    `unseen` has the `unseen_variances` of each seed.
    """
    index = common_indices(seeds)
    table = np.array(
        [
            own[positions_in(seed.index, index)]
            for seed, own in zip(seeds, contributions, strict=True)
        ]
    )
    num_seeds, num_inputs, num_figures = table.shape
    mean = table.mean(axis=0)

    seed_variance = np.zeros(num_figures)
    if num_seeds > 1 and num_inputs > 1:
        # A two-way analysis of variance, with seeds and inputs both random. Seeds would differ a
        # little just by how each does on each input, and the paired error already counts that.
        between_seeds = table.mean(axis=1).var(axis=0, ddof=1)
        residual = (table - mean).var(axis=1, ddof=1).sum(axis=0) / (num_seeds - 1)
        seed_variance = np.maximum(between_seeds - residual / num_inputs, 0)
    # Estimates with one key have the same coins, so their errors need not average out.
    unseen_variance = np.mean(unseen, axis=0)
    return Side(name, index, mean, unseen_variance, seed_variance, num_seeds, max(map(len, seeds)))


def paired_difference(own: Side, base: Side) -> tuple[np.ndarray, np.ndarray]:
    """Each figure minus the baseline's on the same inputs, and the standard error of that."""
    shared, own_rows, base_rows = np.intersect1d(own.indices, base.indices, return_indices=True)
    if len(shared) < 2:
        raise ValueError(
            f"{own.name} and the baseline {base.name} have {len(shared)} inputs in common, and a "
            "paired difference with its standard error needs at least 2."
        )
    if len(shared) < max(own.most_inputs, base.most_inputs):
        warn(
            f"The differences between {own.name} and {base.name} use only the "
            f"{len(shared):,} inputs that both have, so they may not equal the differences between "
            "the figures in the table."
        )
    gaps = own.contributions[own_rows] - base.contributions[base_rows]
    unseen = own.unseen_variance + base.unseen_variance
    from_inputs = Figures(gaps, unseen).errors ** 2
    from_training = _training_variance(own, base) + _training_variance(base, own)
    return gaps.mean(axis=0), np.sqrt(from_inputs + from_training)


def standard_errors(side: Side) -> np.ndarray:
    """Of each figure of one side, from the choice of inputs and from where they stopped."""
    return Figures(side.contributions, side.unseen_variance).errors


def _training_variance(side: Side, other: Side) -> np.ndarray:
    """Of the mean over a side's seeds. A side with one is taken to vary as much as the other."""
    if side.num_seeds == 1:
        return other.seed_variance
    return side.seed_variance / side.num_seeds
