"""The radius that a full run gives an input, from its misses among all the estimation samples."""

import dataclasses
import functools

import numpy as np

from smoothjax._runs.tasks.task import Evidence, LookCounts, Task

_KNOTS = 256  # For `rough_radius`. It is two of the blocks in which radii are proved.


@dataclasses.dataclass(frozen=True)
class Yardstick:
    """It asks the task of the full run, so every radius is the one that a log would have."""

    task: Task

    @property
    def num_samples(self) -> int:
        return self.task.options.num_samples

    @property
    def ceiling(self) -> float:
        """The radius without any miss."""
        return float(self.radius(np.zeros(1, int))[0])

    def radius(self, misses: np.ndarray) -> np.ndarray:
        """Exactly, for whole numbers of misses. It is 0 for an abstention."""
        distinct, places = np.unique(misses, return_inverse=True)
        zeros = np.zeros(len(distinct), int)
        look = LookCounts(self.num_samples - distinct, zeros, zeros + self.num_samples)
        evidence = Evidence(zeros, zeros, look, np.full(len(distinct), {}))
        return self.task.prove(evidence, slack=0.0).radius[places]

    def rough_radius(self, misses: np.ndarray) -> np.ndarray:
        """By interpolation, for the many real numbers that a guess needs."""
        return np.interp(misses, *self._table)

    def most_misses(self, radii: np.ndarray) -> np.ndarray:
        """The most misses with which each radius is still certified, or -1 if it never is."""
        enough = np.full(len(radii), -1)
        too_many = np.full(len(radii), self.num_samples)
        while (too_many - enough > 1).any():
            middle = (enough + too_many + 1) // 2
            radius = self.radius(middle)
            certifies = (radius >= radii) & (radius > 0)
            enough = np.where(certifies, middle, enough)
            too_many = np.where(certifies, too_many, middle)
        return enough

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        # The radius falls about as the logarithm of the misses does.
        misses = np.unique(np.geomspace(1, self.num_samples + 1, _KNOTS).round().astype(int) - 1)
        return misses, self.radius(misses)
