"""The figures behind tables and plots. One that a run did not measure is NaN."""

import numpy as np

from smoothjax._reports.grouping import Entry
from smoothjax._runs.run import Run
from smoothjax._runs.tasks import task_named
from smoothjax._validation import Numbers

PROBABILITIES = np.array([0.6, 0.9, 0.99, 0.999, 0.9999])


def accuracies(entry: Entry, radii: Numbers) -> np.ndarray:
    """The certified accuracy of each of the entry's runs, as `[runs, ...radii]`."""
    return np.array(
        [np.where(run._decided(radii), run._hits(radii) / run._size, np.nan) for run in entry.runs]
    )


def best_accuracy(entries: list[Entry], radii: Numbers) -> np.ndarray:
    """The upper envelope. Seeds are averaged first, since the best of them would flatter."""
    return np.max([accuracies(entry, radii).mean(0) for entry in entries], axis=0)


def confident_shares(run: Run, levels: np.ndarray) -> np.ndarray:
    """The share of inputs that are correct with at least each probability of the top class.

    A level `p` is measured only if each input that reaches it had `1 / (1 - p)` samples or more.
    """
    if run._stopped_at is not None:
        return np.full(len(levels), np.nan)
    found = run.top_probability()[run.correct]
    hits = len(found) - np.searchsorted(np.sort(found), levels)
    if run.count is None or run.num_samples is None or task_named(run.task).exact:
        return hits / run._size
    fewest = np.minimum.accumulate(np.r_[np.inf, run.num_samples[run.correct][np.argsort(-found)]])
    return np.where(fewest[hits] * (1 - levels) > 1 - 1e-9, hits / run._size, np.nan)


def scores(run: Run, radii: np.ndarray | None) -> np.ndarray:
    """A row for each input. Its means are the ACR, and then the shares in percent.

    The shares are at these radii, or without any at `PROBABILITIES`.
    """
    if radii is not None:
        known, hits = run._decided(radii), run.radius[:, None] >= radii
    elif (known := ~np.isnan(confident_shares(run, PROBABILITIES))).any():
        hits = run.top_probability()[:, None] >= PROBABILITIES
    else:
        hits = known
    table = np.column_stack([run._earned, 100 * (run.correct[:, None] & hits)])
    return np.where(np.r_[run._stopped_at is None, known], table, np.nan)
