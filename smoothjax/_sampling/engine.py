"""The sampling loop: a state, and a pure function that advances it.

Each input has a slot, and is at its own stage. A round (see `schedule`) lays the rows of all slots
end to end, and each model call takes the next batch of them, on every replica. A round can be
paused after any call, and goes on as if it had not been. So the clock never decides which rows
share a batch of the model, or of a cascade's first stage.

The later stages of a cascade each have a queue, and run whenever it holds a batch. All queues are
emptied before a pause or a look.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.stages import lead_of, mixed
from smoothjax._guards.audit import Audits, audit, is_picked
from smoothjax._guards.nans import weights_are_sound
from smoothjax._guards.rows import Rows
from smoothjax._sampling import schedule
from smoothjax._sampling.forward import Batch, Forward, Sharing
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import Phase, fold_in, phase_keys
from smoothjax._sampling.question import Findings, find_faults
from smoothjax._sampling.queues import Queue, Waiting
from smoothjax._sampling.tally import Votes


class State(NamedTuple):
    """How far each slot has come. Every array has a row for each.

    Attributes:
        done: Whether it needs no more samples.
        stage: The stage that it is in.
        position: How many of its samples have run.
        quota: Its rows that are still to run in this round.
        block: Where this round's block of shared noise starts.
        audits: For each member of the job, None unless it is audited.
        reached: How many of its rows each later stage of a cascade has answered or passed on.
    """

    done: jax.Array
    stage: jax.Array
    position: jax.Array
    quota: jax.Array
    block: jax.Array
    findings: Findings
    audits: tuple[Audits | None, ...]
    reached: jax.Array


class _Call(NamedTuple):
    """The rows of one model call on one replica. The slot of an empty row is out of range."""

    slots: jax.Array
    positions: jax.Array
    readings: jax.Array


class _Work(NamedTuple):
    """What one replica has done since the round began or went on.

    Attributes:
        last: The last call of the first member, which alone can have run ahead.
    """

    totals: jax.Array
    audits: tuple[Audits | None, ...]
    last: _Call
    queues: tuple[Queue, ...]
    reached: jax.Array


def first_state(job: Job, size: int, filled: int) -> State:
    """The state of `size` slots before any sample, on the host. The first `filled` hold inputs."""
    one = job.question.tally.layout(job.output)
    findings = np.zeros((size, *one.shape), one.dtype), job.question.notes(size, one.shape)
    counters = (np.zeros(size, dtype) for dtype in (np.int32, *[np.uint32] * 3))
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
    loop = _Loop(job, forwards, batch.keys, sound := jnp.stack(checks).all())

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
    forwards: tuple[Forward, ...]
    keys: jax.Array
    sound: jax.Array

    @property
    def rows(self) -> int:
        """The rows of one model call, on all replicas together."""
        return self.job.program.rows * self.job.layout.replicas

    def plan(self, state: State) -> State:
        """Deals out the rows of a new round, unless one is under way."""
        ends, working, block = self._ends, ~state.done, state.block
        if self.job.width is not None:
            working &= jnp.cumsum(working) <= self.job.width
        sure = jnp.where(working, self._end_of(state.stage) - state.position, 0)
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
    ) -> tuple[State, _Call, jax.Array]:
        """Makes the round's next calls, within a budget. Also returns the last, and the cost."""
        own, layout = self.job.program.rows, self.job.layout
        bounds = jnp.cumsum(state.quota, dtype=jnp.uint32)
        offsets = state.position - (bounds - state.quota)
        first = jnp.arange(own, dtype=jnp.uint32) + jnp.uint32(layout.replica() * own)
        draw = self.forwards[0].at_block(state.block[jnp.argmax(state.quota > 0)])

        def call(number: jax.Array, work: _Work) -> _Work:
            rows = first + number * self.rows
            slots = jnp.searchsorted(bounds, rows, "right", method="scan_unrolled")
            # An empty row repeats a real one, so that the model sees nothing strange.
            rows = jnp.minimum(rows, bounds[-1] - 1)
            sources = jnp.minimum(slots, jnp.argmax(bounds).astype(slots.dtype))
            sources, positions = layout.own(sources), layout.own(offsets[sources] + rows)
            noisy = self.forwards[0].rows(sources, draw(sources, positions))
            work, made = self._member(0, state, work, noisy, slots, positions, None)
            return work._replace(last=made)

        readings = jax.eval_shape(self.job.question.tally.read, self.job.output, self.sound)
        blank = _Call(first.astype(jnp.int32), first, jnp.zeros_like(readings))
        # Before each call of the first member, every queue holds less than its batch.
        rooms = np.cumsum([member.program.rows for member in self.job.members])[1:]
        queues = tuple(Queue.empty(room, self.job.output.shape[-1]) for room in rooms)
        work = _Work(self._own(state), state.audits, blank, queues, jnp.zeros_like(state.reached))
        if queues:
            work, calls, spent = self._cascade(state, work, call, calls, budget)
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

    def _cascade(
        self,
        state: State,
        work: _Work,
        call: Callable[[jax.Array, _Work], _Work],
        calls: jax.Array,
        budget: jax.Array | None,
    ) -> tuple[_Work, jax.Array, jax.Array]:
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
                work, served = self._serve(number, state, work, fewest)
                cost += served * member.cost
            if budget is not None:  # The replicas must agree on when to pause.
                spent += layout.total(cost) // layout.replicas
            return work, made + more.astype(made.dtype), spent + more.astype(made.dtype), more

        start = work, jnp.uint32(0), jnp.uint32(0), jnp.bool_(True)
        return jax.lax.while_loop(lambda carry: carry[3], turn, start)[:3]

    def _serve(
        self, number: int, state: State, work: _Work, fewest: jax.Array
    ) -> tuple[_Work, jax.Array]:
        """Runs a later member while so many rows wait for it. Also returns the number of calls."""
        forward, size = self.forwards[number], self.job.members[number].program.rows

        def call(carry: tuple[_Work, jax.Array]) -> tuple[_Work, jax.Array]:
            work, served = carry
            queue, rows, real = work.queues[number - 1].pop(size)
            slots = jnp.where(real, rows.slots, len(self.keys))
            work = work._replace(
                queues=_replaced(work.queues, number - 1, queue),
                reached=work.reached.at[slots, number - 1].add(1, mode="drop"),
            )
            noisy = forward.rows(rows.slots, forward.draw(rows.slots, rows.positions))
            work, made = self._member(number, state, work, noisy, slots, rows.positions, rows)
            # A row of the last call may have run ahead. It is then added after the look.
            last, at = work.last, rows.places
            same = real & (last.slots[at] == slots) & (last.positions[at] == rows.positions)
            at = jnp.where(same, at, len(last.slots))
            last = last._replace(readings=last.readings.at[at].set(made.readings, mode="drop"))
            return work._replace(last=last), served + 1

        return jax.lax.while_loop(
            lambda carry: carry[0].queues[number - 1].length >= fewest, call, (work, jnp.uint32(0))
        )

    def _member(
        self,
        number: int,
        state: State,
        work: _Work,
        noisy: Rows,
        slots: jax.Array,
        positions: jax.Array,
        waited: Waiting | None,
    ) -> tuple[_Work, _Call]:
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
            work, answered = (
                work._replace(queues=queues),
                jnp.where(doubtful, len(self.keys), slots),
            )
        readings = self.job.layout.own(self.job.question.tally.read(outputs, self.sound))
        made = _Call(slots, positions, readings)
        totals = self._add(work.totals, made._replace(slots=answered), state.stage, state.quota > 0)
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
        stage = jnp.searchsorted(self._ends, positions, "right", method="compare_all")
        keys = jnp.take(phase_keys(self.keys, Phase.AUDIT), slots, axis=0, mode="clip")
        selection = question.stages.selection
        picked = is_picked(fold_in(keys, positions)[:, 0], self._end_of(stage) - selection)
        picked &= (positions >= selection) & (slots < len(self.keys))
        vote = functools.partial(question.tally.read, sound=self.sound)
        # Where logits choose a route or are averaged, any change in them may change a vote.
        votes = isinstance(question.tally, Votes) and member.margin is None and not member.averaged
        return audit(member.guard, run, rows, slots, picked, vote if votes else None, audits)

    def settle(self, state: State, last: _Call) -> State:
        """Takes a look at each slot that has ended a stage, then adds the rows that ran ahead.

        So a look sees exactly the samples up to its own count, however many more have run.
        """

        def due(state: State) -> jax.Array:
            return ~state.done & (state.position >= self._end_of(state.stage))

        def look(state: State) -> State:
            ended = due(state)
            seen, goes_on = self.job.question.look(self.job.noise, state.findings, state.stage)
            stage = state.stage + ended.astype(jnp.int32)
            state = state._replace(
                done=state.done | (ended & (~goes_on | (stage == len(self._ends)))),
                stage=stage,
                findings=jax.tree.map(lambda *two: _where(ended, *two), seen, state.findings),
            )
            return self._summed(
                state, self._add(self._own(state), last, stage, ended & ~state.done)
            )

        return jax.lax.while_loop(lambda state: due(state).any(), look, state)

    @property
    def _ends(self) -> jax.Array:
        return jnp.asarray(self.job.question.stages.ends)

    def _end_of(self, stage: jax.Array) -> jax.Array:
        return jnp.take(self._ends, stage, mode="clip")

    def _add(self, totals: jax.Array, call: _Call, stage: jax.Array, open_: jax.Array) -> jax.Array:
        """Adds the rows that belong to an open slot, and to the stage that it is in."""
        start = jnp.where(stage > 0, self._end_of(stage - 1), 0)
        stop = jnp.where(open_, self._end_of(stage), 0)
        start, stop = (jnp.take(x, call.slots, mode="fill", fill_value=0) for x in (start, stop))
        counts = (start <= call.positions) & (call.positions < stop)
        slots = jnp.where(counts, call.slots, len(totals))
        samples = (call.positions - self.job.question.stages.selection).astype(jnp.int32)
        return self.job.question.tally.add(totals, slots, samples, call.readings)

    def _own(self, state: State) -> jax.Array:
        """This replica's part of the totals: all of them for the first, and zero for the rest."""
        totals, layout = state.findings.totals, self.job.layout
        return totals if layout.replicas == 1 else jnp.where(layout.replica() == 0, totals, 0)

    def _summed(self, state: State, own: jax.Array) -> State:
        return state._replace(findings=state.findings._replace(totals=self.job.layout.total(own)))


def _replaced(items: tuple, place: int, item: object) -> tuple:
    return (*items[:place], item, *items[place + 1 :])


def _where(mask: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)
