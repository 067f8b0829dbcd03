"""From trails to figures without bias, and their errors.

Fix the noise, so that an input's figure `Y` in the full run is one number, and so are its misses at
every look. Only the coins are random. Let `s_l` be the chance that its coin takes it to look `l`,
and `W_l` be `1 / s_l` if it got there and else 0. Let `M_l` be a guess of `Y` at that look, with
`M_L = Y` at the last. The input contributes

    M_0 W_0 + (M_1 - M_0) W_1 + ... + (M_L - M_(L-1)) W_L.

Each `W_l` has the mean 1, so this has the mean `Y`, however poor the guesses are (a randomised
telescoping sum, as in Rhee and Glynn, 2015). That needs the chances to be positive, and both them
and the guesses not to depend on the input's own coin. So the effort is set from selection samples,
which no coin affects. And the inputs are split into two halves, each of which is guessed with a
prior that was fitted to the other.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from smoothjax._estimates.guesses import Guess, Outlook, fitted_prior
from smoothjax._estimates.plan import chances_of, estimate_looks
from smoothjax._estimates.trails import Trails
from smoothjax._estimates.yardstick import Yardstick

_FAR_MOVE = 0.1  # Of an accuracy: ten points.


class Figures(NamedTuple):
    """Some figures of an estimate.

    Attributes:
        contributions: Of each input, as `[inputs, figures]`. Their means are the estimates.
        unseen_variance: The variance of a contribution that the guesses expect, beyond what these
            show. Where few inputs went far, a rare large contribution may just not have come up.
    """

    contributions: np.ndarray
    unseen_variance: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.contributions.sum(0) / (len(self.contributions) or np.nan)

    @property
    def errors(self) -> np.ndarray:
        """The standard errors, which cover the stopping and the choice of inputs."""
        size = len(self.contributions)
        if size < 2:
            return np.full(len(self.unseen_variance), np.nan)
        return np.sqrt((self.contributions.var(0, ddof=1) + self.unseen_variance) / size)

    @property
    def rest_on_one_input(self) -> np.ndarray:
        """Whether one input moves each accuracy far, and causes most of its error.

        That is an input which went on against the odds, and then ended unlike its guess.
        """
        size = len(self.contributions)
        if size < 2:
            return np.zeros(len(self.unseen_variance), bool)
        deviation = np.abs(self.contributions - self.values).max(0)
        move = deviation / size
        # Without weights, as in a full run, no input is further than 1 from the mean.
        return (deviation > 1) & (move >= _FAR_MOVE) & (move**2 > self.errors**2 / 2)


@dataclasses.dataclass(frozen=True)
class Weigher:
    """The trails of an estimate, which must have been cut to its effort."""

    trails: Trails
    effort: int
    yardstick: Yardstick

    @functools.cached_property
    def looks(self) -> np.ndarray:
        return np.array(estimate_looks(self.yardstick.num_samples))

    def accuracies(self, radii: np.ndarray) -> Figures:
        """The certified accuracy at each radius."""
        most_misses = self.yardstick.most_misses(radii)
        return self._weigh(
            guess=lambda outlook: outlook.within(most_misses),
            final=lambda misses: misses[:, None] <= most_misses,
        )

    def radius(self, cap: float = math.inf) -> Figures:
        """The average radius, with every radius cut down to `cap`."""
        return self._mean_of(lambda radii: np.minimum(radii, cap))

    def share_of_range(self, low: float, high: float) -> Figures:
        """The certified accuracy, averaged over the radii from `low` to `high`."""
        return self._mean_of(lambda radii: np.clip((radii - low) / (high - low), 0, 1))

    def _mean_of(self, figure: Callable[[np.ndarray], np.ndarray]) -> Figures:
        """The mean of a function of the radius, which must be 0 at radius 0."""
        return self._weigh(
            guess=lambda outlook: outlook.mean_of(
                figure(self.yardstick.rough_radius(outlook.mean))
            ),
            final=lambda misses: figure(self.yardstick.radius(misses))[:, None],
        )

    def _weigh(
        self, guess: Callable[[Outlook], Guess], final: Callable[[np.ndarray], np.ndarray]
    ) -> Figures:
        """The telescoping sum, look by look.

        Args:
            guess: The figures of inputs before the last look.
            final: Their true figures, as `[inputs, figures]`, from their misses at the last look.
        """
        trails = self.trails
        size = len(trails.indices)
        num_figures = final(np.zeros(1, int)).shape[1]
        contributions = np.zeros((size, num_figures))
        expected_squares = np.zeros(num_figures)  # Of the contributions, summed over the inputs.

        # An input whose label was not selected contributes 0.
        rows = np.flatnonzero(trails.first_misses >= 0)
        weights = np.ones(len(rows))
        for look in range(len(self.looks) - 1):
            mean, variance = self._guesses(guess, look, rows)
            goes_on = trails.lengths[rows] > look + 1
            weights_if_on = 1 / chances_of(trails.priorities[rows, look], self.effort)
            next_weights = np.where(goes_on, weights_if_on, 0)
            # Gathered by guess, the sum has `M_l (W_l - W_(l+1))` for each look.
            contributions[rows] += (weights - next_weights)[:, None] * mean
            # The same sum gives the mean of `Y^2`, and each chance to stop adds a variance to that.
            expected_squares += (weights - next_weights) @ (mean**2 + variance)
            expected_squares += (weights * (weights_if_on - weights)) @ variance
            rows = rows[goes_on]
            weights = next_weights[goes_on]

        truth = final(trails.misses[rows, -1]).astype(float)
        contributions[rows] += weights[:, None] * truth
        expected_squares += weights @ truth**2
        unseen = (expected_squares - (contributions**2).sum(0)) / max(size, 1)
        return Figures(contributions, np.maximum(unseen, 0))

    def _guesses(self, guess: Callable[[Outlook], Guess], look: int, rows: np.ndarray) -> Guess:
        """Those of the inputs in these rows at a look, each under the prior of its own half."""
        selection = self.yardstick.task.options.num_selection_samples
        misses = self._all_misses(rows, np.full(len(rows), look))
        distinct, places = np.unique(misses, return_inverse=True)
        by_half = [
            guess(Outlook.of(distinct, self.looks[look], selection, self.looks[-1], prior))
            for prior in self._priors
        ]
        means, variances = np.stack(by_half, axis=1)
        halves = self._halves[rows]
        return Guess(means[halves, places], variances[halves, places])

    def _all_misses(self, rows: np.ndarray, looks: np.ndarray) -> np.ndarray:
        """Those of the selection and the estimation together, at a look of each row."""
        misses = self.trails.misses
        return misses[rows, 0] + np.where(looks > 0, misses[rows, looks], 0)

    @functools.cached_property
    def _halves(self) -> np.ndarray:
        """0 or 1 for each input. They take turns in the order of their indices."""
        return np.argsort(np.argsort(self.trails.indices)) % 2

    @functools.cached_property
    def _priors(self) -> list[np.ndarray]:
        """For each half, a prior that is fitted to the other."""
        selection = self.yardstick.task.options.num_selection_samples
        priors = []
        for half in (0, 1):
            rows = np.flatnonzero((self._halves != half) & (self.trails.first_misses >= 0))
            last_looks = self.trails.lengths[rows] - 1
            samples = selection + self.looks[last_looks]
            priors.append(fitted_prior(self._all_misses(rows, last_looks), samples))
        return priors
