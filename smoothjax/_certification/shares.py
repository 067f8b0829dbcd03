"""The smoothed classifier's class probabilities, with their gradients."""

import dataclasses
import math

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
    num_samples = check_count("num_samples", num_samples, minimum=1 + (temperature is None))
    if temperature is None:
        return ask(
            _Shares(Stretches.of(Phase.SHARES, [num_samples]), Votes()), key, model, inputs, noise,
            context=context, batch_size=batch_size, share_noise=share_noise, mesh=mesh,
            progress=False,
        )  # fmt: skip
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
    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        shares = findings.totals[:, :-1].astype(jnp.float32) / self._total
        return jnp.where(faults[:, None] == 0, shares, jnp.nan)

    def slopes(self, noise: Noise, findings: Findings, cotangent: jax.Array) -> jax.Array:
        """Each sample is measured against the mean of the others, which adds no bias."""
        values = jnp.pad(cotangent, [(0, 0), (0, 1)])
        mean = (values * (findings.totals.astype(jnp.float32) / self._total)).sum(1, keepdims=True)
        return jnp.stack([jnp.zeros_like(values), (values - mean) / (self._total - 1)], axis=1)

    @property
    def _total(self) -> jax.Array:
        return jnp.asarray(self.stretches.ends)[-1].astype(jnp.float32)


def _mean_softmax(
    model: Model,
    batch: Batch,
    noise: Noise,
    num_samples: int,
    temperature: ArrayLike,
    batch_size: int | None,
    mesh: Mesh | None,
) -> jax.Array:
    """A plain loop, since the engine's traced form drops a model's own rules for derivatives."""
    size, *rest = batch.inputs.shape
    shape, devices = tuple(rest), mesh.size if mesh else 1
    tuning = tuning_for(home_device(batch.inputs, mesh), traced=True)
    fitting = min(max(tuning.noise // 4 // max(math.prod(shape), 1), 4), tuning.rows)
    rows = fitting if batch_size is None else check_count("batch_size", batch_size)
    rows = devices * max(min(rows, math.ceil(size * num_samples / devices)), 1)
    traced = trace_model(evaluation_copy(model), batch.inputs, rows, batch.context, Votes().check)
    classes = traced.output.shape[1]
    flat, keys = batch.inputs.reshape(size, math.prod(shape)), phase_keys(batch.keys, Phase.SHARES)
    spread = Layout(mesh).with_automatic_axes().mesh

    @jax.checkpoint  # The backward pass draws the rows again.
    def part(slot: jax.Array, position: jax.Array) -> jax.Array:
        positions = position + jnp.arange(rows, dtype=jnp.uint32)
        if spread is not None:
            sharding = NamedSharding(spread, PartitionSpec(spread.axis_names))
            positions = jax.lax.with_sharding_constraint(positions, sharding)
        slots, samples = slot + positions // num_samples, positions % num_samples
        clean, context, words = jax.tree.map(
            lambda x: x[jnp.minimum(slots, size - 1)], (flat, batch.context, keys)
        )
        drawn = keyed_noise(noise, words, samples, shape)
        noisy = noise.for_flat_inputs(shape).add_to_inputs(clean, drawn).reshape(rows, *shape)
        logits = as_float(run_frozen(model, noisy, context))
        return jax.ops.segment_sum(jax.nn.softmax(logits / temperature), slots, size)

    def add(carry: tuple, _: None) -> tuple[tuple, None]:
        slot, position, total = carry
        total, position = total + part(slot, position).astype(total.dtype), position + rows
        return (slot + position // num_samples, position % num_samples, total), None

    start = jnp.uint32(0), jnp.uint32(0), jnp.zeros((size, classes), jnp.float32)
    if not size:
        return start[2]
    return jax.lax.scan(add, start, length=math.ceil(size * num_samples / rows))[0][2] / num_samples
