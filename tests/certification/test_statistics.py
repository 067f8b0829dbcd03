import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import smoothjax as sj
from tests.helpers import exact_score

NOISE = sj.Gaussian(0.5)


@given(st.integers(100, 10**5), st.floats(0.3, 1), st.floats(0, 1), st.floats(-9, -1))
def test_both_bounds_are_just_below_scipy(total, share, rival_share, log_alpha):
    count, alpha = int(total * share), 10**log_alpha
    rival = int((total - count) * rival_share)
    both = (exact_score(count, total, alpha / 2) + exact_score(total - rival, total, alpha / 2)) / 2
    for z, runner_up in [(exact_score(count, total, alpha), None), (both, rival)]:
        radius = sj.radius_from_counts(count, total, NOISE, alpha=alpha, runner_up_count=runner_up)
        assert 0 <= max(z, 0) - float(radius) / 0.5 < 1e-4


def test_traced_counts():
    radius = jax.jit(lambda k, n: sj.radius_from_counts(k, n, NOISE))(
        np.array([100, 0, 101, -1]), 100
    )
    np.testing.assert_allclose(radius, [0.7502, 0, np.nan, np.nan], atol=1e-4)


@pytest.mark.parametrize(
    "count, total, rival",
    [(11, 10, None), (-1, 10, None), (6, 10, 5), (10.5, 10, None), (1, 2**31, None)],
)
def test_impossible_counts_are_refused(count, total, rival):
    with pytest.raises((TypeError, ValueError), match=r"`count`|`num_samples`"):
        sj.radius_from_counts(count, total, NOISE, runner_up_count=rival)


def test_samples_needed_for_one_two_and_three_sigma():
    assert sj.samples_needed(np.array([0.5, 1, 1.5]), NOISE).tolist() == [40, 301, 5115]


@given(st.floats(0.01, 0.45))
@pytest.mark.parametrize("noise", [sj.Gaussian(0.125), sj.Laplace(0.05), sj.Uniform(0.5)], ids=repr)
def test_samples_needed_is_the_least(noise, radius):
    n = int(sj.samples_needed(radius, noise))
    fewer, enough = sj.radius_from_counts(np.array([n - 1, n]), np.array([n - 1, n]), noise)
    assert fewer < np.float32(radius) <= enough


def test_a_radius_out_of_reach():
    with pytest.raises(ValueError, match="out of reach"):
        sj.samples_needed(4.0, NOISE)
    assert jax.jit(sj.samples_needed)(4.0, NOISE) == -1


@pytest.mark.parametrize("noise", [NOISE, sj.QuantizedGaussian(0.5)], ids=repr)
def test_the_signed_radius_goes_on_below_zero(noise):
    counts = np.array([0, 1, 100, 540, 560, 1000])
    signed = np.asarray(sj.radius_from_counts(counts, 1000, noise, signed=True))
    np.testing.assert_allclose(signed[1:], 0.5 * exact_score(counts[1:], 1000, 0.001), atol=1e-4)
    np.testing.assert_allclose(signed.clip(0), sj.radius_from_counts(counts, 1000, noise), 1e-6)
    assert -np.inf < signed[0] < signed[1]


def test_the_signed_radius_with_a_runner_up():
    signed = sj.radius_from_counts(200, 1000, NOISE, runner_up_count=700, signed=True)
    both = exact_score(200, 1000, 0.0005) + exact_score(300, 1000, 0.0005)
    assert signed == pytest.approx(0.5 * both / 2, abs=1e-4)


@pytest.mark.slow
def test_a_wrong_input_has_a_gradient_of_its_signed_radius():
    def radius(logit):
        return sj.radius_from_counts(1000 * jax.nn.sigmoid(logit), 1000, NOISE, signed=True)

    logits = np.float32([-200, -40, -10, -2, 0.1, 2])
    radii, slopes = jax.jit(jax.vmap(jax.value_and_grad(radius)))(logits)
    assert np.all(np.diff(radii) > 0) and np.isfinite(radii).all()
    assert slopes[0] == 0  # The share has vanished in float32, which must not give a NaN.
    assert np.all(slopes[1:] > 0.04)

    def exact(logit):
        return 0.5 * exact_score(1000 / (1 + np.exp(-logit)), 1000, 0.001)

    near = logits[3:].astype(float)
    np.testing.assert_allclose(slopes[3:], (exact(near + 1e-4) - exact(near - 1e-4)) / 2e-4, 0.01)
