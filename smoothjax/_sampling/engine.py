"""The sampling loop: a state, and a pure function that advances it.

Each input has a slot, and is in a stretch of its own. The loop repeats a round of three steps:

1. `plan` gives each slot a quota of rows (see `schedule`).
2. `run` lays those rows end to end, and gives the voter one batch of them after another.
3. `settle` takes a look at each slot that has come to the end of its stretch.

A round can be paused after any call, and goes on later with the same rows. Looks that are due are
still taken at a pause. So the clock never decides which rows share one of the engine's batches.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._sampling import schedule
from smoothjax._sampling.ballots import BallotBox, Teller
from smoothjax._sampling.job import Job
from smoothjax._sampling.noisy_rows import Batch, NoisyRows, Tickets
from smoothjax._sampling.question import Findings
from smoothjax._sampling.voter import Booth, Record, Work, where_rows


class State(NamedTuple):
    """How far each slot has come. Every array has an entry for each.

    Attributes:
        done: Whether it needs no more samples.
        stretch: The stretch that it is in.
        position: How many of its samples have run.
        quota: Its rows that are still to run in this round.
        block: Where this round's block of shared noise starts.
        record: The voter's own record of it.
    """

    done: jax.Array
    stretch: jax.Array
    position: jax.Array
    quota: jax.Array
    block: jax.Array
    findings: Findings
    record: Record


class Advanced(NamedTuple):
    """The result of `advance`.

    Attributes:
        spent: The work that it did, in calls.
        sound: Whether the weights passed the check for NaN. If not, every vote was for no class.
        apart: False if the voter has found that the model mixes its rows. The loop then ends.
    """

    state: State
    spent: jax.Array
    sound: jax.Array
    apart: jax.Array


def first_state(job: Job, size: int, filled: int) -> State:
    """The state of `size` slots before any sample, on the host. The first `filled` hold inputs."""
    one = job.question.tally.totals_type(job.voter.output)
    totals = np.zeros((size, *one.shape), one.dtype)
    arrays = {
        "done": np.arange(size) >= filled,
        "stretch": np.zeros(size, np.int32),
        "position": np.zeros(size, np.uint32),
        "quota": np.zeros(size, np.uint32),
        "block": np.zeros(size, np.uint32),
        "findings": Findings._make([totals, job.question.notes(size, one.shape)]),
        "record": job.voter.blank_record(size),
    }
    # `_make` lets NumPy's arrays stand where the annotations ask for JAX's.
    return State._make(arrays[name] for name in State._fields)


def advance(
    job: Job, batch: Batch, state: State, budget: jax.Array | None, more: jax.Array | bool
) -> Advanced:
    """Runs rounds until all slots are done, or until a pause. It must run in `Layout.spread`.

    Args:
        budget: It pauses after about this many calls. None means never.
        more: Whether further inputs are to come. It then pauses once fewer than `job.width`
            inputs are unfinished, so that the host can bring in more.
    """
    sound = job.voter.has_sound_weights() if job.sound is None else job.sound
    steps = _Round(job, job.shared_rows(batch), sound)
    fewest_unfinished = jnp.where(more, job.width or 1, 1)

    def goes_on(carry: tuple[State, jax.Array]) -> jax.Array:
        state, spent = carry
        under_way = (state.quota > 0).any()
        has_work = under_way | ((~state.done).sum() >= fewest_unfinished)
        has_work &= job.voter.keeps_rows_apart(state.record)
        return has_work if budget is None else has_work & (spent < budget)

    def one_round(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, spent = carry
        state = steps.plan(state)
        state, latest, cost = steps.run(state, None if budget is None else budget - spent)
        return steps.settle(state, latest), spent + cost

    # An input that the guarantee does not extend to gets no samples.
    state = state._replace(done=state.done | (job.faults(batch) != 0))
    state, spent = jax.lax.while_loop(goes_on, one_round, (state, jnp.uint32(0)))
    return Advanced(state, spent, sound, job.voter.keeps_rows_apart(state.record))


class _Latest(NamedTuple):
    """The last call of a round, which alone can hold rows that ran ahead."""

    tickets: Tickets
    readings: jax.Array


class _Calls(NamedTuple):
    """How far the calls of a round have come.

    Attributes:
        made: The batches that the voter has been given.
        spent: What those and the voter's catching up have cost, in calls.
    """

    work: Work
    made: jax.Array
    spent: jax.Array


@dataclasses.dataclass(frozen=True)
class _Round:
    """The three steps of a round."""

    job: Job
    noisy: NoisyRows
    sound: jax.Array

    def plan(self, state: State) -> State:
        """Deals out the rows of a new round, unless one is under way."""
        job = self.job
        stretches = job.question.stretches
        at_work = ~state.done
        if job.width is not None:
            at_work &= jnp.cumsum(at_work) <= job.width
        needed = jnp.where(at_work, stretches.end_of(state.stretch) - state.position, 0)

        block = state.block
        if job.sharing.block:
            needed, start = schedule.within_block(
                needed, state.position, job.voter.rows, job.rows_per_call
            )
            block = jnp.full_like(block, start)
        quota = schedule.plan_round(
            needed,
            left=stretches.total - state.position,
            urgent=state.position < block,  # Those behind the block must catch up with it.
            rows=job.rows_per_call,
        )

        under_way = (state.quota > 0).any()
        return state._replace(
            quota=jnp.where(under_way, state.quota, quota),
            block=jnp.where(under_way, state.block, block),
        )

    def run(self, state: State, budget: jax.Array | None) -> tuple[State, _Latest, jax.Array]:
        """Makes the round's next calls, within a budget. Also returns the last, and the cost."""
        job = self.job
        teller = self._teller(state.stretch, is_open=state.quota > 0)
        booth = Booth(self._rows_of_round(state), job.compilation, teller.cast)
        tickets_of = _ticket_dealer(job, state)

        def call(number: jax.Array, work: Work) -> Work:
            return job.voter.run(booth, work, tickets_of(number))

        readings = jax.eval_shape(job.question.tally.read, job.voter.output, self.sound)
        box = BallotBox(self._own_totals(state), jnp.zeros_like(readings))
        work = Work(box, job.voter.begin(state.record))
        planned = state.quota.sum(dtype=jnp.uint32)
        num_calls = (planned + (job.rows_per_call - 1)) // job.rows_per_call
        if job.voter.catch_up_cost:
            calls = self._call_and_catch_up(call, booth, work, num_calls, budget)
        else:
            number = num_calls if budget is None else jnp.minimum(num_calls, budget)
            work = jax.lax.fori_loop(jnp.uint32(0), number, call, work)
            calls = _Calls(work, made=number, spent=number)

        box = calls.work.ballots
        taken = schedule.first_rows(state.quota, calls.made * job.rows_per_call)
        state = state._replace(
            position=state.position + taken,
            quota=state.quota - taken,
            record=job.voter.end(state.record, calls.work.state, job.layout),
        )
        # If no call was made, this number wraps round, and none of its tickets is wanted.
        latest = _Latest(tickets_of(calls.made - 1), box.readings)
        return self._with_summed_totals(state, box.totals), latest, calls.spent

    def settle(self, state: State, latest: _Latest) -> State:
        """Takes a look at each slot that has ended a stretch, then adds the rows that ran ahead.

        Those may end the next stretch too, so this repeats until no look is due.
        """
        question = self.job.question

        def is_due(state: State) -> jax.Array:
            return ~state.done & (state.position >= question.stretches.end_of(state.stretch))

        def look(state: State) -> State:
            due = is_due(state)
            seen, goes_on = question.look(self.job.noise, state.findings, state.stretch)
            stretch = state.stretch + due.astype(jnp.int32)
            stops = ~goes_on | (stretch == len(question.stretches.ends))
            state = state._replace(
                done=state.done | (due & stops),
                stretch=stretch,
                findings=jax.tree.map(functools.partial(where_rows, due), seen, state.findings),
            )
            teller = self._teller(stretch, is_open=due & ~state.done)
            totals = teller.add(self._own_totals(state), latest.tickets, latest.readings)
            return self._with_summed_totals(state, totals)

        return jax.lax.while_loop(lambda state: is_due(state).any(), look, state)

    def _call_and_catch_up(
        self,
        call: Callable[[jax.Array, Work], Work],
        booth: Booth,
        work: Work,
        num_calls: jax.Array,
        budget: jax.Array | None,
    ) -> _Calls:
        """The calls of a voter that holds rows back.

        The last turn makes no call, and only catches up. A second `catch_up` after the loop would
        be plainer, but XLA would then compile all that it runs twice.
        """
        layout = self.job.layout

        def turn(carry: tuple[_Calls, jax.Array]) -> tuple[_Calls, jax.Array]:
            (work, made, spent), _ = carry
            calls_again = made < num_calls
            if budget is not None:
                calls_again &= spent < budget
            work = jax.lax.cond(calls_again, call, lambda _, work: work, made, work)
            work, cost = self.job.voter.catch_up(booth, work, wholly=~calls_again)
            if budget is not None:
                # The mean over the replicas, since they must agree on when to pause.
                spent += layout.total(cost) // layout.replicas
            new_calls = calls_again.astype(jnp.uint32)
            return _Calls(work, made + new_calls, spent + new_calls), calls_again

        def has_just_called(carry: tuple[_Calls, jax.Array]) -> jax.Array:
            _, called = carry
            return called

        start = _Calls(work, made=jnp.uint32(0), spent=jnp.uint32(0))
        calls, _ = jax.lax.while_loop(has_just_called, turn, (start, jnp.bool_(True)))
        return calls

    def _rows_of_round(self, state: State) -> NoisyRows:
        if not self.job.sharing.block:
            return self.noisy
        first_at_work = jnp.argmax(state.quota > 0)
        return self.noisy.with_block(state.block[first_at_work], self.job.voter.rows)

    def _teller(self, stretch: jax.Array, is_open: jax.Array) -> Teller:
        return Teller(self.job.question, self.job.layout, self.sound, stretch, is_open)

    def _own_totals(self, state: State) -> jax.Array:
        """This replica's part: all for the first and zero for the rest, so that they sum right."""
        layout = self.job.layout
        if layout.replicas == 1:
            return state.findings.totals
        return jnp.where(layout.replica() == 0, state.findings.totals, 0)

    def _with_summed_totals(self, state: State, own: jax.Array) -> State:
        findings = state.findings._replace(totals=self.job.layout.total(own))
        return state._replace(findings=findings)


