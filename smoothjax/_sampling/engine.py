"""The sampling loop: a state, and a pure function that advances it.

Each input has a slot, and has its own stretch. A round (see `schedule`) lays the rows of all slots
end to end, and each model call takes the next batch of them, on every replica. A round can be
paused after any call, and goes on as if it had not been. So the clock never decides which rows
share a batch of the model, or of a cascade's first member.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._guards.audit import Audits
from smoothjax._guards.nans import weights_are_sound
from smoothjax._sampling import schedule
from smoothjax._sampling.calls import Call, Calls, Open, Work
from smoothjax._sampling.forward import Batch, Forward, Sharing
from smoothjax._sampling.job import Job
from smoothjax._sampling.question import Findings, find_faults
from smoothjax._sampling.queues import Queue


class State(NamedTuple):
    """How far each slot has come. Every array has a row for each.

    Attributes:
        done: Whether it needs no more samples.
        stretch: The stretch that it is in.
        position: How many of its samples have run.
        quota: Its rows that are still to run in this round.
        block: Where this round's block of shared noise starts.
        audits: For each member of the job, None unless it is audited.
        reached: How many of its rows each later stretch of a cascade has answered or passed on.
    """

    done: jax.Array
    stretch: jax.Array
    position: jax.Array
    quota: jax.Array
    block: jax.Array
    findings: Findings
    audits: tuple[Audits | None, ...]
    reached: jax.Array


def first_state(job: Job, size: int, filled: int) -> State:
    """The state of `size` slots before any sample, on the host. The first `filled` hold inputs."""
    one = job.question.tally.layout(job.output)
    findings = np.zeros((size, *one.shape), one.dtype), job.question.notes(size, one.shape)
    counters = (np.zeros(size, dtype) for dtype in ("int32", "uint32", "uint32", "uint32"))
    audits = tuple(Audits.none(size) if member.is_audited else None for member in job.members)
    done, reached = np.arange(size) >= filled, np.zeros((size, len(audits) - 1), np.uint32)
    return State._make([done, *counters, Findings._make(findings), audits, reached])


def advance(
    job: Job, batch: Batch, state: State, budget: jax.Array | None, more: jax.Array | bool
) -> tuple[State, jax.Array, jax.Array]:
    """Makes about `budget` model calls, or all that are needed.

    Returns the new state, the number of calls made, and the result of `weights_are_sound`. If
    `more` inputs are to come, it pauses as soon as the next round would have room for them. It
    must run inside `Layout.spread`.
    """
    forwards = tuple(
        Forward.of(
            member.program, job.interpreter, job.noise, job.question, job.pooled(batch),
            Sharing() if number else job.sharing, job.fused,
        )
        for number, member in enumerate(job.members)
    )  # fmt: skip
    checks = [weights_are_sound(m.guard.single if m.guard else m.program) for m in job.members]
    loop = _Loop(job, Calls(job, forwards, batch.keys, sound := jnp.stack(checks).all()))

    def goes_on(carry: tuple[State, jax.Array]) -> jax.Array:
        state, calls = carry
        fewest = jnp.where(more, job.width or 1, 1)
        has_work = (state.quota > 0).any() | ((~state.done).sum() >= fewest)
        has_work &= keeps_rows_apart(job, state)
        return has_work if budget is None else has_work & (calls < budget)

    def turn(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, calls = loop.plan(carry[0]), carry[1]
        number = (state.quota.sum(dtype=jnp.uint32) + (loop.rows - 1)) // loop.rows
        state, last, spent = loop.run(state, number, None if budget is None else budget - calls)
        return loop.settle(state, last), calls + spent

    state = state._replace(done=state.done | (find_faults(job.noise, job.judged(batch)) != 0))
    return *jax.lax.while_loop(goes_on, turn, (state, jnp.uint32(0))), sound


def keeps_rows_apart(job: Job, state: State) -> jax.Array:
    """False once the trial or an audit has found that the model mixes its rows."""
    trials = [m.guard.passed for m in job.members if m.guard and m.guard.passed is not None]
    return jnp.stack([True, *trials, *(~x.failed for x in state.audits if x is not None)]).all()


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The three parts of a round."""

    job: Job
    calls: Calls

    @property
    def rows(self) -> int:
        """The rows of one model call, on all replicas together."""
        return self.job.program.rows * self.job.layout.replicas

    def plan(self, state: State) -> State:
        """Deals out the rows of a new round, unless one is under way."""
        ends, working, block = self.calls.ends, ~state.done, state.block
        if self.job.width is not None:
            working &= jnp.cumsum(working) <= self.job.width
        sure = jnp.where(working, self.calls.end_of(state.stretch) - state.position, 0)
        if self.job.sharing.block:
            sure, start = schedule.within_block(
                sure, state.position, self.job.program.rows, self.rows
            )
            block = jnp.full_like(block, start)
        quota = schedule.plan_round(
            sure, ends[-1] - state.position, state.position < block, self.rows
        )
        under_way = (state.quota > 0).any()
        return state._replace(
            quota=jnp.where(under_way, state.quota, quota),
            block=jnp.where(under_way, state.block, block),
        )

    def run(
        self, state: State, calls: jax.Array, budget: jax.Array | None
    ) -> tuple[State, Call, jax.Array]:
        """Makes the round's next calls, within a budget. Also returns the last, and the cost."""
        own, layout = self.job.program.rows, self.job.layout
        bounds = jnp.cumsum(state.quota, dtype=jnp.uint32)
        offsets = state.position - (bounds - state.quota)
        first = jnp.arange(own, dtype=jnp.uint32) + jnp.uint32(layout.replica() * own)
        open_ = Open(state.stretch, state.quota > 0)
        draw = self.calls.forwards[0].at_block(state.block[jnp.argmax(state.quota > 0)])

        def call(number: jax.Array, work: Work) -> Work:
            rows = first + number * self.rows
            slots = jnp.searchsorted(bounds, rows, "right", method="scan_unrolled")
            # An empty row repeats a real one, so that the model sees nothing strange.
            rows = jnp.minimum(rows, bounds[-1] - 1)
            sources = jnp.minimum(slots, jnp.argmax(bounds).astype(slots.dtype))
            sources, positions = layout.own(sources), layout.own(offsets[sources] + rows)
            noisy = self.calls.forwards[0].rows(sources, draw(sources, positions))
            work, made = self.calls.member(0, open_, work, noisy, slots, positions, None)
            return work._replace(last=made)

        readings = jax.eval_shape(self.job.question.tally.read, self.job.output, self.calls.sound)
        blank = Call(first.astype(jnp.int32), first, jnp.zeros_like(readings))
        # Before each call of the first member, every queue holds less than its batch.
        rooms = np.cumsum([member.program.rows for member in self.job.members])[1:]
        queues = tuple(Queue.empty(room, self.job.output.shape[-1]) for room in rooms)
        work = Work(self._own(state), state.audits, blank, queues, jnp.zeros_like(state.reached))
        if queues:
            work, calls, spent = self.calls.cascade(open_, work, call, calls, budget)
        else:
            spent = calls = calls if budget is None else jnp.minimum(calls, budget)
            work = jax.lax.fori_loop(jnp.uint32(0), calls, call, work)
        taken = schedule.first_rows(state.quota, calls * self.rows)
        audits = zip(state.audits, work.audits, strict=True)
        state = state._replace(
            position=state.position + taken,
            quota=state.quota - taken,
            audits=tuple(old and new and old.joined(new, layout) for old, new in audits),
            reached=state.reached + layout.total(work.reached) if queues else state.reached,
        )
        return self._summed(state, work.totals), work.last, spent

    def settle(self, state: State, last: Call) -> State:
        """Takes a look at each slot that has ended a stretch, then adds the rows that ran ahead.

        So a look sees exactly the samples up to its own count, however many more have run.
        """

        def due(state: State) -> jax.Array:
            return ~state.done & (state.position >= self.calls.end_of(state.stretch))

        def look(state: State) -> State:
            ended = due(state)
            seen, goes_on = self.job.question.look(self.job.noise, state.findings, state.stretch)
            stretch = state.stretch + ended.astype(jnp.int32)
            state = state._replace(
                done=state.done | (ended & (~goes_on | (stretch == len(self.calls.ends)))),
                stretch=stretch,
                findings=jax.tree.map(lambda *two: _where(ended, *two), seen, state.findings),
            )
            return self._summed(
                state, self.calls.add(self._own(state), last, Open(stretch, ended & ~state.done))
            )

        return jax.lax.while_loop(lambda state: due(state).any(), look, state)

    def _own(self, state: State) -> jax.Array:
        """This replica's part of the totals: all of them for the first, and zero for the rest."""
        totals, layout = state.findings.totals, self.job.layout
        return totals if layout.replicas == 1 else jnp.where(layout.replica() == 0, totals, 0)

    def _summed(self, state: State, own: jax.Array) -> State:
        return state._replace(findings=state.findings._replace(totals=self.job.layout.total(own)))


def _where(mask: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)
