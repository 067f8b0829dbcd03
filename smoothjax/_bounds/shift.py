"""The Gaussian shift bound, and what follows from it.

These are formulas, accurate to rounding in either direction. To go from votes to a radius that
errs on the safe side, use `radius_from_counts`.

Each public function checks those of its arguments that are concrete, and calls a compiled one. A
traced argument cannot raise, so there a wrong value gives NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike

from smoothjax._validation import as_float, check_positive, is_traced


class Interval(NamedTuple):
    """A lower and an upper bound, of the same shape."""

    lower: jax.Array
    upper: jax.Array


jax.export.register_namedtuple_serialization(Interval, serialized_name="smoothjax.Interval")


def gaussian_shift_bound(p: ArrayLike, distance: ArrayLike, sigma: ArrayLike) -> Interval:
    """Bounds the probability of any event after the mean of a Gaussian has moved.

    By the lemma of Neyman and Pearson (1933), an event of probability `p` under
    `N(x, sigma^2 I)` has a probability within `Phi(Phi^-1(p) -/+ distance / sigma)` under
    `N(x + delta, sigma^2 I)`, where `distance` is the l2 norm of `delta`. Half-spaces attain
    both ends. Broadcasts, and is differentiable in every argument.

    Args:
        p: The probability before the shift. Outside [0, 1], the result is NaN.
        distance: The l2 length of the shift.
        sigma: The standard deviation of the noise.

    Examples:
        >>> lower, upper = sj.gaussian_shift_bound(0.9, 0.5, 0.5)
        >>> print(f"{lower:.3f} {upper:.3f}")
        0.611 0.989
    """
    check_positive("sigma", sigma)
    if not is_traced(distance):
        with jax.ensure_compile_time_eval():  # Under a caller's `jit`, even a constant is traced.
            if jnp.any(as_float(distance) < 0):
                raise ValueError(f"`distance` is a length and cannot be negative: {distance}.")
    return _shift_bound(as_float(p), as_float(distance), as_float(sigma))


@jax.jit
def _shift_bound(p: jax.Array, distance: jax.Array, sigma: jax.Array) -> Interval:
    p, distance, sigma = jnp.broadcast_arrays(p, distance, sigma)
    valid = (p >= 0) & (p <= 1) & (distance >= 0) & (sigma > 0)
    # No shift moves probability 0 or 1. Keeping them from `ndtri` keeps the gradients finite.
    certain = (p == 0) | (p == 1)
    z = ndtri(jnp.where(certain, 0.5, p))
    shift = distance / sigma

    def probability_at(score: jax.Array) -> jax.Array:
        return jnp.where(valid, jnp.where(certain, p, ndtr(score)), jnp.nan)

    return Interval(lower=probability_at(z - shift), upper=probability_at(z + shift))


def certified_radius(
    p_top: ArrayLike, sigma: ArrayLike, *, p_runner_up: ArrayLike | None = None
) -> jax.Array:
    """The l2 radius within which the smoothed classifier is constant (Cohen et al., 2019).

    It is `sigma / 2 * (Phi^-1(p_top) - Phi^-1(p_runner_up))`: 0 where the top class does not
    lead, infinite where a probability is exactly 0 or 1, and NaN where one is outside [0, 1].
    Broadcasts, and is differentiable in every argument.

    Args:
        p_top: The probability of the top class, or a lower bound on it. An observed share of
            votes is neither, so pass counts of votes to `radius_from_counts` instead.
        sigma: The standard deviation of the noise.
        p_runner_up: An upper bound on the probability of each other class. By default `1 - p_top`.

    Examples:
        >>> print(f"{sj.certified_radius(0.99, 0.5):.3f}")
        1.163
    """
    check_positive("sigma", sigma)
    rival = None if p_runner_up is None else as_float(p_runner_up)
    return _radius(as_float(p_top), as_float(sigma), rival)


@jax.jit
def _radius(p_top: jax.Array, sigma: jax.Array, p_rival: jax.Array | None) -> jax.Array:
    rival = 1 - p_top if p_rival is None else p_rival
    p_top, sigma, rival = jnp.broadcast_arrays(p_top, sigma, rival)
    valid = (p_top >= 0) & (p_top <= 1) & (rival >= 0) & (rival <= 1) & (sigma > 0)
    leads = p_top > rival
    unbounded = leads & ((p_top == 1) | (rival == 0))
    finite = valid & leads & ~unbounded
    # Elsewhere `ndtri` gets 1/2, which gives the radius 0 and keeps the gradients finite.
    z = ndtri(jnp.where(finite, p_top, 0.5))
    if p_rival is not None:
        z = (z - ndtri(jnp.where(finite, rival, 0.5))) / 2
    return jnp.where(valid, jnp.where(unbounded, jnp.inf, sigma * z), jnp.nan)


def shift_log_likelihood_ratio(
    z: ArrayLike, mean: ArrayLike, delta: ArrayLike, sigma: ArrayLike
) -> jax.Array:
    """The log likelihood ratio of `N(mean + delta, sigma^2)` to `N(mean, sigma^2)` at `z`.

    Comparing it with a threshold is the most powerful test for the shift (Neyman and Pearson,
    1933). At false-alarm rate `p`, its power is the upper end of `gaussian_shift_bound`.

    Args:
        z: Observations, shaped `[..., *delta.shape]`.
        mean: The mean before the shift. Broadcasts to `z`.
        delta: The shift. The sum runs over its axes.
        sigma: A scalar, or a standard deviation for each feature.

    Returns:
        One value for each observation.
    """
    check_positive("sigma", sigma)
    return _log_likelihood_ratio(as_float(z), as_float(mean), as_float(delta), as_float(sigma))


@jax.jit
def _log_likelihood_ratio(
    z: jax.Array, mean: jax.Array, delta: jax.Array, sigma: jax.Array
) -> jax.Array:
    features = tuple(range(-delta.ndim, 0))
    z, mean, delta, sigma = jnp.broadcast_arrays(z, mean, delta, sigma)
    terms = delta * (z - mean - delta / 2) / sigma**2
    return jnp.where(sigma > 0, terms, jnp.nan).sum(features)


def worst_case_classifier(
    x: ArrayLike, delta: ArrayLike, sigma: ArrayLike, p: ArrayLike
) -> Callable[[jax.Array], jax.Array]:
    """The half-space which shows that the certified radius cannot be improved.

    Under the noise, class 0 has probability `p` at `x`. At `x + delta` it has the lower end of
    `gaussian_shift_bound`, the least that any classifier can (Cohen et al., 2019, Theorem 2).

    Args:
        x: One input, without a batch axis.
        delta: A shift other than zero, shaped like `x`.
        sigma: A scalar, or a standard deviation for each feature.
        p: The probability of class 0 at `x`.

    Returns:
        A model from `[batch, *x.shape]` to `[batch, 2]`.
    """
    check_positive("sigma", sigma)
    x = as_float(x)
    delta = as_float(delta)
    sigma = as_float(sigma)
    p = as_float(p)
    if delta.shape != x.shape:
        raise ValueError(f"`delta` must have the shape of `x`, {x.shape}, not {delta.shape}.")
    length = jnp.sqrt(jnp.sum(jnp.square(delta / jnp.broadcast_to(sigma, x.shape))))
    if not is_traced(length) and not length > 0:
        raise ValueError("`delta` must not be zero: it gives the half-space its direction.")
    if not is_traced(p) and not 0 <= p <= 1:
        raise ValueError(f"`p` must be a probability, from 0 to 1, not {p}.")
    # At `x`, the log likelihood ratio is normal, with mean -length^2 / 2 and deviation `length`.
    threshold = length * ndtri(p) - length**2 / 2
    # A `Partial` is a pytree, so the model can be an argument of `jit` and be differentiated.
    return jax.tree_util.Partial(_half_space, x, delta, sigma, threshold)


def _half_space(
    x: jax.Array, delta: jax.Array, sigma: jax.Array, threshold: jax.Array, inputs: jax.Array
) -> jax.Array:
    margin = threshold - _log_likelihood_ratio(inputs, x, delta, sigma)
    return jnp.stack([margin, -margin], axis=-1)
