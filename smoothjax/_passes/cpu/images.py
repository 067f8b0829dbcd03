"""Padding and interleaving images shaped `[batch, height, width, channels]`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def padded(images: jax.Array, padding: Sequence[tuple[int, int]], fill: float = 0) -> jax.Array:
    """With so many pixels before and after each side. A negative number crops."""
    spatial = [(before, after, 0) for before, after in padding]
    return jax.lax.pad(images, jnp.asarray(fill, images.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])


def interleaved(parts: Sequence[Sequence[jax.Array]]) -> jax.Array:
    """The images whose blocks of pixels have `parts[row][column]` at that place in each block."""
    batch, rows, columns, channels = parts[0][0].shape
    # Joined on the last axis and stored, each part is copied in whole lines of memory. XLA would
    # otherwise decide for each entry which part it comes from.
    stored = jax.lax.optimization_barrier
    lines = [stored(jnp.concatenate(line, -1)).reshape(batch, rows, -1) for line in parts]
    whole = stored(jnp.concatenate(lines, -1))
    return whole.reshape(batch, rows * len(parts), columns * len(parts[0]), channels)
