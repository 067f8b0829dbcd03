"""The bundled convolutional network for the largest radii on colour images.

It has no normalisation layers. Muon trains it as well without them, and then a step is quicker,
and the network that moves the inputs in training is the very one that is certified.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import Network, Normalize, as_matrix, dense, with_mirror_image
from smoothjax._pooling import StartsByPooling, check_pooling, pooling_that_leaves
from smoothjax._validation import Numbers

_POOLED_SIDE = 48
_VARIANCE = 2.0  # It keeps the size of the activations from layer to layer (He et al., 2015).
_RESIDUAL_VARIANCE = 0.5  # So that a stack of residual layers starts near the identity.


class DeepNet(Network, StartsByPooling):
    """Groups of convolutions with SiLU, then the mean over the image and a dense layer.

    Each group halves the image with one convolution, and goes on with residual 3x3 convolutions.
    It is slower than `FastNet`, and much more accurate where the noise leaves some detail.

    Args:
        input_shape: Height, width and channels of one image.
        num_classes: The number of logits.
        features: The channels of each group. Multiples of 32 suit int8 and accelerators.
        depths: The residual convolutions of each group.
        pooling: The side of the squares that are pooled first, as in `FastNet`. By default, the
            largest that leaves 48 pixels on the shorter side. Smaller images stay whole.
        mirror: Whether to average the logits of the image and of its mirror image, at twice the
            cost. The weights are the same either way.
        mean: Subtracted from the mean of each square: a scalar, or a value for each channel.
        std: Divides the mean of each square, like `mean`.
        dtype: The type of the convolutions, such as `jnp.bfloat16`. Weights and logits stay in
            float32.
        rngs: The random keys that initialise the weights.

    Examples:
        >>> from flax import nnx
        >>> model = sj.models.DeepNet((32, 32, 3), 10, rngs=nnx.Rngs(0))
        >>> jax.eval_shape(lambda x: model(x), jnp.zeros((5, 32, 32, 3))).shape
        (5, 10)
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        features: Sequence[int] = (32, 96, 192),
        depths: Sequence[int] = (0, 2, 1),
        pooling: int | None = None,
        mirror: bool = False,
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        pooling = pooling_that_leaves(_POOLED_SIDE, input_shape) if pooling is None else pooling
        self._remember(locals())
        check_pooling(input_shape, pooling)
        if not len(features) == len(depths) > 0:
            raise ValueError(
                f"`features` and `depths` need one number for each group: {features}, {depths}."
            )
        self.input_shape = tuple(map(int, input_shape))
        self.pooling = int(pooling)
        self.mirror = mirror
        channels = self.input_shape[2]
        self.normalize = Normalize(mean, std, (channels,))

        def convolution(inputs: int, outputs: int, size: int, *, halves: bool) -> nnx.Conv:
            variance = _VARIANCE if halves else _RESIDUAL_VARIANCE
            draw = as_matrix(nnx.initializers.variance_scaling(variance, "fan_in", "normal"))
            return nnx.Conv(
                inputs,
                outputs,
                (size, size),
                strides=2 if halves else 1,
                padding=1,
                kernel_init=draw,
                dtype=dtype,
                rngs=rngs,
            )

        self.groups: nnx.List = nnx.List()
        for width, depth in zip(features, depths, strict=True):
            size = 3 if self.groups else 4  # With 4, the first layer sees each pixel equally often.
            first = convolution(channels, width, size, halves=True)
            others = [convolution(width, width, 3, halves=False) for _ in range(depth)]
            self.groups.append(nnx.List([first, *others]))
            channels = width
        self.head = dense(channels, num_classes, None, rngs)

    def after_pooling(self, x: jax.Array) -> jax.Array:
        # `pool` gives the mean of each square times its side.
        x = self.normalize(x * (1 / self.pooling))
        return with_mirror_image(self._logits, x) if self.mirror else self._logits(x)

    def _logits(self, x: jax.Array) -> jax.Array:
        for first, *others in self.groups:
            x = nnx.silu(first(x))
            for layer in others:
                x = x + nnx.silu(layer(x))
        if x.dtype == jnp.bfloat16:  # As in `ResNet`, for a user who calls the network directly.
            x = jax.lax.optimization_barrier(x)
        return self.head(x.astype(jnp.float32).mean((1, 2)))
