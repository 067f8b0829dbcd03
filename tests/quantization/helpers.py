"""Small networks that are wide enough for int8 to pay, and ways to look at what came of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import smoothjax as sj
from tests.helpers import KEY

NOISE = sj.Gaussian(0.25)
IMAGES = np.random.default_rng(0).random((6, 6, 6, 32), np.float32)
DTYPES = ["int8", "bfloat16", "float16"]


def weights(seed, *shape):
    """Scaled so that a layer keeps the size of its input."""
    drawn = np.random.default_rng(seed).normal(size=shape)
    return jnp.asarray(drawn / np.sqrt(np.prod(shape[:-1])), jnp.float32)


def convolve(x, kernel, stride=1, padding="SAME"):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout)


def convnet(x, first=None):
    """Two convolutions with a shortcut, a wide dense layer, and a head too small to gain."""
    x = jax.nn.relu(convolve(x, weights(1, 3, 3, 32, 64) if first is None else first) + 0.1)
    x = jax.nn.relu(convolve(x, weights(2, 3, 3, 64, 64)) + x)
    x = jax.nn.relu(x.reshape(len(x), -1) @ weights(3, 6 * 6 * 64, 64))
    return x @ weights(4, 64, 5)


def quantized(model, inputs=IMAGES, noise=NOISE, **options):
    return sj.quantize(KEY, model, inputs, noise, **{"num_samples": 0} | options)


@functools.cache
def quantized_convnet(dtype):
    return quantized(convnet, dtype=dtype)


def error(found, expected):
    """The root mean square of the difference, as a share of that of the expected outputs."""
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
