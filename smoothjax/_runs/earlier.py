"""What a new run can take over from an earlier log."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._devices.hosts import digest
from smoothjax._runs.reading import read_rows
from smoothjax._runs.run import Run, at_indices, joined, restored, take
from smoothjax._runs.settings import STATISTICS, Settings, settings_path
from smoothjax._runs.tasks import task_named
from smoothjax._validation import warn


class Earlier(NamedTuple):
    """Rows that are finished as they are, and rows that need more samples."""

    finished: Run
    begun: Run

    def begun_at(self, indices: np.ndarray, num_logits: int) -> tuple[np.ndarray, ...]:
        """The chosen class, the votes and the seconds so far of each input. All 0 for a new one."""
        known, size = np.isin(indices, self.begun.index), len(indices)
        rows = at_indices(self.begun, indices[known])
        candidate, seconds = np.zeros(size, int), np.zeros(size)
        assert rows._votes is not None
        candidate[known], seconds[known] = rows.candidate, rows.time
        votes = np.zeros((size, num_logits + 1), int)
        for place, counts in zip(np.flatnonzero(known), rows._votes, strict=True):
            votes[place, list(counts)] = list(counts.values())
        return candidate, votes, seconds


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
    old, new = read_rows(path), Settings.of(blank.settings)
    if (stored := old._settings) is None or old.candidate is None:
        raise ValueError(
            f"{path} cannot be reused without its counts and its settings, which belong in "
            f"{settings_path(path).name}."
        )
    if stored.indices != new.indices and digest([old.index]) != stored.indices:
        raise ValueError(
            f"{path} was started on other inputs than this run, and is unfinished, reordered or "
            "only one shard. So its data cannot be checked. Finish it, or merge its shards."
        )
    alike = new if stored.indices == new.indices else settings_at(old.index)
    stops = stored.stop is not None or new.stop is not None  # Where, depends on all statistics.
    rows = take(old, np.isin(old.index, indices))
    if differ := stored.changes(alike, "shard", *STATISTICS * (not stops)) or replay(rows):
        hint = " With early stopping, `reuse` can add inputs, but not samples." * stops
        raise ValueError(f"{path} cannot be reused, because these differ: {differ}.{hint}")
    if stored.num_samples > new.num_samples:
        raise ValueError(
            f"{path} cannot be reused: it has {stored.num_samples:,} samples for each input, and "
            f"its votes cannot be cut back to {new.num_samples:,}."
        )
    if not len(rows):
        warn(f"{path} has none of this run's inputs, so none is reused.")
    if 0 not in (old._stopped_at or [0]):  # Its abstentions may have been cut short.
        rows = take(rows, (rows.prediction != ABSTAIN) | (rows.num_samples == new.num_samples))
    if stops or all(getattr(stored, name) == getattr(new, name) for name in STATISTICS):
        return Earlier(restored(joined([blank, rows])), blank)
    assert rows._votes is not None and rows.candidate is not None
    grows = new.num_samples > stored.num_samples
    needs_votes = grows or task_named(blank.task).predicts_label
    usable = rows._votes.astype(bool) if needs_votes else np.not_equal(rows.candidate, ABSTAIN)
    usable |= rows.num_samples == 0
    if not usable.all():
        warn(
            f"{np.sum(~usable):,} rows of {path} are certified from the start: a log of version 1 "
            "keeps neither the votes of each class nor the class of an abstention.",
        )
    rows = joined([blank, take(rows, usable)])
    return Earlier(blank, rows) if grows else Earlier(rows.reanalyze(), blank)
