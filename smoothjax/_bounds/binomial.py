"""The bound of Clopper and Pearson (1934), in float32, for counts up to 2^31 - 1.

The bound is a quantile of Beta(a, b), with a = k and b = n - k + 1. Float32 cannot hold a
probability near 1, and its `betainc` fails for large n. So the work is done in the variable t
with logit(p) = log(a / b) - t, whose density exp(-h(t)) / Z has no cancelling terms, and the
result is the score z = Phi^-1(p).

We call h the energy. It is convex, and 0 at t = 0. Newton's method finds the t whose upper tail
holds alpha, and each of its steps integrates that tail with a fixed rule. So the work is the same
for every count, and needs no branch.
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

# The range in which the tests verify the bound.
MIN_ALPHA = 1e-12
MAX_ALPHA = 0.1

# Subtracted from z to make its error one-sided. The figure is empirical: the tests find errors
# under 2e-6 against mpmath, and under 1e-5 with a TPU's arithmetic. The rest covers the rounding of
# the noise families' formulas, which is worth under 1e-5 in z.
MARGIN = 5e-5

# The Gauss-Legendre rule on [0, 1], after a node at 0 that has no weight. That node gives the
# energy at the start of the tail in the same call as the others.
_ROOTS, _MASSES = np.polynomial.legendre.leggauss(24)
_NODES = np.array([0, *(_ROOTS + 1) / 2], np.float32)
_WEIGHTS = np.array([0, *_MASSES / 2], np.float32)

# For the derivatives in a real count: five points, and the polynomial through them.
_STENCIL = np.arange(-2, 3, dtype=np.float32)
_QUARTIC = np.linalg.inv(np.vander(_STENCIL)).tolist()  # From values there to coefficients.

_NEWTON_STEPS = 4  # Each squares the error, which is under 1e-4 after three and on the safe side.
_TAIL_DEPTH = 20  # The integral stops where the density has fallen by a further exp(-20).
_ENERGY_STEPS = 10  # Of Newton's method in `_solve_energy`.
_FEWEST_VOTES = 1e-25  # Where `finite_lower_score` levels off, before its gradient could overflow.

StirlingError = Callable[[jax.Array], jax.Array]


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
    # The slack admits an end of the range that has been rounded to float32.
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
    # With n unanimous votes, the bound on p is level^(1/n). It must clear 1/2 by the margin.
    least_probability = NormalDist().cdf(2 * MARGIN)
    minimum = math.floor(math.log(level) / math.log(least_probability)) + 1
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
    if is_real(count):
        total = total.astype(count.dtype)
    a = jnp.maximum(count, 1).astype(jnp.float32)  # A count of 0 gets its answer below.
    # The misses are counted before the cast, since float32 cannot tell large counts apart.
    b = (total - count).astype(jnp.float32) + 1
    z = _real_score(a, b, alpha) if is_real(count) else _score(a, b, alpha, _stirling_error)
    z = jnp.where(count == 0, -jnp.inf, z - MARGIN)
    return jnp.where((count >= 0) & (count <= total), z, jnp.nan)


def finite_lower_score(count: ArrayLike, total: ArrayLike, alpha: ArrayLike) -> jax.Array:
    """`lower_score` from one vote up. Below that it is finite, and still falls with the count.

    There the bound on p is taken to be about in proportion to the count. The gradient in the
    logarithm of the count then stays large, as that of cross-entropy does. It certifies nothing.
    """
    count = jnp.asarray(count)
    is_below_one = (count >= 0) & (count < 1)
    z = lower_score(jnp.where(is_below_one, 1, count), total, alpha)
    fraction = jnp.where(is_below_one, jnp.maximum(count.astype(jnp.float32), _FEWEST_VOTES), 1)
    # Far in the tail, z^2 is about -2 log p.
    squared = jnp.where(is_below_one, z * z - 2 * jnp.log(fraction), 1)
    return jnp.where(is_below_one, -jnp.sqrt(squared), z)


def largest_failing_count(proves: Callable[[jax.Array], jax.Array], total: ArrayLike) -> jax.Array:
    """The largest count up to `total` for which `proves` is false, or 0, by binary search.

    The search has tried the next count, unless that is above `total`, and found `proves` true. So
    what that count proves holds for all larger ones, even if rounding makes `proves` non-monotone.
    """

    # The answer is built a bit at a time, from the highest. No sum is taken, so none overflows.
    def try_bit(bit: jax.Array, failing: jax.Array) -> jax.Array:
        larger = failing | (jnp.int32(2**30) >> bit.astype(jnp.int32))
        return jnp.where(proves(larger) | (larger > total), failing, larger)

    return jax.lax.fori_loop(0, 31, try_bit, jnp.zeros(jnp.shape(total), jnp.int32))


def is_real(count: jax.Array | np.ndarray) -> bool:
    """Whether the counts are floats, which may be differentiated."""
    return jnp.issubdtype(count.dtype, jnp.floating)


def _score(
    a: jax.Array, b: jax.Array, alpha: jax.Array, stirling_error: StirlingError
) -> jax.Array:
    """Phi^-1 of the `alpha` quantile of Beta(a, b)."""
    log_odds = log(divide(a, b)) - _upper_quantile(a, b, log(alpha), stirling_error)
    depth = log1p(expm1(jnp.abs(log_odds)) * 0.5)  # -log(2 min(p, 1 - p))
    return jnp.sign(log_odds) * normal_quantile(depth)


def _real_score(a: jax.Array, b: jax.Array, alpha: jax.Array) -> jax.Array:
    """`_score`, with the derivatives in the count of the quartic through five nearby scores.

    The first is right to 0.1% and the second to 2%. Those of the solver take a minute to compile.
    """
    fixed_a, fixed_b = jax.lax.stop_gradient((a, jnp.maximum(b, 1)))
    spacing = jnp.minimum(fixed_a, fixed_b) / 8  # Two of these leave both at 3/4 or more.
    moves = spacing[None] * _along_first_axis(_STENCIL, a.ndim)
    levels = jnp.broadcast_to(alpha, moves.shape)
    scores = _score(fixed_a[None] + moves, fixed_b[None] - moves, levels, _real_stirling_error)

    # The count's offset from the centre of the stencil. It is 0, but carries the derivatives.
    offset = (jax.lax.stop_gradient(b) - b) / spacing
    quartic = jnp.zeros_like(a)
    for weights in _QUARTIC[:-1]:  # Horner's rule. The constant term has no derivative.
        # Differences from the centre keep the digits that large, nearly equal scores would lose.
        coefficient = sum(
            weight * (score - scores[2]) for weight, score in zip(weights, scores, strict=True)
        )
        quartic = (quartic + coefficient) * offset
    return with_gradient_of(scores[2], quartic)


def _along_first_axis(values: np.ndarray, ndim: int) -> np.ndarray:
    """Shapes a vector to stand in front of arrays with `ndim` axes."""
    return values.reshape((-1,) + (1,) * ndim)


def _upper_quantile(
    a: jax.Array, b: jax.Array, log_alpha: jax.Array, stirling_error: StirlingError
) -> jax.Array:
    """Solves P(T > t) = alpha by Newton's method on the logarithm of the tail."""
    peak = jax.lax.rsqrt(2 * math.pi * divide(a + b, a * b))  # 1 / Z, by Stirling's formula.
    # What that formula leaves out of Z moves to the other side of the equation.
    log_target = log_alpha + stirling_error(a) + stirling_error(b) - stirling_error(a + b)
    # By Chernoff's bound, the tail beyond `start` holds at most alpha. So that is on the safe side.
    start, end = _solve_energy(a, b, jnp.stack([-log_alpha, _TAIL_DEPTH - log_alpha]))
    nodes = _along_first_axis(_NODES, a.ndim)
    weights = _along_first_axis(_WEIGHTS, a.ndim)

    def step(_: int, t: jax.Array) -> jax.Array:
        width = end - t
        energy = _energy(a, b, t[None] + width[None] * nodes)
        # Relative to the density at t, the tail cannot underflow. Its inverse is also minus the
        # slope of the tail's logarithm.
        tail_over_density = width * jnp.sum(weights * jnp.exp(energy[:1] - energy), axis=0)
        log_tail = log(tail_over_density * peak) - energy[0]
        return t + (log_tail - log_target) * tail_over_density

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
    exponential = log1p((level + jnp.sqrt(2 * level * b)) / b) + level / a
    return jax.lax.fori_loop(0, _ENERGY_STEPS, step, jnp.minimum(gaussian, exponential))


