"""The voter for a model that runs outside JAX, where running each row alone would be too slow.

It runs whole batches, and picks some of their rows at random for `_guards.audit` to run again. The
picks come from the input's key, in a phase of their own, so the model cannot tell which they are.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from smoothjax._devices.layout import Layout
from smoothjax._guards.audit import Auditor, Audits, is_picked
from smoothjax._sampling.keys import Phase, fold_in, phase_keys
from smoothjax._sampling.noisy_rows import NoisyRows, Tickets
from smoothjax._sampling.voter import Booth
from smoothjax._voters.direct import Guarded, Proved


@dataclasses.dataclass(frozen=True)
class Audited(Guarded):
    """Runs whole batches and audits them. Its record is the `Audits` of each input."""

    def blank_record(self, size: int) -> Audits:
        return Audits.none(size)

    def evaluate(
        self, booth: Booth, record: Audits, tickets: Tickets, only_votes: bool
    ) -> tuple[jax.Array, Audits]:
        rows = booth.noisy.at(tickets)
        vote = None
        if only_votes:  # The real votes are compared, even if unsound weights will void them.
            vote = functools.partial(booth.noisy.question.tally.read, sound=jnp.bool_(True))
        # A row that only fills up the batch is no input's.
        slots = jnp.where(tickets.wanted, tickets.slots, len(record.made))
        with jax.named_scope("model"):
            auditor = Auditor.run_batch(self.guard, booth.compilation, rows, slots, vote)
            return auditor.audit(_picked(booth.noisy, tickets), record)

    def end(self, record: Audits, state: Audits, layout: Layout) -> Audits:
        return record.joined(state, layout)

    def keeps_rows_apart(self, record: Audits) -> jax.Array:
        return super().keeps_rows_apart(record) & ~record.failed

    def unchecked(self) -> Proved:
        return Proved(self.program)


def _picked(noisy: NoisyRows, tickets: Tickets) -> jax.Array:
    """Which rows to audit. The selection samples bound nothing, so they are left out."""
    stretches = noisy.question.stretches
    keys = phase_keys(noisy.batch.keys, Phase.AUDIT)[tickets.slots]
    bits = fold_in(keys, tickets.positions)[:, 0]
    # The first look that a row counts in has the fewest samples, and so needs the most audits.
    first_look = stretches.end_of(stretches.stretch_of(tickets.positions))
    picked = is_picked(bits, num_samples=first_look - stretches.selection)
    return picked & tickets.wanted & (tickets.positions >= stretches.selection)
