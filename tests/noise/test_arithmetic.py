"""The families on a backend whose logarithm and division are inexact."""

import math

import jax
import jax.extend
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from smoothjax._bounds.binomial import MARGIN
from tests.bounds.tpu import PATTERNS, tpu_errors

FAMILIES = [sj.Gaussian(0.3), sj.Laplace(0.3), sj.Uniform(0.3), sj.QuantizedGaussian(0.3)]
SCALE = float(np.float32(0.3))
SCORES = np.geomspace(1e-3, 6.2, 200).astype(np.float32)
INEXACT = {"log", "log1p", "log2", "expm1", "logistic", "tanh", "erf_inv", "erfc", "pow", "lgamma"}

every_pattern = pytest.mark.parametrize("pattern", [None, *PATTERNS])


def primitives(jaxpr):
    inner = map(primitives, jax.extend.core.subjaxprs(jaxpr))
    return {equation.primitive.name for equation in jaxpr.eqns}.union(*inner)


def exactly(function, values):
    with mp.workdps(30):
        return np.array([float(function(mp.mpf(value))) for value in np.ravel(values).tolist()])


def quantile(p):
    return mp.sqrt(2) * mp.erfinv(2 * p - 1) if p > 0 else -mp.inf


def bits_of(numbers):
    return tuple(part.astype(np.uint32) for part in np.divmod(np.uint64(numbers), np.uint64(2**32)))


@pytest.mark.parametrize("noise", FAMILIES, ids=repr)
def test_no_inexact_primitive_feeds_a_certificate(noise):
    def everything(noise, count, bits, x):
        z = sj.radius_from_counts(count, 100, noise)
        both = noise.score_from_bounds(z, z) if noise.norm == 2 else None
        radii = [noise.radius_in(z, norm, x.shape) for norm in (1, 2, math.inf)]
        noisy = noise.add_to_inputs(x, noise.draw(bits))
        return both, radii, noisy, noise.covers(z, x), noise.accepts_input(x)

    used = primitives(jax.make_jaxpr(everything)(noise, 99, bits_of([1, 2]), jnp.zeros(2)).jaxpr)
    assert "exp" in used  # It is in the body of a loop, so the search reaches that far.
    assert not used & INEXACT


