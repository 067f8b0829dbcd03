"""The LeNet of the randomized smoothing literature, with its pooling arranged for a CPU."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import Network, Normalize, as_matrix, check_shape, dense
from smoothjax._validation import Numbers


class LeNet(Network):
    """Two pooled 5x5 convolutions of 20 and 50 channels, and 500 hidden units (LeCun et al., 1998).

    Args:
        input_shape: Height, width and channels of one image.
        num_classes: The number of logits.
        mean: Subtracted from the noisy image: a scalar, or a value for each channel.
        std: Divides the noisy image, like `mean`.
        dtype: The type to multiply in, such as `jnp.bfloat16`. Weights and logits stay in float32.
        rngs: The random keys that initialise the weights.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._remember(locals())
        if len(input_shape) != 3 or min(input_shape[:2]) < 16:
            raise ValueError(
                "`input_shape` must be (height, width, channels), and 16x16 or more, not "
                f"{input_shape}."
            )
        self.input_shape = tuple(input_shape)
        height, width, channels = input_shape
        self.normalize = Normalize(mean, std, (channels,))
        self.conv1 = _convolution(channels, 20, dtype, rngs)
        self.conv2 = _convolution(20, 50, dtype, rngs)
        self.hidden = dense(_final_side(height) * _final_side(width) * 50, 500, dtype, rngs)
        self.head = dense(500, num_classes, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_shape(x, self.input_shape)
        x = nnx.relu(_pooled_convolution(self.conv1, self.normalize(x)))
        x = nnx.relu(_pool(self.conv2(x)))
        x = x.reshape(len(x), self.hidden.in_features)
        return self.head(nnx.relu(self.hidden(x)))


def _convolution(inputs: int, outputs: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> nnx.Conv:
    initializer = as_matrix(nnx.initializers.lecun_normal())
    return nnx.Conv(
        inputs, outputs, (5, 5), padding="VALID", kernel_init=initializer, dtype=dtype, rngs=rngs
    )


def _final_side(side: int) -> int:
    """Each of the two convolutions takes off 4 pixels, and its pooling halves the rest."""
    return ((side - 4) // 2 - 4) // 2


def _pool(x: jax.Array) -> jax.Array:
    """2x2 max pooling. On a CPU this is faster than `max_pool`, and so is its gradient."""
    height, width = (side - side % 2 for side in x.shape[1:3])
    x = jax.lax.max(x[:, 0:height:2], x[:, 1:height:2])
    return jax.lax.max(x[:, :, 0:width:2], x[:, :, 1:width:2])


def _pooled_convolution(conv: nnx.Conv, x: jax.Array) -> jax.Array:
    """`_pool(conv(x))`, with the four positions of each pool as channels of one 6x6 convolution.

    An image has so few channels that gathering its patches costs more than multiplying them. This
    gathers a quarter as many.
    """
    assert conv.bias is not None
    x, kernel, bias = conv.promote_dtype((x, conv.kernel[...], conv.bias[...]), dtype=conv.dtype)
    shifts = [
        ((down, 1 - down), (right, 1 - right), (0, 0), (0, 0))
        for down in (0, 1)
        for right in (0, 1)
    ]
    kernel = jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], axis=-1)
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, kernel, (2, 2), "VALID", dimension_numbers=layout)
    places = (x[..., place * len(bias) : (place + 1) * len(bias)] for place in range(4))
    return functools.reduce(jnp.maximum, places) + bias
