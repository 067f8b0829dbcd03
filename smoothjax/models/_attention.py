"""Self-attention, as the UNet and the vision transformer both use it."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax.models._base import dense


class Attention(nnx.Module):
    """Mixes tokens shaped `[batch, tokens, width]` (Vaswani et al., 2017)."""

    def __init__(self, width: int, heads: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        if heads < 1 or width % heads:
            raise ValueError(f"A width of {width} cannot be split between {heads} heads.")
        self.query, self.key, self.value, self.out = (
            dense(width, width, dtype, rngs) for _ in range(4)
        )
        self.heads, self.dtype = heads, jnp.dtype(dtype or "float32")

    def __call__(self, x: jax.Array) -> jax.Array:
        size = x.shape[-1] // self.heads
        query, key, value = (
            layer(x).astype(self.dtype).reshape(*x.shape[:2], self.heads, size).swapaxes(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = jnp.matmul(query, key.mT, preferred_element_type=jnp.float32)
        weights = nnx.softmax(scores / math.sqrt(size)).astype(self.dtype)
        mixed = jnp.matmul(weights, value, preferred_element_type=jnp.float32)
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))