def _ticket_dealer(job: Job, state: State) -> Callable[[jax.Array], Tickets]:
    """A function from the number of a call to this replica's rows in it.

    The quotas lie end to end in the order of the slots, and form one line of rows. Each call takes
    the next rows of that line, and each replica its own part of those.
    """
    layout = job.layout
    ends = jnp.cumsum(state.quota, dtype=jnp.uint32)
    starts = ends - state.quota
    offsets = state.position - starts  # From a row's number in the line to its position.
    last_slot = jnp.argmax(ends)
    own_places = job.own_places()

    def tickets_of(call: jax.Array) -> Tickets:
        rows = own_places + call * job.rows_per_call
        wanted = rows < ends[-1]
        # Each step of a binary search is a gather, which a TPU does one entry at a time.
        search = functools.partial(jnp.searchsorted, ends, rows, "right")
        slots = jax.lax.platform_dependent(
            tpu=lambda: search(method="compare_all"), default=lambda: search(method="scan_unrolled")
        )
        # Beyond the end of the line, the last row repeats.
        slots = jnp.minimum(slots, last_slot.astype(slots.dtype))
        positions = offsets[slots] + jnp.minimum(rows, ends[-1] - 1)
        return Tickets(layout.own(slots), layout.own(positions), wanted)

    return tickets_of
