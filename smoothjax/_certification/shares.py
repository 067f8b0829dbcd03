"""The smoothed classifier's class probabilities, with their gradients.

Shares of votes come from the engine, whose gradient needs none of the model's. With a temperature,
the gradient goes through the model instead. That runs in a plain `scan` here, since the engine's
traced form of a model drops its rules for derivatives.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from smoothjax._backend.differentiable import run_frozen
from smoothjax._backend.tuning import tuning_for
from smoothjax._data.intake import admitted
from smoothjax._derivatives import without_gradient
from smoothjax._devices.layout import Layout, check_mesh, home_device
from smoothjax._noise.base import Noise, Shape, is_added
from smoothjax._planning.asking import ask, make_batch
from smoothjax._pooling import pool, split_pooling
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.tracing import trace_model
from smoothjax._sampling.keys import Phase, keyed_noise, phase_keys
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import Findings, Question, Stretches
from smoothjax._sampling.tally import Votes
from smoothjax._validation import Context, as_float, check_count, check_positive


def vote_shares(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    num_samples: int = 1000,
    temperature: ArrayLike | None = None,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
) -> jax.Array:
    """Each class's share of the votes, as `[inputs, classes]`. It is an estimate, and no bound.

    `jax.grad` estimates, without bias, the gradient of the true probabilities in the inputs and in
    the noise. It needs no gradient of the model. The memory does not grow with `num_samples`. The
    noise is never that of `certify`, even from the same key. Its other arguments apply here too.

    Args:
        temperature: Gives instead the mean of `softmax(logits / temperature)`. Its gradient goes
            through the model, so it reaches the weights too, and varies far less where an input has
            many features. It misses any jump of the model, as between the stages of a `Cascade`.
            Wrap such a call in `jax.jit` to repeat it quickly.

    Examples:
        >>> model, noise = lambda x: jnp.hstack([x, -x]), sj.Gaussian(1.0)
        >>> share = lambda x: sj.vote_shares(jax.random.key(0), model, x, noise)[0, 0]
        >>> value, slope = jax.value_and_grad(share)(jnp.zeros((1, 1)))
        >>> print(f"{value:.1f} {slope[0, 0]:.1f}")
        0.5 0.4
    """
    if temperature is None:
        # The gradient measures each sample against the others, so there must be two.
        num_samples = check_count("num_samples", num_samples, minimum=2)
        question = _Shares(Stretches.of(Phase.SHARES, [num_samples]), Votes())
        return ask(
            question,
            key,
            model,
            inputs,
            noise,
            context=context,
            batch_size=batch_size,
            share_noise=share_noise,
            mesh=mesh,
            progress=False,
        )

    num_samples = check_count("num_samples", num_samples)
    check_mesh(mesh)
    check_positive("temperature", temperature)
    batch = make_batch(key, admitted(model, inputs), context, noise, share_noise)
    noise.check_input_shape(batch.inputs.shape[1:])
    side, rest = split_pooling(model, noise, batch.inputs.shape[1:])
    batch = batch._replace(inputs=pool(batch.inputs, side))
    shares = _mean_softmax(rest, batch, noise, num_samples, temperature, batch_size, mesh)
    if is_added(noise):
        return shares
    return without_gradient(shares, noise, f"Votes under {type(noise).__name__} jump with it.")


@dataclasses.dataclass(frozen=True)
class _Shares(Question[jax.Array]):
    """The votes over the number of samples, or NaN for an input with a fault."""

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        shares = findings.totals[:, :-1].astype(jnp.float32) / self._total
        return jnp.where(faults[:, None] == 0, shares, jnp.nan)

    def slopes(self, noise: Noise, findings: Findings, cotangent: jax.Array) -> jax.Array:
        """Each sample is measured against the mean of the others, which adds no bias."""
        values = jnp.pad(cotangent, [(0, 0), (0, 1)])  # A vote for no class is worth nothing.
        mean = (values * (findings.totals.astype(jnp.float32) / self._total)).sum(1, keepdims=True)
        selection = jnp.zeros_like(values)  # There are no such samples.
        return jnp.stack([selection, (values - mean) / (self._total - 1)], axis=1)

    @property
    def _total(self) -> jax.Array:
        return jnp.asarray(self.stretches.ends)[-1].astype(jnp.float32)


class _Progress(NamedTuple):
    """How far the loop has come. It takes all the samples of one input, then those of the next.

    Attributes:
        slot: The input that the next call starts with.
        sample: Its first sample that has not run.
        sums: The sum of the softmax so far, as `[inputs, classes]`.
    """

    slot: jax.Array
    sample: jax.Array
    sums: jax.Array


def _mean_softmax(
    model: Model,
    batch: Batch,
    noise: Noise,
    num_samples: int,
    temperature: ArrayLike,
    batch_size: int | None,
    mesh: Mesh | None,
) -> jax.Array:
    size = len(batch.inputs)
    shape = batch.inputs.shape[1:]
    rows = _rows_in_call(batch, num_samples, batch_size, mesh)
    traced = trace_model(evaluation_copy(model), batch.inputs, rows, batch.context, Votes().check)
    zeros = jnp.zeros((size, traced.output.shape[1]), jnp.float32)
    if not size:
        return zeros
    flat = batch.inputs.reshape(size, math.prod(shape))
    keys = phase_keys(batch.keys, Phase.SHARES)
    automatic = Layout(mesh).with_automatic_axes().mesh

    @jax.checkpoint  # The backward pass draws the rows again, so the memory stays flat.
    def sums_of_call(first_slot: jax.Array, first_sample: jax.Array) -> jax.Array:
        positions = first_sample + jnp.arange(rows, dtype=jnp.uint32)
        if automatic is not None:  # All that follows is then split between the devices too.
            sharding = NamedSharding(automatic, PartitionSpec(automatic.axis_names))
            positions = jax.lax.with_sharding_constraint(positions, sharding)
        slots = first_slot + positions // num_samples
        samples = positions % num_samples
        # Spare rows of the last call repeat the last input, and `segment_sum` drops them.
        clean, context, words = jax.tree.map(
            lambda array: array[jnp.minimum(slots, size - 1)], (flat, batch.context, keys)
        )
        drawn = keyed_noise(noise, words, samples, shape)
        noisy = noise.for_flat_inputs(shape).add_to_inputs(clean, drawn).reshape(rows, *shape)
        logits = as_float(run_frozen(model, noisy, context))
        return jax.ops.segment_sum(jax.nn.softmax(logits / temperature), slots, size)

    def add_call(progress: _Progress, _: None) -> tuple[_Progress, None]:
        sums = progress.sums + sums_of_call(progress.slot, progress.sample).astype(jnp.float32)
        end = progress.sample + rows
        return _Progress(progress.slot + end // num_samples, end % num_samples, sums), None

    start = _Progress(jnp.uint32(0), jnp.uint32(0), zeros)
    finished, _ = jax.lax.scan(add_call, start, length=math.ceil(size * num_samples / rows))
    return finished.sums / num_samples


def _rows_in_call(batch: Batch, num_samples: int, batch_size: int | None, mesh: Mesh | None) -> int:
    """The rows of one model call, on all devices together."""
    if batch_size is None:
        tuning = tuning_for(home_device(batch.inputs, mesh), traced=True)
        entries = max(math.prod(batch.inputs.shape[1:]), 1)
        # A quarter of the engine's batch, since a backward pass keeps every activation.
        most = min(max(tuning.noise // 4 // entries, 4), tuning.rows)
    else:
        most = check_count("batch_size", batch_size)
    devices = mesh.size if mesh else 1
    needed = math.ceil(len(batch.inputs) * num_samples / devices)
    return devices * max(min(most, needed), 1)
