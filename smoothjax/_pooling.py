"""Drawing Gaussian noise after a network's pooling, which takes far fewer random numbers.

`pool` is a linear map P. Each of its rows has `side^2` entries of `1 / side`, and no two rows share
a pixel, so `P P^T = I`. If e is `N(0, sigma^2 I)`, then so is `P e`, in its own dimension. Hence
`rest(P (x + e))` and `rest(P x + e')` have the same distribution at every x: they are the same
smoothed classifier. No row mixes channels, so the same holds with a sigma for each channel.
"""

import copy
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from smoothjax._noise.base import Noise, Shape
from smoothjax._noise.gaussian import Gaussian
from smoothjax._program.modules import Model
from smoothjax._staged import is_staged


class StartsByPooling(nnx.Module):
    """A network of images that is `after_pooling` of `pool`, by construction."""

    input_shape: Shape
    pooling: int

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[1:] != self.input_shape:
            wanted = ", ".join(map(str, self.input_shape))
            raise ValueError(f"This model takes inputs shaped [batch, {wanted}], not {x.shape}.")
        return self.after_pooling(pool(x, self.pooling))

    def after_pooling(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError


class Pooled(NamedTuple):
    """A model as `rest(pool(x, side))`. With a side of 1, `rest` is the model itself."""

    side: int
    rest: Model


def split_pooling(model: Model, noise: Noise, shape: Shape) -> Pooled:
    """Splits off the pooling that the noise may skip, for inputs that each have this shape."""
    if is_staged(model):  # Its stages must all see the same noisy copy.
        sides, rests = zip(*(split_pooling(x, noise, shape) for x in model.models), strict=True)
        if len(set(sides)) == 1 and sides[0] > 1:
            (rest := copy.copy(model)).models = rests
            return Pooled(sides[0], rest)
    # A subclass with a `__call__` of its own may do anything before it pools.
    if (
        isinstance(model, StartsByPooling)
        and type(model).__call__ is StartsByPooling.__call__
        and tuple(shape) == model.input_shape
        and type(noise) is Gaussian
        and np.ndim(noise.sigma) <= 1
    ):
        return Pooled(model.pooling, model.after_pooling)
    return Pooled(1, model)


def pool(images: jax.Array, side: int) -> jax.Array:
    """The sum of each square of pixels, divided by its side. Pixels left over are dropped."""
    if side == 1:
        return images
    size, height, width, channels = pooled_shape(images.shape, side)
    lines = images[:, : height * side, : width * side].reshape(
        size, height, side, width * side * channels
    )
    cells = _added([lines[:, :, i] for i in range(side)])
    cells = cells.reshape(size, height, width, side, channels)
    total = _added([cells[:, :, :, i] for i in range(side)])
    return jax.lax.optimization_barrier(total * (1 / side))


def _added(parts: list[jax.Array]) -> jax.Array:
    """In pairs, which rounds least. XLA adds slices faster than it sums over a short axis."""
    half = len(parts) // 2
    return _added(parts[:half]) + _added(parts[half:]) if half else parts[0]


def pooled_size(inputs: jax.Array, side: int) -> jax.Array:
    """As large as pooling can make them. That is the size which must not absorb the noise."""
    return inputs if side == 1 else inputs * side


def pooled_shape(shape: Shape, side: int) -> Shape:
    """The shape that `pool` gives a batch of this one."""
    return shape if side == 1 else (shape[0], shape[1] // side, shape[2] // side, shape[3])
