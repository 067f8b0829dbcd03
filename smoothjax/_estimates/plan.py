"""Where an estimate spends its samples.

After each look an input has a *priority*, which is high while its figures are in doubt and the next
look is cheap. It never rises. The *effort* is one number for all inputs, which the budget sets. An
input goes on while

    coin < priority * effort,

where its coin is a random uint32. All three are whole numbers, so the chance of going on is known
exactly, and every device decides alike. A larger effort only adds samples to those of a smaller.

Logs that are resumed rely on the looks, so those must not change.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._estimates.guesses import Likelihood, Outlook, wide_prior
from smoothjax._estimates.yardstick import Yardstick

COINS = 2**32
FULL_EFFORT = COINS  # With this, even the least priority of 1 goes on.
# A plan has an entry for each step of this size in the root of the misses. That is 0.6 of their
# standard deviation, however many they are.
ROOT_STEP = 0.3

_FIRST_LOOK = 100
_SCORE_STEP = 0.5  # Between the default radii.
_PRIORITY_UNIT = 2**-20
# The doubt that is left even where the chosen radii seem decided. It stands for all other radii
# and for the average, and it limits the weight of an input that turns out a surprise.
_LEAST_DOUBT = 1e-3
_IMAGINED_TRAILS = 4000  # To work out what an effort will cost.

# A radius is measured if so many inputs are expected at its *deciding look*, or if the doubt that
# this look would settle is negligible. The look is the first with so many expected misses, for an
# input that just certifies the radius.
FEWEST_INPUTS = 5
_NEGLIGIBLE_DOUBT = 0.005
_DECIDING_MISSES = 3


def estimate_looks(num_samples: int) -> list[int]:
    """The estimation samples at each look. The first, 0, is the look after the selection."""
    looks = [num_samples]
    while looks[-1] >= 1.5 * _FIRST_LOOK:
        looks.append(looks[-1] // 2)
    return [0, *reversed(looks)]


def default_radii(yardstick: Yardstick) -> list[float]:
    """Those at every half of a score, up to the ceiling. For `Gaussian`, that is half a sigma."""
    with jax.set_mesh(None):
        exact = yardstick.task.noise.radius(jnp.arange(0, 7, _SCORE_STEP, jnp.float32))
    radii = [float(f"{radius:.4g}") for radius in np.asarray(exact)]
    ceiling = yardstick.ceiling
    return sorted({0.0, *(radius for radius in radii if radius <= ceiling)})


def chances_of(priorities: np.ndarray, effort: int) -> np.ndarray:
    """The probability that a coin is below `priority * effort`."""
    return np.minimum(priorities * float(effort) / COINS, 1)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The looks, and the priority that an input's misses earn at each.

    Attributes:
        selection: The selection samples. Their misses count here too.
        table: The priorities, by the look and by the root of the misses in steps of `ROOT_STEP`.
            Nothing follows the last look, whose row is 0.
    """

    looks: list[int]
    selection: int
    table: np.ndarray

    @classmethod
    def of(cls, yardstick: Yardstick, radii: list[float]) -> Self:
        """A plan that measures the certified accuracy best at these radii.

        As in Neyman's allocation, the least variance for a given cost comes from chances in
        proportion to the root of the variance over the cost.
        """
        total = yardstick.num_samples
        selection = yardstick.task.options.num_selection_samples
        looks = estimate_looks(total)
        most_misses = yardstick.most_misses(np.array(radii))
        size = math.ceil(math.sqrt(selection + looks[-2]) / ROOT_STEP) + 1
        table = np.zeros((len(looks), size), np.int32)
        for number, look in enumerate(looks[:-1]):
            misses = np.minimum(np.round((ROOT_STEP * np.arange(size)) ** 2), selection + look)
            distinct, places = np.unique(misses, return_inverse=True)
            outlook = Outlook.of(distinct, look, selection, total, wide_prior())
            doubt = outlook.within(most_misses).variance.sum(1) + _LEAST_DOUBT
            priorities = np.sqrt(doubt / looks[number + 1]) / _PRIORITY_UNIT
            table[number] = np.ceil(priorities)[places]
        return cls(looks, selection, table)

    def prospects(self, first_misses: np.ndarray) -> "Prospects":
        """Imagines the rest of the trails of some inputs that have had their selection samples.

        Args:
            first_misses: The misses among those, or -1 where another class was selected.
        """
        right = first_misses[first_misses >= 0]
        if not len(right):
            return Prospects(self, np.zeros(1, int), np.zeros((1, len(self.looks))), share_right=0)
        random = np.random.default_rng(0)
        misses = np.resize(right, len(right) * math.ceil(_IMAGINED_TRAILS / len(right)))
        distinct, places = np.unique(misses, return_inverse=True)
        likelihood = Likelihood.of(distinct, self.selection)
        below = likelihood.posterior(wide_prior()).cumsum(1)[places]
        nodes = (below[:, :-1] < random.random((len(misses), 1))).sum(1)
        rates = likelihood.miss_rates[places, nodes]

        later = random.binomial(np.diff(self.looks, prepend=0), rates[:, None]).cumsum(1)
        steps = np.round(np.sqrt(misses[:, None] + later) / ROOT_STEP).astype(int)
        earned = self.table[np.arange(len(self.looks)), np.minimum(steps, self.table.shape[1] - 1)]
        priorities = np.minimum.accumulate(earned, axis=1)
        return Prospects(self, misses, priorities, share_right=len(right) / len(first_misses))


