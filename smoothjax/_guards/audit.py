"""Checking the samples that count, for a model that runs outside JAX.

Rows are picked at random from the real batches, and run again alone. A batch of another size may
round differently, but rounding does not depend on the values of the other rows. So where the two
outputs differ, the row also runs in a whole batch of its own copies. That gives three outputs:

    in its real batch  <- the work of other rows ->  among its copies  <- rounding ->  alone

An audited row counts as it is alone. If it differs by more than rounding, it has *moved*. A model
with a jump, such as a choice between experts, moves a rare row by rounding. So a single moved row
does not refuse the model. A row has *flipped* if its vote changed and no such jump explains that.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.compilation import Compilation
from smoothjax._devices.layout import Layout
from smoothjax._guards.rounding import Rounding, gap, own_sizes, typical_lead, typical_size
from smoothjax._guards.rows import RowGuard, Rows, copies

_FEWEST_AUDITS = 64  # An input with n samples gets max(64, sqrt(n)) audits, on average.
# An input with more flipped rows, or more moved ones, gets the model refused.
_MOST_FLIPPED = 1
_MOST_MOVED = 8  # The limit is this plus a quarter of its audits.


class Audits(NamedTuple):
    """What the audits of each input have found.

    Attributes:
        made: The rows that were run again.
        moved: Those whose output differed by more than rounding.
        flipped: Those among them whose vote changed, where no jump can explain that.
        refusals: Positive once those were too many. It is a count so that replicas can add it.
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
        counts = np.zeros(size, np.int32)
        return cls._make([counts, counts, counts, counts, np.zeros(size, np.float32)])

    @property
    def failed(self) -> jax.Array:
        return (self.refusals > 0).any()

    def judged(self) -> "Audits":
        """With a refusal for each input whose findings are too many."""
        too_many_flipped = self.flipped > _MOST_FLIPPED
        too_many_moved = self.moved > _MOST_MOVED + self.made // 4
        refusals = jnp.where(too_many_flipped | too_many_moved, 1, self.refusals)
        return self._replace(refusals=refusals)

    def joined(self, own: "Audits", layout: Layout) -> "Audits":
        """Adds what every replica has found since these audits. `own` is where this one is now."""
        news = layout.total(jax.tree.map(jnp.subtract, own, self))
        news = news._replace(rounding=news.rounding / layout.replicas)  # It is no count.
        return jax.tree.map(jnp.add, self, news).judged()


def is_picked(bits: jax.Array, num_samples: jax.Array) -> jax.Array:
    """Whether to audit each row, from a random uint32 and the samples that it counts among."""
    size = num_samples.astype(jnp.float32)
    audits = jnp.maximum(jnp.sqrt(size), _FEWEST_AUDITS)
    # The chance is `audits / size`. Float32 holds the top 24 bits exactly.
    return (bits >> 8).astype(jnp.float32) * size < 2**24 * audits


class _Verdict(NamedTuple):
    """The audit of one row. `rounding` is what is now known for its input."""

    moved: jax.Array
    flipped: jax.Array
    rounding: jax.Array


class _Progress(NamedTuple):
    """How far the audits of a batch have come.

    Attributes:
        outputs: Those of the batch, with each audited row as it is alone.
        pending: Whether each row waits for its audit.
        audited: Whether it has had it.
    """

    outputs: jax.Array
    pending: jax.Array
    audited: jax.Array
    audits: Audits


