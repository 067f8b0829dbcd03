"""The rows that wait for a later stage of a cascade.

Noise depends only on a row's slot and position, so a queue keeps those, and not the noisy input.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp


class Waiting(NamedTuple):
    """Some rows. The slot of an empty one is out of range.

    Attributes:
        places: Where each was in its call of the first stage.
        logits: Those of the stage that passed it on.
    """

    slots: jax.Array
    positions: jax.Array
    places: jax.Array
    logits: jax.Array


class Queue(NamedTuple):
    """The first `length` of the rows are waiting."""

    rows: Waiting
    length: jax.Array

    @classmethod
    def empty(cls, room: int, classes: int) -> Self:
        numbers = (jnp.zeros(room, dtype) for dtype in (jnp.int32, jnp.uint32, jnp.int32))
        return cls(Waiting._make([*numbers, jnp.zeros((room, classes), jnp.float32)]), jnp.int32(0))

    def push(self, new: Waiting, chosen: jax.Array) -> "Queue":
        """Adds the chosen rows. There must be room for them."""
        ends = self.length + jnp.cumsum(chosen, dtype=jnp.int32)
        at = jnp.where(chosen, ends - 1, len(self.rows.slots))
        rows = jax.tree.map(lambda old, x: old.at[at].set(x, mode="drop"), self.rows, new)
        return Queue(rows, ends[-1])

    def pop(self, size: int) -> tuple["Queue", Waiting, jax.Array]:
        """Takes the last rows, and says which are real. If too few wait, one of them repeats."""
        at = self.length - 1 - jnp.arange(size, dtype=jnp.int32)
        rows = jax.tree.map(lambda x: x[jnp.maximum(at, 0)], self.rows)
        return Queue(self.rows, jnp.maximum(self.length - size, 0)), rows, at >= 0
