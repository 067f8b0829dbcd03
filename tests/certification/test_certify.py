import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import smoothjax as sj
from tests.helpers import KEY, assert_rate_at_most, column, exact_score, threshold

NOISE = sj.Gaussian(0.5)


@pytest.mark.parametrize("bound", ["one_vs_rest", "runner_up"])
@pytest.mark.optimised
def test_coverage_and_tightness_on_a_linear_classifier(bound):
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal(5).astype(np.float32), rng.uniform(-0.6, 0.6, (5000, 5))
    distance = x @ w / np.linalg.norm(w)
    cert = sj.certify(
        KEY, lambda x: threshold(x @ w), x, NOISE, num_samples=2000, alpha=0.1, bound=bound
    )
    wrong = (cert.prediction != sj.ABSTAIN) & (cert.prediction != (distance > 0))
    overstated = wrong | (cert.radius > np.abs(distance))
    assert_rate_at_most(overstated, 0.1 if bound == "one_vs_rest" else 0.05)
    assert overstated.mean() > 0.03
    assert np.quantile(np.abs(distance) - cert.radius, 0.95) < 0.06


@pytest.mark.slow
def test_the_runner_up_bound_is_sound_and_gains_among_many_classes():
    """Class 0 has probability 0.4, and six others have 0.1 each."""
    edges = jnp.array(stats.norm.ppf(np.arange(4, 10) / 10, scale=0.5), jnp.float32)

    def model(x):
        return jax.nn.one_hot((x > edges).sum(1), 7)

    x, most = jnp.zeros((2000, 1)), 0.25 * (stats.norm.ppf(0.4) - stats.norm.ppf(0.1))
    cert = sj.certify(KEY, model, x, NOISE, num_samples=2000, alpha=0.1, bound="runner_up")
    assert_rate_at_most(cert.radius > most, 0.1)
    assert np.median(cert.radius) > 0.8 * most
    assert np.all(sj.certify(KEY, model, x[:9], NOISE, num_samples=2000).prediction == sj.ABSTAIN)


def test_the_radius_is_that_of_the_counts(strict):
    x = column(0.2, -0.9, 5)
    cert = sj.certify(KEY, threshold, x, NOISE, num_samples=1000)
    votes = sj.sample_counts(KEY, threshold, x, NOISE, num_samples=1000)
    assert cert.count.tolist() == votes.max(1).tolist()
    assert cert.runner_up_count.tolist() == votes.min(1).tolist()
    assert cert.num_samples.tolist() == [1000] * 3
    np.testing.assert_allclose(
        cert.radius, 0.5 * exact_score(np.asarray(cert.count), 1000, 0.001), atol=5e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("bound", ["one_vs_rest", "runner_up"])
def test_nan_logits_vote_for_no_class(bound):
    def model(x):  # NaN on the left, which is most of the mass for the first input.
        return jnp.hstack([jnp.where(x < 0, jnp.nan, 0.0), jnp.where(x < 0, 0.0, 1.0)])

    x = column(-0.2, -9, 0.5)
    cert = sj.certify(KEY, model, x, NOISE, num_samples=2000, bound=bound)
    assert cert.prediction.tolist() == [sj.ABSTAIN, sj.ABSTAIN, 1]
    assert cert.radius[0] == 0 and 0.4 < cert.radius[2] <= 0.5
    assert sj.predict(KEY, model, x, NOISE).tolist() == [sj.ABSTAIN, sj.ABSTAIN, 1]
    assert sj.sample_counts(KEY, model, x, NOISE, num_samples=100)[1].tolist() == [0, 0]


def test_inputs_that_are_not_finite_abstain():
    def constant(x):
        return jnp.zeros((len(x), 2))

    cert = sj.certify(KEY, constant, column(np.nan, np.inf, 1), NOISE, num_samples=100)
    assert cert.prediction.tolist() == [sj.ABSTAIN, sj.ABSTAIN, 0]


@pytest.mark.parametrize("sigma", [0.0, -1.0, np.nan, np.inf])
def test_a_bad_traced_sigma_abstains(sigma):
    cert = jax.jit(
        lambda s: sj.certify(KEY, threshold, column(1), sj.Gaussian(s), num_samples=100)
    )(sigma)
    assert cert.prediction == sj.ABSTAIN and cert.radius == 0


def test_inputs_that_would_absorb_the_noise_are_refused_or_abstain():
    def run(x):
        return sj.certify(KEY, threshold, x, NOISE, num_samples=100)

    with pytest.raises(ValueError, match="too large"):
        run(column(1e6))
    assert jax.jit(run)(column(1e6)).prediction == sj.ABSTAIN


def test_bfloat16_inputs_get_float32_noise():
    seen = []
    x = jnp.zeros((20, 1), jnp.bfloat16)
    cert = sj.certify(KEY, lambda x: seen.append(x.dtype) or threshold(x), x, NOISE)
    assert set(seen) == {np.dtype("float32")} and np.all(cert.prediction == sj.ABSTAIN)


def test_float64_mode_works():
    with jax.enable_x64():
        cert = sj.certify(KEY, threshold, np.array([[0.5]]), NOISE, stop=sj.StopWithin(0.05))
        assert 0.4 < cert.radius[0] <= 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise, limit", [(sj.Gaussian(1.0), 5.43), (sj.Laplace(1.0), 16.64)], ids=repr
)
@pytest.mark.optimised
def test_noise_goes_past_the_end_of_a_float32_sampler(noise, limit):
    """`jax.random` would never leave this box, and would certify the ceiling."""

    def box(x):
        return threshold(limit - jnp.abs(x).max(1))

    cert = sj.certify(KEY, box, jnp.zeros((1, 3072)), noise, num_samples=50_000)
    assert 1 <= cert.runner_up_count[0] < 30


