"""Random shifts and mirror images, which give a network more pictures to learn from."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._validation import Context, check_count, is_channels_first

Augment = Callable[[jax.Array, jax.Array], jax.Array]  # From a key and a batch.


def crop_and_flip(
    key: jax.Array, images: ArrayLike, *, padding: int = 4, flip: bool = True, share: float = 1.0
) -> jax.Array:
    """Moves each image by a few pixels and mirrors half of them. Pass it as `augment`.

    Args:
        key: One key. Each image gets its own move.
        images: Shaped `[batch, height, width, channels]`.
        padding: The longest move along each axis. The pixels at the edge fill the gap, since a
            black border is something that test images never have.
        flip: Whether to mirror left and right. Turn it off for digits and text.
        share: The share of the images that are changed. A small one suits centred images.
    """
    batch = jnp.asarray(images)
    padding = check_count("padding", padding, minimum=0)
    if batch.ndim != 4 or is_channels_first(batch.shape):
        raise ValueError(
            f"`images` must be shaped [batch, height, width, channels], not {batch.shape}. For "
            "channels first, use `jnp.moveaxis` before and after."
        )
    if not 0 <= share <= 1:
        raise ValueError(f"`share` must be from 0 to 1, not {share}.")

    keys = jax.random.split(key, len(batch))
    changed = jax.vmap(lambda key, image: _moved(key, image, padding, flip))(keys, batch)
    if share == 1:
        return changed
    choice_key = jax.random.fold_in(key, len(batch))
    chosen = jax.random.bernoulli(choice_key, share, (len(batch), 1, 1, 1))
    return jnp.where(chosen, changed, batch)


def _moved(key: jax.Array, image: jax.Array, padding: int, flip: bool) -> jax.Array:
    """One image, shifted and perhaps mirrored."""
    height, width, channels = image.shape
    crop_key, flip_key = jax.random.split(key)

    def offset(key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (), 0, 2 * padding + 1)

    # There is a key for each of the three axes. A stored training resumes with these same draws.
    down, right, _ = jax.vmap(offset)(jax.random.split(crop_key, 3)) - padding
    rows = jnp.clip(jnp.arange(height) + down, 0, height - 1)
    columns = jnp.clip(jnp.arange(width) + right, 0, width - 1)
    is_mirrored = flip & jax.random.bernoulli(flip_key)
    columns = jnp.where(is_mirrored, columns[::-1], columns)

    # One gather is several times as fast as padding, slicing and reversing.
    places = rows[:, None] * width + columns[None]
    pixels = image.reshape(height * width, channels)
    return pixels.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def check_augment(augment: Augment, inputs: jax.Array, context: Context) -> None:
    """Refuses to move images away from a context that has an entry for each of their pixels."""
    pixels = inputs.shape[1:3]
    has_pixels = any(np.shape(leaf)[1:3] == pixels for leaf in jax.tree.leaves(context))
    unwrapped = getattr(augment, "func", augment)  # It may be a `functools.partial`.
    if has_pixels and unwrapped is crop_and_flip:
        raise ValueError(
            "`crop_and_flip` would move the images but not their `context`, which has an entry for "
            "each pixel. Augment both in an iterable of batches."
        )
