"""Certification by Monte Carlo."""

import warnings
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import check_alpha, check_enough_samples
from smoothjax._certification.certificate import ABSTAIN, Certificate
from smoothjax._certification.statistics import describe_shortfall, score_from_counts
from smoothjax._certification.stopping import Stop, StopAtRadii, hopeful_misses, plan_looks
from smoothjax._noise.base import Noise
from smoothjax._sampling.engine import Sampler
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.launch import launch, make_sampler
from smoothjax._sampling.model import Model
from smoothjax._validation import check_count, is_traced


def certify(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    num_samples: int = 100_000,
    num_selection_samples: int = 100,
    alpha: float = 0.001,
    bound: Literal["one_vs_rest", "runner_up"] = "one_vs_rest",
    stop: Stop | None = None,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
) -> Certificate:
    """Predicts with the smoothed classifier, and certifies a radius (Cohen et al., 2019).

    Selection samples choose a class for each input. Fresh samples then bound its probability. It
    is one compiled call, which works under `jax.jit` and `jax.vmap`. New weights, noise scales
    and inputs of the same shapes reuse the compiled code.

    Guarantee:
        For each input, with probability at least `1 - alpha`, the call abstains, or the smoothed
        classifier returns `prediction` everywhere strictly within `radius`. The statistics round
        to the safe side. A row of logits with a NaN votes for no class. An input that is not
        finite gets an abstention, and so does whatever would have been an error if it had not
        been traced. The certificate belongs to the model at the precision that it ran in.

    Args:
        key: One key, or one for each input.
        model: A function from `[batch, ...]` to logits `[batch, classes]` that treats rows
            independently. An NNX module runs as a copy in evaluation mode. For Linen, pass
            `jax.tree_util.Partial(net.apply, variables)`.
        inputs: Floating-point inputs with a leading batch axis. Noise is added to them as they
            are, so preprocessing belongs inside the model.
        noise: The noise family, such as `Gaussian(0.5)`.
        num_samples: The estimation samples for each input. With `stop`, the most.
        num_selection_samples: The samples that choose the class.
        alpha: The probability of a wrong certificate, from 1e-12 to 0.1.
        bound: `"one_vs_rest"` bounds the top class alone. `"runner_up"` also bounds the second,
            which certifies more where the other votes are spread over several classes.
        stop: `StopAtRadii` or `StopWithin`, to stop early with the same guarantee.
        batch_size: The most rows in one model call, on each device. It sets the memory used, and
            does not change the noise. By default it is chosen from the model and the backend.
        share_noise: Draws each noise sample once for all inputs, which is faster for small
            models. Each input keeps its own guarantee, but failures become correlated: many
            certificates can be wrong together.
        mesh: Devices to split the samples between. The noise is the same as on one device.

    Examples:
        The input is at distance 1 from this model's boundary.

        >>> model = lambda x: jnp.stack([x[:, 0], -x[:, 0]], axis=-1)
        >>> cert = sj.certify(jax.random.key(0), model, jnp.array([[1.0, 0.0]]), sj.Gaussian(0.5))
        >>> print(cert.prediction, (0.97 < cert.radius) & (cert.radius <= 1))
        [0] [ True]
    """
    num_samples = check_count("num_samples", num_samples)
    num_selection_samples = check_count("num_selection_samples", num_selection_samples)
    if bound not in ("one_vs_rest", "runner_up"):
        raise ValueError(f'`bound` must be "one_vs_rest" or "runner_up", not {bound!r}.')
    runner_up = bound == "runner_up"
    looks, shares = plan_looks(num_samples, stop)
    sides = 2 if runner_up else 1
    alpha = check_alpha(alpha, min(shares) / sides)
    check_enough_samples(num_samples, alpha * shares[-1] / sides)
    sampler = make_sampler(
        key,
        model,
        inputs,
        noise,
        num_samples=max(num_samples, num_selection_samples),
        batch_size=batch_size,
        share_noise=share_noise,
        mesh=mesh,
    )
    if isinstance(stop, StopAtRadii) and not is_traced(stop, noise):
        largest = float(np.max(stop.radii))
        if reason := describe_shortfall(largest, num_samples, noise, alpha * shares[-1], runner_up):
            warnings.warn(reason, stacklevel=2)
    # Selection is the first stage of the same loop, so that the model is compiled only once.
    stages = _Stage(
        phase=np.array([Phase.SELECT] + [Phase.ESTIMATE] * len(looks), np.int32),
        start=np.array([0, 0, *looks[:-1]], np.int32),
        end=np.array([num_selection_samples, *looks], np.int32),
        alpha=alpha * np.array([shares[0], *shares], np.float32),
    )
    return launch(_certify, sampler, stages, stop, runner_up=runner_up)


