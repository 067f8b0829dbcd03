import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, norm

import smoothjax as sj
from smoothjax._training.noisy import noisy_copies
from tests.helpers import KEY, assert_rate_at_most


def exact_radius(p, keep):
    return np.log(1.5 - p) / np.log1p(-keep)


@given(st.floats(2**-20, 7, width=32), st.floats(2**-20, 1, exclude_max=True, width=32))
def test_the_radius_is_just_below_its_formula(z, keep):
    ours = float(jax.jit(sj.Ablation.radius)(sj.Ablation(keep), jnp.float32(z)))
    assert 1 - 2e-4 < ours / exact_radius(norm.cdf(z), keep) < 1 - 5e-5


def alarm(tokens):
    """Class 1 if it sees a 2. Each 2 that is added takes all that the bound allows."""
    return jax.nn.one_hot((tokens == 2).any(1).astype(int), 2)


@pytest.mark.slow
@pytest.mark.optimised
def test_coverage_and_tightness():
    """With one 2, class 0 has p = 0.9, for which the bound is 4.85 tokens. In truth 5 are safe."""
    tokens = np.tile([2] + [1] * 7, (1000, 1))
    cert = sj.certify(KEY, alarm, tokens, sj.Ablation(0.1), num_samples=2000, alpha=0.1)
    too_large = cert.radius > exact_radius(0.9, 0.1)
    assert_rate_at_most(too_large, 0.1)
    assert too_large.mean() > 0.05 and cert.radius.min() > 4 and cert.norm == 0


def test_no_replacement_inside_the_certificate_flips_the_smoothed_model():
    """Random models of 5 tokens, 1 or 2, whose smoothed class is summed over all 32 masks."""
    inputs = np.array(list(itertools.product([1, 2], repeat=5)))
    masks, digits, keep = inputs - 1, 3 ** np.arange(5), 0.25
    weights = binom.pmf(masks, 1, keep).prod(1)
    distances = (inputs[:, None] != inputs[None]).sum(-1)
    seen = np.array(list(np.ndindex((3,) * 5)))[:, ::-1]
    random, flipped_just_beyond, radii = np.random.default_rng(0), False, []

    def look_up(table, x):
        return jax.nn.one_hot(table[x @ digits], 2)

    for _ in range(8):
        table = (seen == 2) @ random.uniform(0, 2, 5) + random.normal(0, 0.2, len(seen)) > 0.5
        table = table.astype(np.int32)
        truth = table[(inputs[:, None] * masks[None]) @ digits] @ weights > 0.5
        model = jax.tree_util.Partial(look_up, jnp.asarray(table))
        cert = sj.certify(KEY, model, inputs, sj.Ablation(keep), num_samples=2000)
        radius, flips = np.asarray(cert.radius)[:, None], cert.prediction[:, None] != truth[None]
        assert not (flips & (distances < radius)).any()
        flipped_just_beyond |= (flips & (radius > 1) & (distances < radius + 1)).any()
        radii.append(radius.max())
    assert max(radii) > 2 and flipped_just_beyond


@pytest.mark.parametrize(("shape", "axis"), [((5, 6, 3), "auto"), ((3, 5, 6), 0), ((30, 3), -1)])
def test_a_pixel_is_kept_with_all_its_channels(shape, axis):
    noise = sj.Ablation(0.3, fill=0.5, channel_axis=axis)
    copies = np.asarray(noisy_copies(KEY, np.ones((1, *shape), np.float32), noise, 300)[0])
    pixels = np.moveaxis(copies, 1 if axis == 0 else -1, -1).reshape(300, 30, 3)
    assert (pixels == pixels[..., :1]).all() and set(np.unique(pixels)) == {0.5, 1}
    kept = (pixels[..., 0] == 1).sum(1)
    assert kept.mean() == pytest.approx(9, abs=0.5) and kept.var() == pytest.approx(6.3, abs=1.5)


def test_the_region_counts_pixels_and_holds_no_other_ball():
    image = np.full((1, 2, 3, 2), 1e9, np.float32)
    cert = sj.certify(KEY, lambda x: 0 * x[:, 0, 0], image, sj.Ablation(0.25), num_samples=1000)
    assert 2 < cert.radius_in(0)[0] < 3 and cert.radius_in(math.inf)[0] == 0
    changed = [np.arange(12).reshape(image.shape) < entries for entries in (4, 5)]
    assert [cert.covers(1e9 * delta)[0] for delta in changed] == [True, False]


@pytest.mark.slow
def test_fit_trains_on_tokens():
    labels = np.arange(64) % 2
    tokens = np.tile(labels[:, None] + 1, 12).astype(np.uint8)
    network = nnx.Sequential(nnx.Embed(3, 2, rngs=nnx.Rngs(0)), lambda x: x.mean(1))
    seen, options = [], {"epochs": 10, "learning_rate": 0.3, "validation": (tokens, labels)}
    noise = sj.Ablation(0.3)
    sj.fit(KEY, network, tokens, labels, noise, on_epoch=lambda _, x: seen.append(x), **options)
    assert seen[-1]["validation_accuracy"] == 1 and seen[-1]["validation_radius"] > 1.5


def test_a_model_of_tokens_that_mixes_its_rows_is_refused():
    def model(tokens):
        centred = tokens.sum(1) - tokens.sum(1).mean()
        return jnp.stack([-centred, centred], -1)

    with pytest.raises(ValueError, match="other rows of its batch"):
        sj.certify(KEY, model, np.arange(24).reshape(2, 12), sj.Ablation(0.4))


@pytest.mark.parametrize(
    ("noise", "shape", "options", "message"),
    [
        ({"keep": 1}, (4,), {}, "below 1"),
        ({"fill": np.nan}, (4,), {}, "`fill` must be one number"),
        ({"fill": 0.5}, (4,), {}, "whole number"),
        ({"channel_axis": 1}, (4,), {}, "`channel_axis` is 1"),
        ({}, (3, 8, 8), {}, "0 for channels first"),
        ({}, (4,), {"bound": "runner_up"}, "not proved for Ablation"),
    ],
)
def test_mistakes_are_named(noise, shape, options, message):
    with pytest.raises(ValueError, match=message):
        noise, inputs = sj.Ablation(**{"keep": 0.1} | noise), np.ones((1, *shape), int)
        sj.certify(KEY, lambda x: alarm(x.reshape(len(x), -1)), inputs, noise, **options)
