"""Each fault of XLA on a CPU shows without its workaround, and is gone with it.

If the first half of a test fails on a new release of JAX, that release has mended the fault.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.nn import relu

import smoothjax as sj
from smoothjax._backend.compilation import Compilation
from smoothjax._backend.tuning import CPU
from smoothjax._passes.cpu.bfloat16 import store_bfloat16
from smoothjax._passes.cpu.convolutions import put_channels_last
from smoothjax._passes.cpu.extremes import keep_nan
from smoothjax._passes.cpu.matrix_units import isolate_products
from smoothjax._passes.cpu.onednn import suits_onednn
from smoothjax._passes.cpu.releases import IS_TESTED
from smoothjax._program.tracing import trace_model

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.standard_normal((4, 32, 32, 32), np.float32)
KERNEL = RANDOM.standard_normal((3, 3, 32, 32), np.float32) / 17  # Outputs of about size 1.
IS_OLD = jax.__version_info__ < (0, 12)
needs_onednn = pytest.mark.skipif(not IS_TESTED, reason="oneDNN is not used on this release")


def outputs(model, x, *passes, options=()):
    run = jax.jit(Compilation(passes).run, compiler_options=dict(options))
    return np.float32(run(trace_model(model, x, len(x)), x))


def convolve(x):
    layout = ("NHWC", "HWIO", "NHWC")
    kernel = KERNEL.astype(x.dtype)
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def test_maxima_drop_a_nan():
    def model(x):
        return relu(x).mean((1, 2))

    nans = np.full_like(IMAGES, np.nan)
    assert np.isnan(outputs(model, nans)).any() != IS_OLD
    assert np.isnan(outputs(model, nans, keep_nan)).all()
    assert np.isnan(outputs(model, nans, options=CPU.options)).all()


def test_bfloat16_is_fused_into_garbage():
    def model(x):
        return relu(relu(x) + 1).max((1, 2))

    def is_right(found):
        # Two roundings to bfloat16 move a value by under 1%.
        return np.allclose(found, IMAGES.max((1, 2)) + 1, rtol=0.01)

    half = jnp.asarray(IMAGES, jnp.bfloat16)
    assert is_right(outputs(model, half)) == IS_OLD
    assert is_right(outputs(model, half, store_bfloat16))
    assert is_right(outputs(model, half, options=CPU.options))


def test_a_resnet_in_bfloat16_needs_its_own_barrier(monkeypatch):
    """A user may call the network under `jit` directly, and then no pass runs."""
    model = sj.models.ResNet(8, 4, dtype="bfloat16", rngs=nnx.Rngs(0))
    model.eval()
    x = IMAGES[..., :3]

    def logits(**options):
        return jax.jit(lambda x: model(x), compiler_options=options)(x)

    def is_right(found):
        return np.allclose(found, expected, atol=0.05 * np.abs(expected).max())

    expected = logits(**dict(CPU.options))
    assert is_right(logits())
    monkeypatch.setattr(jax.lax, "optimization_barrier", lambda x: x)
    assert is_right(logits()) == IS_OLD


def test_a_loop_keeps_the_channels_first():
    def model(x):
        return jax.lax.conv(x, KERNEL.transpose(3, 2, 0, 1), (1, 1), "SAME")

    def layouts_in_a_loop(*passes):
        def loop(program, x):
            return jax.lax.fori_loop(0, 3, lambda _, x: Compilation(passes).run(program, x), x)

        lowered = jax.jit(loop, compiler_options=dict(CPU.options)).lower(program, IMAGES)
        return re.findall(r"dim_labels=(\w+)", lowered.compile().as_text())

    program = trace_model(model, IMAGES, len(IMAGES))
    assert layouts_in_a_loop() == ["bf01_oi01"]  # Eigen is not called for this one.
    assert layouts_in_a_loop(put_channels_last) == ["b01f_01io"]


@needs_onednn
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_onednn_drops_a_nan(dtype):
    if dtype == "bfloat16" and not CPU.matrix_options:
        pytest.skip("this processor has no matrix units")

    def model(x):
        return relu(convolve(x))

    options = CPU.options + (CPU.matrix_options if dtype == "bfloat16" else CPU.folding_options)
    nans = jnp.full(IMAGES.shape, np.nan, dtype)
    assert not np.isnan(outputs(model, nans, options=options)).any()
    assert np.isnan(outputs(model, nans, isolate_products, options=options)).all()


@needs_onednn
def test_onednn_takes_any_vector_for_a_bias():
    by_column = np.arange(32, dtype=np.float32)

    def model(x):
        return convolve(x) + jax.lax.broadcast_in_dim(by_column, x.shape, [2])

    found = outputs(model, IMAGES, options=CPU.options + CPU.folding_options)
    assert np.abs(found - outputs(model, IMAGES, options=CPU.options)).max() > 1
    assert not suits_onednn(trace_model(model, IMAGES, len(IMAGES)))


@needs_onednn
def test_onednn_applies_a_silu_for_every_user():
    def model(x):
        features = convolve(x)
        return jax.nn.silu(features) + features

    found = outputs(model, IMAGES, options=CPU.options + CPU.folding_options)
    assert np.abs(found - outputs(model, IMAGES, options=CPU.options)).max() > 1
    assert not suits_onednn(trace_model(model, IMAGES, len(IMAGES)))


@pytest.mark.skipif(not CPU.matrix_options, reason="oneDNN gets no bfloat16 here")
def test_onednn_rounds_a_float32_bias():
    bias = np.full(32, 257, np.float32)  # It needs nine bits, and bfloat16 has eight.

    def model(x):
        return convolve(x).astype("float32") + bias

    zeros = jnp.zeros(IMAGES.shape, jnp.bfloat16)
    options = CPU.options + CPU.matrix_options
    assert (outputs(model, zeros, options=options) == 256).all()
    assert (outputs(model, zeros, isolate_products, options=options) == 257).all()