class _Stage(NamedTuple):
    """Samples `start` to `end - 1` of a phase, followed by a look at level `alpha`."""

    phase: Any
    start: Any
    end: Any
    alpha: Any


class _State(NamedTuple):
    """What is known of each input."""

    candidate: jax.Array
    votes: jax.Array
    used: jax.Array
    score: jax.Array  # The best of all looks so far, and 0 at least.
    active: jax.Array


def _certify(sampler: Sampler, stages: _Stage, stop: Stop | None, runner_up: bool) -> Certificate:
    noise, size = sampler.noise, len(sampler.inputs)

    def score(top: Any, total: Any, rival: Any, alpha: Any) -> jax.Array:
        z = score_from_counts(top, total, rival if runner_up else None, noise, alpha)
        return jnp.where(z > 0, z, 0).astype(jnp.float32)

    def select(state: _State, _: _Stage, votes: jax.Array) -> _State:
        return state._replace(candidate=votes[:, :-1].argmax(1).astype(jnp.int32))

    def look(state: _State, stage: _Stage, votes: jax.Array) -> _State:
        votes, used = state.votes + votes, jnp.where(state.active, stage.end, state.used)
        top, rival = top_and_rival(votes, state.candidate)
        best = jnp.maximum(state.score, score(top, used, rival, stage.alpha))
        # An input that has stopped gets no further looks: each level belongs to one sample count.
        best = jnp.where(state.active, best, state.score)
        active = state.active
        if stop is not None:
            total = stages.end[-1]
            misses, rivals = hopeful_misses(jnp.stack([used - top, rival]), stage.end, total)
            reach = score(total - misses, total, jnp.minimum(rivals, misses), stages.alpha[-1])
            active &= stop._continues(noise.radius(best), noise.radius(reach))
        return _State(state.candidate, votes, used, best, active)

    def run_stage(state: _State, stage: _Stage) -> tuple[_State, None]:
        votes = sampler.votes(stage.phase, stage.start, stage.end, state.active)
        return jax.lax.cond(stage.phase == Phase.SELECT, select, look, state, stage, votes), None

    zeros = jnp.zeros(size, jnp.int32)
    no_votes = jnp.zeros((size, sampler.program.output.shape[1] + 1), jnp.int32)
    state = _State(zeros, no_votes, zeros, zeros.astype(jnp.float32), sampler.accepted())
    state, _ = jax.lax.scan(run_stage, state, stages)

    radius = noise.radius(state.score)
    certified = (state.score > 0) & (radius > 0)
    top, rival = top_and_rival(state.votes, state.candidate)
    return Certificate(
        prediction=jnp.where(certified, state.candidate, ABSTAIN),
        radius=jnp.where(certified, radius, 0),
        count=top,
        runner_up_count=rival,
        num_samples=state.used,
        norm=noise.norm,
        _score=state.score,
        _noise=jax.tree.map(
            lambda x: jnp.broadcast_to(x, (size, *jnp.shape(x))), noise.for_certificate()
        ),
        _shape=sampler.inputs.shape[1:],
    )


def top_and_rival(votes: jax.Array, candidate: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The votes for the candidate, and the most in any other column, that of NaN included."""
    chosen = jax.nn.one_hot(candidate, votes.shape[1], dtype=bool)
    return jnp.where(chosen, votes, 0).max(1), jnp.where(chosen, 0, votes).max(1)
