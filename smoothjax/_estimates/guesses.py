"""Guessing an input's figures in a full run from its misses so far, by Bayes' rule.

The unknown is the input's score `z = Phi^-1(p)`, where `p` is the chance that a sample votes for
its label. A guess only steers the samples and lowers the variance. No estimate is biased by a poor
one, so rough approximations are good enough here.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import numpy as np

# A prior is a mixture of bells, a step apart. Beyond the last, no run would ever see a miss.
_CENTRES = np.arange(-2, 7.1, 0.5)
_BELL_WIDTH = 0.35
# With nothing to go by, their weights follow one wide bell. It is near what trained networks have.
_WIDE_MEAN = 0.5
_WIDE_WIDTH = 2.5
_IMAGINED_INPUTS = 10  # How many inputs the wide prior counts for, when a prior is fitted.
_FITTING_STEPS = 100

_NODES = 64  # The scores at which a posterior is evaluated.
_REACH = 2.5  # They span this much either way in the root of the misses, or five deviations.
_LOGISTIC_SCALE = 1.7  # With this, the logistic function is within 0.01 of the normal one.


class Guess(NamedTuple):
    """The posterior mean and variance of some figures, as `[inputs, figures]`."""

    mean: np.ndarray
    variance: np.ndarray


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """How well some scores explain the misses of each input, as `[inputs, nodes]`.

    Each input has nodes of its own, around its own best fit. They are evenly spaced.
    """

    scores: np.ndarray
    miss_rates: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, misses: np.ndarray, samples: np.ndarray | int) -> Self:
        root = np.sqrt(misses)
        lowest = _score_of((root + _REACH) ** 2 / samples)
        highest = _score_of(np.maximum(root - _REACH, 0) ** 2 / samples)
        scores = np.linspace(lowest, highest, _NODES, axis=1)
        rates = _miss_rate_of(scores)
        hits = samples - misses
        log_weights = misses[:, None] * np.log(rates) + hits[:, None] * np.log1p(-rates)
        return cls(scores, rates, np.exp(log_weights - log_weights.max(1, keepdims=True)))

    def bells(self) -> np.ndarray:
        """The height of each bell of a prior at each node, as `[inputs, nodes, bells]`."""
        # Scores beyond the outer bells are all alike, so those bells stay level there.
        scores = np.clip(self.scores, _CENTRES[0], _CENTRES[-1])
        return _bell(scores[..., None], _CENTRES, _BELL_WIDTH)

    def posterior(self, prior: np.ndarray) -> np.ndarray:
        """The probability of each node."""
        weights = self.weights * (self.bells() @ prior)
        return weights / weights.sum(1, keepdims=True)


def wide_prior() -> np.ndarray:
    """The weights of the bells before any input is seen."""
    weights = _bell(_CENTRES, _WIDE_MEAN, _WIDE_WIDTH)
    return weights / weights.sum()


def fitted_prior(misses: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """The weights of the bells that best explain these inputs, by expectation-maximisation.

    Inputs stop for reasons that are all in their votes, so the plain likelihood is the right one.
    """
    distinct, counts = np.unique(np.stack([misses, samples]), axis=1, return_counts=True)
    likelihood = Likelihood.of(*distinct)
    fits = np.einsum("in,inb->ib", likelihood.weights, likelihood.bells())
    prior = wide_prior()
    for _ in range(_FITTING_STEPS):
        shares = fits * prior
        inputs_by_bell = counts @ (shares / shares.sum(1, keepdims=True))
        prior = inputs_by_bell + _IMAGINED_INPUTS * wide_prior()
        prior /= prior.sum()
    return prior


@dataclasses.dataclass(frozen=True)
class Outlook:
    """The misses with which some inputs may end a full run. Arrays are `[inputs, nodes]`.

    Attributes:
        weights: The probability of each node.
        mean: The misses to expect there.
        spread: Their standard deviation.
    """

    weights: np.ndarray
    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(
        cls, misses: np.ndarray, look: int, selection: int, total: int, prior: np.ndarray
    ) -> Self:
        """From the misses among the selection samples and `look` of the `total` others."""
        likelihood = Likelihood.of(misses, selection + look)
        rates = likelihood.miss_rates
        so_far = misses * look / (selection + look)  # Those of the selection do not count.
        left = total - look
        # A little more spread keeps a guess smooth where hardly any miss is expected.
        spread = np.sqrt(left * rates * (1 - rates)) + 0.3
        return cls(likelihood.posterior(prior), so_far[:, None] + left * rates, spread)

    def within(self, most_misses: np.ndarray) -> Guess:
        """Of whether an input ends with no more than each of these numbers of misses."""
        chances = np.zeros((len(self.weights), len(most_misses)))
        for column, most in enumerate(most_misses):
            if most >= 0:
                deviations = (most + 0.5 - self.mean) / self.spread
                at_nodes = 0.5 + 0.5 * np.tanh(_LOGISTIC_SCALE / 2 * deviations)
                chances[:, column] = (self.weights * at_nodes).sum(1)
        return Guess(chances, np.maximum(chances * (1 - chances), 0))

    def mean_of(self, at_nodes: np.ndarray) -> Guess:
        """Of one figure, from its value at each node."""
        mean = (self.weights * at_nodes).sum(1, keepdims=True)
        return Guess(mean, (self.weights * (at_nodes - mean) ** 2).sum(1, keepdims=True))


def _bell(x: np.ndarray, centre: np.ndarray | float, width: float) -> np.ndarray:
    return np.exp(-0.5 * ((x - centre) / width) ** 2)


@functools.cache
def _normal_table() -> tuple[np.ndarray, np.ndarray]:
    """Some scores, and minus the logarithms of their miss rates. NumPy has no normal function."""
    scores = np.linspace(-4, 7.5, 1151)
    return scores, -np.log([math.erfc(z / math.sqrt(2)) / 2 for z in scores])


def _miss_rate_of(scores: np.ndarray) -> np.ndarray:
    return np.exp(-np.interp(scores, *_normal_table()))


def _score_of(miss_rates: np.ndarray) -> np.ndarray:
    scores, surprises = _normal_table()
    return np.interp(-np.log(np.maximum(miss_rates, 1e-30)), surprises, scores)
