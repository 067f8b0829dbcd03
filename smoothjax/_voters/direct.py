"""Voters that answer every row in the call that brings it. A new one defines `evaluate`."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp

from smoothjax._guards.nans import weights_are_sound
from smoothjax._guards.rows import RowGuard, Rows
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.program import Program
from smoothjax._sampling.noisy_rows import Tickets
from smoothjax._sampling.tally import Votes
from smoothjax._sampling.voter import Booth, Record, Voter, Work


@dataclasses.dataclass(frozen=True)
class DirectVoter(Voter):
    """One traced model.

    Its state in a round is its record. One that keeps a record also defines `blank_record`, and
    `end` to join what the replicas have found.
    """

    program: Program

    @abc.abstractmethod
    def evaluate(
        self, booth: Booth, record: Record, tickets: Tickets, only_votes: bool
    ) -> tuple[jax.Array, Record]:
        """The outputs of one batch, and the record after it.

        Args:
            only_votes: Whether nothing is used of an output but the class that it votes for.
        """

    @property
    def programs(self) -> tuple[Program, ...]:
        return (self.program,)

    def run(self, booth: Booth, work: Work, tickets: Tickets) -> Work:
        only_votes = isinstance(booth.noisy.question.tally, Votes)
        outputs, record = self.evaluate(booth, work.state, tickets, only_votes)
        return Work(booth.cast(work.ballots, tickets, outputs), record)

    def unchecked(self) -> "DirectVoter":
        return self

    def has_sound_weights(self) -> jax.Array:
        return weights_are_sound(self.program)

    def fingerprints(self) -> dict[str, str]:
        return fingerprints(self.program)


@dataclasses.dataclass(frozen=True)
class Proved(DirectVoter):
    """Runs whole batches, as it may where the program's operations keep the rows apart."""

    @property
    def is_proved(self) -> bool:
        return True

    def evaluate(
        self, booth: Booth, record: Record, tickets: Tickets, only_votes: bool
    ) -> tuple[jax.Array, Record]:
        noisy = booth.noisy
        split = noisy.split
        if split is None:
            return self._whole_model(booth, noisy.at(tickets)), record

        def after_start() -> jax.Array:
            rows = noisy.at(tickets)  # They have been through the model's start already.
            with jax.named_scope("model"):
                return split.rest(rows.inputs)

        def from_start() -> jax.Array:
            return self._whole_model(booth, noisy.without_shortcuts().at(tickets))

        return jax.lax.cond(noisy.is_split_faithful, after_start, from_start), record

    def _whole_model(self, booth: Booth, rows: Rows) -> jax.Array:
        with jax.named_scope("model"):
            return booth.compilation.run(self.program, *rows)


@dataclasses.dataclass(frozen=True)
class Guarded(DirectVoter):
    """A model whose rows were not proved independent. What counts is its output on a row alone."""

    guard: RowGuard

    def has_sound_weights(self) -> jax.Array:
        return weights_are_sound(self.guard.single)

    def keeps_rows_apart(self, record: Record) -> jax.Array:
        return jnp.bool_(True) if self.guard.passed is None else self.guard.passed

    def with_guards(self, change: Callable[[RowGuard], RowGuard]) -> Self:
        return dataclasses.replace(self, guard=change(self.guard))


@dataclasses.dataclass(frozen=True)
class RowByRow(Guarded):
    """Runs each row alone, which keeps the rows apart whatever the model does."""

    def evaluate(
        self, booth: Booth, record: Record, tickets: Tickets, only_votes: bool
    ) -> tuple[jax.Array, Record]:
        rows = booth.noisy.at(tickets)
        with jax.named_scope("model"):
            return self.guard.each_alone(booth.compilation, rows), record
