"""CIFAR-10 networks of at most 5 million multiply-adds that are quick to train on a CPU."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

SIZES: dict[str, dict[str, Any]] = {
    "small": {"features": (48, 96), "hidden": (384, 256)},
    "wide": {"features": (96, 192), "hidden": (512, 256)},
    "deep": {"features": (64, 160), "hidden": (512, 256), "blocks": 1},
    "fine": {"features": (64, 160), "hidden": (512, 256), "blocks": 1, "pool": 1},
}


class CifarNet(nnx.Module):
    """Patches of 8x8 pixels on a 7x7 grid, 3x3 convolutions, and then dense layers, with SiLU.

    Strong noise leaves little fine detail, so `pool` x `pool` pixels are summed first. All kernels
    are kept as matrices, which is what Muon works on.
    """

    def __init__(
        self,
        sigma: float,
        *,
        features: Sequence[int],
        hidden: Sequence[int],
        blocks: int = 0,
        pool: int = 2,
        rngs: nnx.Rngs,
    ) -> None:
        first, second = features
        # The sum of a few neighbouring pixels is this spread out, with their noise.
        self.pool, self.std = pool, math.hypot(0.25 * pool**2, sigma * pool)
        self.stem = nnx.Linear(3 * (8 // pool) ** 2, first, rngs=rngs)
        self.blocks = nnx.List(nnx.Linear(9 * first, first, rngs=rngs) for _ in range(blocks))
        self.down = nnx.Linear(9 * first, second, rngs=rngs)
        widths = itertools.pairwise([9 * second, *hidden, 10])
        self.layers = nnx.List(nnx.Linear(i, o, rngs=rngs) for i, o in widths)

    def __call__(self, x: jax.Array) -> jax.Array:
        pool, side = self.pool, 32 // self.pool
        x = (x - 0.47).reshape(len(x), side, pool, side, pool, 3).sum((2, 4)) / self.std
        x = nnx.silu(_convolve(self.stem, x, 8 // pool, 4 // pool))
        for block in self.blocks:
            x += nnx.silu(_convolve(block, jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), 3, 1))
        x = _convolve(self.down, x, 3, 2).reshape(len(x), self.layers[0].in_features)
        for layer in self.layers:
            x = layer(nnx.silu(x))
        return x


def _convolve(layer: nnx.Linear, x: jax.Array, size: int, stride: int) -> jax.Array:
    kernel = layer.kernel[...].reshape(size, size, -1, layer.out_features)
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=layout)
    return y + layer.bias[...]
