import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import smoothjax as sj
from tests.helpers import KEY, threshold

NOISE = sj.Gaussian(1.0)


def calibrate(size, radius, key=KEY, model=threshold, **options):
    inputs, labels = jnp.zeros((size, 1)), np.ones(size, int)
    return sj.calibrate_sets(key, model, inputs, labels, NOISE, radius=radius, **options)


@pytest.mark.optimised
def test_coverage_is_met_and_tight_under_the_worst_attack():
    """All inputs are 0, and a shift to -1 lowers the label's score as far as any can."""

    def trial(key, radius):
        calibration = calibrate(999, radius, key, coverage=0.8)
        return sj.predict_sets(key, threshold, -jnp.ones((200, 1)), calibration)[:, 1].mean()

    keys = jax.random.split(KEY, 200)
    coverage = jax.jit(lambda radius: jax.lax.map(lambda key: trial(key, radius), keys).mean())
    assert 0.8 - 0.007 < coverage(1.0) < 0.82  # The standard error is 0.0025.
    assert coverage(0.0) == pytest.approx(norm.cdf(norm.ppf(0.8) - 1), abs=0.01)
    assert coverage(-1.0) == coverage(jnp.nan) == coverage(9.0) == 1


def test_the_threshold_is_the_conformal_order_statistic():
    def model(x, lead):
        return threshold(lead + 0 * x)

    leads = np.random.default_rng(0).normal(size=(300, 1)).astype(np.float32)
    found = calibrate(300, 0.5, model=model, context=leads).threshold
    rank = int(301 * norm.sf(norm.ppf(0.9) + 0.5))
    exact = np.sort(-np.logaddexp(0, -2 * leads[:, 0]))[rank - 1]
    assert exact - 1e-3 < found < exact
    leads[np.argsort(leads[:, 0])[-rank:]] = np.nan  # The best scores now count as misses.
    assert calibrate(300, 0.5, model=model, context=leads).threshold == -np.inf


def test_too_few_inputs_are_refused_with_the_number():
    with pytest.raises(ValueError, match="at least 88 calibration inputs, but there are 87"):
        calibrate(87, 1.0)
    calibration = calibrate(88, 1.0)
    assert np.isfinite(calibration.threshold)
    with pytest.raises(ValueError, match="a model with 2 classes"):
        sj.predict_sets(KEY, lambda x: x, np.ones((1, 3), np.float32), calibration)


def test_other_noise_is_refused():
    with pytest.raises(TypeError, match="must be a `Gaussian`"):
        sj.calibrate_sets(KEY, threshold, jnp.zeros((99, 1)), [0] * 99, sj.Uniform(1), radius=0)
