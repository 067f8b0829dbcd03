"""The radius in sigmas, and each column's allowance."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import smoothjax as sj
from tests.helpers import KEY, exact_score, threshold

SIGMAS = np.array([5000, 0.05, 3], np.float32)
INPUTS = jnp.array([[10_000, 0.4, 7], [0, 0.4, 7]])  # The second is on the boundary.


def certified(noise, inputs=INPUTS, model=threshold):
    return sj.certify(KEY, model, inputs, noise, num_samples=1000)


def test_the_radius_in_sigmas_is_the_score_whatever_the_units():
    percent = np.array([1, 100, 1], np.float32)
    first = certified(sj.Gaussian(SIGMAS))
    second = certified(sj.Gaussian(SIGMAS * percent), INPUTS * percent)
    exact = exact_score(int(first.count[0]), 1000, 0.001)
    for cert in first, second:
        assert exact - 1e-4 < cert.radius_in_sigmas()[0] < exact
        assert cert.radius_in_sigmas()[1] == 0
    np.testing.assert_allclose(second.allowances(), first.allowances() * percent, rtol=1e-6)
    assert "radius in sigmas" in repr(first)
    assert "sigmas" not in repr(certified(sj.Gaussian(5000)))


@pytest.mark.parametrize("family", [sj.Gaussian, sj.Laplace, sj.Uniform])
def test_allowances_reach_the_edge_of_the_region_from_inside(family):
    cert = certified(family(SIGMAS))
    for place in np.eye(3):
        alone = cert.allowances() * place
        assert cert.covers(-alone).tolist() == [True, False]
        assert not cert.covers(1.001 * alone).any()
    assert not cert.covers(cert.allowances()).any()
    together = cert.allowances(at_once=True)
    assert cert.covers(together)[0]
    # The region of uniform noise bulges beyond its l1 ball, by up to 2 log 2.
    assert not cert.covers(together * (1.39 if family is sj.Uniform else 1.001)).any()


def test_a_column_without_noise_gets_no_allowance_and_takes_none():
    cert = certified(sj.Gaussian([5000, 0, 3]))
    alone = cert.allowances()
    together = cert.allowances(at_once=True)
    assert alone[0, 1] == 0 and cert.covers(together)[0]
    np.testing.assert_allclose(together, alone / 2**0.5, rtol=1e-6)
    assert "may not change: column 2" in cert.describe_allowances(0)


def test_the_gradient_is_that_of_the_radius():
    def first(inputs, figure):
        return figure(certified(sj.Gaussian(SIGMAS), inputs))[0]

    in_sigmas = jax.grad(first)(INPUTS, sj.Certificate.radius_in_sigmas)
    plain = jax.grad(first)(INPUTS, lambda cert: cert.radius)
    assert in_sigmas[0, 0] > 0
    np.testing.assert_allclose(in_sigmas, plain / SIGMAS.min(), rtol=1e-4)


def test_a_sigma_for_each_channel_counts_every_pixel():
    images = jnp.ones((1, 4, 5, 3))
    cert = certified(sj.Gaussian([0.2, 0.4, 0.8]), images)
    together = cert.allowances(at_once=True)
    assert cert.covers(together)[0]
    assert not cert.covers(1.001 * together)[0]
    assert "sigmas" not in repr(cert)


def test_they_work_under_jit_and_an_invalid_sigma_gives_0():
    @jax.jit
    def allowed(sigmas):
        return certified(sj.Gaussian(sigmas)).allowances(at_once=True)

    expected = certified(sj.Gaussian(SIGMAS)).allowances(at_once=True)
    np.testing.assert_allclose(allowed(SIGMAS), expected, rtol=1e-6)
    assert not allowed(SIGMAS * np.nan).any()


def test_the_words_name_each_column_and_round_down():
    cert = certified(sj.Gaussian(SIGMAS))
    text = cert.describe_allowances(0, columns=["income", "share", "age"])
    assert "one at a time" in text and "all at once" in text
    title, *figures = text.splitlines()[3].split()
    alone = 5000 * exact_score(int(cert.count[0]), 1000, 0.001)
    assert title == "income"
    # Three digits are shown, of a figure in the thousands.
    assert figures == [f"{10 * int(value / 10):,}" for value in (alone, alone / 3**0.5)]
    assert "abstained" in cert.describe_allowances(1)
    with pytest.raises(ValueError, match="2 titles for the 3 columns"):
        cert.describe_allowances(0, columns=["income", "share"])
    with pytest.raises(TypeError, match="list of titles"):
        cert.describe_allowances(0, columns="abc")


def test_the_words_keep_a_quantized_move_on_its_grid():
    cert = certified(sj.QuantizedGaussian(0.25), jnp.ones((1, 3)))
    assert "on the grid of 256 values" in cert.describe_allowances(0)


def test_a_change_with_titles_is_not_taken_in_the_wrong_order():
    delta = pd.DataFrame({"age": [9000.0, 0], "share": [0.0, 0], "income": [0.0, 0]})
    with pytest.raises(TypeError, match="order that the model takes"):
        certified(sj.Gaussian(SIGMAS)).covers(delta)


def test_noise_without_a_proof_for_them_is_refused():
    @dataclasses.dataclass(frozen=True, repr=False)
    class Changed(sj.Gaussian):
        pass

    cert = certified(sj.Gaussian(SIGMAS))
    changed = dataclasses.replace(cert, _noise=Changed(np.tile(SIGMAS, (2, 1))))
    with pytest.raises(ValueError, match="only the ball"):
        changed.allowances()
    with pytest.raises(ValueError, match="counts features"):
        certified(sj.Ablation(0.5)).radius_in_sigmas()