@every_pattern
@pytest.mark.parametrize(
    "noise, exact",
    [(FAMILIES[0], lambda tail: -quantile(tail)), (FAMILIES[1], lambda tail: -mp.log(2 * tail))],
    ids=["Gaussian", "Laplace"],
)
def test_samplers_give_the_exact_quantiles(pattern, noise, exact):
    numbers = np.geomspace(1e3, 2**63 - 1e6, 100).astype(np.uint64)
    with tpu_errors(pattern):
        drawn = jax.jit(type(noise).draw)(noise, bits_of(numbers))
    expected = SCALE * exactly(exact, (numbers // 2 + 0.5) / 2**63)
    np.testing.assert_allclose(drawn, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_finest_grid_gets_the_same_integers(pattern):
    noise, top = sj.QuantizedGaussian(1.0, levels=65536), 65535
    bits = bits_of(np.geomspace(1e6, 2**63 - 1e6, 2000))
    x = (np.linspace(0, top, 2000).round() / top).astype(np.float32)

    def steps(noise):
        return noise.accepts_input(x), jnp.round(noise.add_to_inputs(x, noise.draw(bits)) * top)

    with tpu_errors(pattern):
        accepted, inexact = jax.jit(steps)(noise)
    assert accepted
    np.testing.assert_array_equal(inexact, jax.jit(steps)(noise)[1])


def side(z, size):
    return 2 * (1 - (1.5 - mp.ncdf(z)) ** (mp.mpf(1) / size))


RADII = {  # For 3,072 features, in scales.
    "Gaussian l2": (FAMILIES[0], 2, lambda z: z),
    "Gaussian l-infinity": (FAMILIES[0], math.inf, lambda z: z / mp.sqrt(3072)),
    "Laplace l1": (FAMILIES[1], 1, lambda z: -mp.log(2 * mp.ncdf(-z))),
    "Uniform l1": (FAMILIES[2], 1, lambda z: side(z, 1)),
    "Uniform l2": (FAMILIES[2], 2, lambda z: side(z, 3072) * mp.sqrt(3072)),
    "Uniform l-infinity": (FAMILIES[2], math.inf, lambda z: side(z, 3072)),
}


@every_pattern
@pytest.mark.parametrize("name", RADII)
def test_a_radius_needs_under_a_fifth_of_the_margin(pattern, name):
    noise, norm, exact = RADII[name]
    with tpu_errors(pattern):
        radius = jax.jit(lambda noise, z: noise.radius_in(z, norm, (3072,)))(noise, SCORES)
    z, radius = SCORES.astype(float), np.asarray(radius, float) / SCALE
    assert np.all(radius < exactly(exact, z + 0.2 * MARGIN))
    assert np.all(radius > exactly(exact, z - 0.2 * MARGIN) * (1 - 4e-5))


@every_pattern
def test_the_quantized_score_needs_under_a_fifth_of_the_margin(pattern):
    def exact(z):
        return quantile(mp.ncdf(z) - mp.mpf("1e-7"))

    z = np.concatenate([-SCORES[::4], np.float32([0, -np.inf]), SCORES[::4]])
    with tpu_errors(pattern):
        score = np.asarray(jax.jit(FAMILIES[3].score_from_bounds)(z), float)
    assert np.all(score <= exactly(exact, z.astype(float) + 0.2 * MARGIN))
    assert np.all(score >= exactly(exact, z.astype(float) - 0.2 * MARGIN) - 1.1e-5)


@every_pattern
@pytest.mark.parametrize(
    "noise, exact",
    [
        (FAMILIES[0], lambda z: z / mp.sqrt(3)),
        (FAMILIES[1], lambda z: -mp.log(2 * mp.ncdf(-z)) / 3),
        (FAMILIES[2], lambda z: side(z, 3)),
    ],
    ids=["Gaussian", "Laplace", "Uniform"],
)
def test_covers_stops_at_the_edge_of_the_region(pattern, noise, exact):
    def covered(z):
        delta = np.float32(SCALE * exactly(exact, z))[:, None].repeat(3, 1)
        return jax.lax.map(lambda pair: noise.covers(*pair), (SCORES, delta))

    with tpu_errors(pattern):
        assert not covered(SCORES.astype(float) + 0.2 * MARGIN).any()
        assert covered(np.minimum(SCORES.astype(float), 3) * (1 - 1e-3) - MARGIN).all()


@every_pattern
def test_radii_from_votes_are_just_below_the_exact_ones(pattern):
    total = np.repeat([100, 1000, 10_000, 100_000], 50)
    misses = np.concatenate([np.geomspace(1, 0.3 * n, 50) - 1 for n in total[::50]]).astype(int)
    z = stats.norm.isf(stats.beta.isf(0.001, misses + 1, total - misses))
    with tpu_errors(pattern):
        radius = sj.radius_from_counts(total - misses, total, sj.Gaussian(1.0))
    shortfall = z - np.asarray(radius, float)
    assert shortfall.min() > 0 and shortfall.max() < 1e-4


@pytest.mark.parametrize("noise", FAMILIES[:3], ids=repr)
@pytest.mark.parametrize("size", [np.nan, np.inf, 1e38, 0.6])
def test_a_wild_perturbation_is_not_covered(noise, size):
    assert not noise.covers(jnp.float32(1), jnp.array([size, 0.0]))


def test_the_laplace_radius_has_the_exact_slope_and_stays_finite():
    z = np.float32([0, 0.3, 0.8, 3, 6, 10])
    slopes = jax.vmap(jax.grad(sj.Laplace(1.0).radius))(z)
    np.testing.assert_allclose(slopes, stats.norm.pdf(z) / stats.norm.sf(z), rtol=1e-4)
    assert 70 < sj.Laplace(1.0).radius(jnp.float32(14)) < -np.log(2 * stats.norm.sf(14))
