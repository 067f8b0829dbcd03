"""A cheap convolutional network for small images, whose kernels are stored as dense layers."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import (
    Network,
    Normalize,
    check_shape,
    count_patches,
    dense,
    dense_layers,
)
from smoothjax._validation import Numbers

_PATCH = 4
_STRIDES = (2, 3)


class ConvNet(Network):
    """Two 4x4 convolutions, of strides 2 and 3, and then dense layers, with SiLU.

    It is slower than `BandNet`, and more accurate where the noise is weak enough to leave fine
    detail. On 28x28 grey images, the default sizes cost 694,000 multiply-adds.

    Args:
        input_shape: Height, width and channels of one image.
        num_classes: The number of logits.
        features: The output channels of the two convolutions.
        hidden: The widths of the dense layers.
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
        features: Sequence[int] = (24, 64),
        hidden: Sequence[int] = (192, 192),
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._remember(locals())
        if len(input_shape) != 3 or len(features) != 2:
            raise ValueError(
                "`input_shape` must be (height, width, channels), and `features` two numbers, "
                f"not {input_shape} and {features}."
            )
        self.input_shape = tuple(input_shape)
        height, width, channels = input_shape
        self.normalize = Normalize(mean, std, (channels,))
        # The kernels are kept as matrices, which is what Muon works on.
        first = dense(_PATCH**2 * channels, features[0], dtype, rngs)
        second = dense(_PATCH**2 * features[0], features[1], dtype, rngs)
        self.convolutions = nnx.List([first, second])
        for stride in _STRIDES:
            height = count_patches(height, _PATCH, stride)
            width = count_patches(width, _PATCH, stride)
        self.layers = dense_layers(
            [height * width * features[1], *hidden, num_classes], dtype, rngs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        check_shape(x, self.input_shape)
        x = self.normalize(x)
        for layer, stride in zip(self.convolutions, _STRIDES, strict=True):
            x = nnx.silu(_convolve(layer, x, stride))
        x = x.reshape(len(x), self.layers[0].in_features)
        for layer in self.layers[:-1]:
            x = nnx.silu(layer(x))
        return self.layers[-1](x)


def _convolve(layer: nnx.Linear, x: jax.Array, stride: int) -> jax.Array:
    """Applies the layer to each patch. Zeros fill a patch that reaches past the edge."""
    assert layer.bias is not None
    x, kernel, bias = layer.promote_dtype(
        (x, layer.kernel[...], layer.bias[...]), dtype=layer.dtype
    )
    kernel = kernel.reshape(_PATCH, _PATCH, -1, layer.out_features)
    padding = []
    for side in x.shape[1:3]:
        covered = (count_patches(side, _PATCH, stride) - 1) * stride + _PATCH
        padding.append((0, covered - side))
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
    return x + bias
