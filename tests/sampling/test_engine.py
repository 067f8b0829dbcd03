"""The noise depends on the key, the phase and the sample alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._sampling.affine import split_affine
from smoothjax._sampling.interpreter import Interpreter
from smoothjax._sampling.keys import Phase, input_keys, phase_keys, random_bits
from smoothjax._sampling.model import trace_model
from tests.helpers import KEY, assert_same, column, threshold

NOISE = sj.Gaussian(0.5)
X = jax.random.normal(KEY, (7, 3)) / 2


def identity(x):
    return x


def plain_counts(words, num_samples):
    """One input at a time, with no loop to get wrong."""
    rows = []
    for x, key in zip(X, phase_keys(words, Phase.ESTIMATE), strict=True):
        noisy = x + NOISE.draw(random_bits(key, jnp.arange(num_samples), 3))
        rows.append(np.bincount(noisy.argmax(1), minlength=3))
    return np.array(rows)


@pytest.mark.parametrize("batch_size", [None, 1, 6, 64, 5000])
@pytest.mark.parametrize("share_noise", [False, True])
def test_counts_do_not_depend_on_the_batch_size(batch_size, share_noise):
    words = jnp.tile(jax.random.key_data(KEY), (7, 1)) if share_noise else input_keys(KEY, 7)
    votes = sj.sample_counts(
        KEY, identity, X, NOISE, num_samples=101, batch_size=batch_size, share_noise=share_noise
    )
    assert_same(votes, plain_counts(words, 101))


def test_batch_size_caps_the_rows_of_a_model_call():
    shapes = []
    sj.certify(KEY, lambda x: shapes.append(x.shape) or x, X, NOISE, num_samples=100, batch_size=10)
    assert set(shapes) == {(10, 3)}


def test_the_default_batch_shrinks_as_the_inputs_and_the_activations_grow():
    def rows(features, repeats):
        seen = []

        def model(x):
            seen.append(len(x))
            return threshold(jnp.tile(x, (1, repeats)))

        x = jax.ShapeDtypeStruct((1, features), jnp.float32)
        jax.eval_shape(lambda x: sj.sample_counts(KEY, model, x, NOISE, num_samples=10**5), x)
        return seen[-1]

    assert rows(8, 1) > rows(8, 2**12) > rows(224 * 224 * 3, 1)


@pytest.mark.parametrize("stop", [None, sj.StopAtRadii([0.5])])
def test_batches_stay_full(stop):
    calls = []

    def model(x):
        jax.debug.callback(lambda: calls.append(1))
        return threshold(x)

    x = jnp.linspace(-2, 2, 300)[:, None]
    cert = sj.certify(KEY, model, x, NOISE, num_samples=1000, batch_size=256, stop=stop)
    jax.effects_barrier()
    stages = 2 if stop is None else 10
    assert 0 <= len(calls) - (int(cert.num_samples.sum()) + 100 * 300) / 256 < stages


def test_memory_and_code_do_not_grow_with_the_samples():
    def compiled(n):
        return (
            jax.jit(lambda x: sj.certify(KEY, identity, x, NOISE, num_samples=n)).lower(X).compile()
        )

    small, large = compiled(10**4), compiled(2**31 - 1)
    assert (
        large.memory_analysis().temp_size_in_bytes
        <= 1.01 * small.memory_analysis().temp_size_in_bytes
    )
    assert large.as_text().count("\n") < 1.1 * small.as_text().count("\n")


@pytest.mark.optimised
def test_counts_go_past_the_integers_of_float32():
    n = 2**24 + 3
    votes = sj.sample_counts(
        KEY, lambda x: threshold(x).astype(jnp.bfloat16), column(99), NOISE, num_samples=n
    )
    assert votes.dtype == jnp.int32 and votes.tolist() == [[0, n]]


@pytest.mark.parametrize("kind", [sj.models.MLP, sj.models.BandNet])
def test_sharing_the_first_layer_keeps_the_votes(kind):
    model = kind(
        (8, 8, 1),
        4,
        hidden=(8,),
        mean=0.3,
        std=0.5,
        rngs=nnx.Rngs(0),
        **({"features": 16} if kind is sj.models.BandNet else {}),
    )
    x = jax.random.uniform(KEY, (5, 8, 8, 1))
    assert split_affine(trace_model(model, x, 8), x, Interpreter()).cut.aval.shape[1] < 64
    shared = sj.sample_counts(KEY, model, x, NOISE, num_samples=2000, share_noise=True)
    separate = sj.sample_counts(jnp.stack([KEY] * 5), model, x, NOISE, num_samples=2000)
    assert np.abs(shared - separate).max() <= 1 < shared.min(1).max()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * x,
        lambda x: 1 / x,
        lambda x: (2 * x) + jnp.sin(x),
        lambda x: x.astype(jnp.bfloat16) * 2,
    ],
)
def test_what_is_not_affine_is_not_split(model):
    assert split_affine(trace_model(model, X, 8), X, Interpreter()) is None


SQUARE = jax.random.normal(KEY, (16, 16)) / 4


def convolve(x, layout):
    x, kernel = x[:, :, None, None], SQUARE[:, :, None, None]
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout)[..., 0, 0]


@pytest.mark.parametrize(
    "model",
    [
        jax.vmap(lambda x: jnp.tanh(SQUARE @ x)),
        lambda x: jnp.tanh(x.T).T,
        lambda x: jnp.tanh(jax.lax.reshape(x, (16, 16), (1, 0))).T,
        lambda x: jnp.tanh(x.reshape(1, 16, 16)[0].T).T,
        lambda x: jnp.tanh(jnp.einsum("ij,bj->jb", SQUARE[:1], x)).T,
        lambda x: jnp.tanh(convolve(x, ("NCHW", "OIHW", "CNHW"))).T,
        lambda x: jnp.tanh(convolve(x, ("NCHW", "OIHW", "NCHW"))),
    ],
)
def test_sharing_takes_no_other_axis_of_the_same_length_for_the_batch(model):
    x = jax.random.normal(jax.random.key(1), (5, 16))
    count = functools.partial(sj.sample_counts, num_samples=200, batch_size=16)
    shared = count(KEY, model, x, NOISE, share_noise=True)
    assert np.abs(shared - count(jnp.stack([KEY] * 5), model, x, NOISE)).max() <= 1
