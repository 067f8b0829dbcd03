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
_KERNEL, _OUTPUT = np.kron(_KERNEL_ROWS, _KERNEL_ROWS), np.kron(_OUTPUT_ROWS, _OUTPUT_ROWS)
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
        self.dtype, self.stride, self.padding = jnp.dtype(dtype or "float32"), stride, padding

    def __call__(self, x: jax.Array) -> jax.Array:
        tiles = all(side >= _LEAST_SIDE and side % 2 == 0 for side in x.shape[1:3])
        wide = min(self.kernel.shape[2:]) >= _LEAST_WIDTH
        plain = self.stride == 1 and self.padding == (1, 1) and self.dtype == jnp.float32
        x, kernel = x.astype(self.dtype), self.kernel[...].astype(self.dtype)
        if tiles and wide and plain:
            y = jax.lax.platform_dependent(x, kernel, cpu=_winograd, default=self._direct)
        else:
            y = self._direct(x, kernel)
        return y + self.bias[...][None, None, None]

    def _direct(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x, kernel, (self.stride,) * 2, (self.padding,) * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        ).astype(jnp.float32)  # fmt: skip


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Takes two images at a time, so that their tiles stay in the cache."""
    kernel = jnp.matmul(_KERNEL, kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])
    size, convolve = math.gcd(len(x), 2), functools.partial(_convolve_tiles, kernel=kernel)
    y = jax.lax.map(convolve, x.reshape(len(x) // size, size, *x.shape[1:]))
    return y.reshape(*x.shape[:3], kernel.shape[-1])


def _convolve_tiles(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Each 4x4 tile of the images gives 2x2 outputs, from 16 products with a transformed kernel."""
    batch, height, width, inputs = x.shape
    rows, columns = height // 2, width // 2
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = x.reshape(batch, rows + 1, 2, columns + 1, 2, inputs)
    x = _mix([x[:, :, :, j : j + columns, k] for j in (0, 1) for k in (0, 1)])
    x = _mix([x[:, :, i : i + rows, k] for i in (0, 1) for k in (0, 1)])
    products = jnp.einsum("tni,tio->tno", x.reshape(16, -1, inputs), kernel)
    products = products.reshape(16, batch, rows, 1, columns, 1, -1)
    signs = _OUTPUT.T.reshape(16, 1, 1, 2, 1, 2, 1)
    y = functools.reduce(jnp.add, (products[i] * signs[i] for i in range(16)))
    return y.reshape(batch, height, width, -1)


def _mix(lines: Sequence[jax.Array]) -> jax.Array:
    """Winograd's transform of a tile's four rows, or of its four columns, on a new first axis."""
    a, b, c, d = lines
    return jnp.stack([a - c, b + c, c - b, b - d])
