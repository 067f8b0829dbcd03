"""The bound of Clopper and Pearson (1934), in float32, for counts up to 2^31 - 1.

The bound is a quantile of Beta(a, b), with a = k and b = n - k + 1. Float32 cannot hold a
probability near 1, and its `betainc` fails for large n. So the work is done in the variable t
with logit(p) = log(a / b) - t, whose density exp(-h(t)) / Z has no cancelling terms, and the
result is the normal score z = Phi^-1(p).
"""

import math
import numbers
from collections.abc import Callable
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._bounds.elementary import divide, exp_remainder, expm1, log, log1p, normal_quantile
from smoothjax._derivatives import with_gradient_of

MIN_ALPHA, MAX_ALPHA = 1e-12, 0.1

# Subtracted from z to make its error one-sided. The figure is empirical: the tests find errors
# under 2e-6 against mpmath, and under 1e-5 with a TPU's arithmetic. The rest covers the rounding of
# the noise families' formulas, which is worth under 1e-5 in z.
MARGIN = 5e-5

# The Gauss-Legendre rule on [0, 1], after a node at 0 that has no weight.
_ROOTS, _MASSES = np.polynomial.legendre.leggauss(24)
_NODES = np.array([0, *(_ROOTS + 1) / 2], np.float32)
_WEIGHTS = np.array([0, *_MASSES / 2], np.float32)
_STENCIL = np.arange(-2, 3, dtype=np.float32)
_QUARTIC = np.linalg.inv(np.vander(_STENCIL)).tolist()  # From values there to coefficients.
_NEWTON_STEPS = 4  # Each squares the error, which is under 1e-4 after three and on the safe side.
_TAIL_DEPTH = 20  # The integral stops where the density has fallen by a further exp(-20).


def check_alpha(alpha: object, smallest_share: float = 1.0) -> float:
    """Requires an `alpha` in the range where the bound has been verified, and returns it.

    If `alpha` is split between several bounds, `smallest_share` is the least share that one gets.
    """
    if not isinstance(alpha, numbers.Real):
        raise TypeError(
            f"`alpha` must be a Python float, not {alpha!r}. "
            "Under `jax.jit`, make it a static argument."
        )
    level = float(alpha)
    least = MIN_ALPHA / smallest_share
    if not least * (1 - 1e-6) <= level <= MAX_ALPHA * (1 + 1e-6):
        split = "" if smallest_share == 1 else " once split between the confidence bounds"
        raise ValueError(
            f"`alpha` is the probability of a wrong answer, such as 0.001. It must be from "
            f"{least:.3g} to {MAX_ALPHA}, not {alpha}, so that it stays in the numerically "
            f"verified range{split}."
        )
    return level


def check_enough_samples(num_samples: int, level: float) -> None:
    """Requires that unanimous votes would give an answer at this level."""
    minimum = math.floor(math.log(level) / math.log(NormalDist().cdf(2 * MARGIN))) + 1
    if num_samples < minimum:
        raise ValueError(
            f"`num_samples` must be at least {minimum} at this `alpha`. With {num_samples}, the "
            "result would be an abstention even if every sample voted for the same class."
        )


@jax.jit
def lower_score(count: ArrayLike, total: ArrayLike, alpha: ArrayLike) -> jax.Array:
    """A lower bound on Phi^-1(p) that fails with probability at most `alpha`. Rounds down.

    It is minus infinity where `count` is 0, and NaN where `count` is not from 0 to `total`. A count
    of floats may be any real number, and has derivatives.
    """
    count, total, alpha = jnp.broadcast_arrays(count, total, jnp.asarray(alpha, jnp.float32))
    total = total.astype(count.dtype) if is_real(count) else total
    a = jnp.maximum(count, 1).astype(jnp.float32)
    b = (total - count).astype(jnp.float32) + 1
    z = _real_score(a, b, alpha) if is_real(count) else _score(a, b, alpha, _stirling_error)
    z = jnp.where(count == 0, -jnp.inf, z - MARGIN)
    return jnp.where((count >= 0) & (count <= total), z, jnp.nan)


def largest_failing_count(proves: Callable[[jax.Array], jax.Array], total: ArrayLike) -> jax.Array:
    """The largest count up to `total` for which `proves` is false, or 0, by binary search.

    The search has tried the next count, unless that is above `total`, and found `proves` true. So
    what that count proves holds for all larger ones, even if rounding makes `proves` non-monotone.
    """

    def try_bit(bit: jax.Array, short: jax.Array) -> jax.Array:
        more = short | (jnp.int32(2**30) >> bit.astype(jnp.int32))
        return jnp.where(proves(more) | (more > total), short, more)

    return jax.lax.fori_loop(0, 31, try_bit, jnp.zeros(jnp.shape(total), jnp.int32))


