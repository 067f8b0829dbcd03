"""Random networks against their originals, which JAX runs in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from smoothjax._quantization.blocks import Blocking, Shapes
from tests.quantization.helpers import convolve, error, quantized, weights

# Rounding to 8 bits leaves about 1% in each layer, to bfloat16 0.4% and to float16 0.05%. A wrong
# scale, shift or axis would leave tens of percent.
TOLERANCE = {"int8": 0.05, "bfloat16": 0.02, "float16": 0.003}
ACTIVATIONS = [jax.nn.relu, jax.nn.relu, jax.nn.silu, jax.nn.gelu, jnp.tanh, jax.nn.leaky_relu]


def random_block(rng, inputs, outputs, layout):
    """A convolution, a BatchNorm in one of two spellings, perhaps a shortcut, and an activation."""
    size, stride = rng.choice([2, 3, 3, 5]), int(rng.choice([1, 1, 2]))
    kernel = weights(rng.integers(1000), size, size, inputs, outputs)
    shape = [outputs if axis == "C" else 1 for axis in layout]
    mean, bias = rng.normal(0, 0.3, (2, *shape)).astype(np.float32)
    # Channels of unequal sizes, and gains of either sign.
    gain = (rng.choice([-1, 1], shape) * rng.lognormal(0, 0.5, shape)).astype(np.float32)
    activation = ACTIVATIONS[rng.integers(len(ACTIVATIONS))]
    divides, pools = rng.random(2) < 0.4

    def block(x):
        numbers = (layout, "HWIO", layout)
        y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, numbers)
        y = bias + (y - mean) / gain if divides else gain * (y - mean) + bias
        y = activation(y + x if y.shape == x.shape else y)
        if not pools:
            return y
        window = [2 if axis in "HW" else 1 for axis in layout]
        return jax.lax.reduce_window(y, -np.inf, jax.lax.max, window, [1] * 4, "SAME")

    return block


def random_network(rng):
    """The network, and some inputs."""
    layout = rng.choice(["NHWC", "NCHW"]).item()
    widths = [rng.choice([3, 16, 24]), *rng.choice([32, 48, 64], 2).repeat([1, 2])]
    blocks = [random_block(rng, *widths[n : n + 2], layout) for n in range(3)]
    sides = {"N": 8, "H": rng.integers(7, 12), "W": rng.integers(7, 12), "C": widths[0]}
    dense, head = weights(1, widths[-1], 256), weights(2, 256, 128)

    def network(x):
        for block in blocks:
            x = block(x)
        x = x.mean((layout.index("H"), layout.index("W")))
        return jax.nn.relu(x @ dense) @ head

    return network, rng.random([sides[axis] for axis in layout], np.float32)


@pytest.mark.parametrize(
    ("seed", "dtype"), list(enumerate(["int8"] * 4 + ["bfloat16"] * 2 + ["float16"]))
)
def test_a_random_network_computes_nearly_what_its_original_does(seed, dtype):
    rng = np.random.default_rng(seed)
    network, x = random_network(rng)
    fast = quantized(network, x, dtype=dtype)
    assert fast.layers == 5 and fast.lowered_layers >= 2
    fresh = x + rng.normal(0, 0.25, x.shape).astype(np.float32)
    assert 0 < error(fast(fresh), jax.jit(network)(fresh)) < TOLERANCE[dtype]


@pytest.mark.parametrize("length", [197, 768, 1000])
def test_long_lines_are_reduced_as_in_the_original(length):
    def network(x):
        shifted = x - x.max(1, keepdims=True)
        return jnp.hstack([x[:, :128] @ weights(0, 128, 128), shifted.sum(1, keepdims=True)])

    x = np.random.default_rng(0).normal(size=(4, length)).astype(np.float32)
    x[0, -1] = 9  # The largest entry is among those left over from the slices.
    np.testing.assert_allclose(quantized(network, x)(x)[:, -1], network(x)[:, -1], rtol=1e-5)


def test_a_pooling_in_half_precision_serves_as_a_shortcut():
    def network(x):
        x = jax.nn.relu(convolve(x, weights(0, 3, 3, 8, 8)))
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        return jax.nn.relu(convolve(x, weights(1, 3, 3, 8, 8)) + x).mean((1, 2))

    x = np.random.default_rng(0).random((4, 8, 8, 8), np.float32)
    assert 0 < error(quantized(network, x, dtype="bfloat16")(x), network(x)) < 0.01


def test_a_kernel_may_be_larger_than_its_image():
    def network(x):
        return convolve(x, weights(0, 3, 3, 64, 64)).reshape(len(x), -1)

    x = np.random.default_rng(0).random((8, 2, 2, 64), np.float32)
    assert 0 < error(quantized(network, x)(x), network(x)) < 0.02


@pytest.mark.parametrize("seed", range(8))
def test_a_convolution_in_blocks_has_exactly_the_same_sums(seed):
    rng = np.random.default_rng(seed)
    stride, *block = rng.choice([1, 2, 3], 3).tolist()
    padding = tuple(map(tuple, rng.integers(0, 3, (2, 2)).tolist()))
    x = rng.integers(-127, 128, (2, *rng.integers(5, 10, 2), 3), np.int8)
    kernel = rng.integers(-127, 128, (*rng.integers(1, 5, 2), 3, 20), np.int8)
    # Float32 is exact here, since no sum is above 2^24.
    expected = convolve(x.astype(np.float32), kernel.astype(np.float32), stride, padding)

    shapes = Shapes(kernel.shape, (stride, stride), padding, expected.shape[1:3])
    blocking = Blocking(shapes, tuple(block), joined=stride * block[1] if seed % 2 else 1)
    convolve_in_blocks = jax.jit(blocking.convolve, static_argnames="zero")
    np.testing.assert_array_equal(convolve_in_blocks(x, blocking.widen(kernel), zero=0), expected)
