"""No bias, and honest errors, on inputs whose full run is known."""

import itertools

import numpy as np
import pytest

from smoothjax._estimates import weighing
from smoothjax._estimates.plan import COINS, FULL_EFFORT
from smoothjax._estimates.trails import Trails, hurdles_of
from tests.estimates.helpers import Simulation

RADII = np.array([0, 1, 1.3, 2, 3])  # 1.3 is not among those that the plan measures best.
REPEATS = 60
SCORES = {
    "like a network's": lambda random, size: random.normal(1, 2, size),
    # At the first looks these are like inputs far beyond the ceiling, and are guessed too high.
    "all just below 3": lambda random, size: random.uniform(2.8, 3.05, size),
    "on two radii": lambda random, size: random.choice([1.013, 2.027], size),
    "half at the ceiling": lambda random, size: random.choice([-1, 2.6, 9, 9], size),
}


def biases(simulation, budget):
    """How far the mean of many estimates is from the truth, in its own standard errors."""
    found = np.array([simulation.estimate(RADII, budget)[0] for _ in range(REPEATS)])
    # The radii of a log are rounded down by up to 1e-4, which may move one input across a radius.
    slack = 1 / len(simulation.radius)
    errors = found.std(0, ddof=1) / np.sqrt(REPEATS) + slack
    return (found.mean(0) - simulation.truth(RADII)) / errors


@pytest.mark.parametrize("kind", SCORES)
def test_the_mean_over_the_coins_is_the_full_run(kind):
    random = np.random.default_rng(0)
    simulation = Simulation(SCORES[kind](random, 1000), random)
    assert np.abs(biases(simulation, budget=1000)).max() < 3.5


def test_without_the_weights_it_is_biased(monkeypatch):
    random = np.random.default_rng(0)
    simulation = Simulation(SCORES["all just below 3"](random, 1000), random)
    monkeypatch.setattr(weighing, "chances_of", lambda priorities, _: np.ones(len(priorities)))
    assert np.abs(biases(simulation, budget=1000)).max() > 8


def test_the_mean_over_one_coin_is_exact_whatever_the_others_are():
    """An input's contribution is a step function of its coin, so its mean is a finite sum."""
    random = np.random.default_rng(1)
    simulation = Simulation(random.uniform(0.5, 4, 40), random)
    effort = 40_000
    zeros = np.zeros(40, int)
    coins = random.integers(COINS, size=40)
    trails = Trails(
        np.arange(40), zeros, zeros, coins, zeros, simulation.misses, simulation.priorities
    )
    for row in (0, 1, 2):
        edges = np.unique(np.r_[0, np.minimum(trails.priorities[row] * effort, COINS), COINS])
        mean = 0
        for low, high in itertools.pairwise(edges):
            changed = trails._replace(coin=np.where(np.arange(40) == row, low, coins))
            weigher = weighing.Weigher(changed.cut_to(effort), effort, simulation.yardstick)
            mean += (high - low) / COINS * weigher.radius().contributions[row, 0]
        assert len(edges) > 5
        assert mean == pytest.approx(simulation.radius[row], abs=1e-4)


def coverages(kind, radii=RADII, size=300, repeats=100):
    """Of each figure that is mostly shown. Each estimate has new inputs and new coins."""
    random = np.random.default_rng(2)
    simulation = Simulation(SCORES[kind](random, size * repeats), random)
    truth = simulation.truth(radii)
    covered = []
    for first in range(0, size * repeats, size):
        values, errors, _ = simulation.estimate(radii, rows=slice(first, first + size))
        is_covered = np.abs(values - truth) <= 1.96 * errors + 1e-4
        covered.append(np.where(np.isnan(errors), np.nan, is_covered))
    is_shown = np.isnan(covered).mean(0) < 0.5
    assert is_shown[:-1].all()
    return np.nanmean(np.array(covered)[:, is_shown], axis=0)


@pytest.mark.parametrize("kind", SCORES)
def test_intervals_cover_the_truth(kind):
    # Of 100 intervals at 95%, fewer than 89 hold in only 4 trials of 1,000.
    found = coverages(kind)
    assert found.min() >= 0.89 and found.mean() >= 0.93


def test_errors_from_the_contributions_alone_would_not_cover(monkeypatch):
    """Only a few inputs go far enough to tell a score of 3.4 from one beyond the ceiling."""
    monkeypatch.setitem(
        SCORES, "high", lambda random, size: random.choice([3.4, 9], size, p=[0.3, 0.7])
    )
    radii = np.array([3.3])
    assert coverages("high", radii)[-1] >= 0.89
    figures = weighing.Figures
    monkeypatch.setattr(weighing, "Figures", lambda rows, unseen: figures(rows, 0 * unseen))
    assert coverages("high", radii)[-1] < 0.8


@pytest.mark.parametrize("budget", [200, 1000, 20_000])
def test_about_the_budget_is_spent(budget):
    random = np.random.default_rng(3)
    simulation = Simulation(random.normal(1, 2, 5000), random)
    spent = [simulation.estimate(RADII, budget)[2] for _ in range(5)]
    assert np.mean(spent) == pytest.approx(budget, rel=0.15)


def test_a_budget_for_every_sample_gives_the_full_run():
    random = np.random.default_rng(4)
    simulation = Simulation(random.normal(1, 2, 200), random)
    values, errors, _ = simulation.estimate(RADII, budget=100_100)
    np.testing.assert_allclose(values, simulation.truth(RADII), atol=1e-4)
    # What is left of the error is that of the choice of inputs.
    assert errors[0] == pytest.approx(simulation.radius.std(ddof=1) / np.sqrt(200), rel=1e-3)


def test_a_hurdle_is_passed_exactly_when_the_coin_is_low_enough():
    random = np.random.default_rng(5)
    for effort in (1, 7, 40_000, FULL_EFFORT):
        priorities = random.integers(1, 2**20, 1000)
        coins = np.clip(priorities * effort + random.integers(-2, 3, 1000), 0, COINS - 1)
        passes = priorities > hurdles_of(coins, effort)
        np.testing.assert_array_equal(passes, coins < priorities * effort)
