"""A cascade's voter, which runs each later stage only on the rows that reach it.

The first stage takes the engine's batches. A stage casts the rows that it is sure of, and puts the
others in the next stage's queue. A later stage runs whenever its queue holds a whole batch. Before
a look or a pause it also runs on whatever is left, so that no row is missing from the totals.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.batching import entries_per_row
from smoothjax._cascades.queues import Queue, Waiting
from smoothjax._cascades.rule import Rule, check_stage
from smoothjax._devices.hosts import digest, to_numpy
from smoothjax._devices.layout import Layout
from smoothjax._guards.rows import RowGuard
from smoothjax._program.program import Program
from smoothjax._pytree import static_field
from smoothjax._sampling.noisy_rows import Tickets
from smoothjax._sampling.tally import Votes
from smoothjax._sampling.voter import Booth, Record, Voter, Work
from smoothjax._voters.direct import DirectVoter

Item = TypeVar("Item")


class _Record(NamedTuple):
    """What is kept of each input.

    Attributes:
        stages: The record of each stage's own voter.
        passed_on: How many of its rows each later stage has run, as `[slots, stages - 1]`.
    """

    stages: tuple[Record, ...]
    passed_on: jax.Array


class _State(NamedTuple):
    """What a replica carries through a round.

    Attributes:
        passed_on: As in `_Record`, but only since the round began.
        queues: That of each later stage. They are empty when the calls begin and end.
    """

    stages: tuple[Record, ...]
    passed_on: jax.Array
    queues: tuple[Queue, ...]


@dataclasses.dataclass(frozen=True)
class Routed(Voter):
    """A cascade of voters.

    Attributes:
        costs: About what one call of each stage costs, in calls of the first stage.
    """

    stages: tuple[DirectVoter, ...]
    rule: Rule
    costs: tuple[int, ...] = static_field()

    @classmethod
    def of(cls, stages: Sequence[DirectVoter], rule: Rule) -> Self:
        for stage in stages:
            check_stage(stage.output.shape, stages[0].output.shape)
        works = [max(entries_per_row(stage.program) * stage.rows, 1) for stage in stages]
        costs = tuple(math.ceil(work / works[0]) for work in works)
        return cls(tuple(stages), rule, costs)

    @property
    def programs(self) -> tuple[Program, ...]:
        return tuple(stage.program for stage in self.stages)

    @property
    def first(self) -> DirectVoter:
        return self.stages[0]

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.stages[0].output.shape, jnp.float32)

    def blank_record(self, size: int) -> _Record:
        stages = tuple(stage.blank_record(size) for stage in self.stages)
        return _Record._make([stages, np.zeros((size, len(self.stages) - 1), np.uint32)])

    def begin(self, record: _Record) -> _State:
        # Write b_k for the batch of stage k. Before each `run`, the queue of stage k has fewer than
        # b_k rows. The `run` and the earlier queues can pass it at most b_0 + ... + b_(k-1) more.
        rooms = np.cumsum([stage.rows for stage in self.stages])[1:]
        queues = tuple(Queue.empty(room, classes=self.output.shape[1]) for room in rooms)
        return _State(record.stages, jnp.zeros_like(record.passed_on), queues)

    def run(self, booth: Booth, work: Work, tickets: Tickets) -> Work:
        return self._run_stage(0, booth, work, tickets, before=None)

    @property
    def catch_up_cost(self) -> int:
        return sum(self.costs[1:])  # Each later stage may run one batch that is nearly empty.

    def catch_up(self, booth: Booth, work: Work, wholly: jax.Array) -> tuple[Work, jax.Array]:
        # The engine's shortcuts are made for its own batches, and for the first stage's model.
        booth = dataclasses.replace(booth, noisy=booth.noisy.without_shortcuts())
        cost = jnp.uint32(0)
        for number in range(1, len(self.stages)):
            fewest = jnp.where(wholly, 1, self.stages[number].rows)
            work, calls = self._serve_queue(number, booth, work, fewest)
            cost += calls * self.costs[number]
        return work, cost

    def _serve_queue(
        self, number: int, booth: Booth, work: Work, fewest: jax.Array
    ) -> tuple[Work, jax.Array]:
        """Runs a later stage while at least `fewest` rows wait for it. Also counts its calls."""
        queue_index = number - 1  # The first stage has no queue.

        def has_enough(carry: tuple[Work, jax.Array]) -> jax.Array:
            work, _ = carry
            return work.state.queues[queue_index].length >= fewest

        def call(carry: tuple[Work, jax.Array]) -> tuple[Work, jax.Array]:
            work, calls = carry
            state = work.state
            queue, (tickets, before) = state.queues[queue_index].pop(self.stages[number].rows)
            ran = tickets.wanted.astype(jnp.uint32)
            state = state._replace(
                queues=_replaced(state.queues, queue_index, queue),
                passed_on=state.passed_on.at[tickets.slots, queue_index].add(ran),
            )
            work = self._run_stage(number, booth, work._replace(state=state), tickets, before)
            return work, calls + 1

        return jax.lax.while_loop(has_enough, call, (work, jnp.uint32(0)))

    def _run_stage(
        self, number: int, booth: Booth, work: Work, tickets: Tickets, before: jax.Array | None
    ) -> Work:
        """Runs a stage on one batch. It casts the rows that it is sure of, and queues the rest."""
        state = work.state
        is_last = number == len(self.stages) - 1
        # Where logits choose a route or are averaged, any change in them may change a vote.
        counts_votes = isinstance(booth.noisy.question.tally, Votes)
        only_votes = counts_votes and is_last and not self.rule.average
        stage = self.stages[number]
        own_logits, record = stage.evaluate(booth, state.stages[number], tickets, only_votes)
        state = state._replace(stages=_replaced(state.stages, number, record))

        logits = self.rule.logits(number, own_logits, before)
        is_sure = self.rule.is_sure(number, logits)
        if not is_last:
            doubtful = tickets._replace(wanted=tickets.wanted & ~is_sure)
            queue = state.queues[number].push(Waiting(doubtful, logits))
            state = state._replace(queues=_replaced(state.queues, number, queue))
        answered = tickets._replace(wanted=tickets.wanted & is_sure)
        return Work(booth.cast(work.ballots, answered, logits), state)

    def end(self, record: _Record, state: _State, layout: Layout) -> _Record:
        each = zip(self.stages, record.stages, state.stages, strict=True)
        stages = tuple(stage.end(old, new, layout) for stage, old, new in each)
        return _Record(stages, record.passed_on + layout.total(state.passed_on))

    def has_sound_weights(self) -> jax.Array:
        return jnp.stack([stage.has_sound_weights() for stage in self.stages]).all()

    def keeps_rows_apart(self, record: _Record) -> jax.Array:
        each = zip(self.stages, record.stages, strict=True)
        return jnp.stack([stage.keeps_rows_apart(own) for stage, own in each]).all()

    @property
    def is_proved(self) -> bool:
        return all(stage.is_proved for stage in self.stages)

    def with_guards(self, change: Callable[[RowGuard], RowGuard]) -> Self:
        stages = tuple(stage.with_guards(change) for stage in self.stages)
        return dataclasses.replace(self, stages=stages)

    def unchecked(self) -> Self:
        return dataclasses.replace(self, stages=tuple(stage.unchecked() for stage in self.stages))

    def fingerprints(self) -> dict[str, str]:
        """Logs store these, so the arrays that they digest must stay as they are."""
        averaged = len(self.stages) - 1 if self.rule.average else 0
        rule = [*to_numpy(self.rule.margins), np.array(averaged)]
        each = [stage.fingerprints() for stage in self.stages]
        joined = {}
        for name in each[0]:
            text = "".join(own[name] for own in each)
            joined[name] = digest([np.frombuffer(text.encode(), np.uint8), *rule])
        return joined

    def rows_passed_on(self, record: _Record) -> np.ndarray:
        return np.asarray(record.passed_on).sum(0, dtype=np.int64)


def _replaced(items: tuple[Item, ...], place: int, item: Item) -> tuple[Item, ...]:
    return (*items[:place], item, *items[place + 1 :])
