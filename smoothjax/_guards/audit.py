"""Checking the samples that count, for a model that runs outside JAX.

Rows are picked at random from the real batches, and run again alone. A batch of another size may
round differently, but rounding does not depend on the values of the other rows. So where the two
outputs differ, the row also runs in a whole batch of its own copies. What differs there from the
row alone is rounding, up to a limit. What differs from the real batch is the work of other rows.

An audited row counts as it is alone. If it differs by more than rounding, it has *moved*. A model
with a jump, such as a choice between experts, moves a rare row by rounding, so one is no refusal.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._devices.layout import Layout
from smoothjax._guards.rounding import gap, own_sizes, typical_lead, typical_size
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
        flipped: Those among them whose vote changed, where no jump can explain that.
        refusals: Positive once those were too many.
        rounding: The gap that rounding is known to explain.
    """

    made: jax.Array
    moved: jax.Array
    flipped: jax.Array
    refusals: jax.Array
    rounding: jax.Array

    @classmethod
    def none(cls, size: int) -> "Audits":
        """Before any audit, on the host."""
        return cls._make(np.zeros(size, dtype) for dtype in (*[np.int32] * 4, np.float32))

    @property
    def failed(self) -> jax.Array:
        return (self.refusals > 0).any()

    def judged(self) -> "Audits":
        many = (self.flipped > _MOST_FLIPPED) | (self.moved > _MOST_MOVED + self.made // 4)
        return self._replace(refusals=jnp.where(many, 1, self.refusals))

    def joined(self, own: "Audits", layout: Layout) -> "Audits":
        """Joins what each replica has found since these audits."""
        news = layout.total(jax.tree.map(jnp.subtract, own, self))
        news = news._replace(rounding=news.rounding / layout.replicas)
        return jax.tree.map(jnp.add, self, news).judged()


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
    vote: Callable[[jax.Array], jax.Array] | None,
    audits: Audits,
) -> tuple[jax.Array, Audits]:
    """Runs a batch, and audits the picked rows. Returns the outputs to count.

    Args:
        slots: Which input each row is a copy of.
        vote: Gives the classes that rows of logits vote for. None for outputs of other kinds.
    """
    batch, (least, most, is_fine) = run(guard.batched, *rows), guard.rounding

    def check(carry: tuple[jax.Array, jax.Array, Audits]) -> tuple[jax.Array, jax.Array, Audits]:
        outputs, turns, audits = carry
        place, size = turns.argmax(), typical_size(batch)
        row, slot, batched = rows.at(place), slots[place], batch[place][None]
        alone, known = guard.alone(run, row).astype(batch.dtype)[None], audits.rounding[slot]
        # Other rows have no effect at all on an honest model, so theirs is measured more finely.
        sizes = jnp.clip(typical_lead(batch), size / 4, size) if vote else own_sizes(batch)

        def explain() -> tuple[jax.Array, jax.Array, jax.Array]:
            everywhere = run(guard.batched, *copies(row, len(batch)))
            here, shown = everywhere[place][None], gap(everywhere, alone, sizes).max()
            rounding = jnp.maximum(known, jnp.where(shown > most, 0, 2 * shown))
            by_others = gap(batched, here, sizes)[0] > least + rounding
            moved = by_others | (gap(batched, alone, size)[0] > most)
            # Outputs that are whole numbers, such as one-hot classes, have a jump at each boundary.
            by_place = (gap(everywhere, here, size) > most).any() & (alone % 1 != 0).any()
            flipped = moved & (by_others | by_place | is_fine)
            flipped &= (vote(batched) != vote(alone)).any() if vote else True
            return moved, flipped, jnp.minimum(rounding, most - least)

        differs = gap(batched, alone, sizes)[0] > least + known
        moved, flipped, rounding = jax.lax.cond(differs, explain, lambda: (False, False, known))
        audits = audits._replace(
            made=audits.made.at[slot].add(1),
            moved=audits.moved.at[slot].add(moved.astype(jnp.int32)),
            flipped=audits.flipped.at[slot].add(flipped.astype(jnp.int32)),
            rounding=audits.rounding.at[slot].set(rounding),
        )
        # What changed one vote has likely changed others in the same batch.
        turns = jnp.where(flipped & (slots == slot) & (turns == 0), 1, turns).at[place].set(-1)
        return outputs.at[place].set(alone[0]), turns, audits.judged()

    # A row's turn is 1 while it waits for its audit, and -1 after it.
    start = batch, picked.astype(jnp.int32), audits
    outputs, _, audits = jax.lax.while_loop(lambda c: (c[1] > 0).any() & ~c[2].failed, check, start)
    return outputs, audits