@dataclasses.dataclass(frozen=True)
class Auditor:
    """One batch that has run, and the means to run its rows again.

    Attributes:
        slots: Which input each row is a copy of.
        vote: Gives the classes that rows of logits vote for. None where more than the class is
            used of an output, so that any move counts as a flip.
        outputs: The model's outputs on the batch.
        rounding: The gaps that rounding may cause in this model.
    """

    guard: RowGuard
    compilation: Compilation
    rows: Rows
    slots: jax.Array
    vote: Callable[[jax.Array], jax.Array] | None
    outputs: jax.Array
    rounding: Rounding

    @classmethod
    def run_batch(
        cls,
        guard: RowGuard,
        compilation: Compilation,
        rows: Rows,
        slots: jax.Array,
        vote: Callable[[jax.Array], jax.Array] | None,
    ) -> Self:
        """Runs the batch."""
        outputs = compilation.run(guard.batched, *rows)
        return cls(guard, compilation, rows, slots, vote, outputs, guard.rounding)

    def audit(self, picked: jax.Array, audits: Audits) -> tuple[jax.Array, Audits]:
        """Audits the picked rows, one at a time. Returns the outputs to count."""

        def goes_on(progress: _Progress) -> jax.Array:
            return progress.pending.any() & ~progress.audits.failed

        start = _Progress(self.outputs, picked, jnp.zeros_like(picked), audits)
        end = jax.lax.while_loop(goes_on, self._audit_next, start)
        return end.outputs, end.audits

    def _audit_next(self, progress: _Progress) -> _Progress:
        place = progress.pending.argmax()
        slot = self.slots[place]
        audits = progress.audits
        alone = self.guard.alone(self.compilation, self.rows.at(place)).astype(self.outputs.dtype)
        verdict = self._judge(place, alone[None], audits.rounding[slot])

        audits = audits._replace(
            made=audits.made.at[slot].add(1),
            moved=audits.moved.at[slot].add(verdict.moved.astype(jnp.int32)),
            flipped=audits.flipped.at[slot].add(verdict.flipped.astype(jnp.int32)),
            rounding=audits.rounding.at[slot].set(verdict.rounding),
        )
        audited = progress.audited.at[place].set(True)
        # What changed one vote has likely changed others of that input in the same batch.
        suspects = verdict.flipped & (self.slots == slot)
        return _Progress(
            outputs=progress.outputs.at[place].set(alone),
            pending=(progress.pending | suspects) & ~audited,
            audited=audited,
            audits=audits.judged(),
        )

    def _judge(self, place: jax.Array, alone: jax.Array, known_rounding: jax.Array) -> _Verdict:
        """Compares a row in its batch with the same row alone. Both have a batch axis of one."""
        always_rounding = self.rounding.least
        most_rounding = self.rounding.most
        in_batch = self.outputs[place][None]
        # Gaps are shares of a size. Rounding goes by the size of the outputs. But other rows have
        # no effect at all on an honest model, so theirs is measured against a smaller one.
        size = typical_size(self.outputs)
        if self.vote is None:
            strict_size = own_sizes(self.outputs)
        else:
            strict_size = jnp.clip(typical_lead(self.outputs), size / 4, size)

        def unremarkable() -> _Verdict:
            return _Verdict(jnp.bool_(False), jnp.bool_(False), known_rounding)

        def explain() -> _Verdict:
            own_copies = copies(self.rows.at(place), len(self.outputs))
            at_each_place = self.compilation.run(self.guard.batched, *own_copies)
            among_copies = at_each_place[place][None]

            # Twice what the copies show is taken for rounding, unless it is too large to be that.
            shown = gap(at_each_place, alone, strict_size).max()
            rounding = jnp.maximum(known_rounding, jnp.where(shown > most_rounding, 0, 2 * shown))
            by_other_rows = gap(in_batch, among_copies, strict_size)[0] > always_rounding + rounding
            moved = by_other_rows | (gap(in_batch, alone, size)[0] > most_rounding)

            # Whole numbers, such as one-hot classes, may jump by rounding alone. So for them, a
            # difference between places proves nothing.
            may_be_smooth = (alone % 1 != 0).any()
            by_its_place = (
                may_be_smooth & (gap(at_each_place, among_copies, size) > most_rounding).any()
            )
            # In float32, rounding is too fine to cross a jump by chance.
            flipped = moved & (by_other_rows | by_its_place | self.rounding.is_fine)
            if self.vote is not None:
                flipped &= (self.vote(in_batch) != self.vote(alone)).any()
            return _Verdict(moved, flipped, jnp.minimum(rounding, most_rounding - always_rounding))

        differs = gap(in_batch, alone, strict_size)[0] > always_rounding + known_rounding
        return jax.lax.cond(differs, explain, unremarkable)
