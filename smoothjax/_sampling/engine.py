"""The sampling loop: a state, and a pure function that advances it.

Each input has a slot, and is at its own stage. A round (see `schedule`) lays the rows of all slots
end to end, and each model call takes the next batch of them, on every replica. A round can be
paused after any call, and goes on as if it had not been. So the clock never decides which rows
share a batch.
"""

import dataclasses
import functools
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.tuning import Options
from smoothjax._devices.layout import Layout
from smoothjax._guards.audit import Audits, audit, is_picked
from smoothjax._guards.nans import weights_are_sound
from smoothjax._guards.rows import RowGuard, Rows
from smoothjax._noise.base import Noise
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.program import Program
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling import schedule
from smoothjax._sampling.forward import Batch, Forward, Sharing
from smoothjax._sampling.keys import Phase, fold_in, phase_keys
from smoothjax._sampling.question import Answer, Findings, Question, find_faults
from smoothjax._sampling.tally import Votes


@dataclasses.dataclass(frozen=True)
class Job(Pytree, Generic[Answer]):
    """Everything that stays the same while inputs come and go.

    Attributes:
        width: The most inputs that are at work together. Later slots wait. None means all.
        options: The compiler options for XLA.
        fused: Whether those let oneDNN run the convolutions.
        guard: How the model runs if its rows were not proved independent.
    """

    program: Program
    noise: Noise
    question: Question[Answer]
    layout: Layout = static_field()
    interpreter: Interpreter = static_field()
    sharing: Sharing = static_field()
    options: Options = static_field()
    fused: bool = static_field()
    width: int | None = static_field(default=None)
    guard: RowGuard | None = None


class State(NamedTuple):
    """How far each slot has come. Every array has a row for each.

    Attributes:
        done: Whether it needs no more samples.
        stage: The stage that it is in.
        position: How many of its samples have run.
        quota: Its rows that are still to run in this round.
        block: Where this round's block of shared noise starts.
        audits: None unless the model is audited.
    """

    done: jax.Array
    stage: jax.Array
    position: jax.Array
    quota: jax.Array
    block: jax.Array
    findings: Findings
    audits: Audits | None


class _Call(NamedTuple):
    """The rows of one model call on one replica. The slot of an empty row is out of range."""

    slots: jax.Array
    positions: jax.Array
    readings: jax.Array


_Carry = tuple[jax.Array, Audits | None, _Call]


def first_state(job: Job, size: int, filled: int) -> State:
    """The state of `size` slots before any sample, on the host. The first `filled` hold inputs."""
    one = job.question.tally.layout(job.program.output)
    findings = np.zeros((size, *one.shape), one.dtype), job.question.notes(size, one.shape)
    counters = (np.zeros(size, dtype) for dtype in (np.int32, *[np.uint32] * 3))
    audits = Audits.none(size) if job.guard and job.guard.audits else None
    return State._make([np.arange(size) >= filled, *counters, Findings._make(findings), audits])


