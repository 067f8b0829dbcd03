"""Trails of known inputs without a model, so that thousands of estimates take a few seconds."""

import numpy as np
from scipy import special

import smoothjax as sj
from smoothjax._estimates.plan import COINS, ROOT_STEP, Plan, default_radii
from smoothjax._estimates.trails import Trails
from smoothjax._estimates.weighing import Weigher
from smoothjax._estimates.yardstick import Yardstick
from smoothjax._runs.settings import Options
from smoothjax._runs.tasks import task_for
from tests.helpers import exact_score

SAMPLES, SELECTION, ALPHA = 100_000, 100, 0.001
OPTIONS = Options(
    noise={},
    num_samples=SAMPLES,
    num_selection_samples=SELECTION,
    alpha=ALPHA,
    bound="one_vs_rest",
    share_noise=False,
    stop=None,
)


class Simulation:
    """A full run under `Gaussian(1)` on inputs with these true scores, and its estimates."""

    def __init__(self, scores, random):
        self.random = random
        self.yardstick = Yardstick(task_for(sj.Gaussian(1.0), OPTIONS))
        self.plan = plan = Plan.of(self.yardstick, default_radii(self.yardstick))
        rates = special.ndtr(-np.asarray(scores, float))
        first = random.binomial(SELECTION, rates)
        later = random.binomial(np.diff(plan.looks, prepend=0), rates[:, None]).cumsum(1)
        self.is_right = first < SELECTION / 2
        self.misses = np.column_stack([first, later[:, 1:]])
        steps = np.round(np.sqrt(first[:, None] + later) / ROOT_STEP).astype(int)
        steps = np.minimum(steps, plan.table.shape[1] - 1)
        earned = plan.table[np.arange(len(plan.looks)), steps] * self.is_right[:, None]
        self.priorities = np.minimum.accumulate(earned, axis=1).astype(np.int64)
        # The oracle: SciPy's bound on the whole count.
        count = np.maximum(SAMPLES - later[:, -1], 1)
        self.radius = np.maximum(exact_score(count, SAMPLES, ALPHA), 0) * self.is_right

    def truth(self, radii):
        """The average radius, and then the certified accuracy at each radius."""
        certified = (self.radius[:, None] >= radii) & (self.radius[:, None] > 0)
        return np.r_[self.radius.mean(), certified.mean(0)]

    def estimate(self, radii, budget=1000, rows=slice(None)):
        """The same figures, their errors and the samples for each input, with new coins."""
        size = len(self.radius[rows])
        trails = Trails(
            indices=np.arange(size),
            label=np.zeros(size, int),
            candidate=np.where(self.is_right[rows], 0, 1),
            coin=self.random.integers(COINS, size=size),
            time=np.zeros(size),
            misses=self.misses[rows],
            priorities=self.priorities[rows],
        )
        prospects = self.plan.prospects(trails.first_misses[:1000])
        effort = prospects.effort_for(budget)
        weigher = Weigher(trails.cut_to(effort), effort, self.yardstick)
        radius = weigher.radius()
        accuracies = weigher.accuracies(radii)
        is_measured = prospects.measures(effort, self.yardstick.most_misses(radii), size)
        values = np.r_[radius.values, accuracies.values]
        errors = np.r_[radius.errors, np.where(is_measured, accuracies.errors, np.nan)]
        samples = SELECTION + weigher.looks[weigher.trails.lengths - 1].mean()
        return values, errors, samples