@dataclasses.dataclass(frozen=True)
class Prospects:
    """What an effort is likely to cost and to reach. It depends on no coin.

    Attributes:
        first_misses: Of imagined inputs whose label was selected.
        priorities: Theirs, as `[inputs, looks]`.
        share_right: The share of all inputs that are like those.
    """

    plan: Plan
    first_misses: np.ndarray
    priorities: np.ndarray
    share_right: float

    def reaching(self, effort: int) -> np.ndarray:
        """The share of all inputs that reach each look after the first."""
        return self.share_right * chances_of(self.priorities[:, :-1], effort).mean(0)

    def cost(self, effort: int) -> float:
        """The samples for each input, on average."""
        return self.plan.selection + self.reaching(effort) @ np.diff(self.plan.looks)

    def measures(
        self, effort: int, most_misses: np.ndarray, num_inputs: int, fewest: float = FEWEST_INPUTS
    ) -> np.ndarray:
        """Whether an effort measures the radii that allow these misses, on so many inputs.

        It goes by the inputs that are expected to go far, and not by those that did. Showing a
        figure only when the coins have fallen one way would bias it.
        """
        looks = self.plan.looks
        samples = _DECIDING_MISSES * looks[-1] / np.maximum(most_misses + 1, 1)
        deciding = np.minimum(np.searchsorted(looks, samples), len(looks) - 1)
        chances = chances_of(self.priorities[:, deciding - 1], effort)
        expected = num_inputs * self.share_right * chances.mean(0)

        distinct, places = np.unique(self.first_misses, return_inverse=True)
        outlook = Outlook.of(distinct, 0, self.plan.selection, looks[-1], wide_prior())
        doubts = outlook.within(most_misses).variance[places]
        doubt_left = self.share_right * (doubts * (1 - chances)).mean(0)
        return (expected >= fewest) | (doubt_left <= _NEGLIGIBLE_DOUBT)

    def effort_for(self, budget: float) -> int:
        """The largest effort that the budget pays for. It never falls as the budget rises."""
        if not self.share_right:  # With nothing to go by, suppose that every input is in doubt.
            return self.plan.prospects(np.zeros(1, int)).effort_for(budget)
        paid = 1
        too_much = FULL_EFFORT + 1
        while too_much - paid > 1:
            middle = (paid + too_much) // 2
            if self.cost(middle) <= budget:
                paid = middle
            else:
                too_much = middle
        return paid