def _energy(a: jax.Array, b: jax.Array, t: jax.Array) -> jax.Array:
    """h(t): minus the log density of T, up to a constant."""
    share = divide(1, a + b)
    p, q, total, t = jnp.broadcast_arrays(a * share, b * share, a + b, t)
    # h(t) = total log(q exp(p t) + p exp(-q t)). The exponentials' linear terms cancel exactly, so
    # they are left out, and what remains is a sum of positive terms.
    return total * log1p(q * exp_remainder(p * t) + p * exp_remainder(-q * t))


def _stirling_error(x: jax.Array) -> jax.Array:
    """log Gamma(x) minus Stirling's formula, for whole x. It is small, so plain `/` will do."""
    error = _stirling_series(x)
    for k in range(1, 5):  # The series is too rough below 5.
        exact = math.lgamma(k) - (k - 0.5) * math.log(k) + k - math.log(2 * math.pi) / 2
        error = jnp.where(x == k, exact, error)
    return error


def _real_stirling_error(x: jax.Array) -> jax.Array:
    """The same for any x from 3/4 up, by four steps of Gamma(x + 1) = x Gamma(x)."""
    steps = sum((x + k + 0.5) * log1p(1 / (x + k)) - 1 for k in range(4))
    error = jnp.where(x < 5, _stirling_series(x + 4) + steps, _stirling_series(x))
    return jnp.where(x == jnp.round(x), _stirling_error(x), error)


def _stirling_series(x: jax.Array) -> jax.Array:
    inverse = 1 / x
    return inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 * (1 / 1260)))
