import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import stats

import smoothjax as sj
from tests.helpers import KEY

probabilities, lengths = st.floats(0.001, 0.999), st.floats(0.05, 3)


@given(probabilities, lengths, lengths)
def test_bound_matches_scipy(p, distance, sigma):
    expected = stats.norm.cdf(stats.norm.ppf(p) + np.array([-1, 1]) * distance / sigma)
    np.testing.assert_allclose(sj.gaussian_shift_bound(p, distance, sigma), expected, atol=2e-5)


@given(st.floats(0.51, 0.99), st.floats(0.01, 0.49), lengths)
def test_the_two_bounds_cross_at_the_radius(top, rival, sigma):
    radius = sj.certified_radius(top, sigma, p_runner_up=rival)
    least = sj.gaussian_shift_bound(top, radius, sigma).lower
    assert abs(least - sj.gaussian_shift_bound(rival, radius, sigma).upper) < 1e-5


def test_limits_and_broadcasting(strict):
    p = jnp.array([0.0, 0.3, 1.0])
    for side in sj.gaussian_shift_bound(p, jnp.array([[0.0], [jnp.inf]]), 0.5):
        np.testing.assert_allclose(side[0], p, atol=1e-6)
        np.testing.assert_array_equal(side[1, ::2], [0, 1])
    np.testing.assert_array_equal(sj.certified_radius(jnp.array([0, 0.5, 1]), 1), [0, 0, np.inf])
    assert sj.certified_radius(0.3, 1, p_runner_up=0.4) == 0


@pytest.mark.parametrize("p", [-0.1, 1.0001, np.inf, np.nan])
def test_a_bad_probability_gives_nan(p):
    assert np.isnan(sj.certified_radius(p, 1))
    assert np.isnan(sj.certified_radius(1.0, 1, p_runner_up=p))
    assert np.isnan(sj.gaussian_shift_bound(p, 1, 1)).all()


def test_a_bad_sigma_raises_or_gives_nan():
    with pytest.raises(ValueError, match="`sigma` must be positive"):
        sj.certified_radius(0.9, 0)
    with pytest.raises(ValueError, match="`distance`"):
        sj.gaussian_shift_bound(0.9, -1, 1)
    assert np.isnan(jax.jit(sj.certified_radius)(0.9, -1.0))


def test_gradients():
    def radius(top, sigma, rival):
        return sj.certified_radius(top, sigma, p_runner_up=rival)

    with jax.enable_x64():
        check_grads(sj.gaussian_shift_bound, (0.8, 0.4, 0.5), order=1)
        check_grads(sj.certified_radius, (0.8, 0.5), order=1)
        check_grads(radius, (0.7, 0.5, 0.1), order=1)


@pytest.mark.parametrize("p", [0.0, 0.5, 1.0])
def test_gradients_are_finite_at_the_edges(p):
    assert np.isfinite(jax.jacobian(sj.gaussian_shift_bound, (0, 1, 2))(p, 0.0, 0.5)).all()
    assert np.isfinite(jax.grad(sj.certified_radius, (0, 1))(p, 0.5)).all()


@pytest.mark.parametrize("sigma", [0.8, np.array([0.5, 1.0, 2.0])])
def test_the_likelihood_ratio_test_meets_the_upper_bound(sigma):
    rng, mean, delta = np.random.default_rng(0), np.array([1, 2, 3.0]), np.array([0.3, -0.4, 0.5])
    before, after = mean + sigma * rng.standard_normal((2, 200_000, 3))
    null, shifted = (
        sj.shift_log_likelihood_ratio(z, mean, delta, sigma) for z in (before, after + delta)
    )
    expected = stats.norm.logpdf(before, mean + delta, sigma) - stats.norm.logpdf(
        before, mean, sigma
    )
    np.testing.assert_allclose(null, expected.sum(1), atol=1e-4)
    alarms = np.array([0.01, 0.1, 0.5, 0.9])
    power = [np.mean(shifted > limit) for limit in np.quantile(null, 1 - alarms)]
    bound = sj.gaussian_shift_bound(alarms, np.linalg.norm(delta / sigma), 1).upper
    np.testing.assert_allclose(power, bound, atol=0.005)


def test_the_half_space_meets_the_lower_bound():
    x, delta = jnp.array([1.0, 2.0]), jnp.array([0.3, -0.4])
    model = sj.worst_case_classifier(x, delta, 0.5, 0.9)
    votes = sj.sample_counts(
        KEY, model, jnp.stack([x, x + delta]), sj.Gaussian(0.5), num_samples=200_000
    )
    expected = [0.9, sj.gaussian_shift_bound(0.9, 0.5, 0.5).lower]
    np.testing.assert_allclose(votes[:, 0] / 200_000, expected, atol=0.004)
    with pytest.raises(ValueError, match="`delta` must not be zero"):
        sj.worst_case_classifier(x, 0 * delta, 0.5, 0.9)
