"""What each family certifies, against classifiers whose true radius is known."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from tests.helpers import KEY, assert_rate_at_most, column, threshold

FAMILIES = [sj.Gaussian(0.25), sj.Laplace(0.25), sj.Uniform(0.5), sj.QuantizedGaussian(0.25)]
EDGE = 127.5 / 255


def centred(x):
    return threshold(x - EDGE)


@pytest.mark.slow
@pytest.mark.parametrize("noise", FAMILIES, ids=repr)
@pytest.mark.optimised
def test_coverage_and_tightness(noise):
    """A threshold attains each of these bounds: the true radius is the distance to it."""
    x = column(*[200 / 255] * 3000)
    truth = 200 / 255 - EDGE
    cert = sj.certify(KEY, centred, x, noise, num_samples=1000, alpha=0.1)
    assert_rate_at_most(cert.radius > truth, 0.1)
    assert np.mean(cert.radius > truth) > 0.06
    radius = sj.certify(KEY, centred, x[:10], noise).radius
    assert np.all((0.93 * truth < radius) & (radius <= truth))


@pytest.mark.slow
@pytest.mark.optimised
def test_uniform_l_infinity_radius_is_sound_and_tight():
    """The worst classifier is wrong wherever the shifted box leaves the first, and in a slab."""
    size, p = 3, 0.9
    side = 2 * (1.5 - p) ** (1 / size)  # Of the overlap, at the true radius.
    truth, noise = 2 - side, sj.Uniform(1.0)

    def model(x):
        inside = (x > truth - 1).all(1) & (x <= 1).all(1)
        lost = inside & (x[:, 0] > 1 - (1 - p) * 8 / side**2)
        return threshold(jnp.where((x <= 1).all(1) & ~lost, 1.0, -1.0))

    votes = sj.sample_counts(
        KEY, model, jnp.array([[0.0] * 3, [truth] * 3]), noise, num_samples=100_000
    )
    np.testing.assert_allclose(votes[:, 1] / 100_000, [p, 0.5], atol=0.005)
    cert = sj.certify(KEY, model, jnp.zeros((3000, size)), noise, num_samples=1000, alpha=0.1)
    assert_rate_at_most(cert.radius_in(math.inf) > truth, 0.1)
    radius = sj.certify(KEY, model, jnp.zeros((5, size)), noise).radius_in(math.inf)
    assert np.all((0.93 * truth < radius) & (radius <= truth))


@pytest.mark.parametrize("size", [3072, 150_528])
@pytest.mark.optimised
def test_uniform_l_infinity_radius_does_not_cancel(size):
    exact = -2 * math.expm1(math.log(1.5 - stats.norm.cdf(3)) / size)
    radius = sj.Uniform(1.0).radius_in(jnp.float32(3), math.inf, (size,))
    assert 0.9999 * exact < radius <= exact


@pytest.mark.slow
def test_the_ellipsoid_touches_a_linear_boundary():
    sigma, w = np.array([0.1, 1.0, 5.0]), np.array([3.0, -0.5, 0.1])
    noise, x = sj.Gaussian(sigma), jnp.tile(jnp.array([0.4, 0.0, 0.0]), (3000, 1))
    nearest = np.tile(-1.2 * sigma**2 * w / np.sum((sigma * w) ** 2), (3000, 1))

    def model(x):
        return threshold(x @ w.astype(np.float32))

    cert = sj.certify(KEY, model, x, noise, num_samples=1000, alpha=0.1)
    assert_rate_at_most(cert.covers(nearest), 0.1)
    assert sj.certify(KEY, model, x[:10], noise).covers(0.93 * nearest[:10]).all()


@pytest.mark.slow
@pytest.mark.parametrize("noise", [*FAMILIES[:3], sj.Gaussian(np.array([0.2, 0.4]))], ids=repr)
@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_radius_in_is_the_largest_ball_that_is_covered(noise, norm):
    cert = sj.certify(KEY, threshold, jnp.full((1, 2, 2), 0.3), noise, num_samples=1000)
    random = np.random.default_rng(0).standard_normal((200, 4))
    rays = np.concatenate([np.eye(4), np.ones((1, 4)), random])
    sphere = (rays / np.linalg.norm(rays, norm, axis=1, keepdims=True)).reshape(-1, 1, 2, 2)
    covers, radius = jax.vmap(cert.covers), float(cert.radius_in(norm)[0])
    assert covers(0.999 * radius * sphere).all()
    assert not covers(1.001 * radius * sphere).all()


def test_an_abstention_covers_nothing():
    cert = sj.certify(KEY, threshold, column(0), sj.Uniform(1.0), num_samples=1000)
    assert not cert.covers(column(0))[0] and cert.radius_in(math.inf) == 0
    assert cert.norm == 1
    with pytest.raises(ValueError, match="`norm`"):
        cert.radius_in(3)
    with pytest.raises(ValueError, match="`delta`"):
        cert.covers(jnp.zeros(1))


@pytest.mark.parametrize("noise", [sj.Laplace(1.0), sj.Uniform(1.0)], ids=repr)
def test_unproved_combinations_are_refused(noise):
    with pytest.raises(ValueError, match="runner-up"):
        sj.certify(KEY, threshold, column(1), noise, bound="runner_up")
    with pytest.raises(ValueError, match="runner-up"):
        sj.radius_from_counts(90, 100, noise, runner_up_count=5)
    with pytest.raises(TypeError, match="Gaussian"):
        sj.certify_quantile(KEY, threshold, column(1), noise, radius=0.1)
    with pytest.raises(ValueError, match="needs Gaussian noise"):
        sj.macer_loss(jnp.zeros((1, 2, 2)), jnp.array([0]), noise)


def test_a_sigma_for_each_input_is_refused():
    with pytest.raises(ValueError, match="unsound"):
        sj.certify(KEY, threshold, column(1, 2), sj.Gaussian(np.array([[0.5], [1.0]])))


def test_a_gradient_with_respect_to_the_noise_need_not_be_valid_noise():
    gradient = jax.grad(lambda noise: -noise.radius(2.0))(sj.Gaussian(0.5))
    assert gradient.sigma == -2
    with pytest.raises(dataclasses.FrozenInstanceError):
        gradient.sigma = 1
