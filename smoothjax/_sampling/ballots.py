"""Adding a voter's outputs to the totals, so that each look sees exactly its own samples.

A row in its input's present stretch is added at once. A row that ran ahead must wait for the look
between, which may stop the input or clear its totals. Only a round of a single call runs ahead, so
it is enough to keep the readings of one call.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._devices.layout import Layout
from smoothjax._sampling.noisy_rows import Tickets
from smoothjax._sampling.question import Question
from smoothjax._sampling.voter import put_in_place


class BallotBox(NamedTuple):
    """What one replica has been given.

    Attributes:
        totals: Its part of the totals of each slot.
        readings: At its place in the latest call, that of each row that ran ahead.
    """

    totals: jax.Array
    readings: jax.Array


@dataclasses.dataclass(frozen=True)
class Teller:
    """Counts the rows that belong to the stretches that the slots are in.

    Attributes:
        sound: Whether the weights passed the check for NaN. If not, no row votes for a class.
        stretch: The stretch of each slot.
        is_open: Whether the slot takes rows now.
    """

    question: Question
    layout: Layout
    sound: jax.Array
    stretch: jax.Array
    is_open: jax.Array

    def cast(self, box: BallotBox, tickets: Tickets, outputs: jax.Array) -> BallotBox:
        """Takes the outputs of one batch."""
        readings = self.layout.own(self.question.tally.read(outputs, self.sound))
        ends = self.question.stretches.end_of(self.stretch)
        ran_ahead = tickets.wanted & (tickets.positions >= ends[tickets.slots])
        return BallotBox(
            totals=self.add(box.totals, tickets, readings),
            readings=put_in_place(box.readings, tickets, readings, ran_ahead),
        )

    def add(self, totals: jax.Array, tickets: Tickets, readings: jax.Array) -> jax.Array:
        """Adds the readings of the rows that lie in the stretch of an open slot."""
        stretches = self.question.stretches
        starts = stretches.start_of(self.stretch)
        ends = jnp.where(self.is_open, stretches.end_of(self.stretch), 0)
        positions = tickets.positions
        inside = (starts[tickets.slots] <= positions) & (positions < ends[tickets.slots])
        # A tally drops the rows whose slot is out of range.
        slots = jnp.where(tickets.wanted & inside, tickets.slots, len(totals))
        samples = (positions - stretches.selection).astype(jnp.int32)
        return self.question.tally.add(totals, slots, samples, readings)
