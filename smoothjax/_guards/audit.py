"""Checking the samples that count, for a model that runs outside JAX.

Rows are picked at random from the real batches, and run again alone. A batch of another size may
round differently, but rounding does not depend on the values of the other rows. So where the two
outputs differ, the row also runs in a whole batch of its own copies. What differs there from the
row alone is rounding, up to a limit. What differs from the real batch is the work of other rows.

A row whose output has *moved* beyond rounding counts with its output alone. A model with a jump,
such as a choice between experts, moves a rare row by rounding, so one is not enough to refuse it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._devices.layout import Layout
from smoothjax._guards.rounding import gap
from smoothjax._guards.rows import RowGuard, Rows, copies
from smoothjax._program.interpreter import Interpreter

_FEWEST = 64  # Audits of an input, on average. From 4,096 samples on, their root is more.
_MOST_FLIPPED = 1
_MOST_MOVED = 8  # Besides a quarter of the audits.


class Audits(NamedTuple):
    """What the audits of each input have found.

    Attributes:
        made: The rows that were run again.
        moved: Those whose output differed by more than rounding.
        flipped: Those among them whose vote changed, for a reason that cannot be their place.
        rounding: The gap that rounding is known to explain.
    """

    made: jax.Array
    moved: jax.Array
    flipped: jax.Array
    rounding: jax.Array

    @classmethod
    def none(cls, size: int) -> "Audits":
        """Before any audit, on the host."""
        return cls._make(np.zeros(size, dtype) for dtype in (*[np.int32] * 3, np.float32))

    @property
    def failed(self) -> jax.Array:
        return ((self.flipped > _MOST_FLIPPED) | (self.moved > _MOST_MOVED + self.made // 4)).any()

    def joined(self, own: "Audits", layout: Layout) -> "Audits":
        """Joins what each replica has found since these audits."""
        news = layout.total(jax.tree.map(jnp.subtract, own, self))
        return jax.tree.map(jnp.add, self, news._replace(rounding=news.rounding / layout.replicas))


def is_picked(bits: jax.Array, num_samples: jax.Array) -> jax.Array:
    """Whether to audit each row, from a random uint32 and the most samples that it counts among."""
    size = num_samples.astype(jnp.float32)
    return (bits >> 8).astype(jnp.float32) * size < 2**24 * jnp.maximum(jnp.sqrt(size), _FEWEST)


def audit(
    guard: RowGuard,
    run: Interpreter,
    rows: Rows,
    slots: jax.Array,
    picked: jax.Array,
    vote: Callable[[jax.Array], jax.Array],
    audits: Audits,
) -> tuple[jax.Array, Audits]:
    """Runs a batch, and audits the picked rows. Returns the outputs to count.

    Args:
        slots: Which input each row is a copy of.
        vote: Reduces each row of outputs to what is counted.
    """
    batch, (least, most, is_fine) = run(guard.batched, *rows), guard.rounding

    def check(carry: tuple[jax.Array, jax.Array, Audits]) -> tuple[jax.Array, jax.Array, Audits]:
        outputs, turns, audits = carry
        place = turns.argmax()
        row, slot, counted = rows.at(place), slots[place], batch[place][None]
        alone, known = guard.alone(run, row).astype(batch.dtype)[None], audits.rounding[slot]

        def explain() -> tuple[jax.Array, jax.Array, jax.Array]:
            among_copies = run(guard.batched, *copies(row, len(batch)))
            by_place = gap(among_copies, alone, batch).max()
            rounding = jnp.maximum(known, jnp.where(by_place > most, 0, 2 * by_place))
            by_others = gap(counted, among_copies[place][None], batch)[0] > least + rounding
            moved = by_others | (gap(counted, alone, batch)[0] > most)
            flipped = moved & (by_others | is_fine) & (vote(counted) != vote(alone)).any()
            return moved, flipped, jnp.minimum(rounding, most - least)

        moved, flipped, rounding = jax.lax.cond(
            gap(counted, alone, batch)[0] > least + known, explain, lambda: (False, False, known)
        )
        counts = (
            x.at[slot].add(jnp.int32(n))
            for x, n in zip(audits[:3], (1, moved, flipped), strict=True)
        )
        # What changed one vote has likely changed others in the same batch.
        turns = jnp.where(flipped & (slots == slot) & (turns == 0), 1, turns).at[place].set(-1)
        outputs = outputs.at[place].set(jnp.where(moved, alone, counted)[0])
        return outputs, turns, Audits._make([*counts, audits.rounding.at[slot].set(rounding)])

    # A row's turn is 1 while it waits for its audit, and -1 after it.
    start = batch, picked.astype(jnp.int32), audits
    outputs, _, audits = jax.lax.while_loop(lambda c: (c[1] > 0).any() & ~c[2].failed, check, start)
    return outputs, audits
