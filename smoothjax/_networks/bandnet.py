"""A cheap network for small, centred images: one dense layer is shared by bands of rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import Network, Normalize, check_shape, dense, dense_layers
from smoothjax._validation import Numbers


class BandNet(Network):
    """One convolution over bands of whole rows, and then dense layers, with SiLU.

    A band is contiguous in memory, so the convolution is a plain matrix product, which is fast on
    a CPU. On 28x28 grey images, the default sizes cost 345,000 multiply-adds.

    Args:
        input_shape: Height, width and channels of one image.
        num_classes: The number of logits.
        band: The rows in a band. Neighbouring bands overlap by half.
        features: The outputs for each band.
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
        band: int = 8,
        features: int = 96,
        hidden: Sequence[int] = (256, 256),
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._remember(locals())
        if len(input_shape) != 3 or not 2 <= band <= input_shape[0]:
            raise ValueError(
                "`input_shape` must be (height, width, channels), and `band` from 2 to the "
                f"height, not {input_shape} and {band}."
            )
        self.input_shape = tuple(input_shape)
        height, width, channels = input_shape
        # The last band ends at the bottom, so that every row is seen.
        rows = (*range(0, height - band, band // 2), height - band)
        self.starts = tuple(row * width * channels for row in rows)  # In the flattened image.
        self.normalize = Normalize(mean, std, (channels,))
        self.bands = dense(band * width * channels, features, dtype, rngs)
        self.layers = dense_layers([len(rows) * features, *hidden, num_classes], dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_shape(x, self.input_shape)
        size = len(x)
        length = self.bands.in_features
        x = self.normalize(x).reshape(size, self.starts[-1] + length)
        x = jnp.concatenate([x[:, start : start + length] for start in self.starts], axis=1)
        x = self.bands(x.reshape(-1, length)).reshape(size, self.layers[0].in_features)
        for layer in self.layers:
            x = layer(nnx.silu(x))
        return x
