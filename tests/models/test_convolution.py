"""The CPU's ways to convolve, against XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from smoothjax._networks.convolution import Convolution
from tests.models.oracles import assert_close, forward, images


@pytest.mark.parametrize(
    ("shape", "stride", "padding", "dtype"),
    [
        ((4, 16, 18, 32), 1, (1, 1), None),  # Winograd's method, in pairs.
        ((3, 18, 16, 32), 1, (1, 1), jnp.bfloat16),  # One image at a time.
        ((2, 17, 6, 32), 1, (1, 1), jnp.bfloat16),  # Patches.
        ((2, 16, 18, 32), 2, (0, 1), jnp.bfloat16),
    ],
)
def test_it_is_a_convolution(shape, stride, padding, dtype, strict):
    layer = Convolution(32, 40, dtype, nnx.Rngs(0), stride=stride, padding=padding)
    x, layout = images(*shape) - np.float32(0.5), ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        x, layer.kernel[...], (stride, stride), (padding, padding), dimension_numbers=layout
    )
    assert_close(forward(layer, x), expected, 1e-5 if dtype is None else 1e-2)


def test_a_nan_stays_in_its_own_image():
    x = images(2, 16, 16, 32)
    x[0, 5, 5, 0] = np.nan
    y = forward(Convolution(32, 32, None, nnx.Rngs(0)), x)
    assert np.isnan(y[0, 4:7, 4:7]).all() and np.isfinite(y[1]).all()
