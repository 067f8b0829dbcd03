"""Turning keys into noisy rows.

The noise of a row depends only on its input's key and on its position. So any row can be made again
at any time from its ticket, in any batch and on any device, and no noisy row is ever stored.

Where all inputs have the same key, two shortcuts save work, and neither changes the noise. A block
of noise is drawn once for all inputs. And if the model starts with an affine map, the noise goes
through that map just once too.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from smoothjax._backend.affine import AffineSplit
from smoothjax._guards.rows import Rows
from smoothjax._noise.base import Noise, Shape
from smoothjax._pooling import pool
from smoothjax._sampling.keys import Phase, phase_keys
from smoothjax._sampling.question import Question
from smoothjax._validation import Context


class Batch(NamedTuple):
    """The inputs in the slots, with their context and the two words of each one's key."""

    inputs: jax.Array
    context: Context
    keys: jax.Array


class Tickets(NamedTuple):
    """The rows of one batch, by name.

    Attributes:
        slots: The input that each row is a copy of.
        positions: Which of that input's samples it is.
        wanted: Whether its output is to count. A row that only fills up the batch repeats a real
            one, so that the model sees nothing strange.
        places: Where each row was in the call that the engine made. None if it is still there. A
            voter that moves a row to another place or batch must fill this in.
    """

    slots: jax.Array
    positions: jax.Array
    wanted: jax.Array
    places: jax.Array | None = None

    @classmethod
    def of(cls, slots: jax.Array, positions: jax.Array) -> Self:
        """Rows that are all wanted."""
        return cls(slots, positions, jnp.ones(len(slots), bool))


@dataclasses.dataclass(frozen=True)
class NoisyRows:
    """The noisy copies of the inputs in the slots. It lives only while the engine is traced.

    Attributes:
        batch: Its inputs are those that the noise is added to.
        selection_keys: Each input's key for its selection samples.
        later_keys: Its key for all the other samples.
        split: If given, the rows are the values after this affine start of the model.
        clean_after_split: The clean inputs after that start.
        is_split_faithful: Whether those rows are the model's own, but for slight rounding.
        noise_source: If given, it supplies noise that was drawn beforehand.
    """

    noise: Noise
    question: Question
    batch: Batch
    selection_keys: jax.Array
    later_keys: jax.Array
    split: AffineSplit | None = None
    clean_after_split: jax.Array | None = None
    is_split_faithful: jax.Array | bool = False
    noise_source: Callable[[Tickets], jax.Array] | None = None

    @classmethod
    def of(cls, noise: Noise, question: Question, batch: Batch, pooling: int) -> Self:
        """The rows of the question's samples. `pooling` is the side that `split_pooling` gave."""
        return cls(
            noise,
            question,
            batch._replace(inputs=pool(batch.inputs, pooling)),
            selection_keys=phase_keys(batch.keys, Phase.SELECT),
            later_keys=phase_keys(batch.keys, question.stretches.phase),
        )

    @property
    def shape(self) -> Shape:
        """That of the noise of one row."""
        return self.batch.inputs.shape[1:]

    def at(self, tickets: Tickets) -> Rows:
        """The noisy rows, with their context."""
        clean = self.batch.inputs if self.clean_after_split is None else self.clean_after_split
        # Rows stay flat until the model gets them, since XLA is slow along a short last axis.
        flat = clean.reshape(len(clean), math.prod(clean.shape[1:]))
        drawn = (self.noise_source or self.draw)(tickets)
        noisy = self.noise.for_flat_inputs(self.shape).add_to_inputs(flat[tickets.slots], drawn)
        context = jax.tree.map(lambda array: array[tickets.slots], self.batch.context)
        return Rows(noisy.reshape(-1, *clean.shape[1:]), context)

    @jax.named_scope("noise")
    def draw(self, tickets: Tickets) -> jax.Array:
        """The flat noise of the rows."""
        selection = self.question.stretches.selection
        selects = tickets.positions < selection
        keys = jnp.where(
            selects[:, None], self.selection_keys[tickets.slots], self.later_keys[tickets.slots]
        )
        # Each phase numbers its own samples from 0.
        samples = jnp.where(selects, tickets.positions, tickets.positions - selection)
        # Without the barrier, XLA looks up each row's key again for every feature.
        keys, samples = jax.lax.optimization_barrier((keys, samples))
        drawn = self.question.draw(self.noise, keys, samples, self.shape)
        if self.split is None or self.clean_after_split is None:
            return drawn
        return self.split.linear(drawn.astype(self.clean_after_split.dtype))

    def draw_for_trial(self, samples: jax.Array) -> jax.Array:
        """Flat noise from a fixed key, so that no real sample decides how the samples run."""
        keys = jnp.zeros((len(samples), 2), jnp.uint32)
        drawn = self.question.draw(self.noise, keys, samples, self.shape)
        return drawn.astype(self.batch.inputs.dtype)

    def through(self, split: AffineSplit, own_noise: jax.Array) -> Self:
        """The same rows after the model's affine start: `W (x + e) + b` as `(W x + b) + W e`."""
        inputs = self.batch.inputs
        return dataclasses.replace(
            self,
            split=split,
            clean_after_split=split.start(inputs),
            is_split_faithful=split.is_faithful(inputs, self.draw_for_trial, own_noise),
        )

    def with_block(self, start: jax.Array, size: int) -> Self:
        """The same rows, with the noise of `size` positions drawn now. All keys must be equal."""
        positions = start + jnp.arange(size, dtype=jnp.uint32)
        block = self.draw(Tickets.of(jnp.zeros(size, jnp.int32), positions))

        def from_block(tickets: Tickets) -> jax.Array:
            return jnp.take(block, tickets.positions - start, axis=0, mode="clip")

        def noise_source(tickets: Tickets) -> jax.Array:
            inside = (start <= tickets.positions) & (tickets.positions - start < size)
            return jax.lax.cond(inside.all(), from_block, self.draw, tickets)

        return dataclasses.replace(self, noise_source=noise_source)

    def with_noise(self, drawn: jax.Array) -> Self:
        """For just one batch, whose noise the caller has from `draw` already."""
        return dataclasses.replace(self, noise_source=lambda _: drawn)

    def without_shortcuts(self) -> Self:
        """The same rows for any batch of any model."""
        return dataclasses.replace(self, split=None, clean_after_split=None, noise_source=None)
