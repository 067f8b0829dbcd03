"""A feature whose scale is 0 gets no noise, and may not change."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from tests.helpers import KEY, exact_score, threshold

FAMILIES = [sj.Gaussian, sj.Laplace, sj.Uniform]
NOISE = sj.Gaussian([0.5, 0.0])


def summed(x):
    """Class 1 where the features add up to more than 0."""
    return threshold(x.sum(1, keepdims=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_other_features_get_the_same_noise_as_ever(family):
    def copies(scale):
        x = jnp.array([[1.0, 2.0, 3.0]])
        return sj.noisy_logits(KEY, lambda x: x, x, family(scale), num_samples=8)[0]

    found = copies([0.5, 0.0, 2.0])
    np.testing.assert_array_equal(found[:, 1], 2.0)
    np.testing.assert_array_equal(found[:, ::2], copies([0.5, 1.0, 2.0])[:, ::2])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_region_is_that_of_the_noisy_features_alone(family):
    # Each of four rows has a clean feature between two noisy ones.
    noise = family([3.0, 0.0, 2.0])
    without = family([3.0, 2.0])
    z = jnp.float32(1.5)
    for norm in (1, 2, math.inf):
        expected = without.radius_in(z, norm, (4, 2))
        np.testing.assert_allclose(noise.radius_in(z, norm, (4, 3)), expected, rtol=1e-6)

    assert noise.covers(z, jnp.array([0.5, -0.0, 0.5]))
    assert not noise.covers(z, jnp.array([9.0, 0.0, 0.0]))
    for change in (1e-3, 1e-42, np.nan):  # The second is subnormal.
        assert not noise.covers(z, jnp.asarray(np.float32([0, change, 0])))


def test_the_radius_is_over_the_noisy_features_however_large_a_clean_one_is():
    x = jnp.array([[0.6, 1e30], [0.6, np.inf], [0.6, np.nan]])
    cert = sj.certify(KEY, threshold, x, NOISE, num_samples=2000)
    assert cert.prediction.tolist() == [1, sj.ABSTAIN, sj.ABSTAIN]
    expected = 0.5 * exact_score(int(cert.count[0]), 2000, 0.001)
    assert 0.45 < cert.radius[0] <= expected < 0.6
    np.testing.assert_allclose(cert.radius_in(math.inf)[0], expected, rtol=1e-3)
    with pytest.raises(ValueError, match="too large"):
        sj.certify(KEY, threshold, jnp.array([[1e30, 0.6]]), NOISE, num_samples=2000)


def test_a_huge_clean_feature_does_not_absorb_shared_noise():
    # Floats near 2^26 are 8 apart, so the class changes where the first feature passes 4.
    weights = jnp.array([[0.0, 1.0], [0.0, 1.0]])

    def model(x):
        return x @ weights + jnp.array([1.0, -(2.0**26)])

    def halves(x):
        return jnp.abs(x @ weights) - jnp.array([-1.0, 2.0**26])

    x = np.float32([[3.9, 2**26]] * 2)
    for each in (model, halves):
        run = sj.certify_dataset(
            KEY, each, x, [0, 0], NOISE, num_samples=1000, share_noise=True, progress=False
        )
        assert (run.radius <= 0.1).all()


@pytest.mark.parametrize("scale", [0.0, [0.0, 0.0], [1.0, -1.0], [1.0, 1e-50], [0.0, np.nan]])
def test_a_scale_that_is_not_valid_is_refused(scale):
    with pytest.raises(ValueError, match="`sigma` must be"):
        sj.Gaussian(scale)


def test_a_traced_scale_that_is_not_valid_abstains():
    @jax.jit
    def predict(sigma):
        x = jnp.array([[5.0, 0.0]])
        return sj.certify(KEY, threshold, x, sj.Gaussian(sigma), num_samples=100).prediction

    assert predict(np.float32([0.5, 0])) == 1
    for sigma in ([0, 0], [0.5, -1], [0.5, 1e-42], [0, np.nan]):
        assert predict(np.float32(sigma)) == sj.ABSTAIN


def test_a_quantile_moves_by_the_radius_of_the_noisy_feature():
    x = jnp.array([[1.0, 10.0]])
    found = sj.certify_quantile(KEY, lambda x: x.sum(1), x, NOISE, radius=0.25, num_samples=2000)
    assert 10.65 < found.lower[0] <= 10.75
    assert 11.25 <= found.upper[0] < 11.35


def test_gradients_through_the_votes_are_zero_for_a_clean_feature():
    def share(x, noise):
        return sj.vote_shares(KEY, summed, x, noise, num_samples=20_000)[0, 1]

    in_x, in_noise = jax.grad(share, (0, 1))(jnp.array([[0.25, 0.25]]), NOISE)
    slope = stats.norm.pdf(1) / 0.5  # Of Phi((x_0 + x_1) / sigma) in x_0, and minus that in sigma.
    np.testing.assert_allclose(in_x, [[slope, 0]], rtol=0.1)
    np.testing.assert_allclose(in_noise.sigma, [-slope, 0], rtol=0.15)


def test_attacks_and_training_moves_leave_a_clean_feature_alone():
    x = jnp.array([[0.5, 0.25]])
    labels = jnp.array([1])

    @jax.jit
    def moves():
        given = (summed, x, labels, NOISE)
        return (
            sj.attack(KEY, *given, radius=0.5, num_steps=2),
            sj.boundary_shift(KEY, *given),
            sj.Target(1.0).step(KEY, None, *given, index=None, progress=1.0)[0],
        )

    attacked, *others = moves()
    np.testing.assert_allclose(attacked[0, 0], 0, atol=1e-6)  # It spends the whole radius.
    for moved in (attacked, *others):
        assert moved[0, 0] < 0.5
        assert moved[0, 1] == 0.25


@pytest.mark.parametrize("loss", [sj.catrs_loss, sj.smoothmix_loss])
def test_adversarial_losses_never_show_the_model_a_changed_clean_feature(loss):
    def model(x):
        return jnp.where(x[:, 3:] == 2, summed(x), jnp.nan)

    noise = sj.Gaussian([0.1, 0.1, 0.1, 0.0])
    x = jnp.array([[0.0, 0.0, 0.0, 2.0]])
    value = jax.jit(lambda: loss(KEY, model, x, jnp.array([1]), noise, num_steps=1))()
    assert np.isfinite(value).all()


def test_the_picture_of_a_region_is_a_line_to_both_sides():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    x = jnp.array([[0.6, 1.0]] * 3)
    cert = sj.certify(KEY, threshold, x, NOISE, num_samples=2000)
    edge = sj.plot.certified_regions(cert, x, ax=figure.subplots()).lines[0].get_xydata()
    np.testing.assert_array_equal(edge[:, 1], 1)
    ends = [edge[:, 0].min(), edge[:, 0].max()]
    np.testing.assert_allclose(ends, [0.6 - cert.radius[0], 0.6 + cert.radius[0]], atol=0.01)
