"""The sampling loop.

Its unit of work is a short run of sample indices for one input. The units of all active inputs
form one sequence, and each model call takes the next batch of them. So calls stay full however
few samples each input needs, and however many inputs have stopped. Devices take turns.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from smoothjax._noise.base import Noise
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.affine import split_affine
from smoothjax._sampling.keys import phase_keys, random_bits
from smoothjax._sampling.program import Program

UNIT = 4  # Samples in a unit, if that divides the batch size.

# (tally, input of each unit, sample indices, which samples count, outputs) -> tally.
# The last three are shaped [units, samples in a unit, ...].
Record = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Sampler(Pytree):
    """A model, inputs and noise, ready to be sampled under `jit`.

    Attributes:
        program: The model, traced at the batch size.
        inputs: The batch of inputs.
        keys: Key words, `[inputs, 2]`, or `[2]` if all inputs share their noise.
        noise: The noise family.
        mesh: The devices that split the work. The methods must then run in `shard_map`.
        share_start: Whether shared noise may pass through the model's affine start just once.
    """

    program: Program
    inputs: jax.Array
    keys: jax.Array
    noise: Noise
    mesh: jax.sharding.Mesh | None = static_field()
    share_start: bool = static_field()

    def accepted(self) -> jax.Array:
        """Which inputs the guarantee extends to. The others are never sampled."""
        return jax.vmap(self.noise.accepts_input)(self.inputs) & jnp.all(
            self.noise.checked_scale > 0
        )

    def votes(self, phase: Any, start: Any, stop: Any, active: jax.Array) -> jax.Array:
        """Counts the votes of samples `start` to `stop - 1`, as int32 `[inputs, classes + 1]`.

        The last column counts rows with a NaN, which vote for no class.
        """
        classes = self.program.output.shape[1]

        def record(tally: Any, owners: Any, _: Any, live: Any, logits: Any) -> jax.Array:
            vote = jnp.where(jnp.isnan(logits).any(-1), classes, logits.argmax(-1))
            ballots = jax.nn.one_hot(jnp.where(live, vote, -1), classes + 1, dtype=jnp.int32)
            return tally.at[owners].add(ballots.sum(1, dtype=jnp.int32))

        empty = jnp.zeros((len(self.inputs), classes + 1), jnp.int32)
        return self._sample(phase, start, stop, active, record, empty)

    def outputs(self, phase: Any, num_samples: int, active: jax.Array) -> jax.Array:
        """Keeps every output, as `[inputs, num_samples, ...]`."""

        def record(tally: Any, owners: Any, samples: Any, live: Any, values: Any) -> jax.Array:
            places = owners[:, None], jnp.where(live, samples, num_samples)
            return tally.at[places].set(values.astype(tally.dtype), mode="drop")

        output = self.program.output
        dtype = jnp.float64 if output.dtype == jnp.float64 else jnp.float32
        empty = jnp.zeros((len(self.inputs), num_samples, *output.shape[1:]), dtype)
        return self._sample(phase, 0, num_samples, active, record, empty)

    def _sample(
        self, phase: Any, start: Any, stop: Any, active: jax.Array, record: Record, zero: jax.Array
    ) -> jax.Array:
        """Runs the model on the active inputs' samples, and sums the tallies of all devices."""
        if not len(self.inputs):
            return zero
        # Indices are unsigned, so that stepping past 2^31 - 1 cannot wrap around.
        start, stop = (jnp.asarray(end).astype(jnp.uint32) for end in (start, stop))
        device, devices = jnp.uint32(0), 1
        if self.mesh is not None:
            device = jax.lax.axis_index(self.mesh.axis_names).astype(jnp.uint32)
            devices = self.mesh.size
        loop = self._loop(active, record)
        run = loop.shared if self.keys.ndim == 1 else loop.independent
        tally = run(phase_keys(self.keys, phase), start, stop, device, devices, zero)
        return tally if self.mesh is None else jax.lax.psum(tally, self.mesh.axis_names)

    def _loop(self, active: jax.Array, record: Record) -> "_Loop":
        shape = self.inputs.shape[1:]
        noise = self.noise.for_flat_inputs(shape)

        def draw(key: jax.Array, samples: jax.Array) -> jax.Array:
            return noise.draw(random_bits(key, samples, math.prod(shape)))

        loop = _Loop(
            model=self.program,
            rows=self.program.output.shape[0],
            inputs=self.inputs,
            draw=draw,
            add=noise.add_to_inputs,
            queue=jnp.nonzero(active, size=len(active))[0],
            length=active.sum(dtype=jnp.uint32),
            record=record,
        )
        split = split_affine(self.program, self.inputs) if self.share_start else None
        if split is None:
            return loop
        return dataclasses.replace(
            loop,
            model=split.rest,
            inputs=split.start(self.inputs),
            draw=lambda key, samples: split.linear(draw(key, samples).astype(self.inputs.dtype)),
        )


