"""Making a row's output depend on that row alone, where its operations do not prove it.

What is certified is then the model as it runs on one row. A JAX model is simply run that way. For
code outside JAX that would be too slow, so it runs in batches, and `audit` checks those.

Run alone, a BatchNorm in training mode would get a true certificate for a model that nobody meant.
So a short trial refuses a model that plainly behaves otherwise in a batch. No guarantee needs it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.compilation import Compilation
from smoothjax._guards.rounding import Rounding, gap, rounding_of, typical_size
from smoothjax._program.program import Program
from smoothjax._pytree import Pytree
from smoothjax._validation import Context

TRIAL_ROWS = 4  # Distinct rows in a batch of the trial.
_ATTEMPTS = 4  # Rounding may flip a class, but not at the same place so many times in a row.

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


class _Trial(NamedTuple):
    """`suspects` are the places in a batch that have been far off in every attempt so far."""

    attempts: jax.Array
    suspects: jax.Array


@dataclasses.dataclass(frozen=True)
class RowGuard(Pytree):
    """A model whose rows were not proved independent.

    Attributes:
        batched: The model on a batch of two rows or more.
        single: The model on one row. If it needs more, it gets copies of that row.
        passed: The outcome of the trial, if that is part of a caller's traced code.
    """

    batched: Program
    single: Program
    passed: jax.Array | None = None

    @property
    def rounding(self) -> Rounding:
        return rounding_of(self.batched)

    def alone(self, compilation: Compilation, row: Rows) -> jax.Array:
        """The output of one row, which has no batch axis."""

        def call(single: Program, row: Rows) -> jax.Array:
            return compilation.run(single, *copies(row, single.rows))[0]

        if self.single.may_join_lanes:
            # Under a caller's `vmap`, a callback or a rule of the model's own could put several of
            # the mapped calls into one batch.
            return jax.custom_batching.sequential_vmap(call)(self.single, row)
        return call(self.single, row)

    def each_alone(self, compilation: Compilation, rows: Rows) -> jax.Array:
        """The outputs of many rows. Only JAX's own operations are trusted to vectorise."""
        alone = functools.partial(self.alone, compilation)
        if self.single.is_plain and not self.single.has_callbacks:
            return jax.vmap(alone)(rows)
        return jax.lax.map(alone, rows)

    def passes_trial(
        self, compilation: Compilation, draw: Callable[[jax.Array], Rows]
    ) -> jax.Array:
        """False if some place in a batch always gives outputs far from those of its row alone.

        Args:
            draw: Gives `TRIAL_ROWS` rows, and others for each number.
        """
        row_at_place = np.arange(self.batched.rows, dtype=np.int32) % TRIAL_ROWS

        def goes_on(trial: _Trial) -> jax.Array:
            return trial.suspects.any() & (trial.attempts < _ATTEMPTS)

        def attempt(trial: _Trial) -> _Trial:
            rows = draw(trial.attempts)
            alone = self.each_alone(compilation, rows)
            in_batch = compilation.run(self.batched, *rows.at(row_at_place))
            gaps = gap(in_batch, alone[row_at_place], typical_size(alone))
            return _Trial(trial.attempts + 1, trial.suspects & (gaps > self.rounding.most))

        start = _Trial(attempts=jnp.int32(0), suspects=jnp.ones(self.batched.rows, bool))
        return ~jax.lax.while_loop(goes_on, attempt, start).suspects.any()


def copies(row: Rows, size: int) -> Rows:
    """A batch that holds nothing but this row."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), row)
