"""The LeNet of the randomized smoothing literature."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from smoothjax.models._base import Network, Normalize, check_shape


class LeNet(Network):
    """Two pooled 5x5 convolutions of 20 and 50 channels, and 500 hidden units (LeCun et al., 1998).

    Args:
        input_shape: Height, width and channels of one image.
        num_classes: The number of logits.
        mean: Subtracted from the noisy image: a scalar, or a value for each channel.
        std: Divides the noisy image, like `mean`.
        dtype: The type to compute in, such as `jnp.bfloat16`. The weights stay in float32.
        rngs: The keys for the first weights.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._remember(locals())
        if len(input_shape) != 3 or min(input_shape[:2]) < 16:
            raise ValueError(
                f"`input_shape` must be (height, width, channels), 16x16 or more: {input_shape}."
            )
        self.input_shape = tuple(input_shape)
        height, width = (((side - 4) // 2 - 4) // 2 for side in input_shape[:2])
        self.normalize = Normalize(mean, std, input_shape[2:])
        self.conv1 = nnx.Conv(input_shape[2], 20, (5, 5), padding="VALID", dtype=dtype, rngs=rngs)
        self.conv2 = nnx.Conv(20, 50, (5, 5), padding="VALID", dtype=dtype, rngs=rngs)
        self.hidden = nnx.Linear(height * width * 50, 500, dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(500, num_classes, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_shape(x, self.input_shape)
        x = nnx.relu(_pool(self.conv1(self.normalize(x))))
        x = nnx.relu(_pool(self.conv2(x)))
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), self.hidden.in_features))))


def _pool(x: jax.Array) -> jax.Array:
    """2x2 max pooling. On a CPU this is faster than `max_pool`, and so is its gradient."""
    height, width = (side - side % 2 for side in x.shape[1:3])
    x = jax.lax.max(x[:, 0:height:2], x[:, 1:height:2])
    return jax.lax.max(x[:, :, 0:width:2], x[:, :, 1:width:2])
