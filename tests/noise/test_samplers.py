"""Each sampler against SciPy's distribution, in the bulk and far into the tails."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from smoothjax._sampling.keys import random_bits
from tests.helpers import as_shipped

CONTINUOUS = [
    (sj.Gaussian(0.5), stats.norm(scale=0.5)),
    (sj.Laplace(0.5), stats.laplace(scale=0.5)),
    (sj.Uniform(0.5), stats.uniform(-0.5, 1)),
]


def draw(noise):
    bits = jax.jit(random_bits, static_argnums=2)(jnp.uint32([1, 2]), jnp.arange(2000), 1000)
    return np.asarray(as_shipped(type(noise).draw)(noise, bits), float)


def bits_of(numbers):
    """Positive noise whose tail probability is `number / 2^63`."""
    return tuple(
        np.array(part, np.uint32) for part in zip(*(divmod(n, 2**32) for n in numbers), strict=True)
    )


@pytest.mark.parametrize("noise, truth", CONTINUOUS)
@pytest.mark.optimised
def test_distribution(noise, truth):
    sample = draw(noise)
    assert stats.kstest(sample.ravel(), truth.cdf).pvalue > 1e-3
    for outside in (sample > truth.isf(1e-4), sample < truth.ppf(1e-4)):
        assert stats.binomtest(outside.sum(), sample.size, 1e-4).pvalue > 1e-3
    for first, second in ((sample[1:], sample[:-1]), (sample[:, 1:], sample[:, :-1])):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 3e-3


@pytest.mark.parametrize("noise, truth, reach", [(*CONTINUOUS[0], 9), (*CONTINUOUS[1], 43)])
@pytest.mark.optimised
def test_far_tails_are_the_exact_quantiles(noise, truth, reach):
    numbers = [0, *(int(n) for n in np.geomspace(1e3, 2**63 - 1e6, 2000))]
    values = np.asarray(as_shipped(type(noise).draw)(noise, bits_of(numbers)))
    expected = truth.isf((np.array(numbers, float) // 2 + 0.5) / 2**63)
    np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-7)
    assert values[0] >= reach * 0.5


def test_quantized_distribution():
    steps = np.round(draw(sj.QuantizedGaussian(0.25, levels=17)) * 16).astype(int)
    observed = np.bincount(np.clip(steps, -16, 16).ravel() + 16)
    edges = stats.norm.cdf([-np.inf, *(np.arange(-16, 16) + 0.5), np.inf], scale=4)
    assert stats.chisquare(observed, np.diff(edges) * steps.size).pvalue > 1e-3


@pytest.mark.parametrize("sigma, levels", [(0.12, 256), (1.0, 256), (0.25, 2), (1.0, 65536)])
def test_quantized_steps_change_at_the_exact_tail_probabilities(sigma, levels):
    """Just either side of each threshold, by mpmath, out to 7.5 sigma."""
    noise = sj.QuantizedGaussian(sigma, levels=levels)
    width = mp.mpf(float(noise.sigma)) * (levels - 1)
    ks = np.unique(np.linspace(0, int(7.5 * width - 0.5), 300).astype(int))
    with mp.workdps(30):
        tails = [int(mp.erfc((int(k) + 0.5) / width / mp.sqrt(2)) * 2**63) for k in ks]
    slack = [
        int(tail * (4 + 3 * ((k + 0.5) / width) ** 2) / 2**53) + 2
        for k, tail in zip(ks, tails, strict=True)
    ]
    for sign, expected in ((1, ks), (-1, ks + 1)):
        bits = bits_of([tail + sign * error for tail, error in zip(tails, slack, strict=True)])
        np.testing.assert_array_equal(np.round(noise.draw(bits) * (levels - 1)), expected)


def test_each_feature_gets_its_own_sigma():
    sigma = np.array([0.1, 1.0, 10.0])
    flat = sj.noisy_logits(
        jax.random.key(0),
        lambda x: x.reshape(len(x), -1),
        jnp.zeros((1, 2, 3)),
        sj.Gaussian(sigma),
        num_samples=20_000,
    )
    np.testing.assert_allclose(flat[0].std(0), np.tile(sigma, 2), rtol=0.02)


@pytest.mark.parametrize("family", [sj.Gaussian, sj.Laplace, sj.Uniform, sj.QuantizedGaussian])
@pytest.mark.parametrize("scale", [0, -1.0, np.nan, np.inf, 1e-60])
def test_a_bad_scale_is_refused(family, scale):
    with pytest.raises(ValueError, match="must be positive and finite"):
        family(scale)
