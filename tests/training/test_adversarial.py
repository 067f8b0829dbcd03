"""SmoothMix and CAT-RS against NumPy versions of their formulas, for a linear model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import special, stats

import smoothjax as sj
from tests.helpers import KEY

NOISE, RNG = sj.Gaussian(0.5), np.random.default_rng(0)
W, TEACHER = RNG.normal(size=(2, 6, 3))
X = RNG.normal(0, 0.5, (300, 6)).astype(np.float32)
Y = np.where(np.arange(300) % 5, (X @ W).argmax(1), 0)


def softmax(x, w=W):
    return special.softmax(x @ w, -1)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def run(loss, **options):
    """The losses, and the noise of three copies."""

    def both():
        value = loss(KEY, lambda x: x @ W, X, Y, NOISE, num_samples=3, **options)
        return value, sj.noisy_logits(KEY, lambda x: x, 0 * X, NOISE, num_samples=3)

    return (np.asarray(part, float) for part in jax.jit(both)())


def test_smoothmix():
    values, noises = run(sj.smoothmix_loss, num_steps=2, step_size=0.4, weight=6.0, strength=0.5)
    shares, found = np.linspace(0, 0.5, 501)[:, None], []
    for x, y, noise, value in zip(X, Y, noises, values, strict=True):
        far, p = x, softmax(x + noise)
        for _ in range(2):
            q = softmax(far + noise)
            far = far - 0.4 * unit((q[:, [y]] * (W[:, y] - q @ W.T)).sum(0))
        mixture = (1 - shares) * p.mean(0) + shares / 3
        mixed = softmax((x + shares * (far - x))[:, None] + noise)
        term = special.rel_entr(mixture[:, None], mixed).sum(-1).mean(1)
        options = -np.log(p[:, y]).mean() + 3 * term * (p.mean(0).argmax() == y)
        assert options.min() - 1e-4 < value < options.max() + 1e-4
        if np.all(np.diff(options) > 0):
            found.append(np.interp(value, options, shares[:, 0]))
    # The share is random, so the formula is solved for it. It must be uniform up to a half.
    assert len(found) > 50 and stats.kstest(found, stats.uniform(0, 0.5).cdf).pvalue > 0.01


def test_catrs():
    values, noises = run(
        sj.catrs_loss, radius=0.3, num_steps=2, weight=2.0, teacher=lambda x: x @ TEACHER
    )
    counts, expected = np.zeros(3), np.zeros(3)
    for x, y, noise, value in zip(X, Y, noises, values, strict=True):
        p, soft, worst = softmax(x + noise), softmax(x + noise, TEACHER).mean(0), noise
        for _ in range(2):
            delta = worst + 0.3 * unit((softmax(x + worst) - soft) @ W.T) - noise
            delta *= np.minimum(0.3 / np.linalg.norm(delta, axis=1, keepdims=True), 1)
            worst = stats.zscore(noise + delta, 1) * noise.std(1)[:, None] + noise.mean(1)[:, None]
        options = np.cumsum(np.sort(-np.log(p[:, y]))) / 3
        options[2] += 2 * special.rel_entr(soft, softmax(x + worst)).sum(1).max()
        chances = stats.binom.pmf(range(4), 3, np.mean(p.argmax(1) == y))
        chances = chances[1:] + np.array([chances[0], 0, 0])
        kept = np.abs(options - value).argmin()
        assert abs(options[kept] - value) < 1e-3 and chances[kept] > 0
        if chances.max() < 1:
            counts, expected = counts + np.eye(3)[kept], expected + chances
    assert counts.sum() > 100 and stats.chisquare(counts, expected).pvalue > 0.01


def test_a_recipe_hands_the_model_to_such_a_loss():
    loss = functools.partial(sj.catrs_loss, num_steps=1, radius=0.1)
    recipe = sj.Recipe(sj.Gaussian(0.1), steps=60, loss=loss, learning_rate=0.2)
    linear = nnx.Linear(6, 3, kernel_init=lambda *_: jnp.asarray(0.1 * TEACHER), rngs=nnx.Rngs(0))
    state, step, y = recipe.init(linear), jax.jit(sj.Recipe.step), (X @ W).argmax(1)
    for _ in range(60):
        state, metrics = step(recipe, KEY, state, X[:64], y[:64])
    assert metrics["accuracy"] > 0.75
