import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from smoothjax._backend import tuning
from tests.helpers import KEY, assert_rate_at_most, column

NOISE = sj.Gaussian(0.5)


def linear(x):
    return x @ jnp.array([3.0, 4.0])


@pytest.mark.slow
@pytest.mark.parametrize("quantile", [0.5, 0.9])
@pytest.mark.optimised
def test_coverage_and_tightness(quantile):
    """Within 0.4 of the origin, the quantile of this function moves by exactly 2 either way."""
    centre, x = 2.5 * stats.norm.ppf(quantile), jnp.zeros((3000, 2))
    options = {"radius": 0.4, "quantile": quantile}
    lower, upper = sj.certify_quantile(KEY, linear, x, NOISE, num_samples=500, alpha=0.1, **options)
    for wrong in (lower > centre - 2, upper < centre + 2):
        assert_rate_at_most(wrong, 0.05)
        assert wrong.mean() > 0.015
    lower, upper = sj.certify_quantile(KEY, linear, x[:3], NOISE, num_samples=100_000, **options)
    for half_width in (centre - lower, upper - centre):
        assert np.all((half_width >= 2) & (half_width < 2.14))


def test_many_outputs_and_a_sigma_for_each_feature():
    noise, x = sj.Gaussian([0.5, 2.0]), jnp.array([[1.0, 10.0]])
    lower, upper = sj.certify_quantile(KEY, lambda x: x, x, noise, radius=0.5)
    assert lower.shape == (1, 2) and np.all((lower <= x - 0.5) & (upper >= x + 0.5))
    assert upper[0, 0] < 1.55


def test_a_side_with_too_few_samples_is_infinite():
    lower, upper = sj.certify_quantile(
        KEY, lambda x: x, column(0), NOISE, radius=0.5, quantile=0.95, num_samples=100
    )
    assert np.isfinite(lower) and upper == np.inf


def test_nan_counts_against_both_sides():
    lower, upper = sj.certify_quantile(KEY, jnp.sqrt, column(0.1, np.nan, 9), NOISE, radius=0.5)
    assert (
        np.isinf(lower).ravel().tolist() == np.isinf(upper).ravel().tolist() == [True, True, False]
    )


@pytest.mark.parametrize(
    "options", [{"radius": -1}, {"radius": jnp.ones(2)}, {"radius": 1, "quantile": 1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=r"`radius`|`quantile`"):
        sj.certify_quantile(KEY, lambda x: x, column(0), NOISE, **options)


def test_an_interval_holds_integers_that_float32_cannot():
    values = np.int32([1_700_000_050, -1_700_000_050, 2**24 + 1, 2**31 - 1, 77])
    band = sj.certify_quantile(
        KEY,
        lambda x: jnp.tile(values, (len(x), 1)),
        jnp.ones((1, 1)),
        sj.Gaussian(0.5),
        radius=0.1,
        num_samples=100,
    )
    lower, upper = np.float64(band)[:, 0]
    assert np.all((lower <= values) & (values <= upper) & (upper - lower <= 3e-7 * np.abs(values)))


def test_outputs_that_the_host_cannot_hold_are_refused():
    inputs = np.zeros((1000, 3072), np.float32)
    with pytest.raises(ValueError, match=r"needs 36,864.0 GB.*1,000 inputs x 1,000,000 samples x"):
        sj.certify_quantile(KEY, jnp.sin, inputs, NOISE, radius=0.1, num_samples=10**6)


def test_a_traced_call_that_the_device_cannot_hold_only_warns(monkeypatch):
    def lower(x):
        return sj.certify_quantile(KEY, jnp.sin, x, NOISE, radius=0.1).lower

    monkeypatch.setattr(tuning, "_describe", lambda device: ("gpu", 16 * 10**9))
    with pytest.warns(UserWarning, match=r"needs 36.9 GB, but the device has 16.0 GB"):
        assert jax.eval_shape(lower, jnp.zeros((100, 3072))).shape == (100, 3072)
