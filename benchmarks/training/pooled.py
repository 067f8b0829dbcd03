"""A network that is cheap enough to train a hundred times, for comparisons of methods."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import smoothjax as sj


def pool(images: jax.Array, side: int) -> jax.Array:
    """The sum of each square of pixels, divided by its side.

    That is an orthogonal projection, so Gaussian noise keeps its sigma. Training can therefore
    pool first and add noise afterwards, which needs far fewer random numbers.
    """
    _, height, width, channels = images.shape
    rows = images.reshape(-1, side, width * channels)
    columns = np.kron(np.eye(width // side), np.tile(np.eye(channels), (side, 1))) / side
    total = sum((rows[:, row] for row in range(1, side)), rows[:, 0])
    pooled = jnp.dot(total, columns.astype(np.float32), precision="highest")
    return pooled.reshape(-1, height // side, width // side, channels)


class PooledMLP(nnx.Module):
    """Two hidden layers of 192 units on pooled images, which it takes pooled or not."""

    def __init__(
        self, shape: tuple[int, int, int], side: int, mean: float, sigma: float, rngs: nnx.Rngs
    ) -> None:
        self.side, self.height = side, shape[0]
        self.network = sj.models.MLP(
            (shape[0] // side, shape[1] // side, shape[2]), 10, hidden=(192, 192),
            mean=mean * side, std=math.hypot(0.25 * side, sigma), rngs=rngs,
        )  # fmt: skip

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.network(pool(x, self.side) if x.shape[1] == self.height else x)
