"""A 3x3 convolution for wide layers, which a CPU runs in float32 by Winograd's method.

That needs only 4 products for every 9. In bfloat16 it stays a convolution, for the matrix units.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import as_matrix

# F(2x2, 3x3) of Lavin and Gray (2016), on flattened kernels and tiles.
_KERNEL_ROWS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_OUTPUT_ROWS = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
_KERNEL = np.kron(_KERNEL_ROWS, _KERNEL_ROWS)  # From a kernel's 9 entries to 16 factors.
_OUTPUT = np.kron(_OUTPUT_ROWS, _OUTPUT_ROWS)  # From 16 products to a tile's 4 outputs.
_LEAST_SIDE = 16  # On smaller images, transforming the kernel costs more than it saves.
_LEAST_WIDTH = 32  # With fewer channels, transforming the image costs more than it saves.


class Convolution(nnx.Module):
    """Multiplies in `dtype`, and returns float32. `padding` is before and after each side."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        dtype: DTypeLike | None,
        rngs: nnx.Rngs,
        *,
        stride: int = 1,
        padding: tuple[int, int] = (1, 1),
    ) -> None:
        draw = as_matrix(nnx.initializers.lecun_normal())
        self.kernel = nnx.Param(draw(rngs.params(), (3, 3, inputs, outputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))
        self.dtype = jnp.dtype(dtype or "float32")
        self.stride = stride
        self.padding = padding

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(self.dtype)
        kernel = self.kernel[...].astype(self.dtype)
        if self._suits_winograd(x):
            output = jax.lax.platform_dependent(x, kernel, cpu=_winograd, default=self._direct)
        else:
            output = self._direct(x, kernel)
        return output + self.bias[...][None, None, None]

    def _suits_winograd(self, x: jax.Array) -> bool:
        has_whole_tiles = all(side >= _LEAST_SIDE and side % 2 == 0 for side in x.shape[1:3])
        is_wide = min(self.kernel.shape[2:]) >= _LEAST_WIDTH
        is_plain = self.stride == 1 and self.padding == (1, 1) and self.dtype == jnp.float32
        return has_whole_tiles and is_wide and is_plain

    def _direct(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        output = jax.lax.conv_general_dilated(
            x,
            kernel,
            window_strides=(self.stride, self.stride),
            padding=(self.padding, self.padding),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return output.astype(jnp.float32)


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Takes two images at a time, so that their tiles stay in the cache."""
    factors = jnp.matmul(_KERNEL, kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])
    at_a_time = math.gcd(len(x), 2)  # One, if the batch is odd.
    groups = x.reshape(len(x) // at_a_time, at_a_time, *x.shape[1:])
    output = jax.lax.map(functools.partial(_convolve_tiles, factors=factors), groups)
    return output.reshape(*x.shape[:3], kernel.shape[-1])


def _convolve_tiles(x: jax.Array, factors: jax.Array) -> jax.Array:
    """Each 4x4 tile of the images gives 2x2 outputs, from 16 products with a transformed kernel."""
    batch, height, width, inputs = x.shape
    rows = height // 2
    columns = width // 2
    # A tile is two by two blocks of 2x2 pixels, and shares half of them with each neighbour. So
    # slices of the blocks give each line of every tile at once, and nothing is gathered.
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = x.reshape(batch, rows + 1, 2, columns + 1, 2, inputs)
    lines = [(block, pixel) for block in (0, 1) for pixel in (0, 1)]
    x = _mix([x[:, :, :, block : block + columns, pixel] for block, pixel in lines])
    x = _mix([x[:, :, block : block + rows, pixel] for block, pixel in lines])

    products = jnp.einsum("tni,tio->tno", x.reshape(16, -1, inputs), factors)
    # The axes of length 1 become a tile's own two rows and two columns.
    products = products.reshape(16, batch, rows, 1, columns, 1, -1)
    signs = _OUTPUT.T.reshape(16, 1, 1, 2, 1, 2, 1)
    output = functools.reduce(jnp.add, (products[term] * signs[term] for term in range(16)))
    return output.reshape(batch, height, width, -1)


def _mix(lines: Sequence[jax.Array]) -> jax.Array:
    """Winograd's transform of a tile's four rows, or of its four columns, on a new first axis."""
    first, second, third, fourth = lines
    return jnp.stack([first - third, second + third, third - second, second - fourth])
