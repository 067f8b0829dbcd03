"""The certificate that holds in floating point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import KEY, column, threshold

SIZE = 3072


def reads_low_bits(x):
    """Tells whether its input began at 0 or at 1/255, from the rounding of the sum.

    Near zero, `1/255 + noise` is a multiple of 2^-32, and noise alone need not be. Elsewhere,
    subtracting 1/255 and adding it back changes some floats, but none that came from that sum.
    """
    step = jnp.float32(1 / 255)
    back = jax.lax.optimization_barrier(x - step) + step
    return threshold(jnp.where((back != x).any(1), -1.0, 1.0))


def contradictory(noise):
    x = jnp.stack([jnp.zeros(SIZE), jnp.full(SIZE, 1 / 255)])
    cert = sj.certify(KEY, reads_low_bits, x, noise, num_samples=1000)
    differ = (cert.prediction[0] != cert.prediction[1]) & (cert.prediction != sj.ABSTAIN).all()
    return bool(differ & cert.covers(x[::-1] - x).any())


@pytest.mark.slow
def test_low_order_bits_defeat_gaussian_noise_but_not_quantized_noise():
    assert contradictory(sj.Gaussian(0.5))
    assert not contradictory(sj.QuantizedGaussian(0.5))


def test_the_model_sees_only_the_integer_sum():
    k, noise = (
        np.arange(256, dtype=np.float32)[:, None] * np.ones(2, np.float32),
        sj.QuantizedGaussian(0.1),
    )
    spellings = k / np.float32(255), k * np.float32(1 / 255)
    assert np.any(spellings[0] != spellings[1])
    first, second = (sj.noisy_logits(KEY, lambda x: x, x, noise, num_samples=50) for x in spellings)
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first)) == len(np.unique(np.round(first * 255)))


@pytest.mark.parametrize("value", [0.5, -1 / 255, 256 / 255, 100 / 255 + 1e-5])
def test_inputs_off_the_grid_are_refused_or_abstain(value):
    def run(x):
        return sj.certify(KEY, lambda x: threshold(x + 9), x, noise, num_samples=100)

    noise = sj.QuantizedGaussian(0.25)
    with pytest.raises(ValueError, match=r"`inputs\[1\]` is not on the grid"):
        run(column(1, value))
    np.testing.assert_array_equal(jax.jit(run)(column(1, value)).prediction, [1, sj.ABSTAIN])


def test_only_shifts_on_the_grid_are_covered():
    cert = sj.certify(KEY, threshold, column(1, 1), sj.QuantizedGaussian(0.25), num_samples=100)
    np.testing.assert_array_equal(cert.covers(column(-3 / 255, -3.5 / 255)), [True, False])


def test_the_error_of_the_sampler_is_taken_from_p():
    plain, exact = (
        sj.radius_from_counts(10**9, 10**9, noise)
        for noise in (sj.Gaussian(1), sj.QuantizedGaussian(1))
    )
    assert exact < 5.1994 < plain  # Phi^-1(1 - 1e-7)


def test_too_many_features_for_the_sampler_are_refused():
    with pytest.raises(ValueError, match="exact enough"):
        sj.certify(KEY, threshold, jnp.zeros((1, 3000)), sj.QuantizedGaussian(1, levels=65536))
