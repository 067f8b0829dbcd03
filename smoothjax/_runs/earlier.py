"""What a new run can take over from an earlier log.

An input's noise depends only on the key and its index. So the votes in a log of the same model,
data, noise and key are the first votes that the new run would count. Its rows are taken as they
are, proved again with the new options, or sampled further from their votes.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._devices.hosts import digest
from smoothjax._runs.reading import read_rows
from smoothjax._runs.run import Run, restored
from smoothjax._runs.selecting import at_indices, joined, take
from smoothjax._runs.settings import STATISTICS, Settings, settings_path
from smoothjax._runs.tasks import task_named
from smoothjax._validation import warn


class SoFar(NamedTuple):
    """What each input has from an earlier log. It is all 0 for a new one.

    Attributes:
        votes: A column for each class, and a last one for the rows with a NaN.
    """

    candidate: np.ndarray
    votes: np.ndarray
    seconds: np.ndarray


class Earlier(NamedTuple):
    """Rows that are finished as they are, and rows that need more samples."""

    finished: Run
    begun: Run

    def begun_at(self, indices: np.ndarray, num_logits: int) -> SoFar:
        """How far the inputs with these indices have come."""
        size = len(indices)
        known = np.isin(indices, self.begun.index)
        rows = at_indices(self.begun, indices[known])
        assert rows._votes is not None
        candidate = np.zeros(size, int)
        candidate[known] = rows.candidate
        seconds = np.zeros(size)
        seconds[known] = rows.time
        votes = np.zeros((size, num_logits + 1), int)
        for place, counts in zip(np.flatnonzero(known), rows._votes, strict=True):
            # `NO_CLASS` is -1, so its votes go into the last column.
            votes[place, list(counts)] = list(counts.values())
        return SoFar(candidate, votes, seconds)


def read_earlier(
    path: Path,
    blank: Run,
    indices: np.ndarray,
    settings_at: Callable[[np.ndarray], Settings],
    replay: Callable[[Run], str],
) -> Earlier:
    """Takes the rows of these indices from a log, if its samples are those that we would draw.

    Args:
        blank: The new run, without rows.
        settings_at: Gives the settings that the new run would have at any indices.
        replay: Says how the model contradicts some rows, if it does.
    """
    old = read_rows(path)
    stored = old._settings
    if stored is None or old.candidate is None:
        raise ValueError(
            f"{path} cannot be reused without its counts and its settings, which belong in "
            f"{settings_path(path).name}."
        )
    new = Settings.of(blank.settings)
    if stored.indices == new.indices:
        alike = new
    else:
        _check_whole(path, old, stored)
        alike = settings_at(old.index)
    rows = take(old, np.isin(old.index, indices))
    _check_same_samples(path, stored, alike, rows, replay)
    if not len(rows):
        warn(f"{path} has none of this run's inputs, so none is reused.")
    rows = _without_undecided(rows, new.num_samples)

    same_statistics = all(getattr(stored, name) == getattr(new, name) for name in STATISTICS)
    if same_statistics or _either_stops(stored, new):
        return Earlier(finished=restored(joined([blank, rows])), begun=blank)
    grows = new.num_samples > stored.num_samples
    needs_votes = grows or task_named(blank.task).predicts_label
    # Joined to `blank`, the rows have the settings of the new run.
    rows = joined([blank, _usable(path, rows, needs_votes)])
    if grows:
        return Earlier(finished=blank, begun=rows)
    return Earlier(finished=rows.reanalyze(), begun=blank)


def _either_stops(first: Settings, second: Settings) -> bool:
    return first.stop is not None or second.stop is not None


def _check_whole(path: Path, old: Run, stored: Settings) -> None:
    """The log's fingerprint of its data can be computed again only from all its indices."""
    if digest([old.index]) != stored.indices:
        raise ValueError(
            f"{path} was started on other inputs than this run, and is unfinished, reordered or "
            "only one shard. So its data cannot be checked. Finish it, or merge its shards."
        )


def _check_same_samples(
    path: Path, stored: Settings, new: Settings, rows: Run, replay: Callable[[Run], str]
) -> None:
    """Raises unless the new run, on the log's inputs, would begin with the log's samples."""
    stops = _either_stops(stored, new)
    free = ["shard"]
    if not stops:  # Where a run stops depends on all its statistics.
        free.extend(STATISTICS)
    if differ := stored.changes(new, *free) or replay(rows):
        message = f"{path} cannot be reused, because these differ: {differ}."
        if stops:
            message += " With early stopping, `reuse` can add inputs, but not samples."
        raise ValueError(message)
    if stored.num_samples > new.num_samples:
        raise ValueError(
            f"{path} cannot be reused: it has {stored.num_samples:,} samples for each input, and "
            f"its votes cannot be cut back to {new.num_samples:,}."
        )


def _without_undecided(rows: Run, num_samples: int) -> Run:
    """Leaves out the abstentions that were cut short, if the run did not decide radius 0."""
    targets = rows._stopped_at
    if not targets or 0 in targets:
        return rows
    return take(rows, (rows.prediction != ABSTAIN) | (rows.num_samples == num_samples))


def _usable(path: Path, rows: Run, needs_votes: bool) -> Run:
    """The rows that keep enough for another analysis. It warns of the others."""
    assert rows._votes is not None and rows.candidate is not None
    has_votes = rows._votes.astype(bool)
    has_candidate = rows.candidate != ABSTAIN
    never_sampled = rows.num_samples == 0  # An input that is not finite.
    usable = (has_votes if needs_votes else has_candidate) | never_sampled
    if not usable.all():
        warn(
            f"{np.sum(~usable):,} rows of {path} are certified from the start: a log of version 1 "
            "keeps neither the votes of each class nor the class of an abstention.",
        )
    return take(rows, usable)
