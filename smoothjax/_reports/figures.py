"""The figures behind tables and plots, as means of what each input contributes.

A figure that a run did not measure is NaN, which tables leave blank and plots leave out.
"""

import math

import numpy as np

from smoothjax._reports.grouping import Entry, all_results
from smoothjax._reports.pairing import Side, common_indices, side_of, standard_errors
from smoothjax._reports.results import Result
from smoothjax._validation import Numbers, check_positive

PROBABILITIES = np.array([0.6, 0.9, 0.99, 0.999, 0.9999])  # The levels that a table shows.
_MOST_RADII = 8  # Of a table's default columns.


def flat_radii(radii: Numbers) -> np.ndarray:
    """A caller's radii, checked and on one axis."""
    check_positive("radii", radii, or_zero=True)
    return np.ravel(radii).astype(float)


def mean_over_inputs(contributions: np.ndarray) -> np.ndarray:
    """The mean along the first axis. It is NaN for an empty run, without NumPy's warning."""
    return contributions.sum(axis=0) / (len(contributions) or np.nan)


def abstention_share(result: Result) -> float:
    if not result.measures_radii(np.zeros(1))[0]:
        return np.nan
    return float(mean_over_inputs(result.abstained()))


def accuracy_at(result: Result, radii: np.ndarray) -> np.ndarray:
    """The certified accuracy at each radius."""
    shares = mean_over_inputs(result.certified(radii))
    return np.where(result.measures_radii(radii), shares, np.nan)


def confident_shares(result: Result, levels: np.ndarray) -> np.ndarray:
    """The share of inputs that are correct with at least each probability of the top class."""
    return mean_over_inputs(_confident(result, levels))


def best_accuracy(entries: list[Entry], radii: np.ndarray) -> np.ndarray:
    """The upper envelope. It is NaN above all ceilings, and where a run might have been better.

    A run has no part in it above its own ceiling: that is what the larger sigmas are for.
    """
    best = np.full(len(radii), -np.inf)
    for entry in entries:
        # Seeds are averaged first, since the best of them would flatter.
        mean = np.mean([accuracy_at(result, radii) for result in entry.results], axis=0)
        reachable = radii <= min(result.ceiling for result in entry.results)
        best = np.where(reachable, np.maximum(best, mean), best)  # `maximum` keeps a NaN.
    return np.where(best == -np.inf, np.nan, best)


def accuracy_errors(entry: Entry, radii: np.ndarray) -> np.ndarray:
    """The standard error of the seeds' mean accuracy at each radius, as a share."""
    return standard_errors(side(entry, "", radii))[1:] / 100


def errors_of_best(entries: list[Entry], radii: np.ndarray) -> np.ndarray:
    """The standard error of whichever entry gives `best_accuracy` at each radius."""
    own_bests = np.array([best_accuracy([entry], radii) for entry in entries])
    errors = np.array([accuracy_errors(entry, radii) for entry in entries])
    return errors[np.nan_to_num(own_bests, nan=-np.inf).argmax(0), np.arange(len(radii))]


def side(entry: Entry, name: str, radii: np.ndarray | None, beside: Entry | None = None) -> Side:
    """The entry's contributions to the columns of a table, averaged over its seeds.

    They are for the inputs that all seeds have, those of the entry `beside` too.
    """
    shared = common_indices(entry.results if beside is None else entry.results + beside.results)
    results = [result.weighed_on(shared) for result in entry.results]
    contributions = [table_contributions(result, radii) for result in results]
    unseen = [_unseen_variances(result, radii) for result in results]
    found = side_of(name, results, contributions, unseen)
    # `weighed_on` may have left out inputs, and the user must be told of those too.
    return found._replace(most_inputs=max(map(len, entry.results)))


def table_contributions(result: Result, radii: np.ndarray | None) -> np.ndarray:
    """A row for each input, whose means are the ACR and then the shares in percent.

    The shares are the certified accuracy at these radii, or without any those at `PROBABILITIES`.
    """
    if radii is None:
        shares = _confident(result, PROBABILITIES)
    else:
        shares = np.where(result.measures_radii(radii), result.certified(radii), np.nan)
    radius = np.where(result.measures_average, result.earned_radius(), np.nan)
    return np.column_stack([radius, 100 * shares])


def _unseen_variances(result: Result, radii: np.ndarray | None) -> np.ndarray:
    """`Result.unseen_variances`, for the columns and in the units of `table_contributions`."""
    if radii is None:
        return np.concatenate([result.unseen_variances(np.zeros(0)), 0 * PROBABILITIES])
    of_radius, *of_shares = result.unseen_variances(radii)
    return np.array([of_radius, *(100**2 * variance for variance in of_shares)])


def stopping_radii(entries: list[Entry]) -> np.ndarray | None:
    """All radii at which any of the runs stopped, or None if each measured its whole curve."""
    results = all_results(entries)
    lists = [result.stopped_at for result in results if result.stopped_at is not None]
    if not lists:
        return None
    return np.unique([radius for radii in lists for radius in radii])


def estimated_radii(entries: list[Entry]) -> np.ndarray | None:
    """All radii that any estimate measured best, or None if there is no estimate."""
    lists = [result.best_radii for result in all_results(entries) if result.is_estimate]
    return np.unique(np.concatenate(lists)) if lists else None


def radii_to_show(entries: list[Entry]) -> np.ndarray:
    """The radii at which any run stopped, or else a few round ones."""
    stopped_at = stopping_radii(entries)
    if stopped_at is not None and len(stopped_at):
        return np.union1d([0], stopped_at)

    estimated_at = estimated_radii(entries)
    if estimated_at is not None and len(estimated_at) <= _MOST_RADII + 2:
        return estimated_at

    results = all_results(entries)
    # An estimate's weighted contributions may be far above any radius.
    largest = max(min(own.earned_radius().max(initial=0), own.largest_radius) for own in results)
    if largest == 0:
        return np.zeros(1)
    unit = 10.0 ** math.floor(math.log10(largest / _MOST_RADII))
    steps = [unit * multiple for multiple in (1, 2, 2.5, 5, 10, 20)]
    step = next(step for step in steps if largest < _MOST_RADII * step)
    if results[0].norm == 0:  # Features and patches are counted whole.
        step = math.ceil(step)
    # Going through text turns 3 * 0.1 into 0.3.
    return np.array([float(f"{step * count:.6g}") for count in range(int(largest / step) + 1)])


def _confident(result: Result, levels: np.ndarray) -> np.ndarray:
    measured = result.measures_levels(levels)
    if not measured.any():  # A run that stopped early refuses to give its votes.
        return np.full((len(result), len(levels)), np.nan)
    return np.where(measured, result.confident(levels), np.nan)