def advance(
    job: Job, batch: Batch, state: State, budget: jax.Array | None, more: jax.Array | bool
) -> tuple[State, jax.Array, jax.Array]:
    """Makes up to `budget` model calls, or all that are needed.

    Returns the new state, the number of calls made, and the result of `weights_are_sound`. If
    `more` inputs are to come, it pauses as soon as the next round would have room for them. It
    must run inside `Layout.spread`.
    """
    forward = Forward.of(
        job.program, job.interpreter, job.noise, job.question, batch, job.sharing, job.fused
    )
    sound = weights_are_sound(job.guard.single if job.guard else job.program)
    loop = _Loop(job, forward, batch.keys, sound)

    def goes_on(carry: tuple[State, jax.Array]) -> jax.Array:
        state, calls = carry
        fewest = jnp.where(more, job.width or 1, 1)
        has_work = (state.quota > 0).any() | ((~state.done).sum() >= fewest)
        has_work &= keeps_rows_apart(job, state)
        return has_work if budget is None else has_work & (calls < budget)

    def turn(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, calls = loop.plan(carry[0]), carry[1]
        number = (state.quota.sum(dtype=jnp.uint32) + (loop.rows - 1)) // loop.rows
        number = number if budget is None else jnp.minimum(number, budget - calls)
        return loop.settle(*loop.run(state, number)), calls + number

    state = state._replace(done=state.done | (find_faults(job.noise, batch.inputs) != 0))
    return *jax.lax.while_loop(goes_on, turn, (state, jnp.uint32(0))), sound


def keeps_rows_apart(job: Job, state: State) -> jax.Array:
    """False once the trial or an audit has found that the model mixes its rows."""
    trial = job.guard.passed if job.guard else None
    passed = jnp.asarray(True if trial is None else trial)
    return passed if state.audits is None else passed & ~state.audits.failed


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The three parts of a round."""

    job: Job
    forward: Forward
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

    def run(self, state: State, calls: jax.Array) -> tuple[State, _Call]:
        """Makes the round's next calls. Also returns the last, which alone can have run ahead."""
        own, tally, layout = self.job.program.rows, self.job.question.tally, self.job.layout
        bounds = jnp.cumsum(state.quota, dtype=jnp.uint32)
        offsets = state.position - (bounds - state.quota)
        first = jnp.arange(own, dtype=jnp.uint32) + jnp.uint32(layout.replica() * own)
        draw = self.forward.at_block(state.block[jnp.argmax(state.quota > 0)])

        def call(number: jax.Array, carry: _Carry) -> _Carry:
            (totals, audits, _), rows = carry, first + number * self.rows
            slots = jnp.searchsorted(bounds, rows, "right", method="scan_unrolled")
            # An empty row repeats a real one, so that the model sees nothing strange.
            rows = jnp.minimum(rows, bounds[-1] - 1)
            sources = jnp.minimum(slots, jnp.argmax(bounds).astype(slots.dtype))
            sources, positions = layout.own(sources), layout.own(offsets[sources] + rows)
            noisy = self.forward.rows(sources, draw(sources, positions))
            outputs, audits = self._model(noisy, slots, positions, audits)
            made = _Call(slots, positions, layout.own(tally.read(outputs, self.sound)))
            return self._add(totals, made, state.stage, state.quota > 0), audits, made

        readings = jax.eval_shape(tally.read, self.job.program.output, self.sound)
        blank = _Call(first.astype(jnp.int32), first, jnp.zeros_like(readings))
        start = self._own(state), state.audits, blank
        totals, audits, last = jax.lax.fori_loop(jnp.uint32(0), calls, call, start)
        taken = schedule.first_rows(state.quota, calls * self.rows)
        state = state._replace(
            position=state.position + taken,
            quota=state.quota - taken,
            audits=state.audits and state.audits.joined(audits, layout),
        )
        return self._summed(state, totals), last

    @jax.named_scope("model")
    def _model(
        self, rows: Rows, slots: jax.Array, positions: jax.Array, audits: Audits | None
    ) -> tuple[jax.Array, Audits | None]:
        """The outputs that count: from a proved batch, from each row alone, or audited."""
        guard, run, question = self.job.guard, self.job.interpreter, self.job.question
        if guard is None:
            return self.forward.model(rows), None
        if audits is None:
            return guard.each_alone(run, rows), None
        stage = jnp.searchsorted(self._ends, positions, "right", method="compare_all")
        keys = jnp.take(phase_keys(self.keys, Phase.AUDIT), slots, axis=0, mode="clip")
        selection = question.stages.selection
        picked = is_picked(fold_in(keys, positions)[:, 0], self._end_of(stage) - selection)
        picked &= (positions >= selection) & (slots < len(self.keys))
        vote = functools.partial(question.tally.read, sound=self.sound)
        votes = isinstance(question.tally, Votes)
        return audit(guard, run, rows, slots, picked, vote if votes else None, audits)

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


def _where(mask: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)
