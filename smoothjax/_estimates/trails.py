"""What is kept of each input of an estimate: its coin, and its misses at each look that it reached.

A trail says nothing of the effort. One that is long enough for some effort serves every smaller
one, by leaving out the looks that its coin would then not have reached.
"""

from typing import NamedTuple, Self

import numpy as np

from smoothjax._runs.selecting import positions_in

UNREACHED = -1  # In place of the misses at a look.


class Trails(NamedTuple):
    """Every array has an entry for each input.

    Attributes:
        indices: Its position in the data set.
        candidate: The class that its selection samples chose.
        time: The seconds spent on it.
        misses: As `[inputs, looks]`. The first column is of the selection samples. The others are
            of all the estimation samples up to that look. An input that is not finite has none.
        priorities: Its priority after each look, likewise. It is 0 where nothing can follow.
    """

    indices: np.ndarray
    label: np.ndarray
    candidate: np.ndarray
    coin: np.ndarray
    time: np.ndarray
    misses: np.ndarray
    priorities: np.ndarray

    @classmethod
    def none(cls, num_looks: int) -> Self:
        empty = np.zeros(0, np.int64)
        by_look = np.zeros((0, num_looks), np.int64)
        return cls(empty, empty, empty, empty, np.zeros(0), by_look, by_look)

    def take(self, rows: np.ndarray) -> "Trails":
        """Some of them, by a mask or by their positions."""
        return Trails._make(array[rows] for array in self)

    def at(self, indices: np.ndarray) -> "Trails":
        """Those with these indices, in that order. All must be here."""
        return self.take(positions_in(self.indices, indices))

    def latest(self) -> "Trails":
        """Each input's last entry, at the place of its first."""
        _, firsts = np.unique(self.indices, return_index=True)
        _, from_the_end = np.unique(self.indices[::-1], return_index=True)
        lasts = len(self.indices) - 1 - from_the_end
        return self.take(lasts[np.argsort(firsts)])

    @property
    def lengths(self) -> np.ndarray:
        """How many looks each input has had."""
        return (self.misses != UNREACHED).sum(1)

    @property
    def first_misses(self) -> np.ndarray:
        """Those of the selection samples, or -1 if they did not choose the label."""
        return np.where(self.candidate == self.label, self.misses[:, 0], -1)

    def is_finished(self, effort: int) -> np.ndarray:
        """Whether each input has had every look that its coin takes it to."""
        return ~(self._is_due(effort) & (self.misses == UNREACHED))[:, 1:].any(1)

    def cut_to(self, effort: int) -> "Trails":
        """The trails that this effort gives. They must be finished for it."""
        is_due = self._is_due(effort)
        return self._replace(
            misses=np.where(is_due, self.misses, UNREACHED),
            priorities=np.where(is_due, self.priorities, 0),
        )

    def _is_due(self, effort: int) -> np.ndarray:
        goes_on = self.priorities > hurdles_of(self.coin, effort)[:, None]
        return np.column_stack([np.ones(len(goes_on), bool), goes_on[:, :-1]])


def hurdles_of(coins: np.ndarray, effort: int) -> np.ndarray:
    """A priority is above its hurdle exactly if `coin < priority * effort`. Effort 0 stops all."""
    highest = np.iinfo(np.int32).max  # No priority is above this.
    if effort == 0:
        return np.full(len(coins), highest)
    return np.minimum(coins // effort, highest)


def concatenated(parts: list[Trails]) -> Trails:
    return Trails._make(map(np.concatenate, zip(*parts, strict=True)))
