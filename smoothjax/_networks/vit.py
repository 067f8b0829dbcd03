"""The vision transformer, plain and as DINOv2 has it.

An image is resized and cut into patches, each of which becomes a token. Blocks of attention mix
those with a class token, from which the head reads the logits.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.heads import demand_trained
from smoothjax._networks.network import (
    Attention,
    Network,
    Normalize,
    check_pixels,
    check_shape,
    dense,
)
from smoothjax._validation import Numbers, check_count


class ViT(Network):
    """A vision transformer (Dosovitskiy et al., 2021), for `[batch, height, width, channels]`.

    Images of any size are resized inside the model, after the noise, and are never cropped.
    `pretrained_vit` gives one with weights. Its `blocks` and its `head` can be trained separately.

    Args:
        num_classes: The number of logits.
        image_size: The side of the square that images are resized to.
        patch_size: The side of a patch. It must divide `image_size`.
        width: The features of a token.
        depth: The number of blocks.
        heads: The heads of attention in a block.
        hidden: The width of a block's hidden layer.
        dinov2: Whether to scale each block's outputs, and give the head the mean of the patches
            as well as the class token, as Oquab et al. (2024) do.
        epsilon: Added to the variance in layer normalisation.
        bicubic: Whether images are resized by bicubic interpolation, instead of bilinear.
        channels: The channels of the images.
        mean: Subtracted from the noisy image: a scalar, or a value for each channel.
        std: Divides the noisy image, like `mean`.
        dtype: The type to multiply in, such as `jnp.bfloat16`. Weights and logits stay in float32.
        rngs: The random keys that initialise the weights.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        image_size: int = 224,
        patch_size: int = 16,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        hidden: int = 3072,
        dinov2: bool = False,
        epsilon: float = 1e-6,
        bicubic: bool = False,
        channels: int = 3,
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._remember(locals())
        if check_count("image_size", image_size) % check_count("patch_size", patch_size):
            raise ValueError(
                f"`image_size` must be a multiple of the patch size, {patch_size}, but is "
                f"{image_size}."
            )
        self._side = image_size // patch_size  # In patches.
        self._patch_size = patch_size
        self._dinov2 = dinov2
        self._interpolation = "bicubic" if bicubic else "bilinear"
        self.normalize = Normalize(mean, std, (channels,))
        self.patches = dense(channels * patch_size**2, width, dtype, rngs)
        self.token = nnx.Param(jnp.zeros((1, 1, width), jnp.float32))
        shape = (1, 1 + self._side**2, width)
        self.positions = nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, jnp.float32))
        self.blocks = nnx.List(
            _Block(width, heads, hidden, dinov2, epsilon, dtype, rngs) for _ in range(depth)
        )
        self.norm = _layer_norm(width, epsilon, rngs)
        self.head = dense(2 * width if dinov2 else width, num_classes, None, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        demand_trained(self.head)
        x = self._embed(x)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        summary = x[:, 0]
        if self._dinov2:
            summary = jnp.hstack([summary, x[:, 1:].mean(1)])
        return self.head(summary)

    def _embed(self, x: jax.Array) -> jax.Array:
        """The class token, and then a token for each patch."""
        channels = self.normalize.mean.size
        side = self._side
        patch = self._patch_size
        check_shape(x, (None, None, channels))
        check_pixels(x)
        batch = len(x)
        size = side * patch
        x = jax.image.resize(self.normalize(x), (batch, size, size, channels), self._interpolation)
        x = x.reshape(batch, side, patch, side, patch, channels).swapaxes(2, 3)
        x = self.patches(x.reshape(batch, side**2, self.patches.in_features))
        token = jnp.broadcast_to(self.token[...].astype(x.dtype), (batch, 1, x.shape[-1]))
        return jnp.concatenate([token, x], axis=1) + self.positions[...]


class _Block(nnx.Module):
    """Attention and then two dense layers, each beside a shortcut."""

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        scaled: bool,
        epsilon: float,
        dtype: DTypeLike | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm1 = _layer_norm(width, epsilon, rngs)
        self.norm2 = _layer_norm(width, epsilon, rngs)
        self.attention = Attention(width, heads, dtype, rngs)
        self.fc1 = nnx.Linear(width, hidden, dtype=dtype, rngs=rngs)
        self.fc2 = nnx.Linear(hidden, width, dtype=dtype, rngs=rngs)
        self.gain1 = nnx.Param(jnp.ones(width, jnp.float32)) if scaled else None
        self.gain2 = nnx.Param(jnp.ones(width, jnp.float32)) if scaled else None

    def __call__(self, x: jax.Array) -> jax.Array:
        x += _scale(self.gain1, self.attention(self.norm1(x)))
        hidden = _gelu(self.fc1(self.norm2(x)))
        return x + _scale(self.gain2, self.fc2(hidden))


def _layer_norm(width: int, epsilon: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance is a difference of two means, which loses digits. PyTorch's is not.
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def _scale(gain: nnx.Param | None, x: jax.Array) -> jax.Array:
    return x if gain is None else gain[...][None, None] * x


def _gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. JAX's own goes through `erfc`, which is slower on a CPU."""
    return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))
