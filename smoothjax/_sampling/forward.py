"""From the position of a sample to the model's output on it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from smoothjax._backend.affine import split_affine
from smoothjax._backend.folding import fold
from smoothjax._guards.rows import Rows
from smoothjax._noise.base import Noise
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.program import Program
from smoothjax._sampling.keys import Phase, phase_keys
from smoothjax._sampling.question import Question
from smoothjax._validation import Context

# (The slot of each row, its position) -> an array with an entry for each row.
ByRow = Callable[[jax.Array, jax.Array], jax.Array]


class Batch(NamedTuple):
    """The inputs in the slots, with their context and the two words of each one's key."""

    inputs: jax.Array
    context: Context
    keys: jax.Array


class Sharing(NamedTuple):
    """Which work is shared when all inputs have the same key. The noise is the same either way.

    Attributes:
        block: Whether a block of noise is drawn once for all inputs.
        start: Whether it also passes through the model's affine start just once.
    """

    block: bool = False
    start: bool = False


@dataclasses.dataclass(frozen=True)
class Forward:
    """The model on noisy inputs, as `model(rows(slots, draw(slots, positions)))`.

    Attributes:
        block: The rows in a block of shared noise, if there is one.
    """

    draw: ByRow
    rows: Callable[[jax.Array, jax.Array], Rows]
    model: Callable[[Rows], jax.Array]
    block: int | None

    @classmethod
    def of(
        cls,
        program: Program,
        run: Interpreter,
        noise: Noise,
        question: Question,
        batch: Batch,
        sharing: Sharing,
        fused: bool,
    ) -> Self:
        shape, stretches = batch.inputs.shape[1:], question.stretches
        selecting, others = (phase_keys(batch.keys, p) for p in (Phase.SELECT, stretches.phase))
        split = split_affine(program, batch.inputs, run) if sharing.start else None
        program = fold(program) if fused and split is None else program
        clean = batch.inputs if split is None else split.start(batch.inputs)
        flat = clean.reshape(len(clean), -1)

        @jax.named_scope("noise")
        def draw(slots: jax.Array, positions: jax.Array) -> jax.Array:
            selects = positions < stretches.selection
            keys = jnp.where(selects[:, None], selecting[slots], others[slots])
            samples = jnp.where(selects, positions, positions - stretches.selection)
            # Without the barrier, XLA looks up each row's key again for every feature.
            keys, samples = jax.lax.optimization_barrier((keys, samples))
            drawn = question.draw(noise, keys, samples, shape)
            return drawn if split is None else split.linear(drawn.astype(flat.dtype))

        def rows(slots: jax.Array, drawn: jax.Array) -> Rows:
            noisy = noise.for_flat_inputs(shape).add_to_inputs(flat[slots], drawn)
            context = jax.tree.map(lambda x: x[slots], batch.context)
            return Rows(noisy.reshape(-1, *clean.shape[1:]), context)

        def model(rows: Rows) -> jax.Array:
            return run(program, *rows) if split is None else split.rest(rows.inputs)

        return cls(draw, rows, model, program.rows if sharing.block else None)

    def at_block(self, start: jax.Array) -> ByRow:
        """`draw` for a round whose shared noise, if it has any, begins at `start`."""
        if (size := self.block) is None:
            return self.draw
        block = self.draw(jnp.zeros(size, jnp.int32), start + jnp.arange(size, dtype=jnp.uint32))

        def reuse(_: jax.Array, positions: jax.Array) -> jax.Array:
            return jnp.take(block, positions - start, axis=0, mode="clip")

        def draw(slots: jax.Array, positions: jax.Array) -> jax.Array:
            inside = ((start <= positions) & (positions - start < size)).all()
            return jax.lax.cond(inside, reuse, self.draw, slots, positions)

        return draw
