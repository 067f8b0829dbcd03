"""The target, against its formulas and a classifier whose radius is known."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import integrate, special, stats

import smoothjax as sj
from tests.helpers import KEY, column, threshold

NOISE = sj.Gaussian(0.5)


def test_the_weight_is_the_gradient_of_the_area_under_a_smoothed_curve():
    def area(z):  # From 0.5 and 1 over sigma, by reach and slack.
        return integrate.quad(lambda r: special.expit((z - r) / 0.4), 0.8 - 0.1, 2.5 + 0.1)[0]

    z = np.linspace(-3, 6, 19)
    slope = np.array([area(at + 1e-4) - area(at - 1e-4) for at in z]) / 2e-4
    target = sj.Target((0.5, 1.0), reach=0.8, slack=0.1, width=0.4, floor=0.1)
    weight = jax.jit(sj.Target.weight)(target, z, NOISE)
    np.testing.assert_allclose(weight, 0.1 + 0.9 * slope, atol=1e-5)


def test_other_noise_has_other_scores():
    expected = stats.norm.ppf(1 - np.exp(-np.array([0.2, 1.0]) / 0.5) / 2)
    scores = jax.jit(sj.Target._scores)(sj.Target((0.2, 1.0)), sj.Laplace(0.5))
    np.testing.assert_allclose(scores, expected, atol=2e-3)


def test_the_memory_sets_both_the_move_and_the_weight():
    z = np.repeat([-2.0, 0.7, 5.0], 40)
    x, y, index = column(*(0.5 * z)), np.ones(120, int), np.arange(120)[::-1] + 5
    target, readings = sj.Target((0, 1.0), rate=0.1), []

    @jax.jit
    def step(key, memory, progress):
        logits = sj.noisy_logits(key, threshold, x, NOISE, num_samples=1)
        result = target.step(key, memory, threshold, x, y, NOISE, index=index, progress=progress)
        return *result, logits[:, 0, 1] / 0.5

    memory = target.init(125)
    for seed in range(30):
        moved, weight, memory, reading = step(jax.random.key(seed), memory, 1.0)
        readings.append(np.clip(reading, -6, 6))
    mean = np.average(readings, 0, 0.9 ** np.arange(30)[::-1])
    assert np.std(mean - z) < 0.35 and np.std(readings[-1] - z) > 0.8 and not memory[:5].any()
    np.testing.assert_allclose((x - moved)[:, 0], 0.5 * np.clip(mean + 0.3, 0, 2), atol=1e-4)
    window = special.expit((mean + 0.5) / 0.3) - special.expit((mean - 2 / 0.6 - 0.5) / 0.3)
    window = 0.02 + 0.98 * window
    np.testing.assert_allclose(weight, window / window.mean(), atol=1e-3)
    early, weight, _, _ = step(jax.random.key(0), target.init(125), 0.05)
    assert np.all(weight == 1) and np.max(x - early) == pytest.approx(0.5, abs=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_small_target_keeps_accuracy_and_a_large_one_buys_radius(digits):
    noise, found = sj.Gaussian(0.25), []
    model = sj.models.MLP((8, 8, 1), 10, hidden=(64,), mean=0.3, std=0.45, rngs=nnx.Rngs(0))
    copies = digits.test.inputs + np.random.default_rng(0).normal(0, 0.25, (200, 360, 8, 8, 1))
    (x, y), step, random = digits.train, jax.jit(sj.Recipe.step), np.random.default_rng(0)
    for radius in (0.06, 0.6):  # One compiled step serves both.
        recipe = sj.Recipe(noise, steps=960, target_radius=radius)
        state = recipe.init(model, num_inputs=len(y))
        for _ in range(recipe.steps):
            rows = random.choice(len(y), 44, replace=False)
            state, _ = step(recipe, KEY, state, x[rows], y[rows], index=rows)
        net = state.model()
        votes = np.asarray(jax.jit(type(net).__call__)(net, copies.reshape(-1, 8, 8, 1)))
        share = (votes.argmax(1).reshape(200, -1) == digits.test.labels).mean(0)
        found.append([np.mean(share > 0.5), np.mean(share > stats.norm.cdf(2.4))])
    (accuracy, far), (spent, bought) = found
    assert accuracy > 0.97 and accuracy > spent and bought > far + 0.05


@pytest.mark.parametrize(
    "radius, options, name",
    [
        *[(radius, {}, "target_radius") for radius in (-1, (2, 1), (0, 1, 2), np.nan, "wide")],
        *[(1, {name: value}, name) for name, value in [("rate", 0), ("floor", 2), ("width", 0)]],
    ],
)
def test_bad_constants_are_named(radius, options, name):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        sj.Target(radius, **options)
