"""Sums over an input's samples, with a gradient that goes through the model.

The engine's traced form of a model drops its rules for derivatives. So this is a plain `scan`,
which draws the same noise as the engine does in a phase. It has none of the engine's guards, and so
no certificate may rest on its values.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from smoothjax._backend.differentiable import run_frozen
from smoothjax._backend.tuning import tuning_for
from smoothjax._derivatives import without_gradient
from smoothjax._devices.layout import AnyMesh, Layout, home_device
from smoothjax._devices.placing import Tree
from smoothjax._noise.base import Noise, is_added
from smoothjax._pooling import pool, split_pooling
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.tracing import trace_model
from smoothjax._sampling.keys import Phase, keyed_noise, phase_keys
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.tally import Tally
from smoothjax._validation import check_count

# From the outputs of a batch and the input that each row is a copy of, to a float32 term for each.
Term = Callable[[jax.Array, jax.Array], jax.Array]


class _Progress(NamedTuple):
    """How far the loop has come. It takes all the samples of one input, then those of the next.

    Attributes:
        slot: The input that the next call starts with.
        sample: Its first sample that has not run.
        sums: The sum of each input's terms so far.
    """

    slot: jax.Array
    sample: jax.Array
    sums: jax.Array


@dataclasses.dataclass(frozen=True)
class Paths:
    """Which samples to run, and where.

    Attributes:
        tally: Only its check of the model's outputs is used.
    """

    phase: Phase
    num_samples: int
    tally: Tally
    batch_size: int | None
    mesh: Mesh | None

    def sum(self, term: Term, model: Model, batch: Batch, noise: Noise) -> jax.Array:
        """The sum of the terms of each input's samples."""
        batch = self.placed(batch)
        side, rest = split_pooling(model, noise, batch.inputs.shape[1:])
        pooled = batch._replace(inputs=pool(batch.inputs, side))
        sums = self._sum_after_pooling(term, rest, pooled, noise)
        if is_added(noise):
            return sums
        return without_gradient(sums, noise, f"Votes under {type(noise).__name__} jump with it.")

    def placed(self, tree: Tree) -> Tree:
        """The same arrays, whole on each device, as a term needs whatever it looks up.

        JAX refuses to mix automatic axes with arrays whose type names explicit ones, as the
        engine's results do on a mesh from `jax.make_mesh`.
        """
        automatic = self._automatic_mesh()
        if automatic is None or self.mesh is None or not self.mesh.explicit_axes:
            return _whole(tree)
        return jax.device_put(tree, NamedSharding(automatic, PartitionSpec()))

    def _automatic_mesh(self) -> AnyMesh | None:
        """The mesh on which the compiler divides the rows, if it may.

        Where the caller has set explicit axes, the model has captured arrays whose types name them.
        It then runs on the devices that those say, and each replica takes all the rows.
        """
        if jax.sharding.get_abstract_mesh().explicit_axes:
            return None
        return Layout(self.mesh).with_automatic_axes().mesh

    def _sum_after_pooling(self, term: Term, model: Model, batch: Batch, noise: Noise) -> jax.Array:
        size = len(batch.inputs)
        shape = batch.inputs.shape[1:]
        rows = self._rows_in_call(batch)
        frozen = evaluation_copy(model)
        traced = trace_model(frozen, batch.inputs, rows, batch.context, self.tally.check)
        terms = jax.eval_shape(term, traced.output, jax.ShapeDtypeStruct((rows,), jnp.uint32))
        zeros = jnp.zeros((size, *terms.shape[1:]), jnp.float32)
        if not size:
            return zeros
        flat = batch.inputs.reshape(size, math.prod(shape))
        keys = phase_keys(batch.keys, self.phase)
        automatic = self._automatic_mesh()

        @jax.checkpoint  # The backward pass draws the rows again, so the memory stays flat.
        def sums_of_call(first_slot: jax.Array, first_sample: jax.Array) -> jax.Array:
            positions = first_sample + jnp.arange(rows, dtype=jnp.uint32)
            if automatic is not None:  # All that follows is then split between the devices too.
                sharding = NamedSharding(automatic, PartitionSpec(automatic.axis_names))
                positions = jax.lax.with_sharding_constraint(positions, sharding)
            slots = first_slot + positions // self.num_samples
            samples = positions % self.num_samples
            # Spare rows of the last call repeat the last input, and `segment_sum` drops them.
            sources = jnp.minimum(slots, size - 1)
            clean, context, words = jax.tree.map(
                lambda array: array[sources], (flat, batch.context, keys)
            )
            drawn = keyed_noise(noise, words, samples, shape)
            noisy = noise.for_flat_inputs(shape).add_to_inputs(clean, drawn).reshape(rows, *shape)
            outputs = _whole(run_frozen(model, noisy, context))
            return jax.ops.segment_sum(term(outputs, sources), slots, size)

        def add_call(progress: _Progress, _: None) -> tuple[_Progress, None]:
            sums = progress.sums + sums_of_call(progress.slot, progress.sample)
            further, sample = jnp.divmod(progress.sample + rows, self.num_samples)
            return _Progress(progress.slot + further, sample, sums), None

        start = _Progress(jnp.uint32(0), jnp.uint32(0), zeros)
        num_calls = math.ceil(size * self.num_samples / rows)
        finished, _ = jax.lax.scan(add_call, start, length=num_calls)
        return finished.sums

    def _rows_in_call(self, batch: Batch) -> int:
        """The rows of one model call, on all devices together."""
        if self.batch_size is None:
            tuning = tuning_for(home_device(batch.inputs, self.mesh), traced=True)
            entries = max(math.prod(batch.inputs.shape[1:]), 1)
            # A quarter of the engine's batch, since a backward pass keeps every activation.
            most = min(max(tuning.noise // 4 // entries, 4), tuning.rows)
        else:
            most = check_count("batch_size", self.batch_size)
        devices = self.mesh.size if self.mesh else 1
        needed = math.ceil(len(batch.inputs) * self.num_samples / devices)
        return devices * max(min(most, needed), 1)


def _whole(tree: Tree) -> Tree:
    """Joins arrays that are split along the explicit axes which the caller has set."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    return jax.sharding.reshard(tree, PartitionSpec())
