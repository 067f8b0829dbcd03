"""A 3x3 convolution for wide layers, which a CPU runs as matrix products.

XLA's own convolution on a CPU multiplies in float32 whatever the type of its operands. Its matrix
products do use bfloat16 instructions, and Winograd's method needs only 4 products for every 9.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax.models._base import as_matrix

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
        if tiles and wide and self.stride == 1 and self.padding == (1, 1):
            on_cpu = self._winograd
        else:
            on_cpu = self._patches if wide and self.dtype != jnp.float32 else self._direct
        x = x.astype(jnp.float32)
        y = jax.lax.platform_dependent(x, self.kernel[...], cpu=on_cpu, default=self._direct)
        return y + self.bias[...][None, None, None]

    def _direct(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x.astype(self.dtype), kernel.astype(self.dtype), (self.stride,) * 2,
            (self.padding,) * 2, dimension_numbers=("NHWC", "HWIO", "NHWC"),
        ).astype(jnp.float32)  # fmt: skip

    def _patches(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """One product of all 3x3 patches with the kernel."""
        x = jnp.pad(x.astype(self.dtype), ((0, 0), self.padding, self.padding, (0, 0)))
        rows, columns = (
            [slice(i, side - 2 + i, self.stride) for i in range(3)] for side in x.shape[1:3]
        )
        patches = jnp.concatenate([x[:, row, column] for row in rows for column in columns], -1)
        matrix = kernel.astype(self.dtype).reshape(-1, kernel.shape[-1])
        return _einsum("bhwi,io->bhwo", patches, matrix)

    def _winograd(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Takes two images at a time, so that their tiles stay in the cache."""
        kernel = (_KERNEL @ kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])
        convolve = functools.partial(_convolve_tiles, kernel=kernel.astype(self.dtype))
        size = math.gcd(len(x), 2)
        y = jax.lax.map(convolve, x.reshape(len(x) // size, size, *x.shape[1:]))
        return y.reshape(*x.shape[:3], kernel.shape[-1])


def _convolve_tiles(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Each 4x4 tile of the images gives 2x2 outputs, from 16 products with a transformed kernel."""
    batch, height, width, inputs = x.shape
    rows, columns = height // 2, width // 2
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = x.reshape(batch, rows + 1, 2, columns + 1, 2, inputs)
    x = _mix([x[:, :, :, j : j + columns, k] for j in (0, 1) for k in (0, 1)], x.dtype)
    x = _mix([x[:, :, i : i + rows, k] for i in (0, 1) for k in (0, 1)], kernel.dtype)
    products = _einsum("tni,tio->tno", x.reshape(16, -1, inputs), kernel)
    products = products.reshape(16, batch, rows, 1, columns, 1, -1)
    signs = _OUTPUT.T.reshape(16, 1, 1, 2, 1, 2, 1)
    y = functools.reduce(jnp.add, (products[i] * signs[i] for i in range(16)))
    return y.reshape(batch, height, width, -1)


def _mix(lines: Sequence[jax.Array], dtype: DTypeLike) -> jax.Array:
    """Winograd's transform of a tile's four rows, or of its four columns, on a new first axis."""
    a, b, c, d = lines
    return jnp.stack([line.astype(dtype) for line in (a - c, b + c, c - b, b - d)])


_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
