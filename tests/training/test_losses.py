"""Each loss against its formula in float64, and at the edges of float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import smoothjax as sj

LABELS = np.array([0, 1, 2, 3, 0, 1])
FUNCTIONS = {
    "gaussian_loss": sj.gaussian_loss,
    "consistency_loss": sj.consistency_loss,
    "macer_loss": functools.partial(sj.macer_loss, sigma=0.5),
    "soft_radius_loss": functools.partial(sj.soft_radius_loss, sigma=0.5),
    "soft_radius": functools.partial(sj.soft_radius, sigma=0.5),
}


def gaussian(logits, y):
    return -np.log(special.softmax(logits, -1)[:, y]).mean()


def divergence(logits):
    p = special.softmax(logits, -1)
    return np.mean([stats.entropy(p.mean(0), row) for row in p])


def consistency(logits, y):
    mean = special.softmax(logits, -1).mean(0)
    return gaussian(logits, y) + 10 * divergence(logits) + 0.5 * stats.entropy(mean)


def macer(logits, y):
    votes = special.softmax(16 * logits, -1).mean(0)
    gap = stats.norm.isf(np.delete(votes, y).sum()) - stats.norm.ppf(np.delete(votes, y).max())
    hinge = max(0, 8 - gap) if votes.argmax() == y else 0
    return -np.log(special.softmax(logits, -1).mean(0)[y]) + 12 * 0.5 / 2 * hinge


def soft(logits, y):
    lead = logits[:, y] - np.delete(logits, y, 1).max(1)
    return 0.5 * np.clip(lead.mean() / lead.std(ddof=1), -10, 10)


def default(logits, y):
    lead = logits[:, y] - np.delete(logits, y, 1).max(1)
    spread = max(lead.std(ddof=1), abs(lead.mean()) / 10)
    handicap = np.clip(lead.mean() - spread, 0, 2 * spread)
    p = special.softmax(logits - handicap * np.eye(4)[y], -1)[:, y]
    return np.mean(2 * (1 - np.sqrt(p))) + 3 * divergence(logits)


@given(st.integers(0, 2**32 - 1))
@pytest.mark.parametrize(
    "name, formula",
    list(zip(FUNCTIONS, [gaussian, consistency, macer, default, soft], strict=True)),
)
def test_against_the_formula(name, formula, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 0.5, (6, 5, 4)) + rng.uniform(0, 2, (6, 1, 1)) * np.eye(4)[LABELS, None]
    expected = [formula(*pair) for pair in zip(logits, LABELS, strict=True)]
    np.testing.assert_allclose(jitted(name)(logits, LABELS), expected, rtol=2e-4, atol=2e-4)


def test_the_power_runs_from_cross_entropy_to_the_error_rate():
    logits = np.random.default_rng(0).normal(size=(6, 5, 4))
    loss = functools.partial(FUNCTIONS["soft_radius_loss"], max_handicap=0, consistency_weight=0)
    at = jax.jit(lambda power: loss(logits, LABELS, power=power))
    p = special.softmax(logits, -1)[np.arange(6), :, LABELS]
    np.testing.assert_allclose(at(1e-5), -np.log(p).mean(1), rtol=1e-4)
    np.testing.assert_allclose(at(1.0), 1 - p.mean(1), rtol=1e-4)
    with pytest.raises(ValueError, match="`power` must be positive"):
        loss(logits, LABELS, power=0)


@functools.cache
def jitted(name):
    return jax.jit(FUNCTIONS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_values_and_gradients_stay_finite(name, dtype):
    random, right = np.random.default_rng(0).normal(size=(6, 5, 4)), np.eye(4)[LABELS, None]
    function = jax.jit(jax.value_and_grad(lambda x: FUNCTIONS[name](x, LABELS).sum()))
    for spread in (0, 1e-20, 1, 1e4):
        for gap in (-1e4, 0, 1, 17, 1e4):
            value, gradient = function(jnp.asarray(spread * random + gap * right, dtype))
            assert np.isfinite(value) and np.isfinite(np.asarray(gradient, float)).all(), (
                spread,
                gap,
            )


@pytest.mark.parametrize("name", list(FUNCTIONS)[1:])
def test_one_sample_is_too_few(name):
    with pytest.raises(ValueError, match=f"`{name}` needs at least 2 samples"):
        FUNCTIONS[name](jnp.zeros((6, 1, 4)), LABELS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bad_shapes_and_labels(name):
    with pytest.raises(ValueError, match=r"\[batch, samples, classes\]"):
        FUNCTIONS[name](jnp.zeros((6, 4)), LABELS)
    with pytest.raises(ValueError, match="from 0 to 3"):
        FUNCTIONS[name](jnp.zeros((6, 5, 4)), LABELS + 1)
    assert (
        np.isnan(jitted(name)(jnp.zeros((6, 5, 4)), LABELS + 1)).tolist() == (LABELS == 3).tolist()
    )