def test_an_empty_batch_gives_an_empty_certificate():
    cert = sj.certify(KEY, lambda x: x, jnp.zeros((0, 3)), NOISE)
    assert cert.radius.shape == cert.radius_in(1).shape == (0,) and "0 inputs" in repr(cert)
    assert sj.predict(KEY, lambda x: x, jnp.zeros((0, 3)), NOISE).shape == (0,)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"alpha": 0}, "`alpha`"),
        ({"alpha": 0.95}, "`alpha`"),
        ({"alpha": np.nan}, "`alpha`"),
        ({"alpha": 1e-12, "bound": "runner_up"}, "once split"),
        ({"alpha": 1e-11, "stop": sj.StopWithin(0.1)}, "once split"),
        ({"num_samples": 2**31}, "int32"),
        ({"num_samples": 9}, "at least 10"),
        ({"num_samples": 1e5}, "Python integer"),
        ({"num_selection_samples": 0}, "`num_selection_samples`"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"bound": "both"}, "`bound`"),
        ({"stop": 0.5}, "`stop`"),
        ({"mesh": 8}, "`mesh`"),
        ({"noise": 0.5}, r"sj.Gaussian\(0.5\)"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sj.certify(KEY, threshold, column(1), **{"noise": NOISE, **options})


def test_the_named_minimum_of_samples_can_answer():
    assert sj.certify(KEY, threshold, column(9), NOISE, num_samples=10).prediction == 1


@pytest.mark.slow
def test_predict_is_the_two_sided_binomial_test():
    answers = sj.predict(KEY, threshold, jnp.zeros((4000, 1)), NOISE, num_samples=101, alpha=0.1)
    expected = 2 * stats.binom.sf(stats.binom.isf(0.05, 101, 0.5), 101, 0.5)
    assert stats.binomtest(int(np.sum(answers != sj.ABSTAIN)), 4000, expected).pvalue > 1e-3
    assert sj.predict(KEY, threshold, column(-0.2, 0.2), NOISE).tolist() == [0, 1]


def test_certified_accuracy_and_display():
    cert = sj.certify(KEY, threshold, column(9, 9, -0.5, 0), NOISE, num_samples=1000)
    shares = sj.certified_accuracy(cert, [1, 0, 0, 0], [0, 1, cert.radius[0], 2])
    assert shares.tolist() == [0.5, 0.25, 0.25, 0]
    assert "abstain" in repr(cert) and "1.231" in cert._repr_html_()  # 1.2316 is rounded down.
    with pytest.raises(ValueError, match="`labels`"):
        sj.certified_accuracy(cert, [1, 0], 0)


@pytest.mark.slow
def test_a_certificate_says_why_it_abstained_under_jit_too():
    def run(sigma, weight):
        def model(x):
            return threshold(x * weight + 0 * jnp.log(50 - x))

        inputs = jnp.array([[3.0], [0], [jnp.nan], [99]])
        return sj.certify(KEY, model, inputs, sj.Gaussian(sigma), num_samples=100)

    names = ["CERTIFIED", "TOO_FEW_VOTES", "BAD_INPUT", "BAD_MODEL"]
    compiled, expected = jax.jit(run), [sj.Reason[name] for name in names]
    assert run(0.5, 1.0).reason.tolist() == compiled(0.5, 1.0).reason.tolist() == expected
    assert "abstain (too few votes)" in repr(run(0.5, 1.0))
    assert (compiled(-0.5, 1.0).reason == sj.Reason.BAD_ARGUMENT).all()
    assert compiled(0.5, jnp.nan).reason[0] == sj.Reason.BAD_MODEL
