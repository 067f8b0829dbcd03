"""CIFAR-10 networks of at most 5 million multiply-adds that are quick to train on a CPU."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from benchmarks.training.pooled import pool

SIZES: dict[str, dict[str, Any]] = {
    "small": {"features": (32, 96), "hidden": (256, 256)},
    "wide": {"features": (64, 192), "hidden": (384, 256)},
    "deep": {"features": (48, 160), "hidden": (384, 256), "blocks": 1},
}

# XLA would otherwise compute an array again inside each copy or transpose, one entry at a time.
_stored = jax.lax.optimization_barrier


class CifarNet(nnx.Module):
    """Patches of 8x8 pixels on a 7x7 grid, 3x3 convolutions, and then dense layers, with SiLU.

    Strong noise leaves little fine detail, so images are first pooled to 16x16, unless they come
    pooled. Every layer is a matrix product in `dtype`, with the batch as the last axis, where XLA
    copies patches fastest.
    """

    def __init__(
        self,
        sigma: float,
        *,
        features: Sequence[int],
        hidden: Sequence[int],
        blocks: int = 0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        first, second = features
        self.std, self.dtype = math.hypot(0.5, sigma), dtype
        self.stem = _Dense(4 * 4 * 3, first, rngs)
        self.blocks = nnx.List(_Dense(9 * first, first, rngs) for _ in range(blocks))
        self.down = _Dense(9 * first, second, rngs)
        widths = itertools.pairwise([9 * second, *hidden])
        self.layers = nnx.List(_Dense(*pair, rngs) for pair in widths)
        self.head = nnx.Linear(hidden[-1], 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        flat = _stored(x.reshape(len(x), -1))
        flat = pool(flat.reshape(x.shape), 2).reshape(len(x), -1) if x.shape[1] == 32 else flat
        x = _stored(((flat - 0.94) / self.std).astype(self.dtype))
        x = _stored(x.T).reshape(16, 16, 3, -1).transpose(2, 0, 1, 3)
        x = nnx.silu(_convolve(self.stem, x, 4, 2))
        for block in self.blocks:
            x += nnx.silu(_convolve(block, jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), 3, 1))
        x = nnx.silu(_convolve(self.down, x, 3, 2)).reshape(-1, x.shape[-1])
        for layer in self.layers:
            x = nnx.silu(layer(x))
        return self.head(x.T.astype(jnp.float32))


class _Dense(nnx.Module):
    """From `[inputs, ...]` to `[outputs, ...]`. A transposed factor would be widened to float32."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(rngs.normal((outputs, inputs)) / math.sqrt(inputs))
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, bias = (part[...].astype(x.dtype) for part in (self.kernel, self.bias))
        return (kernel @ x.reshape(len(x), -1) + bias[:, None]).reshape(-1, *x.shape[1:])


class Mirrored(nnx.Module):
    """The mean of a network's logits for an image and for its mirror image, at twice the cost."""

    def __init__(self, network: nnx.Module) -> None:
        self.network = network

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.network(x) + self.network(x[:, :, ::-1])) / 2


def _convolve(layer: _Dense, x: jax.Array, size: int, stride: int) -> jax.Array:
    return layer(_patches(_stored(x), size, stride))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    windows = [slice(start, start + x.shape[1] - size + 1, stride) for start in range(size)]
    return jnp.concatenate([x[:, i, j] for i in windows for j in windows])


def _add_patches(size: int, stride: int, _: None, patches: jax.Array) -> tuple[jax.Array]:
    """The gradient of `_patches`, one axis at a time. JAX's own pads each window with zeros."""

    def add(parts: jax.Array) -> jax.Array:
        lines: dict[int, list[jax.Array]] = {}
        for place, offset in itertools.product(range(parts.shape[3]), range(size)):
            lines.setdefault(place * stride + offset, []).append(parts[offset, :, :, place])
        return _stored(jnp.stack([sum(line[1:], line[0]) for line in lines.values()], 2))

    rows = add(_stored(patches).reshape(size, size, -1, *patches.shape[1:]))
    return (add(rows),)


_patches.defvjp(lambda *arguments: (_patches(*arguments), None), _add_patches)
