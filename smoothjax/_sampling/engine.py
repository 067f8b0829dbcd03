"""The sampling loop: a state, and a pure function that advances it.

Each input has a slot, and is at its own stage. A round (see `schedule`) lays the rows of all slots
end to end, and each model call takes the next batch of them, on every replica. A round can be
paused after any call, and goes on as if it had not been. So the clock never decides which rows
share a batch.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.tuning import Options
from smoothjax._devices.layout import Layout
from smoothjax._guards.nans import weights_are_sound
from smoothjax._noise.base import Noise
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.program import Program
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling import schedule
from smoothjax._sampling.forward import Batch, Forward, Sharing
from smoothjax._sampling.question import Findings, Question, accepted


@dataclasses.dataclass(frozen=True)
class Job(Pytree):
    """Everything that stays the same while inputs come and go.

    Attributes:
        width: The most inputs that are at work together. Later slots wait. None means all.
        options: The compiler options for XLA.
        independent: Whether the model's rows are independent, where the trial of that is part of
            a caller's traced code. None if they are already known to be.
    """

    program: Program
    noise: Noise
    question: Question
    layout: Layout = static_field()
    interpreter: Interpreter = static_field()
    sharing: Sharing = static_field()
    options: Options = static_field()
    width: int | None = static_field(default=None)
    independent: jax.Array | None = None


class State(NamedTuple):
    """How far each slot has come. Every array has a row for each.

    Attributes:
        done: Whether it needs no more samples.
        stage: The stage that it is in.
        position: How many of its samples have run.
        share: Its rows that are still to run in this round.
        block: Where this round's block of shared noise starts.
    """

    done: jax.Array
    stage: jax.Array
    position: jax.Array
    share: jax.Array
    block: jax.Array
    findings: Findings


class _Call(NamedTuple):
    """The rows of one model call on one replica. The owner of an empty row is out of range."""

    owners: jax.Array
    positions: jax.Array
    ballots: jax.Array


def first_state(job: Job, size: int, filled: int) -> State:
    """The state of `size` slots before any sample, on the host. The first `filled` hold inputs."""
    one = job.question.tally.layout(job.program.output)
    findings = np.zeros((size, *one.shape), one.dtype), job.question.notes(size, one.shape)
    counters = (np.zeros(size, dtype) for dtype in (np.int32, *[np.uint32] * 3))
    return State._make([np.arange(size) >= filled, *counters, Findings._make(findings)])


def advance(
    job: Job, batch: Batch, state: State, budget: jax.Array | None, more: jax.Array | bool
) -> tuple[State, jax.Array, jax.Array]:
    """Makes up to `budget` model calls, or all that are needed.

    Returns the new state, the number of calls made, and the result of `weights_are_sound`. If
    `more` inputs are to come, it pauses as soon as the next round would have room for them. It
    must run inside `Layout.spread`.
    """
    forward = Forward.of(job.program, job.interpreter, job.noise, job.question, batch, job.sharing)
    sound = weights_are_sound(job.program)
    loop = _Loop(job, forward, sound if job.independent is None else sound & job.independent)

    def goes_on(carry: tuple[State, jax.Array]) -> jax.Array:
        state, calls = carry
        fewest = jnp.where(more, job.width or 1, 1)
        has_work = (state.share > 0).any() | ((~state.done).sum() >= fewest)
        return has_work if budget is None else has_work & (calls < budget)

    def turn(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, calls = loop.plan(carry[0]), carry[1]
        number = (state.share.sum(dtype=jnp.uint32) + (loop.rows - 1)) // loop.rows
        number = number if budget is None else jnp.minimum(number, budget - calls)
        return loop.settle(*loop.run(state, number)), calls + number

    state = state._replace(done=state.done | ~accepted(job.noise, batch.inputs))
    return *jax.lax.while_loop(goes_on, turn, (state, jnp.uint32(0))), sound


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The three parts of a round."""

    job: Job
    forward: Forward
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
        share = schedule.plan_round(
            sure, ends[-1] - state.position, state.position < block, self.rows
        )
        under_way = (state.share > 0).any()
        return state._replace(
            share=jnp.where(under_way, state.share, share),
            block=jnp.where(under_way, state.block, block),
        )

    def run(self, state: State, calls: jax.Array) -> tuple[State, _Call]:
        """Makes the round's next calls. Also returns the last, which alone can have run ahead."""
        own, tally, layout = self.job.program.rows, self.job.question.tally, self.job.layout
        bounds = jnp.cumsum(state.share, dtype=jnp.uint32)
        offsets = state.position - (bounds - state.share)
        first = jnp.arange(own, dtype=jnp.uint32) + jnp.uint32(layout.replica() * own)
        model = self.forward.at_block(state.block[jnp.argmax(state.share > 0)])

        def call(number: jax.Array, carry: tuple[jax.Array, _Call]) -> tuple[jax.Array, _Call]:
            rows = first + number * self.rows
            owners = jnp.searchsorted(bounds, rows, "right", method="scan_unrolled")
            # An empty row repeats a real one, so that the model sees nothing strange.
            rows = jnp.minimum(rows, bounds[-1] - 1)
            sources = jnp.minimum(owners, jnp.argmax(bounds).astype(owners.dtype))
            sources, positions = layout.own(sources), layout.own(offsets[sources] + rows)
            ballots = layout.own(tally.read(model(sources, positions), self.sound))
            made = _Call(owners, positions, ballots)
            return self._add(carry[0], made, state.stage, state.share > 0), made

        output = self.job.program.output
        ballots = jax.eval_shape(tally.read, output, self.sound)
        blank = _Call(first.astype(jnp.int32), first, jnp.zeros_like(ballots))
        totals, last = jax.lax.fori_loop(jnp.uint32(0), calls, call, (self._own(state), blank))
        taken = schedule.first_rows(state.share, calls * self.rows)
        state = state._replace(position=state.position + taken, share=state.share - taken)
        return self._summed(state, totals), last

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
        start, stop = (jnp.take(x, call.owners, mode="fill", fill_value=0) for x in (start, stop))
        counts = (start <= call.positions) & (call.positions < stop)
        owners = jnp.where(counts, call.owners, len(totals))
        samples = (call.positions - self.job.question.stages.selection).astype(jnp.int32)
        return self.job.question.tally.add(totals, owners, samples, call.ballots)

    def _own(self, state: State) -> jax.Array:
        """This replica's part of the totals: all of them for the first, and zero for the rest."""
        totals, layout = state.findings.totals, self.job.layout
        return totals if layout.replicas == 1 else jnp.where(layout.replica() == 0, totals, 0)

    def _summed(self, state: State, own: jax.Array) -> State:
        return state._replace(findings=state.findings._replace(totals=self.job.layout.total(own)))


def _where(mask: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)
