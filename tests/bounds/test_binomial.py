"""The float32 Clopper-Pearson bound, against mpmath."""

import functools

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothjax._bounds.binomial import MARGIN, lower_score
from tests.bounds.tpu import PATTERNS, tpu_errors
from tests.helpers import as_shipped

MOST = 2**31 - 1


def true_score(count, total, alpha, guess):
    """Solves P(Beta(k, n - k + 1) < Phi(z)) = alpha by Newton's method, in 30 digits."""
    with mp.workdps(30):
        a, b = mp.mpf(int(count)), mp.mpf(int(total) - int(count) + 1)
        log_beta = mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)

        def density(t):  # Of the log odds.
            return mp.exp(a * t - (a + b) * mp.log1p(mp.exp(t)) - log_beta)

        t = mp.log(mp.ncdf(guess) / mp.ncdf(-guess))
        for _ in range(2):
            width = 1 / (a - (a + b) / (1 + mp.exp(-t)))  # Over which the density falls by e.
            cuts = [t - width * step for step in (80, 20, 4, 0)]
            mass = mp.quad(density, cuts, method="gauss-legendre", maxdegree=3)
            t -= mp.log(mass / alpha) * mass / density(t)
        return float(mp.sqrt(2) * mp.erfinv(mp.tanh(t / 2)))


@functools.cache
def cases():
    rng = np.random.default_rng(0)
    corners = [
        (count, total, alpha)
        for total in (1, 10, 100_000, 10**9, MOST)
        for count in {1, total // 2 + 1, max(total - 999, 1), max(total - 1, 1), total}
        for alpha in (1e-12, 1e-3, 0.1)
    ]
    totals = np.exp(rng.uniform(0, np.log(MOST), 200)).astype(int)
    misses = (totals ** rng.uniform(0, 1, 200) - 1).astype(int)
    counts = np.where(rng.random(200) < 0.8, totals - misses, misses + 1)
    rows = [*corners, *zip(counts, totals, 10 ** rng.uniform(-12, -1, 200), strict=True)]
    count, total, alpha = (np.array(part) for part in zip(*rows, strict=True))
    arguments = count.astype(np.int32), total.astype(np.int32), alpha
    guesses = np.asarray(lower_score(*arguments), float) + MARGIN
    return arguments, np.array([true_score(*row, z) for row, z in zip(rows, guesses, strict=True)])


def test_oracle_matches_the_closed_form_for_unanimous_votes():
    expected = float(mp.sqrt(2) * mp.erfinv(2 * mp.mpf("0.001") ** (mp.mpf(1) / 100_000) - 1))
    assert true_score(100_000, 100_000, 0.001, 3.811) == pytest.approx(expected, abs=1e-9)


@pytest.mark.optimised
def test_never_above_the_exact_bound_and_close_to_it():
    arguments, exact = cases()
    shortfall = exact - np.asarray(as_shipped(lower_score)(*arguments), float)
    assert shortfall.min() > 0 and shortfall.max() < 1e-4
    assert np.abs(shortfall - MARGIN).max() < 2e-6


@pytest.mark.parametrize("pattern", PATTERNS)
def test_margin_covers_the_errors_of_a_tpu(pattern):
    arguments, exact = cases()
    with tpu_errors(pattern):
        shortfall = exact - np.asarray(lower_score(*arguments), float)
    assert np.abs(shortfall - MARGIN).max() < 1e-5


@given(st.integers(2, MOST), st.floats(0, 1), st.floats(-12, -1))
def test_one_more_vote_never_lowers_the_bound(total, share, log_alpha):
    count = min(max(int(total * share), 1), total - 1)
    fewer, more = lower_score(np.array([count, count + 1], np.int32), total, 10**log_alpha)
    assert np.isfinite(fewer) and more >= fewer - 2e-6


def test_impossible_counts_prove_nothing(strict):
    scores = lower_score(jnp.array([0, -1, 11]), 10, 0.001)
    np.testing.assert_array_equal(scores, [-np.inf, np.nan, np.nan])
