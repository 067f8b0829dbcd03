"""The one kind of thing that votes: a traced model, together with a way to run it.

In each round the engine calls `begin`, then `run` on each batch of tickets, then `end`. The voter
gets the noisy rows from its `Booth`, and hands the outputs to the booth's `cast`. It never sees the
totals.

A voter may hold rows back and cast them later. It must then set `catch_up_cost`, define `catch_up`,
and keep each row's `places` in its ticket. Most voters answer at once, and for those
`_voters.direct.DirectVoter` leaves only one method to write.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.compilation import Compilation
from smoothjax._devices.layout import Layout
from smoothjax._guards.rows import RowGuard
from smoothjax._program.program import Program
from smoothjax._pytree import Pytree
from smoothjax._sampling.noisy_rows import NoisyRows, Tickets

Record = Any  # A pytree whose arrays have an entry for each slot. It lasts as long as the input.
Ballots = Any  # A pytree that holds what has been cast. Only `Booth.cast` looks inside.


@dataclasses.dataclass(frozen=True)
class Booth:
    """All that a voter gets from the engine.

    Attributes:
        noisy: Makes the rows of any tickets.
        compilation: Runs a program on rows.
        cast: Adds the outputs of the wanted tickets to the ballots. Each wanted row that the voter
            was given must be wanted in exactly one `cast`.
    """

    noisy: NoisyRows
    compilation: Compilation
    cast: Callable[[Ballots, Tickets, jax.Array], Ballots]


class Work(NamedTuple):
    """What one replica carries from call to call.

    Attributes:
        state: The voter's own, which `begin` has made.
    """

    ballots: Ballots
    state: Any


class Voter(Pytree, abc.ABC):
    """A way to get a model's outputs. Subclasses are frozen dataclasses."""

    @property
    @abc.abstractmethod
    def programs(self) -> tuple[Program, ...]:
        """The traced models that it runs. Every row goes through the first."""

    @property
    def first(self) -> "Voter":
        """The part of it that gets the engine's own batches."""
        return self

    @property
    def rows(self) -> int:
        """The size of the batches that it takes."""
        return self.programs[0].rows

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the outputs of one batch."""
        return self.programs[0].output

    # A round.

    def blank_record(self, size: int) -> Record:
        """Its record of `size` inputs before any sample, in NumPy arrays of zeros."""
        return ()

    def begin(self, record: Record) -> Any:
        """The state that a replica starts its calls with."""
        return record

    @abc.abstractmethod
    def run(self, booth: Booth, work: Work, tickets: Tickets) -> Work:
        """Casts the outputs of one batch, or holds some of its rows back."""

    @property
    def catch_up_cost(self) -> int:
        """The most work that casting all held rows can waste, in calls. 0 if it holds none."""
        return 0

    def catch_up(self, booth: Booth, work: Work, wholly: jax.Array) -> tuple[Work, jax.Array]:
        """Works on the rows that it holds back. Also returns what that cost, in calls.

        If `catch_up_cost` is not 0, it follows each `run`. Before a look or a pause, it is then
        called once more with `wholly` true, and must leave no row behind.
        """
        return work, jnp.uint32(0)

    def end(self, record: Record, state: Any, layout: Layout) -> Record:
        """The record after the calls, from the one before and from every replica's state."""
        if jax.tree.leaves(record):  # Dropping what it has found could lose a refusal.
            raise NotImplementedError("A voter that keeps a record must define `end`.")
        return record

    # Whether its votes may count.

    @abc.abstractmethod
    def has_sound_weights(self) -> jax.Array:
        """False if a NaN among the weights could pass for a vote."""

    def keeps_rows_apart(self, record: Record) -> jax.Array:
        """False once it has found that a row's output depends on other rows."""
        return jnp.bool_(True)

    @property
    def is_proved(self) -> bool:
        """Whether its programs' own operations show that no row depends on another."""
        return False

    def with_guards(self, change: Callable[[RowGuard], RowGuard]) -> Self:
        """The same voter with `change` applied to each guard that it has."""
        return self

    # For logs and gradients.

    def unchecked(self) -> "Voter":
        """A voter with the same outputs, which spends nothing on checking them."""
        return self

    @abc.abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """A digest of its weights and one of its operations, which every process agrees on."""

    def rows_passed_on(self, record: Record) -> np.ndarray:
        """For each program after the first, how many rows of the recorded inputs it ran."""
        return np.zeros(0, np.int64)


def outputs_of(
    voter: Voter, noisy: NoisyRows, compilation: Compilation, tickets: Tickets
) -> jax.Array:
    """The outputs of one batch that casts no vote, as for a gradient or for the check of a log."""

    def keep(outputs: jax.Array, tickets: Tickets, new: jax.Array) -> jax.Array:
        return put_in_place(outputs, tickets, new, tickets.wanted)

    voter = voter.unchecked()
    booth = Booth(noisy, compilation, keep)
    record = jax.tree.map(jnp.asarray, voter.blank_record(len(noisy.batch.keys)))
    work = Work(jnp.zeros_like(voter.output), voter.begin(record))
    work = voter.run(booth, work, tickets)
    work, _ = voter.catch_up(booth, work, wholly=jnp.bool_(True))
    return work.ballots


def put_in_place(old: jax.Array, tickets: Tickets, new: jax.Array, chosen: jax.Array) -> jax.Array:
    """Writes the chosen rows' values at their places in the engine's call."""
    if tickets.places is None:
        return where_rows(chosen, new, old)
    places = jnp.where(chosen, tickets.places, len(old))  # Out of range, and so dropped.
    return old.at[places].set(new, mode="drop")


def where_rows(mask: jax.Array, new: jax.Array, old: jax.Array | int) -> jax.Array:
    """`new` where the mask holds along the first axis, and `old` elsewhere."""
    return jnp.where(jnp.expand_dims(mask, tuple(range(1, new.ndim))), new, old)
