"""A call under the caller's JAX transformation: one loop to the end, with a rule for its gradient.

A vote is a step function, so JAX's own gradient would be 0. The rule here gives the gradient of the
*expected* answer instead, which `slopes` estimates by running the same samples again.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from smoothjax._derivatives import backwards_only, instantiated, without_gradient
from smoothjax._noise.base import Noise, has_density
from smoothjax._sampling.engine import advance, first_state
from smoothjax._sampling.job import Job
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import Answer, Findings
from smoothjax._sampling.slopes import Gradients, gradients_through_votes
from smoothjax._sampling.voter import where_rows

_IN_MODEL = (
    "Votes have no gradient in a model's weights, its context or the options of a call. Use "
    "`vote_shares` with a `temperature`, `soft_radius`, or `certify_mean` with "
    "`through_model=True`. To treat the model as a constant, apply `jax.lax.stop_gradient` to its "
    "weights."
)
_FORWARDS = (
    "What is counted from votes has no `jax.jvp`, `jax.jacfwd` or `jax.hessian`. Use `jax.grad` or "
    "`jax.jacrev` for a first derivative, or `vote_shares` with a `temperature`, which has all."
)
_TWICE = "This gradient is an estimate that has none of its own. Use `vote_shares(temperature=)`."


class _Outcome(NamedTuple):
    """The answer, and what the gradient needs besides."""

    answer: Any
    findings: Findings
    good_model: jax.Array


@jax.tree_util.register_static
class _Flag(int):
    """A boolean that stays known to Python when JAX saves it for the backward pass."""


class _Saved(NamedTuple):
    """What the forward pass leaves for the backward pass.

    Attributes:
        in_model: Whether a gradient was asked for in anything but the inputs and the noise.
    """

    job: Job
    batch: Batch
    findings: Findings
    good_model: jax.Array
    in_model: _Flag


def run_enclosed(job: Job[Answer], batch: Batch) -> Answer:
    """The job's answer, as part of the caller's traced code."""
    return _differentiable(*backwards_only((job, batch), _FORWARDS)).answer


@jax.jit
def _run_whole(job: Job, batch: Batch) -> _Outcome:
    size = len(batch.inputs)

    def run(job: Job, batch: Batch) -> _Outcome:
        # Arrays from the host would become constants as large as the totals.
        state = jax.tree.map(jnp.zeros_like, first_state(job, size, size))
        findings = state.findings
        good_model = jnp.bool_(True)
        if size:
            advanced = advance(job, batch, state, budget=None, more=False)
            # Traced code cannot raise. A model that mixes its rows loses its votes instead.
            findings = jax.tree.map(
                lambda found, blank: jnp.where(advanced.apart, found, blank),
                advanced.state.findings,
                findings,
            )
            good_model = advanced.sound & advanced.apart
        return _Outcome(job.answer(batch, findings, good_model), findings, good_model)

    return job.layout.spread(run, job, batch)


@jax.custom_vjp
def _differentiable(job: Job, batch: Batch) -> _Outcome:
    return _run_whole(job, batch)


def _forward(job: Job, batch: Batch) -> tuple[_Outcome, _Saved]:
    # Each leaf comes wrapped, with a mark that says whether its gradient is wanted.
    others = jax.tree.leaves((job.voter, job.question, batch.context))
    in_model = _Flag(any(leaf.perturbed for leaf in others))
    job, batch = custom_vjp_primal_tree_values((job, batch))
    outcome = _differentiable(job, batch)
    return outcome, _Saved(job, batch, outcome.findings, outcome.good_model, in_model)


def _backward(saved: _Saved, cotangent: _Outcome) -> tuple[Job, Batch]:
    job = saved.job
    # None stands for a gradient of zero.
    in_job, in_batch = jax.tree.map(lambda _: None, (job, saved.batch))
    if all(map(_is_nothing, jax.tree.leaves(cotangent.answer))):  # Only its integers were used.
        return in_job, in_batch

    in_answer = jax.tree.map(instantiated, cotangent.answer)
    slopes = job.question.slopes(job.noise, saved.findings, in_answer)
    if saved.in_model:
        raise TypeError(_IN_MODEL)
    if not has_density(job.noise):
        raise TypeError(
            f"{type(job.noise).__name__} noise has no `log_density`, so its votes have no "
            "gradient. Use `Gaussian`, `CorrelatedGaussian` or `Laplace`."
        )
    arguments = saved, slopes, in_answer
    gradients = _gradients(*jax.lax.stop_gradient(arguments))
    gradients = jax.tree.map(lambda leaf: without_gradient(leaf, arguments, _TWICE), gradients)
    in_job = dataclasses.replace(in_job, noise=gradients.noise)
    return in_job, in_batch._replace(inputs=gradients.inputs)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _is_nothing(cotangent: jax.Array | SymbolicZero) -> bool:
    return isinstance(cotangent, SymbolicZero) or cotangent.dtype == jax.dtypes.float0


@jax.jit
def _gradients(saved: _Saved, slopes: jax.Array, in_answer: Any) -> Gradients:
    """The sum of two parts: through the answer at fixed votes, and through the votes."""
    job = saved.job

    def at_fixed_votes(noise: Noise) -> Any:
        changed = dataclasses.replace(job, noise=noise)
        return changed.answer(saved.batch, saved.findings, saved.good_model)

    _, pull_back = jax.vjp(at_fixed_votes, job.noise)
    (direct,) = pull_back(in_answer)

    faults = job.faults(saved.batch, saved.good_model)
    slopes = where_rows(faults == 0, slopes, 0)
    through_votes = gradients_through_votes(job, saved.batch, slopes)
    return through_votes._replace(noise=jax.tree.map(jnp.add, direct, through_votes.noise))
