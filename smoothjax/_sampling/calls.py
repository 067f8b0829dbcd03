"""The calls of a job's members, and what they add to the totals.

The later members of a cascade each have a queue, and run whenever it holds a batch. All queues are
emptied before a pause or a look.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._guards.audit import Audits, audit, is_picked
from smoothjax._guards.rows import Rows
from smoothjax._sampling.forward import Forward
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import Phase, fold_in, phase_keys
from smoothjax._sampling.queues import Queue, Waiting
from smoothjax._sampling.tally import Votes
from smoothjax._staged import lead_of, mixed


class Call(NamedTuple):
    """The rows of one model call on one replica. The slot of an empty row is out of range."""

    slots: jax.Array
    positions: jax.Array
    readings: jax.Array


class Work(NamedTuple):
    """What one replica has done since the round began or went on.

    Attributes:
        last: The last call of the first member, which alone can have run ahead.
    """

    totals: jax.Array
    audits: tuple[Audits | None, ...]
    last: Call
    queues: tuple[Queue, ...]
    reached: jax.Array


class Open(NamedTuple):
    """The stretch of each slot, and whether it takes rows now."""

    stretch: jax.Array
    takes: jax.Array


@dataclasses.dataclass(frozen=True)
class Calls:
    """The members of a job, ready to run on the inputs in the slots."""

    job: Job
    forwards: tuple[Forward, ...]
    keys: jax.Array
    sound: jax.Array

    def cascade(
        self,
        open_: Open,
        work: Work,
        call: Callable[[jax.Array, Work], Work],
        calls: jax.Array,
        budget: jax.Array | None,
    ) -> tuple[Work, jax.Array, jax.Array]:
        """Alternates the first member's calls with the others'. The last turn empties the queues.

        Returns the work, the calls of the first member, and the cost of all.
        """
        layout = self.job.layout

        def turn(carry: tuple) -> tuple:
            work, made, spent, _ = carry
            more = (made < calls) & (True if budget is None else spent < budget)
            work, cost = jax.lax.cond(more, call, lambda _, work: work, made, work), jnp.uint32(0)
            for number, member in enumerate(self.job.members[1:], 1):
                fewest = jnp.where(more, member.program.rows, 1)
                work, served = self._serve(number, open_, work, fewest)
                cost += served * member.cost
            if budget is not None:  # The replicas must agree on when to pause.
                spent += layout.total(cost) // layout.replicas
            return work, made + more.astype(made.dtype), spent + more.astype(made.dtype), more

        start = work, jnp.uint32(0), jnp.uint32(0), jnp.bool_(True)
        return jax.lax.while_loop(lambda carry: carry[3], turn, start)[:3]

    def _serve(
        self, number: int, open_: Open, work: Work, fewest: jax.Array
    ) -> tuple[Work, jax.Array]:
        """Runs a later member while so many rows wait for it. Also returns the number of calls."""
        forward, size = self.forwards[number], self.job.members[number].program.rows

        def call(carry: tuple[Work, jax.Array]) -> tuple[Work, jax.Array]:
            work, served = carry
            queue, rows, real = work.queues[number - 1].pop(size)
            slots = jnp.where(real, rows.slots, len(self.keys))
            work = work._replace(
                queues=_replaced(work.queues, number - 1, queue),
                reached=work.reached.at[slots, number - 1].add(1, mode="drop"),
            )
            noisy = forward.rows(rows.slots, forward.draw(rows.slots, rows.positions))
            work, made = self.member(number, open_, work, noisy, slots, rows.positions, rows)
            # A row of the last call may have run ahead. It is then added after the look.
            last, at = work.last, rows.places
            same = real & (last.slots[at] == slots) & (last.positions[at] == rows.positions)
            at = jnp.where(same, at, len(last.slots))
            last = last._replace(readings=last.readings.at[at].set(made.readings, mode="drop"))
            return work._replace(last=last), served + 1

        return jax.lax.while_loop(
            lambda carry: carry[0].queues[number - 1].length >= fewest, call, (work, jnp.uint32(0))
        )

    def member(
        self,
        number: int,
        open_: Open,
        work: Work,
        noisy: Rows,
        slots: jax.Array,
        positions: jax.Array,
        waited: Waiting | None,
    ) -> tuple[Work, Call]:
        """Runs a member on a batch. It adds the rows that it answers, and queues the others."""
        member, answered = self.job.members[number], slots
        outputs, audits = self._model(number, noisy, slots, positions, work.audits[number])
        if len(self.job.members) > 1:
            outputs = mixed(waited and waited.logits, outputs, member.averaged)
        if member.margin is not None:
            doubtful = ~(lead_of(outputs) >= member.margin) & (slots < len(self.keys))
            places = waited.places if waited else jnp.arange(len(slots), dtype=jnp.int32)
            rows = Waiting(slots.astype(jnp.int32), positions, places, outputs)
            queues = _replaced(work.queues, number, work.queues[number].push(rows, doubtful))
            work = work._replace(queues=queues)
            answered = jnp.where(doubtful, len(self.keys), slots)
        readings = self.job.layout.own(self.job.question.tally.read(outputs, self.sound))
        made = Call(slots, positions, readings)
        totals = self.add(work.totals, made._replace(slots=answered), open_)
        return work._replace(totals=totals, audits=_replaced(work.audits, number, audits)), made

    @jax.named_scope("model")
    def _model(
        self, number: int, rows: Rows, slots: jax.Array, positions: jax.Array, audits: Audits | None
    ) -> tuple[jax.Array, Audits | None]:
        """The outputs that count: from a proved batch, from each row alone, or audited."""
        member, run, question = self.job.members[number], self.job.interpreter, self.job.question
        if member.guard is None:
            return self.forwards[number].model(rows), None
        if audits is None:
            return member.guard.each_alone(run, rows), None
        stretch = jnp.searchsorted(self.ends, positions, "right", method="compare_all")
        keys = jnp.take(phase_keys(self.keys, Phase.AUDIT), slots, axis=0, mode="clip")
        selection = question.stretches.selection
        picked = is_picked(fold_in(keys, positions)[:, 0], self.end_of(stretch) - selection)
        picked &= (positions >= selection) & (slots < len(self.keys))
        vote = functools.partial(question.tally.read, sound=self.sound)
        # Where logits choose a route or are averaged, any change in them may change a vote.
        votes = isinstance(question.tally, Votes) and member.margin is None and not member.averaged
        return audit(member.guard, run, rows, slots, picked, vote if votes else None, audits)

    @property
    def ends(self) -> jax.Array:
        return jnp.asarray(self.job.question.stretches.ends)

    def end_of(self, stretch: jax.Array) -> jax.Array:
        return jnp.take(self.ends, stretch, mode="clip")

    def add(self, totals: jax.Array, call: Call, open_: Open) -> jax.Array:
        """Adds the rows that belong to an open slot, and to the stretch that it is in."""
        stretch = open_.stretch
        start = jnp.where(stretch > 0, self.end_of(stretch - 1), 0)
        stop = jnp.where(open_.takes, self.end_of(stretch), 0)
        start, stop = (jnp.take(x, call.slots, mode="fill", fill_value=0) for x in (start, stop))
        counts = (start <= call.positions) & (call.positions < stop)
        slots = jnp.where(counts, call.slots, len(totals))
        samples = (call.positions - self.job.question.stretches.selection).astype(jnp.int32)
        return self.job.question.tally.add(totals, slots, samples, call.readings)


def _replaced(items: tuple, place: int, item: object) -> tuple:
    return (*items[:place], item, *items[place + 1 :])
