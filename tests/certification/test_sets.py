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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_calibration_refuses_another_model_but_not_its_own_rounding():
    def scaled(factor):
        return jax.tree_util.Partial(lambda t, x: 100 + t * threshold(x), np.float32(factor))

    x, calibration = jnp.full((1, 1), 9.0), calibrate(88, 0.1, model=scaled(1))
    assert sj.predict_sets(KEY, scaled(1.002), x, calibration).tolist() == [[False, True]]
    with pytest.raises(ValueError, match="other logits than the model of `calibration`"):
        sj.predict_sets(KEY, scaled(1.05), x, calibration)
    served = jax.jit(lambda model: sj.predict_sets(KEY, model, x, calibration))
    assert not served(scaled(1)).all() and served(scaled(4)).all()


def test_one_key_for_every_call_keeps_the_coverage():
    """Under one shared noise vector, the coverage for a key would be near 0 or near 1."""
    calibration = calibrate(999, 0.0, coverage=0.8)
    inputs = np.random.default_rng(0).normal(0, 1e-3, (500, 1, 1)).astype(np.float32)

    @jax.jit
    def coverage(key):
        sets = jax.lax.map(lambda x: sj.predict_sets(key, threshold, x, calibration), inputs)
        return sets[:, 0, 1].mean()

    assert all(0.73 < coverage(jax.random.key(seed)) < 0.87 for seed in range(8))
