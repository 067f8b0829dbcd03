"""Random changes of images that keep their class."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from smoothjax._validation import check_count


def crop_and_flip(
    key: jax.Array, images: ArrayLike, *, padding: int = 4, flip: bool = True
) -> jax.Array:
    """Moves each image by a few pixels and mirrors half of them, with PIX. Pass it as `augment`.

    Args:
        key: One key. Each image gets its own move.
        images: Shaped `[batch, height, width, channels]`.
        padding: The longest move along each axis. The pixels at the edge fill the gap, since a
            black border is something that test images never have.
        flip: Whether to mirror left and right. Turn it off for digits and text.
    """
    import dm_pix

    batch, margin = jnp.asarray(images), 2 * check_count("padding", padding, minimum=0)
    if batch.ndim != 4:
        raise ValueError(
            f"`images` must be shaped [batch, height, width, channels], not {batch.shape}."
        )
    _, height, width, _ = batch.shape

    def change(key: jax.Array, image: jax.Array) -> jax.Array:
        crop_key, flip_key = jax.random.split(key)
        padded = dm_pix.pad_to_size(image, height + margin, width + margin, mode="edge")
        moved = dm_pix.random_crop(crop_key, padded, image.shape)
        return jnp.asarray(dm_pix.random_flip_left_right(flip_key, moved) if flip else moved)

    return jax.vmap(change)(jax.random.split(key, len(batch)), batch)
