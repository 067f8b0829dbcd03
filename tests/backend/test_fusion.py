"""Whatever is given to oneDNN computes what it does without."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from smoothjax._backend.folding import fold
from smoothjax._backend.fusion import suits_fusion
from smoothjax._backend.tuning import CPU
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.tracing import trace_model

SIZE = 4  # Of every axis, so that any may be mistaken for another.


def random_network(seed):
    """Each layer may take any earlier value, so that many values have several users."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32) / 2

    def convolve(x, _):
        kernel, layout = normal(*[rng.choice([1, 3])] * 2, SIZE, SIZE), ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    layers = [
        convolve,
        lambda x, _: convolve(x, _) + normal(SIZE),
        lambda x, _: (convolve(x, _) - normal(SIZE)) * normal(SIZE) + normal(SIZE),
        lambda x, _: x @ normal(SIZE, SIZE),
        *[lambda x, _: jax.nn.relu(x), lambda x, y: x + y] * 2,
        lambda x, y: y - x,
        jax.numpy.maximum,
        lambda x, _: jax.numpy.maximum(x[..., :2], x[..., 2:]) @ normal(2, SIZE),
        lambda x, _: jax.nn.relu(x[..., 1:3] + normal(2)) @ normal(2, SIZE),
        lambda x, _: x + normal(SIZE),
        lambda x, _: normal(SIZE) - x,
        lambda x, _: normal(SIZE) * x,
        lambda x, _: x / 3 + 0.5,
        lambda x, _: jax.numpy.maximum(x, 0.25),
        lambda x, _: nnx.max_pool(x, (3, 3), padding="SAME"),
        lambda x, _: (x.reshape(SIZE, -1) + normal(SIZE**3)).reshape(x.shape),
    ]

    def network(x):
        values = [x, convolve(x, None)]
        for _ in range(24):
            x, y = values[-rng.choice([1, 1, 2])], values[rng.integers(len(values))]
            values.append(layers[rng.integers(len(layers))](x, y))
        return (values[-1] + values[-2] + values[rng.integers(len(values))]).reshape(SIZE, -1)

    return network


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    x = np.random.default_rng(seed).standard_normal((SIZE,) * 4, np.float32)
    program = trace_model(random_network(seed), x, SIZE)
    assert suits_fusion(program)
    options = dict(CPU.options + CPU.fused_options)  # Without oneDNN, this still tests `fold`.
    fused = jax.jit(lambda p, x: Interpreter()(fold(p), x), compiler_options=options)(program, x)
    plain = jax.jit(Interpreter())(program, x)
    np.testing.assert_allclose(fused, plain, atol=1e-4 * np.abs(plain).max())


def test_onednn_is_used_on_the_tested_release_alone():
    assert bool(CPU.fused_options) == (jax.__version__ == "0.12.1")


@pytest.mark.parametrize("axes", [("NCHW", "OIHW", "NCHW"), ("HCNW", "WIOH", "CWHN")])
def test_a_convolution_is_the_same_with_its_channels_last(axes):
    sizes, random = {"N": 2, "C": 4, "H": 5, "W": 6}, np.random.default_rng(0)
    x = random.random([sizes[axis] for axis in axes[0]], np.float32)
    kernel = random.random([{"O": 6, "I": 2, "H": 2, "W": 3}[axis] for axis in axes[1]], np.float32)

    def model(x):
        options = {"dimension_numbers": axes, "feature_group_count": 2, "rhs_dilation": (2, 1)}
        return jax.lax.conv_general_dilated(x, kernel, (1, 2), [(1, 0), (0, 2)], **options)

    run = functools.partial(Interpreter(channels_last=True), trace_model(model, x, len(x)))
    np.testing.assert_allclose(run(x), model(x), rtol=1e-6)
    assert "lhs_spec=(0, 3, 1, 2), rhs_spec=(3, 2, 0, 1)" in str(jax.make_jaxpr(run)(x))
