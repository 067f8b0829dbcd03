"""What a new run can take over from an earlier log."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._devices.hosts import digest
from smoothjax._runs.reading import read_rows
from smoothjax._runs.run import Run, at_indices, joined, restored, take
from smoothjax._runs.settings import (
    DATA,
    SAMPLING,
    STATISTICS,
    changes,
    settings_path,
)
from smoothjax._validation import warn

Describe = Callable[[np.ndarray], Mapping[str, Any]]


class Earlier(NamedTuple):
    """Rows that are finished as they are, and rows that need more samples."""

    finished: Run
    begun: Run

    def votes(self, indices: np.ndarray, num_logits: int) -> tuple[np.ndarray, np.ndarray]:
        """The chosen class and the votes so far of each input. Both are 0 for a new one."""
        known, rows = self._begun(indices)
        assert rows._votes is not None
        candidate, votes = (
            np.zeros(len(indices), int),
            np.zeros((len(indices), num_logits + 1), int),
        )
        candidate[known] = rows.candidate
        for place, counts in zip(np.flatnonzero(known), rows._votes, strict=True):
            votes[place, list(counts)] = list(counts.values())
        return candidate, votes

    def seconds(self, indices: np.ndarray) -> np.ndarray:
        """The time that each input has had so far."""
        (known, rows), seconds = self._begun(indices), np.zeros(len(indices))
        seconds[known] = rows.time
        return seconds

    def _begun(self, indices: np.ndarray) -> tuple[np.ndarray, Run]:
        known = np.isin(indices, self.begun.index)
        return known, at_indices(self.begun, indices[known])


def read_earlier(
    path: Path, blank: Run, indices: np.ndarray, describe: Describe, replay: Callable[[Run], str]
) -> Earlier:
    """Takes the rows of these indices from a log, if its samples are those that we would draw.

    Args:
        blank: The new run, without rows.
        describe: Gives the fingerprints of our data, and our logits, at any indices.
        replay: Says how the model contradicts some rows, if it does.
    """
    old, new = read_rows(path), blank.settings
    if not old.settings or old.candidate is None:
        raise ValueError(
            f"{path} cannot be reused without its counts and its settings, which belong in "
            f"{settings_path(path).name}."
        )
    _check_alike(path, old, new, describe)
    rows = take(old, np.isin(old.index, indices))
    if differ := replay(rows):
        raise ValueError(f"{path} cannot be reused, because these differ: {differ}.")
    if not len(rows):
        warn(f"{path} has none of this run's inputs, so none is reused.")
    if all(old.settings.get(name) == new.get(name) for name in STATISTICS):
        return Earlier(restored(joined([blank, rows])), blank)
    assert rows._votes is not None and rows.candidate is not None
    grows = new["num_samples"] > old.settings["num_samples"]
    needs_votes = grows or "top_k" in new
    usable = rows._votes.astype(bool) if needs_votes else np.not_equal(rows.candidate, ABSTAIN)
    usable |= rows.num_samples == 0
    if not usable.all():
        warn(
            f"{np.sum(~usable):,} rows of {path} are certified from the start: a log of version 1 "
            "keeps neither the votes of each class nor the class of an abstention.",
        )
    rows = joined([blank, take(rows, usable)])
    return Earlier(blank, rows) if grows else Earlier(rows.reanalyze(), blank)


def _check_alike(path: Path, old: Run, new: Mapping[str, Any], describe: Describe) -> None:
    stored = old.settings
    if stored["indices"] != new["indices"]:
        if digest([old.index]) != stored["indices"]:
            raise ValueError(
                f"{path} was started on other inputs than this run, and is unfinished, reordered "
                "or only one shard. So its data cannot be checked. Finish it, or merge its shards."
            )
        new = {**new, **describe(old.index)}
    # Where an input stops depends on all of the statistics.
    stops = stored["stop"] is not None or new["stop"] is not None
    if differ := changes(stored, new, (*SAMPLING, *DATA, *STATISTICS * stops)):
        hint = " With early stopping, `reuse` can add inputs, but not samples." * stops
        raise ValueError(f"{path} cannot be reused, because these differ: {differ}.{hint}")
    if stored["num_samples"] > new["num_samples"]:
        raise ValueError(
            f"{path} cannot be reused: it has {stored['num_samples']:,} samples for each input, "
            f"and its votes cannot be cut back to {new['num_samples']:,}."
        )
