"""Noise that is drawn after a network's pooling."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import strategies as st
from scipy import stats

import smoothjax as sj
from smoothjax._planning.asking import make_batch
from smoothjax._planning.steps import make_job
from smoothjax._pooling import StartsByPooling, pool, split_pooling
from smoothjax._sampling.question import Counting, Stretches
from smoothjax._sampling.tally import Votes
from smoothjax._training.noisy import noisy_copies
from tests.helpers import KEY, assert_rate_at_most, threshold

NOISE = sj.Gaussian([0.5, 2.0])


class Corner(StartsByPooling):
    """Class 1 where the first 3x3 pixels of channel 0 have a positive sum."""

    input_shape, pooling = (7, 6, 2), 3

    def after_pooling(self, x):
        return threshold(x)


@hypothesis.settings(max_examples=6)
@hypothesis.given(
    st.integers(2, 4), st.tuples(st.integers(4, 9), st.integers(4, 9), st.integers(1, 3))
)
def test_the_rows_of_pooling_are_orthonormal(side, shape):
    size = np.prod(shape)
    basis = np.eye(size, dtype=np.float32).reshape(size, *shape)
    matrix = np.asarray(jax.jit(pool, static_argnums=1)(basis, side)).reshape(size, -1)
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(matrix.shape[1]), atol=1e-6)


@pytest.mark.slow
def test_the_certificate_is_that_of_whole_images():
    x = jnp.full((1000, 7, 6, 2), 0.2)  # The boundary is 0.6 away.

    def radius(x):
        cert = sj.certify(KEY, Corner(), x, NOISE, num_samples=1000, alpha=0.05)
        return cert.radius.sum(), cert

    slope, cert = jax.grad(radius, has_aux=True)(x)
    assert_rate_at_most(cert.radius > 0.6, 0.05)
    assert 0.55 < cert.radius.mean() < 0.6 and cert.covers(0.01 + 0 * x).all()
    np.testing.assert_allclose(
        slope.mean(0), np.pad(np.full((3, 3, 1), 0.33), [(0, 4), (0, 3), (0, 1)]), atol=0.02
    )


def test_training_sees_the_pooling_of_whole_gaussian_copies():
    x = jnp.full((2, 7, 6, 2), 0.2)
    copies = noisy_copies(KEY, x, NOISE, 2000, Corner())
    logits = sj.noisy_logits(KEY, Corner(), x, NOISE, num_samples=2000)
    np.testing.assert_allclose(logits, jax.vmap(Corner())(copies), atol=1e-5)
    white = np.asarray((copies - 0.2) / NOISE.sigma).reshape(4000, -1)
    assert stats.kstest(white.ravel(), "norm").pvalue > 0.001
    np.testing.assert_allclose(np.cov(white.T), np.eye(84), atol=0.09)


def test_every_other_model_and_noise_keeps_whole_noise():
    class Clipped(Corner):
        def __call__(self, x):
            return super().__call__(x.clip(0, 1))

    def side(model, noise=NOISE):
        return split_pooling(model, noise, (7, 6, 2)).side

    assert side(Corner()) == side(sj.Cascade([Corner(), Corner()], [1])) == 3
    assert side(Clipped()) == side(sj.Cascade([Corner(), Clipped()], [1])) == 1
    assert side(Corner(), sj.Laplace(1)) == side(Corner(), sj.Gaussian(np.ones((7, 1, 1)))) == 1


@pytest.mark.parametrize("shape", [(9, 9, 1), (37, 50, 4)])
def test_the_fast_network_is_a_plain_convolutional_one_and_is_proved(shape):
    net = sj.models.FastNet(shape, 3, features=(4, 5), blocks=1, hidden=(6,), rngs=nnx.Rngs(0))
    images = np.random.default_rng(0).random((5, *shape), np.float32)
    x = np.asarray(pool(images, net.pooling)) / net.pooling
    for layer in net.convolutions:
        padding = (1, 1) if layer.stride == 1 else (0, 1)
        padded = np.pad(x, [(0, 0), padding, padding, (0, 0)], "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (layer.size,) * 2, (1, 2))
        windows = windows[:, :: layer.stride, :: layer.stride]
        y = windows.reshape(*windows.shape[:3], -1) @ np.asarray(layer.kernel[...])
        x = y / (1 + np.exp(-y)) + (x if layer.stride == 1 else 0)
    y = np.moveaxis(x, 3, 1).reshape(5, -1) @ np.asarray(net.layers[0].kernel[...])
    logits = jax.jit(lambda x: net(x))(images)
    np.testing.assert_allclose(logits, y / (1 + np.exp(-y)) @ net.layers[1].kernel[...], atol=1e-5)
    question, noise = Counting(Stretches.of(0, [100]), Votes()), sj.Gaussian(1)
    batch = make_batch(KEY, images, None, noise, False)
    job = make_job(question, net, batch, noise, batch_size=None, share_noise=False, mesh=None)
    assert job.voter.is_proved and job.pooling == net.pooling


def test_an_input_that_pooling_makes_too_large_is_refused():
    x = jnp.full((1, 7, 6, 2), 4000.0)  # Whole noise takes up to 8,192.
    with pytest.raises(ValueError, match="too large"):
        sj.certify(KEY, Corner(), x, NOISE)
    with pytest.raises(ValueError, match="too large"):
        sj.certify_dataset(KEY, Corner(), x, [0], NOISE)
    assert not jax.jit(lambda x: sj.sample_counts(KEY, Corner(), x, NOISE, num_samples=8))(x).any()
