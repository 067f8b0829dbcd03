"""A call under the caller's JAX transformation: one loop to the end, and its gradient.

A vote is a step function, so JAX's own gradient would be 0. But the mean of any function of the
votes is smooth, and its gradient is a weighted sum of the samples' *scores*: the gradients of their
log density. The question gives the weights. The backward pass draws the same samples again, so it
stores none, and it runs the model only forwards.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from smoothjax._derivatives import without_gradient
from smoothjax._noise.base import Noise, Shape, has_density
from smoothjax._sampling.engine import advance, first_state, keeps_rows_apart
from smoothjax._sampling.forward import Batch, Forward, Sharing
from smoothjax._sampling.job import Job
from smoothjax._sampling.question import Answer, Findings, Question, find_faults

Sums = tuple[Noise, jax.Array]  # Gradients in the noise, and in the flat inputs.
_IN_MODEL = (
    "Votes have no gradient in a model's weights, its context or the options of a call. Use "
    "`vote_shares` with a `temperature`, or `soft_radius`. To treat the model as a constant, apply "
    "`jax.lax.stop_gradient` to its weights."
)
_TWICE = "This gradient is an estimate that has none of its own. Use `vote_shares(temperature=)`."


class _Outcome(NamedTuple):
    answer: Any
    findings: Findings
    good: jax.Array


@jax.tree_util.register_static
class _Asked(int):
    """Whether a gradient was asked for in something other than the inputs and the noise."""


def run_enclosed(job: Job[Answer], batch: Batch) -> Answer:
    return _differentiable(job, batch).answer


@jax.jit
def concluded(
    question: Question[Answer], noise: Noise, inputs: jax.Array, findings: Findings, good: jax.Array
) -> Answer:
    """The answer, where `good` says whether the model has passed its checks."""
    return question.answer(noise, inputs.shape[1:], findings, find_faults(noise, inputs, good))


@jax.jit
def _run_whole(job: Job, batch: Batch) -> _Outcome:
    size = len(batch.inputs)

    def run(job: Job, batch: Batch) -> _Outcome:
        state = jax.tree.map(jnp.zeros_like, first_state(job, size, size))
        findings, good = state.findings, jnp.bool_(True)
        if size:
            state, _, sound = advance(job, batch, state, None, False)
            apart = keeps_rows_apart(job, state)
            findings = jax.tree.map(functools.partial(jnp.where, apart), state.findings, findings)
            good = sound & apart
        answer = concluded(job.question, job.noise, job.judged(batch), findings, good)
        return _Outcome(answer, findings, good)

    return job.layout.spread(run, job, batch)


@jax.custom_vjp
def _differentiable(job: Job, batch: Batch) -> _Outcome:
    return _run_whole(job, batch)


def _forward(job: Job, batch: Batch) -> tuple[_Outcome, tuple]:
    others = jax.tree.leaves((dataclasses.replace(job, noise=None), batch.context))  # type: ignore[arg-type]
    job, batch = custom_vjp_primal_tree_values((job, batch))
    outcome = _differentiable(job, batch)
    return outcome, (job, batch, outcome[1:], _Asked(any(leaf.perturbed for leaf in others)))


def _backward(saved: tuple, cotangent: _Outcome) -> tuple:
    job, batch, (findings, good), in_model = saved
    given = jax.tree.map(_instantiated, cotangent.answer)
    slopes = job.question.slopes(job.noise, findings, given)
    if in_model:
        raise TypeError(_IN_MODEL)
    if not has_density(job.noise):
        raise TypeError(
            f"{type(job.noise).__name__} noise has no `log_density`, so its votes have no "
            "gradient. Use `Gaussian`, `CorrelatedGaussian` or `Laplace`."
        )
    arguments = job, batch, findings, good, slopes, given
    gradients = _gradients(*jax.lax.stop_gradient(arguments))
    noise, inputs = jax.tree.map(lambda x: without_gradient(x, arguments, _TWICE), gradients)
    job, batch = jax.tree.map(lambda _: None, (job, batch))
    return dataclasses.replace(job, noise=noise), batch._replace(inputs=inputs)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _instantiated(leaf: jax.Array | SymbolicZero) -> jax.Array | np.ndarray:
    if not isinstance(leaf, SymbolicZero):
        return leaf
    return (np if leaf.dtype == jax.dtypes.float0 else jnp).zeros(leaf.shape, leaf.dtype)


@jax.jit
def _gradients(
    job: Job, batch: Batch, findings: Findings, good: jax.Array, slopes: jax.Array, cotangent: Any
) -> tuple[Noise, jax.Array]:
    """In the noise and the inputs: through the answer at fixed votes, and through the votes."""

    def at_fixed_votes(noise: Noise) -> Any:
        return concluded(job.question, noise, job.judged(batch), findings, good)

    (direct,) = jax.vjp(at_fixed_votes, job.noise)[1](cotangent)
    faults = find_faults(job.noise, job.judged(batch), good)
    slopes = jnp.where(faults[:, None, None] == 0, slopes, 0)
    pooled, unpool = jax.vjp(lambda x: job.pooled(batch._replace(inputs=x)).inputs, batch.inputs)
    if not pooled.size:
        return direct, jnp.zeros_like(batch.inputs)
    noise, inputs = job.layout.spread(_sum_scores, job, batch._replace(inputs=pooled), slopes)
    return _plus(direct, noise), unpool(inputs.reshape(pooled.shape))[0]


def _sum_scores(job: Job, batch: Batch, slopes: jax.Array) -> Sums:
    """Goes through the samples of the inputs that have a slope, end to end."""
    stretches, layout, own = job.question.stretches, job.layout, job.program.rows
    forward = Forward.of(
        job.program, job.interpreter, job.noise, job.question, batch, Sharing(), fused=False
    )
    needed = (slopes != 0).any((1, 2))
    order, count = jnp.argsort(~needed), needed.sum(dtype=jnp.uint32)
    each, shape = jnp.asarray(stretches.ends)[-1], batch.inputs.shape[1:]
    offsets = jnp.arange(own, dtype=jnp.uint32) + jnp.uint32(layout.replica() * own)

    def add(carry: tuple) -> tuple:
        place, position, sums = carry
        places, positions = place + (position + offsets) // each, (position + offsets) % each
        slots, positions = layout.own(order[jnp.minimum(places, count - 1)]), layout.own(positions)
        # Without the barrier, XLA would draw the noise again for each of its uses.
        drawn = jax.lax.optimization_barrier(forward.draw(slots, positions))
        votes = job.question.tally.read(job.outputs(forward.rows(slots, drawn)), jnp.bool_(True))
        weights = slopes[slots, (positions >= stretches.selection).astype(jnp.int32), votes]
        weights = jnp.where(places < count, weights, 0)
        sums = _add_scores(job.noise, shape, sums, slots, weights, drawn)
        position += own * layout.replicas
        return place + position // each, position % each, sums

    zeros = jax.tree.map(jnp.zeros_like, (job.noise, batch.inputs.reshape(len(slopes), -1)))
    start = jnp.uint32(0), jnp.uint32(0), zeros
    return layout.total(jax.lax.while_loop(lambda carry: carry[0] < count, add, start)[2])


def _add_scores(
    noise: Noise, shape: Shape, sums: Sums, slots: jax.Array, weights: jax.Array, drawn: jax.Array
) -> Sums:
    """Adds the weighted scores of a batch. Rows of weight 0, usually most, are skipped."""
    order, count, size = jnp.argsort(weights == 0), (weights != 0).sum(), -(-len(slots) // 16)

    def add(number: jax.Array, sums: Sums) -> Sums:
        places = number * size + jnp.arange(size)
        rows = order[jnp.minimum(places, count - 1)]
        factors = jnp.where(places < count, weights[rows], 0)

        def weighted(noise: Noise, drawn: jax.Array) -> jax.Array:
            return (factors * noise.for_flat_inputs(shape).log_density(drawn)).sum()

        # The noisy copy stays where it is, so its noise moves against the input.
        in_noise, against = jax.grad(weighted, (0, 1))(noise, drawn[rows])
        in_inputs = sums[1].at[slots[rows]].subtract(against.astype(sums[1].dtype))
        return _plus(sums[0], in_noise), in_inputs

    return jax.lax.fori_loop(0, (count + size - 1) // size, add, sums)


_plus = functools.partial(jax.tree.map, jnp.add)
