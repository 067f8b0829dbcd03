"""A convolutional network that is quick to train and to certify, also on a CPU."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import Network, Normalize
from smoothjax._pooling import StartsByPooling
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
        pooling = default_pooling(input_shape) if pooling is None else pooling
        self._remember(locals())
        self.settings = tuple(x for x in self.settings if x != ("mirror", False))
        self.mirror = mirror
        if len(input_shape) != 3 or not 1 <= pooling <= min(input_shape[:2]):
            raise ValueError(
                "`input_shape` must be (height, width, channels), and `pooling` from 1 to its "
                f"shorter side, not {input_shape} and {pooling}."
            )
        self.input_shape, self.pooling = tuple(map(int, input_shape)), int(pooling)
        height, width, channels = self.input_shape
        mean, std = (np.reshape(np.asarray(part), (-1, 1, 1, 1)) for part in (mean, std))
        self.normalize = Normalize(mean, std, (channels, 1, 1, 1))
        shape, layers = (channels, height // pooling, width // pooling), []
        for number, outputs in enumerate(features):
            layers.append(_Convolution(shape, outputs, 3 if number else 4, 2, dtype, rngs))
            shape = layers[-1].shape
            for _ in range(0 if number else blocks):
                layers.append(_Convolution(shape, outputs, 3, 1, dtype, rngs))
        self.convolutions = nnx.List(layers)
        widths = itertools.pairwise([math.prod(shape), *hidden, num_classes])
        types = [*[dtype] * len(hidden), None]
        self.layers = nnx.List(_Dense(*w, t, rngs) for w, t in zip(widths, types, strict=True))

    def after_pooling(self, x: jax.Array) -> jax.Array:
        logits = self._logits(x)
        return (logits + self._logits(x[:, :, ::-1])) / 2 if self.mirror else logits

    def _logits(self, x: jax.Array) -> jax.Array:
        """The batch is on the last axis throughout, where each patch is a copy of whole lines."""
        size, *shape = x.shape
        x = _stored(_stored(x.reshape(size, math.prod(shape))).T).reshape(*shape, size)
        x = self.normalize(jnp.moveaxis(x, 2, 0) * (1 / self.pooling))
        x = x.reshape(math.prod(shape), size)
        for layer in self.convolutions:
            x = x + nnx.silu(layer(x)) if layer.stride == 1 else nnx.silu(layer(x))
        for dense in self.layers[:-1]:
            x = nnx.silu(dense(x))
        return self.layers[-1](x).T


def default_pooling(shape: Sequence[int]) -> int:
    return max(min(shape[:2]) // _POOLED_SIDE, 1)


class _Dense(nnx.Module):
    """From `[inputs, columns]` to `[outputs, columns]`."""

    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(rngs.normal((inputs, outputs), jnp.float32) / math.sqrt(inputs))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))
        self.dtype = jnp.dtype(dtype or "float32")

    def __call__(self, x: jax.Array) -> jax.Array:
        # A product that stands alone may run on a CPU's matrix units. See `_backend/fusion.py`.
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
        self.before, self.size, self.stride = shape, size, stride
        height, width = (n if stride == 1 else max(-((size - n) // 2), 0) + 1 for n in shape[1:])
        self.shape = outputs, height, width

    def __call__(self, x: jax.Array) -> jax.Array:
        sources, size = self._sources(), x.shape[1]
        patches = _stored(_take(_stored(x.astype(self.dtype)), sources.ravel()))
        y = super().__call__(patches.reshape(len(sources), sources.shape[1] * size))
        return y.reshape(math.prod(self.shape), size)

    def _sources(self) -> np.ndarray:
        """For each entry of each patch, its place in the image. Beyond the edge, the nearest."""
        offsets = np.arange(self.size) - (self.stride == 1)
        rows, columns = (
            np.clip(offsets[:, None] + self.stride * np.arange(after), 0, before - 1)
            for before, after in zip(self.before[1:], self.shape[1:], strict=True)
        )
        places = np.arange(math.prod(self.before), dtype=np.int32).reshape(self.before)
        found = places[:, rows[:, None, :, None], columns[None, :, None, :]]
        return found.reshape(-1, self.shape[1] * self.shape[2])


def _take(x: jax.Array, sources: np.ndarray) -> jax.Array:
    return x.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