@dataclasses.dataclass(frozen=True)
class _Loop:
    """One pass over the active inputs, which are the first `length` entries of `queue`."""

    model: Callable[[jax.Array], jax.Array]
    rows: int
    inputs: jax.Array
    draw: Callable[[jax.Array, jax.Array], jax.Array]  # (key, samples) -> [samples, features]
    add: Callable[[jax.Array, jax.Array], jax.Array]
    queue: jax.Array
    length: jax.Array
    record: Record

    def independent(
        self, keys: jax.Array, start: Any, stop: Any, device: Any, devices: int, tally: jax.Array
    ) -> jax.Array:
        """Draws each input's noise from its own key."""

        def draw(owners: jax.Array, samples: jax.Array) -> jax.Array:
            return jax.vmap(self.draw)(keys[owners], samples)

        return self._sweep(draw, start, stop, device, devices, tally)

    def shared(
        self, key: jax.Array, start: Any, stop: Any, device: Any, devices: int, tally: jax.Array
    ) -> jax.Array:
        """Draws one batch of noise at a time, and uses it for every input."""
        rows = self.rows
        portion = (stop - start + (devices - 1)) // devices
        start = start + device * portion
        stop = jnp.where(self.length > 0, jnp.minimum(start + portion, stop), 0)

        def step(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            first, tally = carry
            block = self.draw(key, first + jnp.arange(rows, dtype=jnp.uint32))

            def draw(_: jax.Array, samples: jax.Array) -> jax.Array:
                units = block.reshape(*samples.shape, -1)
                return jnp.take(units, (samples[:, 0] - first) // samples.shape[1], 0, mode="clip")

            last = jnp.minimum(first + rows, stop)
            return last, self._sweep(draw, first, last, jnp.uint32(0), 1, tally)

        return jax.lax.while_loop(lambda carry: carry[0] < stop, step, (start, tally))[1]

    def _sweep(
        self, draw: Callable, start: Any, stop: Any, device: Any, devices: int, tally: jax.Array
    ) -> jax.Array:
        """Packs the units into batches, and runs every `devices`-th batch from `device` on."""
        rows = self.rows
        unit = math.gcd(rows, UNIT)
        units = rows // unit
        units_per_input = jnp.maximum((stop - start + (unit - 1)) // unit, 1)
        flat = self.inputs.reshape(len(self.inputs), -1)

        def advance(position: Any, by: Any) -> tuple[jax.Array, jax.Array]:
            """A position is (place in the queue, unit of that input): one index could overflow."""
            place, offset = position
            return place + (offset + by) // units_per_input, (offset + by) % units_per_input

        def step(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            position, tally = carry
            places, offsets = advance(position, by=jnp.arange(units, dtype=jnp.uint32))
            owners = jnp.take(self.queue, places, mode="clip")
            samples = start + offsets[:, None] * unit + jnp.arange(unit, dtype=jnp.uint32)[None]
            live = (places < self.length)[:, None] & (samples < stop)
            noisy = self.add(flat[owners][:, None], draw(owners, samples))
            outputs = self.model(noisy.reshape(rows, *self.inputs.shape[1:]))
            outputs = outputs.reshape(units, unit, *outputs.shape[1:])
            tally = self.record(tally, owners, samples, live, outputs)
            return advance(position, by=devices * units), tally

        first = advance((jnp.uint32(0), jnp.uint32(0)), by=device * units)
        return jax.lax.while_loop(lambda carry: carry[0][0] < self.length, step, (first, tally))[1]
