"""From counts to radii, and back.

The binomial bound turns votes into a score, z = Phi^-1(p), and the noise family turns that into a
radius. The way back is a search over the number of samples, through those same functions, so that
the two directions agree to the last bit.
"""

import math
from collections.abc import Callable
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import (
    MARGIN,
    check_alpha,
    finite_lower_score,
    is_real,
    largest_failing_count,
    lower_score,
)
from smoothjax._derivatives import with_gradient_of
from smoothjax._noise.base import Noise, check_noise
from smoothjax._validation import MAX_COUNT, as_float, check_positive, is_traced


def radius_from_counts(
    count: ArrayLike,
    num_samples: ArrayLike,
    noise: Noise,
    *,
    alpha: float = 0.001,
    runner_up_count: ArrayLike | None = None,
    signed: bool = False,
) -> jax.Array:
    """The radius that votes certify, by the bound of Clopper and Pearson (1934).

    It is in the noise's own norm, and 0 where the votes certify nothing. Broadcasts, and runs
    in float32 under `jit`. Traced counts that are impossible give NaN.

    A count may be a real number, such as `num_samples` times a share from `vote_shares`. The result
    is then twice differentiable in it, and stays finite when all votes agree. To use it as a loss,
    pass `signed=True`. Only whole votes certify anything.

    Guarantee:
        The class must be chosen, and `num_samples` fixed, without looking at these votes: the
        counts of a run that stopped early will not do. The result rounds down: for `Gaussian`, by
        at most 1e-4 sigma.

    Args:
        count: The votes for the class. As floats, of at most 16,777,216 samples.
        num_samples: All samples, those that voted for no class included.
        noise: The noise of the samples.
        alpha: The probability that the radius may overstate, from 1e-12 to 0.1.
        runner_up_count: The most votes of any other class. If given, both probabilities are
            bounded, each at `alpha / 2`.
        signed: Where the votes certify nothing, gives a negative radius, which says how far they
            fall short. It is finite, and has a gradient even for a tiny fraction of a vote. Without
            it, a wrong input has the radius 0 and no gradient, so a new model would never learn.

    Examples:
        >>> print(f"{sj.radius_from_counts(99_000, 100_000, sj.Gaussian(0.5)):.3f}")
        1.145
        >>> print(f"{sj.radius_from_counts(1_000, 100_000, sj.Gaussian(0.5), signed=True):.2f}")
        -1.18
    """
    check_noise(noise)
    alpha = check_alpha(alpha, 1 if runner_up_count is None else 0.5)
    total = as_counts("num_samples", num_samples)
    top = _as_votes("count", count, num_samples)
    rival = None
    if runner_up_count is not None:
        rival = _as_votes("runner_up_count", runner_up_count, num_samples)
        if is_real(top) != is_real(rival):
            raise TypeError("`count` and `runner_up_count` must both be integers, or both floats.")

    slack = 1e-6 if is_real(top) else 0.0  # Shares that were rounded may sum to a little over 1.
    if not is_traced(count, runner_up_count, num_samples):
        voted = np.asarray(count, float)
        if runner_up_count is not None:
            voted = voted + np.asarray(runner_up_count, float)
        if np.any(voted > np.asarray(num_samples, float) * (1 + slack)):
            raise ValueError("`count`, with any `runner_up_count`, must not exceed `num_samples`.")
    if is_real(top):
        most = total.astype(top.dtype)
        top = _within(top, most, slack * most)
        if rival is not None:
            rival = _within(rival, most - top, slack * most)
    if signed:
        return _signed_radius(top, total, rival, noise, alpha)
    return unchecked_radius(top, total, rival, noise, alpha)


def _within(count: jax.Array, most: jax.Array, slack: jax.Array) -> jax.Array:
    """Lowers a count that is over the most by no more than the slack. Its gradient stays."""
    count, most, slack = jnp.broadcast_arrays(count, most, slack)
    lowered = jnp.where(count <= most + slack, jnp.minimum(count, most), count)
    return with_gradient_of(lowered, count)


@jax.jit
def unchecked_radius(
    top: ArrayLike,
    total: ArrayLike,
    rival: ArrayLike | None,
    noise: Noise,
    alpha: ArrayLike,
    slack: float = 0.0,
) -> jax.Array:
    """`radius_from_counts` without its checks. `slack` is added to the score."""
    score = score_from_counts(top, total, rival, noise, alpha) + slack
    return noise.radius(jnp.maximum(score, 0))


@jax.jit
def _signed_radius(
    top: ArrayLike, total: ArrayLike, rival: ArrayLike | None, noise: Noise, alpha: ArrayLike
) -> jax.Array:
    """`unchecked_radius` where that is positive, and elsewhere minus that of the missing score."""
    bounds = _confidence_bounds(finite_lower_score, top, total, rival, alpha)
    score = sum(bounds) / len(bounds)
    # A family may turn a very low bound into minus infinity, which would make the gradient NaN.
    own_score = noise.score_from_bounds(*(jnp.where(score > 0, bound, 1) for bound in bounds))
    certified = noise.radius(jnp.maximum(own_score, 0))
    shortfall = noise.radius(jnp.where(score > 0, 1, -score))
    return jnp.where(score > 0, certified, -shortfall)


