"""A convolutional network that is quick to train and to certify, also on a CPU.

After its pooling, it keeps the batch on the last axis. A patch is then a copy of whole lines of
memory, and each convolution is one gather and one matrix product.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import Network, Normalize, count_patches, with_mirror_image
from smoothjax._pooling import StartsByPooling, check_pooling, pooling_that_leaves
from smoothjax._validation import Numbers

_POOLED_SIDE = 16
# XLA would otherwise compute an array again inside each copy of it, one entry at a time.
_stored = jax.lax.optimization_barrier


class FastNet(Network, StartsByPooling):
    """Pooling, convolutions of stride 2 and then dense layers, with SiLU.

    Noise leaves little fine detail, so the image is first pooled. Training and certification then
    draw Gaussian noise for the pooled image alone, which gives the same smoothed classifier. On
    32x32 colour images, the default sizes cost 613,000 multiply-adds.

    Args:
        input_shape: Height, width and channels of one image.
        num_classes: The number of logits.
        pooling: The side of the squares that are pooled. By default, the largest that leaves 16
            pixels on the shorter side.
        features: The output channels of each convolution. The first is 4x4, and the others 3x3.
        blocks: The residual 3x3 convolutions of stride 1 that follow the first.
        hidden: The widths of the dense layers.
        mirror: Whether to average the logits of the image and of its mirror image, at twice the
            cost. The weights are the same either way.
        mean: Subtracted from the mean of each square: a scalar, or a value for each channel.
        std: Divides the mean of each square, like `mean`.
        dtype: The type of the hidden layers' products, such as `jnp.bfloat16`. Weights and logits
            stay in float32.
        rngs: The random keys that initialise the weights.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        pooling: int | None = None,
        features: Sequence[int] = (32, 96),
        blocks: int = 0,
        hidden: Sequence[int] = (256, 256),
        mirror: bool = False,
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        pooling = pooling_that_leaves(_POOLED_SIDE, input_shape) if pooling is None else pooling
        self._remember(locals())
        self.mirror = mirror
        check_pooling(input_shape, pooling)
        self.input_shape = tuple(map(int, input_shape))
        self.pooling = int(pooling)
        height, width, channels = self.input_shape
        by_channel = (-1, 1, 1, 1)  # Images are `[channels, height, width, batch]` by then.
        self.normalize = Normalize(
            np.reshape(np.asarray(mean), by_channel),
            np.reshape(np.asarray(std), by_channel),
            (channels, 1, 1, 1),
        )

        shape = (channels, height // pooling, width // pooling)
        convolutions = []
        for number, outputs in enumerate(features):
            size = 4 if number == 0 else 3
            convolutions.append(_Convolution(shape, outputs, size, 2, dtype, rngs))
            shape = convolutions[-1].shape
            if number == 0:
                convolutions += [
                    _Convolution(shape, outputs, 3, 1, dtype, rngs) for _ in range(blocks)
                ]
        self.convolutions = nnx.List(convolutions)

        inputs = math.prod(shape)
        layers = []
        for outputs in hidden:
            layers.append(_Dense(inputs, outputs, dtype, rngs))
            inputs = outputs
        layers.append(_Dense(inputs, num_classes, None, rngs))
        self.layers = nnx.List(layers)

    def after_pooling(self, x: jax.Array) -> jax.Array:
        return with_mirror_image(self._logits, x) if self.mirror else self._logits(x)

    def _logits(self, x: jax.Array) -> jax.Array:
        size, *shape = x.shape
        entries = math.prod(shape)
        rows = _stored(x.reshape(size, entries))
        x = _stored(rows.T).reshape(*shape, size)
        # `pool` gives the mean of each square times its side.
        x = self.normalize(jnp.moveaxis(x, 2, 0) * (1 / self.pooling))
        x = x.reshape(entries, size)
        for layer in self.convolutions:
            activations = nnx.silu(layer(x))
            is_residual = layer.stride == 1
            x = x + activations if is_residual else activations
        for dense in self.layers[:-1]:
            x = nnx.silu(dense(x))
        return self.layers[-1](x).T


class _Dense(nnx.Module):
    """From `[inputs, columns]` to `[outputs, columns]`."""

    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(rngs.normal((inputs, outputs), jnp.float32) / math.sqrt(inputs))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))
        self.dtype = jnp.dtype(dtype or "float32")

    def __call__(self, x: jax.Array) -> jax.Array:
        # Alone, a product may run on a CPU's matrix units. See `_passes/cpu/matrix_units.py`.
        y = _stored(self.kernel[...].T.astype(self.dtype) @ x.astype(self.dtype))
        return y.astype(jnp.float32) + self.bias[...][:, None]


class _Convolution(_Dense):
    """A dense layer on each patch of images that are flattened to `[entries, batch]`.

    Attributes:
        shape: The channels, height and width of its output.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        outputs: int,
        size: int,
        stride: int,
        dtype: DTypeLike | None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(size * size * shape[0], outputs, dtype, rngs)
        self.before = shape
        self.size = size
        self.stride = stride
        _, height, width = shape
        if stride != 1:
            height = count_patches(height, size, stride)
            width = count_patches(width, size, stride)
        self.shape = (outputs, height, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch = x.shape[1]
        sources = self._sources()
        entries, places = sources.shape
        patches = _stored(_take(_stored(x.astype(self.dtype)), sources.ravel()))
        y = super().__call__(patches.reshape(entries, places * batch))
        return y.reshape(math.prod(self.shape), batch)

    def _sources(self) -> np.ndarray:
        """For each entry of each patch, its place in the image. Beyond the edge, the nearest."""
        first = -1 if self.stride == 1 else 0  # At stride 1, a patch is centred on its pixel.
        offsets = first + np.arange(self.size)

        def along(axis: int) -> np.ndarray:
            starts = self.stride * np.arange(self.shape[axis])
            return np.clip(offsets[:, None] + starts, 0, self.before[axis] - 1)

        rows = along(1)
        columns = along(2)
        places = np.arange(math.prod(self.before), dtype=np.int32).reshape(self.before)
        # The axes are the channel, the row and column within a patch, and those of the patch.
        found = places[:, rows[:, None, :, None], columns[None, :, None, :]]
        return found.reshape(-1, self.shape[1] * self.shape[2])


def _take(x: jax.Array, sources: np.ndarray) -> jax.Array:
    """`x[sources]`, without the work of checking indices that are known to be in range."""
    return x.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
