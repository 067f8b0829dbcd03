"""Making a row's output depend on that row alone, where its operations do not prove it.

What is certified is then the model as it runs on one row. A JAX model is simply run that way. For
code outside JAX that would be too slow, so it runs in batches, and `audit` checks those.

Run alone, a BatchNorm in training mode would get a true certificate for a model that nobody meant.
So a short trial refuses a model that plainly behaves otherwise in a batch. No guarantee needs it.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._guards.independence import is_independent
from smoothjax._guards.rounding import Rounding, gap, rounding_of, typical_size
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.program import Program
from smoothjax._pytree import Pytree, static_field
from smoothjax._validation import Context, warn

TRIAL_ROWS = 4  # Distinct rows in a batch of the trial.
_ATTEMPTS = 4  # Rounding may flip a class, but not at the same place so many times in a row.
_FEW_COPIES = 4

REFUSAL = """\
`model` gives a row different outputs depending on the other rows of its batch, on its place among \
them, or on chance, so no certificate would be valid. The usual causes are:
- BatchNorm or Dropout in training mode behind `jax.jit` or a closure. Call `.eval()` on the NNX \
module first, or pass the module itself.
- A Linen module that is applied with `train=True`. Pass `train=False`.
- In PyTorch: BatchNorm with `track_running_stats=False`, `F.dropout` without \
`training=self.training`, a sequence layer without `batch_first=True` or, behind a callback of \
your own, a module in training mode.
- A decision for the whole batch, such as `if x.max() > 1`, or one scale or mask for all its rows.
- A captured array with a row for each input, such as a mask. Pass it as `context=`, because a \
batch may hold noisy copies of any of the inputs, in any order."""


class Rows(NamedTuple):
    """What a model is called with: noisy inputs, and the context of each."""

    inputs: jax.Array
    context: Context

    def at(self, index: jax.Array | np.ndarray) -> "Rows":
        return jax.tree.map(lambda x: x[index], self)


@dataclasses.dataclass(frozen=True)
class RowGuard(Pytree):
    """A model whose rows were not proved independent.

    Attributes:
        batched: The model on a batch of two rows or more.
        single: The model on one row. If it needs more, it gets copies of that row.
        audits: Whether the engine runs batches and audits them, instead of running each row alone.
        passed: The outcome of the trial, if that is part of a caller's traced code.
    """

    batched: Program
    single: Program
    audits: bool = static_field()
    passed: jax.Array | None = None

    @property
    def rounding(self) -> Rounding:
        return rounding_of(self.batched)

    def warn_if_slow(self) -> None:
        if (size := self.single.rows) > _FEW_COPIES and not self.audits:
            warn(
                "`model` cannot be proved to treat its rows independently, and takes no batch of "
                f"fewer than {size}. So each row runs as {size} copies, which is slow. Let it take "
                "a batch of one, as `jax.export` does with a symbolic size."
            )

    def alone(self, run: Interpreter, row: Rows) -> jax.Array:
        """The output of one row, which has no batch axis."""

        def call(single: Program, row: Rows) -> jax.Array:
            return run(single, *copies(row, single.rows))[0]

        # Under a caller's `vmap`, a callback or a rule of the model's own could join the lanes.
        apart = jax.custom_batching.sequential_vmap(call) if self.single.may_join_lanes else call
        return apart(self.single, row)

    def each_alone(self, run: Interpreter, rows: Rows) -> jax.Array:
        """The outputs of many rows. Only JAX's own operations are trusted to vectorise."""
        if self.single.is_plain and not self.single.has_callbacks:
            return jax.vmap(lambda row: self.alone(run, row))(rows)
        return jax.lax.map(lambda row: self.alone(run, row), rows)

    def passes_trial(self, run: Interpreter, draw: Callable[[jax.Array], Rows]) -> jax.Array:
        """False if some place in a batch gives outputs far from those of its row alone.

        Args:
            draw: Gives `TRIAL_ROWS` rows, and others for each number.
        """
        places = np.arange(self.batched.rows, dtype=np.int32) % TRIAL_ROWS

        def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            made, suspects = carry
            rows = draw(made)
            alone = self.each_alone(run, rows)
            gaps = gap(run(self.batched, *rows.at(places)), alone[places], typical_size(alone))
            return made + 1, suspects & (gaps > self.rounding.most)

        start = jnp.int32(0), jnp.ones(len(places), bool)
        _, suspects = jax.lax.while_loop(lambda c: c[1].any() & (c[0] < _ATTEMPTS), attempt, start)
        return ~suspects.any()


def guard_rows(program: Program, trace: Callable[[int], Program]) -> RowGuard | None:
    """None if the rows are proved independent. `trace` gives the model on some number of rows."""

    def resized(*sizes: int) -> Program:
        for size in sizes:
            with contextlib.suppress(TypeError, ValueError):
                if (other := trace(size)).output.shape[1:] == program.output.shape[1:]:
                    return other
        return program

    if program.rows == 1:  # A model that would mix rows is a mistake even where it has just one.
        pair = resized(2)
        return None if pair is program or is_independent(pair) else RowGuard(pair, program, False)
    if is_independent(program):
        return None
    single = resized(*(2**power for power in range((program.rows - 1).bit_length())))
    return RowGuard(program, single, program.calls_out or single.calls_out)


def copies(row: Rows, size: int) -> Rows:
    """A batch that holds nothing but this row."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), row)
