"""The default batch, and the rest of what is tuned for a backend."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._backend import tuning
from smoothjax._certification.certify import certification
from smoothjax._passes.cpu.matrix_units import isolate_products
from smoothjax._planning import steps as planning
from smoothjax._planning.asking import make_batch
from tests.helpers import KEY, threshold

NOISE = sj.Gaussian(0.5)
QUESTION = certification(NOISE, 10**5, 100, 0.001, "one_vs_rest", None)


def make_job(model, shape, noise=NOISE):
    batch = make_batch(KEY, np.zeros((2, *shape), np.float32), None, noise, False)
    return planning.make_job(
        QUESTION, model, batch, noise, batch_size=None, share_noise=True, mesh=None
    )


def rows(model, *shape):
    return make_job(model, shape).voter.rows


@pytest.fixture
def accelerator(monkeypatch):
    def with_memory(memory):
        monkeypatch.setattr(tuning, "_describe", lambda device: ("gpu", memory))

    with_memory(None)
    return with_memory


def attention(h):
    """On 1,024 tokens, with 2^20 entries in its largest array."""
    return jax.nn.softmax(h[:, :, None] * h[:, None, :]).mean(1)


def test_it_shrinks_as_the_inputs_and_the_activations_grow():
    def tiled(times):
        return lambda x: threshold(jnp.tile(x, (1, times)))

    assert rows(tiled(1), 8) > rows(tiled(2**12), 8) > rows(tiled(1), 224 * 224 * 3)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda h: jax.lax.scan(lambda h, _: (attention(h), None), h, length=3)[0],
        lambda h: jax.lax.fori_loop(0, jnp.int32(1) + 2, lambda _, h: attention(h), h),
        lambda h: jax.lax.cond(jnp.bool_(True), attention, jnp.tanh, h),
        lambda h: jax.lax.map(lambda h: jax.lax.map(jax.jit(attention), h), h[None, None])[0, 0],
    ],
)
def test_it_counts_the_arrays_inside_control_flow(accelerator, wrapped):
    assert rows(wrapped, 1024) == rows(attention, 1024) == 256
    assert rows(jnp.tanh, 1024) == tuning.ACCELERATOR.rows


@pytest.mark.parametrize("memory", [2**25, 2**28, 2**31])
def test_it_fits_in_the_memory_of_the_device(accelerator, memory):
    accelerator(memory)
    scores_and_softmax = 2 * 4 * 2**20 * rows(attention, 1024)
    assert memory / 16 < scores_and_softmax < memory / 2


def test_the_weights_take_their_part_of_the_memory(accelerator):
    accelerator(2**27)
    table = np.zeros(2**24 + 2**23, np.float32)
    assert rows(lambda x: attention(x) + jnp.asarray(table)[0], 1024) < rows(attention, 1024)


def test_an_accelerator_gets_none_of_the_shortcuts_of_a_cpu(request):
    model = sj.models.MLP(8, 2, hidden=(4,), rngs=nnx.Rngs(0))
    on_cpu = make_job(model, (8,))
    assert on_cpu.sharing.affine and on_cpu.compilation.options
    request.getfixturevalue("accelerator")
    elsewhere = make_job(model, (8,))
    assert not elsewhere.sharing.affine and not elsewhere.compilation.options


def test_an_option_that_xla_has_dropped_is_left_out(monkeypatch):
    options = (*tuning.CPU.options, ("xla_cpu_no_such_option", True))
    kept = tuning.CPU.options
    monkeypatch.setattr(tuning, "CPU", dataclasses.replace(tuning.CPU, options=options))
    assert make_job(threshold, (1,)).compilation.options == kept


def convolve(x, kernel):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def convolution(x, kernel):
    return jax.nn.relu(convolve(x, kernel)).mean((1, 2))


KERNEL = np.ones((3, 3, 2, 2), np.float32)


def repeated(times):
    """Each layer multiplies by up to 1,800."""

    def model(x):
        for _ in range(times):
            x = jax.nn.relu(convolve(x, 100 * KERNEL))
        return x.mean((1, 2))

    return model


def biased(bias):
    return lambda x: jax.nn.relu(convolve(x, KERNEL) + bias(x)).mean((1, 2))


@pytest.mark.parametrize(
    "model, folds",
    [
        (lambda x: convolution((x - 0.5) / 0.2, KERNEL), True),
        (lambda x: convolution(x, KERNEL / jnp.sqrt(KERNEL)), True),
        (lambda x: convolution(x, KERNEL / jnp.sqrt(-KERNEL)), False),
        (lambda x: convolution(x, KERNEL * np.nan), False),
        (lambda x: convolution(x, KERNEL * 1e36), False),
        (repeated(6), True),
        (repeated(14), True),  # With a gauge after nine layers.
        (repeated(18), False),
        (biased(lambda x: KERNEL[0, 0, 0]), True),
        (biased(lambda x: x), True),
        (biased(lambda x: jax.nn.silu(convolve(x, KERNEL))), False),
        (
            lambda x: convolution(x + convolve(np.ones((1, 4, 4, 2), np.float32), KERNEL), KERNEL),
            False,
        ),
        (lambda x: convolution(x.astype(jnp.bfloat16), KERNEL.astype(jnp.bfloat16)), False),
        (lambda x: convolution(nnx.max_pool(x, (1, 1), padding=((1, 1),) * 2), KERNEL), False),
        (biased(lambda x: np.arange(4, dtype=np.float32)[:, None, None]), False),
        (biased(lambda x: jnp.broadcast_to(jnp.arange(4.0)[:, None], x.shape)), False),
        (biased(lambda x: x.mean((1, 2, 3), keepdims=True)), False),
        (lambda x: convolution(x * np.inf, KERNEL), False),
        (lambda x: convolution(x / (0 * KERNEL[0, 0, 0]), KERNEL), False),
        (lambda x: convolution(1 / x, KERNEL), False),
        (lambda x: convolution(jnp.sqrt(x), KERNEL), False),
        (lambda x: convolution(jnp.log(x), KERNEL), False),
        (lambda x: convolution(jax.lax.map(jax.lax.rsqrt, x), KERNEL), False),
        (lambda x: convolution(jax.pure_callback(np.sqrt, x, x), KERNEL), False),
    ],
)
def test_convolutions_are_folded_only_where_onednn_is_right(monkeypatch, model, folds):
    options = (("xla_cpu_experimental_onednn_custom_call", True),)
    tuned = dataclasses.replace(tuning.CPU, folds=True, folding_options=options)
    monkeypatch.setattr(tuning, "CPU", tuned)
    job = make_job(model, (4, 4, 2))
    assert job.compilation.folds == folds and (options[0] in job.compilation.options) == (
        folds or isolate_products in job.compilation.passes
    )


@pytest.mark.slow
@pytest.mark.skipif(not tuning.CPU.folding_options, reason="oneDNN is not used on this release")
def test_a_folded_resnet_computes_what_a_plain_one_does():
    model = sj.models.ResNet(8, 3, rngs=nnx.Rngs(1))
    x, rng = jax.random.normal(KEY, (2, 4, 4, 3)) / 10, np.random.default_rng(0)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.BatchNorm):
            for array in (node.mean, node.var, node.scale, node.bias):
                array[...] += rng.uniform(-0.5, 0.5, array.shape).astype(np.float32)
    assert make_job(model, x.shape[1:]).compilation.folds

    def medians(x):
        return sj.certify_quantile(KEY, model, x, NOISE, radius=0, num_samples=40)

    np.testing.assert_allclose(medians(x), jax.jit(medians)(x), rtol=1e-4, atol=1e-5)


def test_an_accelerator_shares_code_between_short_calls_and_folds_without_options(accelerator):
    def job(samples):
        question = certification(NOISE, samples, 10, 0.001, "one_vs_rest", None)
        batch = make_batch(KEY, np.zeros((1, 4, 4, 2), np.float32), None, NOISE, False)
        return planning.make_job(
            question,
            lambda x: convolution(x, KERNEL),
            batch,
            NOISE,
            batch_size=None,
            share_noise=False,
            mesh=None,
        )

    assert [job(n).voter.rows for n in (600, 1000, 1024, 1025)] == [1024, 1024, 1024, 2048]
    assert job(100).compilation.folds and not job(100).compilation.options
