import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import smoothjax as sj
from tests.helpers import KEY, assert_rate_at_most, column, threshold

NOISE, W = sj.Gaussian(0.25), jnp.array([0.6, -0.8])


def attack(model, x, y, noise=NOISE, **options):
    return jax.jit(lambda x: sj.attack(KEY, model, x, jnp.asarray(y), noise, **options))(x)


def lengths(delta):
    return np.linalg.norm(np.asarray(delta, float).reshape(len(delta), -1), axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_it_flips_a_linear_model_just_beyond_the_true_distance(scale):
    def model(x):
        return scale * threshold(x @ W)

    moved = attack(model, jnp.stack([W, W]), [1, 1], radius=jnp.array([0.99, 1.01]))
    assert sj.predict(KEY, model, moved, NOISE, num_samples=100_000).tolist() == [1, 0]


@pytest.mark.slow
@pytest.mark.optimised
def test_it_finds_no_flip_inside_the_certified_radius_but_does_outside(trained, digits):
    x = digits.test.inputs[:64]
    cert = sj.certify(KEY, trained, x, NOISE, num_samples=5000)
    sure = np.asarray(cert.prediction != sj.ABSTAIN)
    x, y, radius = x[sure], cert.prediction[sure], cert.radius[sure]
    run = jax.jit(functools.partial(sj.attack, KEY, trained, x, y, NOISE, num_samples=64))

    def flips(radius):
        moved = run(radius=radius)
        assert np.all(lengths(moved - x) <= radius * (1 + 1e-6))
        answers = sj.predict(KEY, trained, moved, NOISE, num_samples=2000)
        return (answers != y) & (answers != sj.ABSTAIN)

    assert_rate_at_most(flips(radius), 0.002)
    assert flips(2 * radius + 0.3).mean() > 0.8


@pytest.mark.slow
def test_each_option_has_its_effect(trained, digits):
    x, y = (part[:32] for part in digits.test)

    def loss(**options):
        return scored(attack(trained, x, y, radius=1.0, **options))

    @jax.jit
    def scored(moved):
        logits = sj.noisy_logits(jax.random.key(1), trained, moved, NOISE, num_samples=256)
        return sj.gaussian_loss(logits, y).mean()

    assert loss(num_steps=2, num_samples=64) > loss(num_steps=2, num_samples=1)
    short = attack(trained, x, y, radius=1.0, num_steps=1, step_size=0.1)
    assert loss(num_steps=2, step_size=0.1) > scored(short)
    np.testing.assert_allclose(lengths(short - x), 0.1, rtol=1e-4)
    assert short.min() < 0 == attack(trained, x, y, radius=1.0, num_steps=1, clip=(0, 1)).min()


def test_a_flat_model_or_no_radius_moves_nothing():
    x = column(1, 2)
    assert np.all(attack(lambda x: threshold(0 * x), x, [0, 1], radius=1.0, num_steps=2) == x)
    assert np.all(attack(threshold, x, [0, 1], radius=0.0, num_steps=2) == x)


def test_it_leaves_the_model_unchanged_and_passes_no_gradient():
    model, x, y = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jnp.array([[3.0, 1.0]]), jnp.array([0])
    for move in (functools.partial(sj.attack, radius=1.0, num_steps=1), sj.boundary_shift):
        total = nnx.jit(nnx.grad(lambda model, move=move: move(KEY, model, x, y, NOISE).sum()))
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(total(model)))
    assert not np.any(model.mean[...])


def test_the_shift_follows_the_soft_radius():
    x, y = column(-0.5, 0.3, 0.5, 2), jnp.ones(4, int)
    moved = sj.boundary_shift(KEY, threshold, x, y, NOISE, num_samples=20_000, max_shift=2.5)
    np.testing.assert_allclose(moved, column(-0.5, 0.4 * 0.3 - 0.2, 0, 2 - 2.5 * 0.25), atol=0.005)


def test_the_shift_is_measured_in_each_feature_s_own_sigma():
    noise, x = sj.Gaussian([1.0, 100.0]), jnp.array([[50.0, 5000.0]])
    moved = sj.boundary_shift(
        KEY, lambda x: threshold(x @ jnp.array([3, 0.04])), x, jnp.array([1]), noise, max_shift=1.0
    )
    np.testing.assert_allclose(x - moved, [[0.6, 80]], rtol=1e-3)


def test_a_module_may_draw_from_its_rngs_in_evaluation_mode():
    x, y = jnp.zeros((1, 2)), jnp.array([0])
    bridged = nnx.bridge.ToNNX(linen.Dense(2), rngs=nnx.Rngs(0)).lazy_init(x)
    assert lengths(sj.boundary_shift(KEY, bridged, x, y, NOISE)) > 0
    assert lengths(attack(bridged, x, y, radius=0.5, num_steps=2)) == pytest.approx(0.5)
