"""The rows that wait for a later stage of a cascade.

A row can be made again from its ticket, so a queue keeps tickets, and no noisy inputs. XLA needs
fixed shapes, so it is an array with room to spare, and a length. The last rows in are the first
out, since their order does not matter.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from smoothjax._sampling.noisy_rows import Tickets


class Waiting(NamedTuple):
    """Some rows, with the logits of the stage that passed them on."""

    tickets: Tickets
    logits: jax.Array


class Queue(NamedTuple):
    """The first `length` of the rows are waiting."""

    rows: Waiting
    length: jax.Array

    @classmethod
    def empty(cls, room: int, classes: int) -> Self:
        tickets = Tickets(
            slots=jnp.zeros(room, jnp.int32),
            positions=jnp.zeros(room, jnp.uint32),
            wanted=jnp.zeros(room, bool),
            places=jnp.zeros(room, jnp.int32),
        )
        return cls(Waiting(tickets, jnp.zeros((room, classes), jnp.float32)), jnp.int32(0))

    def push(self, new: Waiting) -> "Queue":
        """Adds the wanted rows. There must be room for them."""
        chosen = new.tickets.wanted
        if new.tickets.places is None:  # They now leave the engine's call.
            places = jnp.arange(len(chosen), dtype=jnp.int32)
            new = new._replace(tickets=new.tickets._replace(places=places))
        lengths = self.length + jnp.cumsum(chosen, dtype=jnp.int32)
        room = len(self.rows.logits)
        targets = jnp.where(chosen, lengths - 1, room)  # Out of range, and so dropped.

        def written(old: jax.Array, values: jax.Array) -> jax.Array:
            return old.at[targets].set(values.astype(old.dtype), mode="drop")

        return Queue(jax.tree.map(written, self.rows, new), lengths[-1])

    def pop(self, size: int) -> tuple["Queue", Waiting]:
        """Takes a batch. If too few rows wait, one of them repeats to fill it up."""
        sources = self.length - 1 - jnp.arange(size, dtype=jnp.int32)
        rows = jax.tree.map(lambda array: array[jnp.maximum(sources, 0)], self.rows)
        rows = rows._replace(tickets=rows.tickets._replace(wanted=sources >= 0))
        return Queue(self.rows, jnp.maximum(self.length - size, 0)), rows
