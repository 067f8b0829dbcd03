import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import smoothjax as sj
from smoothjax._certification.stopping import plan_looks
from tests.helpers import (
    KEY,
    Counted,
    assert_rate_at_most,
    column,
    compilations,
    exact_score,
    threshold,
)

NOISE = sj.Gaussian(1.0)


@given(st.integers(1, 2**31 - 1))
def test_the_looks_spend_exactly_alpha(total):
    looks, shares = plan_looks(total, sj.StopWithin(0.1))
    assert sum(shares) == pytest.approx(1, abs=1e-12) and len(shares) == len(looks)
    assert looks == sorted(set(looks)) and looks[-1] == total


@pytest.mark.slow
@pytest.mark.parametrize("bound", ["one_vs_rest", "runner_up"])
@pytest.mark.parametrize("stop", [sj.StopAtRadii([1.0]), sj.StopWithin(0.02)])
@pytest.mark.optimised
def test_coverage_with_a_true_radius_just_under_the_target(stop, bound):
    x = jnp.full((4000, 1), 0.9999)
    cert = sj.certify(KEY, threshold, x, NOISE, num_samples=5000, alpha=0.1, stop=stop, bound=bound)
    assert_rate_at_most(cert.radius > 0.9999, 0.1)
    assert np.mean(cert.radius > 0.9999) > 0.02


def test_each_look_is_paid_for():
    looks, shares = plan_looks(100_000, stop := sj.StopAtRadii([1.0]))
    cert = sj.certify(KEY, threshold, column(9), NOISE, stop=stop)
    used = int(cert.num_samples[0])
    assert (
        used == cert.count[0] == min(n for n in looks if exact_score(n, n, 0.001 * shares[0]) > 1)
    )
    assert cert.radius[0] == pytest.approx(exact_score(used, used, 0.001 * shares[0]), abs=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_stopping_saves_samples_and_keeps_the_answer():
    x = jnp.linspace(0, 3, 100)[:, None]
    full = sj.certify(KEY, threshold, x, NOISE)
    quick = sj.certify(KEY, threshold, x, NOISE, stop=sj.StopAtRadii([1.0]))
    assert np.sum((quick.radius >= 1) != (full.radius >= 1)) <= 1
    assert quick.num_samples.mean() < 5000
    near = sj.certify(KEY, threshold, x, NOISE, stop=sj.StopWithin(0.1))
    assert np.quantile(full.radius - near.radius, 0.9) < 0.1 and near.num_samples.mean() < 50_000


def test_radius_0_is_always_decided():
    x, stop = column(0.1, 0.2), sj.StopAtRadii([2.0])
    assert sj.certify(KEY, threshold, x, NOISE, stop=stop).prediction.tolist() == [1, 1]
    assert stop.radii.tolist() == sj.StopAtRadii([0, 2]).radii.tolist() == [0, 2]
    assert jax.jit(lambda radius: sj.StopAtRadii(radius).radii)(2.0).tolist() == [0, 2]


def test_an_input_stops_alike_in_any_company():
    keys, x, stop = jax.random.split(KEY, 3), column(0.9, 1.02, 2), sj.StopAtRadii([1.0])
    together = sj.certify(keys, threshold, x, NOISE, stop=stop)
    for i in range(3):
        alone = sj.certify(keys[i : i + 1], threshold, x[i : i + 1], NOISE, stop=stop)
        assert (alone.count, alone.num_samples) == (together.count[i], together.num_samples[i])


def test_new_radii_do_not_recompile():
    x = column(0.5, 2)
    sj.certify(KEY, threshold, x, NOISE, stop=sj.StopAtRadii([1.0]))
    with compilations() as compiled:
        sj.certify(KEY, threshold, x, NOISE, stop=sj.StopAtRadii([0.25]))
    assert compiled == []


def test_a_radius_above_the_ceiling_says_what_it_needs():
    with pytest.warns(UserWarning, match="needs num_samples=5_6"):
        sj.certify(KEY, threshold, column(9), NOISE, num_samples=1000, stop=sj.StopAtRadii([3.0]))


@pytest.mark.parametrize(
    "rule, value",
    [(sj.StopAtRadii, []), (sj.StopAtRadii, [-1]), (sj.StopWithin, 0), (sj.StopWithin, [1, 2])],
)
def test_bad_rules_are_refused(rule, value):
    with pytest.raises(ValueError, match=r"`radii`|`tolerance`"):
        rule(value)


def test_predict_answers_a_clear_input_from_32_samples():
    model = Counted()
    found = sj.predict(KEY, model, column(2), sj.Gaussian(0.5), stop_early=True)
    assert found.tolist() == [1] and model.take_rows() == 32
    # This one has 58% of the votes, which only the later looks can tell from a tie.
    found = sj.predict(KEY, model, column(0.1), sj.Gaussian(0.5), stop_early=True)
    assert found.tolist() == [1] and 100 < model.take_rows() <= 1024


@pytest.mark.optimised
def test_predict_keeps_its_guarantee_when_it_stops_early():
    """At a tie, any answer may be the wrong one. Testing each look at alpha would give 25%."""
    ties = np.zeros((4000, 1), np.float32)
    found = sj.predict(KEY, threshold, ties, sj.Gaussian(1.0), alpha=0.1, stop_early=True)
    assert (found != sj.ABSTAIN).any()
    assert_rate_at_most(found != sj.ABSTAIN, 0.1)
