"""Every form of a loss or an attack computes the same, whatever its parameters are named."""

import functools

import jax
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._training.protocols import as_attack, as_loss
from tests.helpers import KEY, assert_same, threshold
from tests.training.helpers import NOISE, linear, weights

X, Y = np.float32([[0.4], [0.6], [0.9]]), np.array([0, 1, 0])
STEP = sj.TrainStep(
    KEY, threshold, X, Y, NOISE, None, num_samples=3, strength=0.5, progress=0.05, index=None
)


def scaled(logits, labels, noise):
    return noise.sigma * sj.gaussian_loss(logits, labels)


def of_model(rng, net, x, y, smoothing, *, num_samples=1, strength=1.0):
    logits = sj.noisy_logits(rng, net, x, smoothing, num_samples=num_samples)
    return 2 * strength * scaled(logits, y, smoothing)


@pytest.mark.parametrize(
    "loss",
    [
        lambda s: scaled(s.logits(), s.labels, s.noise),
        lambda key, model: scaled(key, model, NOISE),
        lambda a, b, factor=0.25: factor * sj.gaussian_loss(a, b),
        lambda a, b, c: scaled(a, b, c),
        lambda a, b, *, sigma: scaled(a, b, sigma),
        lambda *both: scaled(*both, NOISE),
        functools.partial(scaled, noise=NOISE),
        of_model,
    ],
)
def test_the_forms_of_a_loss(loss):
    logits = sj.noisy_logits(KEY, threshold, X, NOISE, num_samples=3)
    losses, metrics, _ = as_loss(loss)(STEP)
    assert_same(losses, scaled(logits, Y, NOISE))
    right = logits.argmax(-1) == Y[:, None]
    assert np.isclose(metrics["accuracy"], [right.mean(), right[:, 0].mean()]).any()


def moved(a, b, c, d, e, num_samples=7):
    return c + num_samples * e.sigma


@pytest.mark.parametrize(
    "attack, copies",
    [
        (lambda s: s.inputs + s.num_samples * s.noise.sigma, 3),
        (lambda a, b, c, d, e: moved(a, b, c, d, e), 7),
        (moved, 3),
        (functools.partial(moved, num_samples=5), 5),
    ],
)
def test_the_forms_of_an_attack(attack, copies):
    np.testing.assert_allclose(as_attack(attack)(STEP), X + 0.25 * copies)


def test_functions_of_a_step_train_as_their_shorthands_do_and_get_a_concrete_sigma():
    def fit(**fields):
        x = np.hstack([X, X])
        return weights(sj.fit(KEY, linear(), x, Y, NOISE, epochs=2, progress=False, **fields))

    steps = fit(
        loss=lambda s: float(s.noise.sigma) * sj.gaussian_loss(s.logits(), s.labels),
        attack=lambda s: s.inputs + 1,
    )
    shorthands = fit(loss=scaled, attack=lambda rng, net, x, y, n: x + 1)
    np.testing.assert_allclose(steps, shorthands, atol=1e-6)
    assert np.all(steps != weights(linear()))


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"loss": "gaussian"}, "`loss` must be a function"),
        ({"loss": lambda a, b, c, d: a}, r"`loss` must take \(key, model"),
        ({"attack": lambda model, x: x}, "`attack` must take one step"),
        ({"attack": sj.attack}, "radius.*functools.partial"),
        ({"attack": lambda s: s.inputs[:1]}, "must return the moved inputs"),
    ],
)
def test_a_function_of_no_known_form_is_named(fields, message):
    recipe = sj.Recipe(NOISE, steps=1, **fields)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(recipe.step, KEY, recipe.init(linear()), np.hstack([X, X]), Y)
