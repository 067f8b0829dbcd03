import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import beta, norm

import smoothjax as sj
from tests.helpers import KEY, assert_rate_at_most

NOISE = sj.Gaussian(1.0)


def radius_of(p, rivals, k):
    """The formula of Jia et al. in float64, from probabilities or their bounds."""
    roots = [0.0]
    for t, total in enumerate(np.cumsum(np.sort(rivals)[-k:]), 1):
        z = norm.ppf(min(total, 1 - p))

        def lead(r, t=t, z=z):
            return norm.logcdf(norm.ppf(p) - r) - norm.logcdf(z + r) + np.log(t)

        if p > 0 and lead(0) > 0:
            roots.append(brentq(lead, 0, 20))
    return max(roots)


def oracle(counts, k, level):
    """For the label 0, with every bound at this level."""
    n, own, others = sum(counts), counts[0], np.array(counts[1:])
    upper = np.where(others < n, beta.isf(level, others + 1, np.maximum(n - others, 1)), 1)
    return radius_of(beta.ppf(level, own, n - own + 1) if own else 0, upper, k)


@given(
    st.lists(st.integers(0, 20) | st.integers(0, 100_000), min_size=6, max_size=6).filter(any),
    st.sampled_from([1, 3]),
)
def test_it_is_just_below_its_formula_and_above_that_of_jia(counts, k):
    radius = float(sj.top_k_radius([counts], [0], NOISE, k=k)[0])
    exact = oracle(counts, k, 0.001 / (k + 1))
    assert exact - 2e-4 <= radius <= exact
    assert radius >= oracle(counts, k, 0.001 / 6) - 2e-4


def test_a_thousand_classes():
    counts = np.random.default_rng(0).multinomial(100_000, np.r_[0.2, 0.4, [0.4 / 998] * 998])
    radius = sj.top_k_radius(counts[None], [0], NOISE, k=5)[0]
    assert oracle(counts, 5, 0.001 / 1000) < radius <= oracle(counts, 5, 0.001 / 6)


def stripes(x):
    """Class 0 below 0, and classes 1 and 2 by the sign of the second feature above.

    At (-d, 0), class 0 has Phi(-x) and each rival half of the rest, so it is in the top 2 up to
    x = Phi^-1(2/3). That is the worst case, so the certificate is tight.
    """
    return jax.nn.one_hot(jnp.where(x[:, 0] < 0, 0, jnp.where(x[:, 1] < 0, 1, 2)), 4)


@pytest.mark.slow
@pytest.mark.optimised
def test_coverage_and_tightness_on_the_worst_classifier():
    inputs, labels = np.float32([[-0.5, 0]] * 2000), np.zeros(2000, int)
    cert = sj.certify_top_k(KEY, stripes, inputs, labels, NOISE, k=2, num_samples=2000, alpha=0.1)
    truth = 0.5 + norm.ppf(2 / 3)
    assert_rate_at_most(cert.radius > truth, 0.1 / 3)  # Here only the label's bound is at work.
    assert (cert.radius > truth).any() and cert.radius.mean() > truth - 0.06
    assert sj.certified_accuracy(cert, labels, 0.5) == 1


def test_samples_without_a_vote_are_a_rival():
    def radius(counts, **options):
        return sj.top_k_radius([counts], [0], NOISE, k=1, **options)[0]

    assert radius([60, 0, 0, 0, 0, 0], num_samples=70) == radius([60, 10, 0, 0, 0, 0])
    assert 0 < radius([60, 10, 0, 0, 0, 0]) < radius([60, 0, 0, 0, 0, 0])


def test_impossible_traced_arguments_give_nan():
    radius = jax.jit(lambda counts, labels: sj.top_k_radius(counts, labels, NOISE, k=1))
    counts = np.int32([[90, 0, 0], [90, -1, 0], [90, 0, 0], [2**31 - 1, 2**31 - 1, 90]])
    assert np.isnan(radius(counts, np.array([0, 0, 3, 0]))).tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 4}, "below the number of classes, 4"),
        ({"k": 0}, "`k`"),
        ({"labels": [4]}, "from 0 to 3"),
        ({"noise": sj.Laplace(1.0)}, "must be a `Gaussian`"),
        ({"noise": sj.QuantizedGaussian(1.0)}, "must be a `Gaussian`"),
        ({"alpha": 2e-12}, "verified range"),
    ],
)
def test_mistakes_are_named(change, message):
    options = {"labels": [0], "noise": NOISE, "k": 2} | change
    with pytest.raises((TypeError, ValueError), match=message):
        sj.certify_top_k(KEY, stripes, np.zeros((1, 2), np.float32), **options)
    with pytest.raises((TypeError, ValueError), match=message):
        sj.top_k_radius([[9, 0, 0, 0]], **options)