def is_real(count: jax.Array | np.ndarray) -> bool:
    return jnp.issubdtype(count.dtype, jnp.floating)


def _score(
    a: jax.Array, b: jax.Array, alpha: jax.Array, stirling: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    log_odds = log(divide(a, b)) - _upper_quantile(a, b, log(alpha), stirling)
    depth = log1p(expm1(jnp.abs(log_odds)) * 0.5)  # -log(2 min(p, 1 - p))
    return jnp.sign(log_odds) * normal_quantile(depth)


def _real_score(a: jax.Array, b: jax.Array, alpha: jax.Array) -> jax.Array:
    """Its derivatives in the count are those of the quartic through five nearby scores.

    The first is right to 0.1% and the second to 2%. Those of the solver take a minute to compile.
    """
    a0, b0 = jax.lax.stop_gradient((a, jnp.maximum(b, 1)))
    step = jnp.minimum(a0, b0) / 8
    moves = step[None] * _STENCIL.reshape(-1, *[1] * a.ndim)
    levels = jnp.broadcast_to(alpha, moves.shape)
    scores = _score(a0[None] + moves, b0[None] - moves, levels, _real_stirling_error)
    u, surrogate = (jax.lax.stop_gradient(b) - b) / step, jnp.zeros_like(a)
    for weights in _QUARTIC[:-1]:
        term = sum(
            weight * (score - scores[2]) for weight, score in zip(weights, scores, strict=True)
        )
        surrogate = (surrogate + term) * u
    return with_gradient_of(scores[2], surrogate)


def _upper_quantile(
    a: jax.Array, b: jax.Array, log_alpha: jax.Array, stirling: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Solves P(T > t) = alpha by Newton's method on the logarithm of the tail."""
    peak = jax.lax.rsqrt(2 * math.pi * divide(a + b, a * b))  # 1 / Z, by Stirling's formula.
    log_target = log_alpha + stirling(a) + stirling(b) - stirling(a + b)
    start, end = _solve_energy(a, b, jnp.stack([-log_alpha, _TAIL_DEPTH - log_alpha]))
    nodes, weights = (part.reshape(-1, *[1] * a.ndim) for part in (_NODES, _WEIGHTS))

    def step(_: int, t: jax.Array) -> jax.Array:
        width = end - t
        energy = _energy(a, b, t[None] + width[None] * nodes)
        tail_over_density = width * jnp.sum(weights * jnp.exp(energy[:1] - energy), axis=0)
        return t + (log(tail_over_density * peak) - energy[0] - log_target) * tail_over_density

    return jax.lax.fori_loop(0, _NEWTON_STEPS, step, start)


def _solve_energy(a: jax.Array, b: jax.Array, level: jax.Array) -> jax.Array:
    """The positive t with h(t) = level. Newton's method converges because h is convex.

    The result need not be accurate, so the backend's division will do.
    """
    a, b, level = jnp.broadcast_arrays(a, b, level)

    def step(_: int, t: jax.Array) -> jax.Array:
        inverse_slope = (1 + (a + b) / (b * expm1(t))) / a
        return t - (_energy(a, b, t) - level) * inverse_slope

    # For small b, h grows exponentially at first, and the Gaussian guess would overshoot by far.
    gaussian = jnp.sqrt(2 * level * (1 / a + 1 / b))
    guess = jnp.minimum(gaussian, log1p((level + jnp.sqrt(2 * level * b)) / b) + level / a)
    return jax.lax.fori_loop(0, 10, step, guess)


def _energy(a: jax.Array, b: jax.Array, t: jax.Array) -> jax.Array:
    """h(t): minus the log density of T, up to a constant."""
    share = divide(1, a + b)
    p, q, total, t = jnp.broadcast_arrays(a * share, b * share, a + b, t)
    return total * log1p(q * exp_remainder(p * t) + p * exp_remainder(-q * t))


def _stirling_error(x: jax.Array) -> jax.Array:
    """log Gamma(x) minus Stirling's formula, for whole x. It is small, so plain `/` will do."""
    error = _stirling_series(x)
    for k in range(1, 5):
        exact = math.lgamma(k) - (k - 0.5) * math.log(k) + k - math.log(2 * math.pi) / 2
        error = jnp.where(x == k, exact, error)
    return error


def _real_stirling_error(x: jax.Array) -> jax.Array:
    """The same for any x from 3/4 up, by four steps of Gamma(x + 1) = x Gamma(x)."""
    steps = sum((x + k + 0.5) * log1p(1 / (x + k)) - 1 for k in range(4))
    error = jnp.where(x < 5, _stirling_series(x + 4) + steps, _stirling_series(x))
    return jnp.where(x == jnp.round(x), _stirling_error(x), error)


def _stirling_series(x: jax.Array) -> jax.Array:
    r = 1 / x
    return r * (1 / 12 - r**2 * (1 / 360 - r**2 * (1 / 1260)))
