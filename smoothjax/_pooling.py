"""Drawing Gaussian noise after a network's pooling, which takes far fewer random numbers.

`pool` is a linear map P. Each of its rows has `side^2` entries of `1 / side`, and no two rows share
a pixel, so `P P^T = I`. If e is `N(0, sigma^2 I)`, then so is `P e`, in its own dimension. Hence
`rest(P (x + e))` and `rest(P x + e')` have the same distribution at every x: they are the same
smoothed classifier. No row mixes channels, so the same holds with a sigma for each channel,
which may be 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from smoothjax._noise.base import Noise, Shape
from smoothjax._noise.gaussian import Gaussian
from smoothjax._program.modules import Model


class Pooled(NamedTuple):
    """A model as `rest(pool(x, side))`. With a side of 1, `rest` is the model itself."""

    side: int
    rest: Model


class MayPool:
    """A model that can say whether it starts with `pool`."""

    def _split_pooling(self, shape: Shape) -> Pooled | None:
        """Its pooling and the rest of it, for inputs that each have this shape."""
        raise NotImplementedError


class StartsByPooling(nnx.Module, MayPool):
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

    def _split_pooling(self, shape: Shape) -> Pooled | None:
        # A subclass with a `__call__` of its own may do anything before it pools.
        if type(self).__call__ is not StartsByPooling.__call__ or shape != self.input_shape:
            return None
        return Pooled(self.pooling, self.after_pooling)


def split_pooling(model: Model, noise: Noise, shape: Shape) -> Pooled:
    """Splits off the pooling that the noise may skip, for inputs that each have this shape."""
    is_same_for_all_pixels = type(noise) is Gaussian and np.ndim(noise.sigma) <= 1
    return split_model(model, tuple(shape)) if is_same_for_all_pixels else Pooled(1, model)


def split_model(model: Model, shape: Shape) -> Pooled:
    """Splits off any pooling that the model starts with."""
    pooled = model._split_pooling(shape) if isinstance(model, MayPool) else None
    return Pooled(1, model) if pooled is None else pooled


def pool(images: jax.Array, side: int) -> jax.Array:
    """The sum of each square of pixels, divided by its side. Pixels left over are dropped."""
    if side == 1:
        return images
    size, height, width, channels = pooled_shape(images.shape, side)
    whole_squares = images[:, : height * side, : width * side]
    lines = whole_squares.reshape(size, height, side, width * side * channels)
    cells = _added([lines[:, :, line] for line in range(side)])
    cells = cells.reshape(size, height, width, side, channels)
    total = _added([cells[:, :, :, column] for column in range(side)])
    # Without the barrier, XLA may pool again wherever the result is used.
    return jax.lax.optimization_barrier(total * (1 / side))


def _added(parts: list[jax.Array]) -> jax.Array:
    """In pairs, which rounds least. XLA adds slices faster than it sums over a short axis."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return _added(parts[:half]) + _added(parts[half:])


def pooling_that_leaves(pixels: int, shape: Sequence[int]) -> int:
    """The largest side of squares that leaves so many pixels on an image's shorter side, or 1."""
    return max(min(shape[:2]) // pixels, 1)


def check_pooling(input_shape: Sequence[int], pooling: int) -> None:
    """Requires the shape of an image, and squares that fit into it."""
    if len(input_shape) != 3 or not 1 <= pooling <= min(input_shape[:2]):
        raise ValueError(
            "`input_shape` must be (height, width, channels), and `pooling` from 1 to its "
            f"shorter side, not {input_shape} and {pooling}."
        )


def pooled_size(inputs: jax.Array, side: int) -> jax.Array:
    """As large as pooling can make them. That is the size which must not absorb the noise."""
    return inputs if side == 1 else inputs * side


def pooled_shape(shape: Shape, side: int) -> Shape:
    """The shape that `pool` gives a batch of this one."""
    if side == 1:
        return shape
    size, height, width, channels = shape
    return size, height // side, width // side, channels
