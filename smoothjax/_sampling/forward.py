"""From the position of a sample to the model's output on it."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from smoothjax._backend.affine import split_affine
from smoothjax._noise.base import Noise
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.program import Program
from smoothjax._sampling.keys import Phase, phase_keys, random_bits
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
    """The model on noisy inputs, as `finish(owners, draw(owners, positions))`."""

    draw: ByRow
    finish: ByRow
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
    ) -> Self:
        shape, stages = batch.inputs.shape[1:], question.stages
        noise = noise.for_flat_inputs(shape)
        selecting, others = (phase_keys(batch.keys, p) for p in (Phase.SELECT, stages.phase))
        split = split_affine(program, batch.inputs, run) if sharing.start else None
        clean = batch.inputs if split is None else split.start(batch.inputs)
        flat = clean.reshape(len(clean), -1)

        @jax.named_scope("noise")
        def draw(owners: jax.Array, positions: jax.Array) -> jax.Array:
            selects = positions < stages.selection
            keys = jnp.where(selects[:, None], selecting[owners], others[owners])
            samples = jnp.where(selects, positions, positions - stages.selection)
            # Without the barrier, XLA looks up each row's key again for every feature.
            keys, samples = jax.lax.optimization_barrier((keys, samples))
            bits = random_bits(keys[:, None], samples, math.prod(shape))
            drawn = question.draw(noise, bits, samples)
            return drawn if split is None else split.linear(drawn.astype(flat.dtype))

        def finish(owners: jax.Array, drawn: jax.Array) -> jax.Array:
            rows = noise.add_to_inputs(flat[owners], drawn).reshape(-1, *clean.shape[1:])
            with jax.named_scope("model"):
                if split is not None:
                    return split.rest(rows)
                return run(program, rows, jax.tree.map(lambda x: x[owners], batch.context))

        return cls(draw, finish, program.rows if sharing.block else None)

    def at_block(self, start: jax.Array) -> ByRow:
        """The model for a round whose shared noise, if it has any, begins at `start`."""
        if (size := self.block) is None:
            return lambda owners, positions: self.finish(owners, self.draw(owners, positions))
        block = self.draw(jnp.zeros(size, jnp.int32), start + jnp.arange(size, dtype=jnp.uint32))

        def reuse(_: jax.Array, positions: jax.Array) -> jax.Array:
            return jnp.take(block, positions - start, axis=0, mode="clip")

        def model(owners: jax.Array, positions: jax.Array) -> jax.Array:
            inside = ((start <= positions) & (positions - start < size)).all()
            return self.finish(owners, jax.lax.cond(inside, reuse, self.draw, owners, positions))

        return model
