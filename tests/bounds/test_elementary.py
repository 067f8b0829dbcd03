"""The elementary functions, against float64 and mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special

from smoothjax._bounds import elementary
from tests.bounds.tpu import PATTERNS, tpu_errors
from tests.helpers import as_shipped


def span(*ranges):
    return np.concatenate([np.geomspace(*ends, 1000) for ends in ranges]).astype(np.float32)


def exp_remainder(x):
    with mp.workdps(50):
        return np.array([float(mp.expm1(value) - value) for value in x.tolist()])


def normal_quantile(w):
    return np.sqrt(2) * np.where(w < 1, special.erfinv(-np.expm1(-w)), special.erfcinv(np.exp(-w)))


def normal_depth(z):
    x = z / np.sqrt(2)
    return np.where(x < 1, -np.log1p(-special.erf(np.minimum(x, 1))), -np.log(special.erfc(x)))


EXPONENTS = span((1e-12, 0.1), (0.1, 87), (-1e-12, -0.1), (-0.1, -200))
CASES = {  # The exact function, its arguments, and the most ulps.
    "log": (np.log, span((2.0**-126, 2.0**126), (0.5, 2)), 1),
    "log1p": (np.log1p, span((1e-30, 2.0**126), (0.1, 4), (-1e-30, -0.1), (-0.1, -1 + 1e-7)), 2),
    "expm1": (np.expm1, EXPONENTS, 2),
    "exp_remainder": (exp_remainder, EXPONENTS, 8),
    "normal_quantile": (normal_quantile, span((1e-20, 0.1), (0.1, 50)), 10),
    "normal_depth": (normal_depth, span((1e-12, 0.1), (0.1, 10)), 16),
}


def ulps(result, exact):
    return np.abs(np.asarray(result, float) - exact) / np.spacing(np.float32(np.abs(exact)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("pattern", [None, 1])
def test_values(name, pattern):
    exact, x, most = CASES[name]
    with tpu_errors(pattern):
        result = as_shipped(getattr(elementary, name))(x)
    assert ulps(result, exact(x.astype(float))).max() <= most


@pytest.mark.parametrize("pattern", PATTERNS)
def test_division_corrects_the_backend(pattern):
    a, b = np.exp(np.random.default_rng(0).uniform(-30, 30, (2, 1000))).astype(np.float32)
    exact = a.astype(float) / b
    with tpu_errors(pattern):
        assert ulps(jnp.divide(a, b), exact).min() > 90
        assert ulps(elementary.divide(a, b), exact).max() <= 1.5


@pytest.mark.parametrize(
    "name, derivative",
    [("log", lambda x: 1 / x), ("log1p", lambda x: 1 / (1 + x)), ("expm1", np.exp)],
)
def test_derivatives(name, derivative):
    x = span((1e-6, 50))
    slopes = jax.vmap(jax.grad(getattr(elementary, name)))(x)
    np.testing.assert_allclose(slopes, derivative(x.astype(float)), rtol=2e-6)


@pytest.mark.parametrize("name", CASES)
def test_nan_and_float64_pass_through(name, strict):
    with jax.enable_x64():
        result = getattr(elementary, name)(np.array([np.nan, 3.0]))
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, [np.nan, *CASES[name][0](np.array([3.0]))], rtol=1e-7)