def score_from_counts(
    top: ArrayLike, total: ArrayLike, rival: ArrayLike | None, noise: Noise, alpha: ArrayLike
) -> jax.Array:
    """The score z that the votes support. The class is certified where it is positive."""
    return noise.score_from_bounds(*_confidence_bounds(lower_score, top, total, rival, alpha))


def _confidence_bounds(
    bound: Callable[[ArrayLike, ArrayLike, ArrayLike], jax.Array],
    top: ArrayLike,
    total: ArrayLike,
    rival: ArrayLike | None,
    alpha: ArrayLike,
) -> list[jax.Array]:
    """What `Noise.score_from_bounds` takes: the top class's bound, and any on all but the rival."""
    if rival is None:
        return [bound(top, total, alpha)]
    top, total, rival = jnp.broadcast_arrays(top, total, rival)
    if is_real(top):
        total = total.astype(top.dtype)
    # An upper bound on the rival is a lower bound on all the rest. Each bound gets half of alpha.
    scores = bound(jnp.stack([top, total - rival]), total, alpha * 0.5)
    is_possible = rival <= total - top
    return [jnp.where(is_possible, score, jnp.nan) for score in scores]


def samples_needed(radius: ArrayLike, noise: Noise, *, alpha: float = 0.001) -> jax.Array:
    """The least `num_samples` at which unanimous votes certify a radius.

    It agrees with `radius_from_counts`, so it can exceed the figure from exact arithmetic a
    little. Broadcasts. If no int32 count is enough, concrete arguments raise `ValueError`, and
    traced ones give -1.

    Examples:
        >>> print(sj.samples_needed(1.0, sj.Gaussian(0.5)))
        301
    """
    check_noise(noise)
    check_positive("radius", radius, or_zero=True)
    needed = _samples_needed(as_float(radius), noise, check_alpha(alpha))
    if not is_traced(needed) and np.any(np.asarray(needed) < 0):
        raise ValueError(
            f"`radius` {radius} is out of reach for {noise}, even with {MAX_COUNT} samples. "
            "Use more noise."
        )
    return needed


@jax.jit
def _samples_needed(radius: jax.Array, noise: Noise, alpha: float) -> jax.Array:
    def enough(count: jax.Array) -> jax.Array:
        reached = unchecked_radius(count, count, None, noise, alpha)
        return (reached >= radius) & (reached > 0)

    too_few = largest_failing_count(enough, jnp.full(radius.shape, MAX_COUNT, jnp.int32))
    return jnp.where((too_few < MAX_COUNT) & (radius >= 0), too_few + 1, -1)


def ceiling(num_samples: int, noise: Noise, alpha: float, runner_up: bool = False) -> float:
    """The radius of unanimous votes, for messages and plots. It certifies nothing."""
    level = alpha / 2 if runner_up else alpha
    tail = -math.expm1(math.log(level) / num_samples)  # The bound on p is level^(1 / num_samples).
    score = max(-NormalDist().inv_cdf(tail) - MARGIN, 0)
    with jax.ensure_compile_time_eval():
        return float(noise.radius(noise.score_from_bounds(jnp.float32(score))))


def describe_shortfall(
    radius: float, num_samples: int, noise: Noise, alpha: float, runner_up: bool = False
) -> str | None:
    """Says why a radius cannot be certified with these samples, or None if it can."""
    level = alpha / 2 if runner_up else alpha
    most = ceiling(num_samples, noise, level)
    if radius <= most:
        return None
    with jax.ensure_compile_time_eval():
        needed = int(_samples_needed(as_float(radius), noise, level))
    remedy = f"needs num_samples={needed:_}" if needed > 0 else "needs more noise"
    return (
        f"Radius {radius:g} is above {math.floor(most * 1000) / 1000}, the most that "
        f"{num_samples:,} samples can certify with {noise}. It {remedy}."
    )


def _as_votes(name: str, value: ArrayLike, num_samples: ArrayLike) -> jax.Array:
    """Like `as_counts`, but floats stay floats where float32 holds every whole count."""
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not is_real(array):
        return as_counts(name, value)
    if array.dtype.itemsize < 4 or (not is_traced(num_samples) and np.max(num_samples) > 2**24):
        raise TypeError(
            f"`{name}` may have been rounded up in {array.dtype}. Pass integers, or float32 for at "
            "most 16,777,216 samples."
        )
    check_positive(name, value, or_zero=True)
    is_too_many = jnp.max(jnp.asarray(num_samples)) > 2**24  # A traced number could not raise.
    return jnp.where(is_too_many, jnp.nan, array.astype(np.float32))


def as_counts(name: str, value: ArrayLike) -> jax.Array:
    """In int32. A traced count that does not fit becomes -1."""
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`{name}` must be integers up to {MAX_COUNT}, not {array.dtype}.")
    if is_traced(array):
        counts = array.astype(jnp.int32)
        return jnp.where(counts.astype(array.dtype) == array, counts, -1)
    if np.any((array < 0) | (array > MAX_COUNT)):
        raise ValueError(f"`{name}` must be from 0 to {MAX_COUNT} (int32), not {value}.")
    return jnp.asarray(array).astype(jnp.int32)
