"""Elementary functions that are accurate to a few float32 ulps on every backend.

JAX documents errors on a TPU of up to 4,034 ulps for `log`, 1,772 for `expm1`, 302 for `ndtri`,
198 for a reciprocal and 157 for `erfc`. That is enough to overstate a radius. These functions rely
only on bit operations, additions, multiplications and the square root, which is within 3 ulps.
Each takes a power of two out of its argument, which is exact, and uses a polynomial for the rest.
They are differentiable and pass NaN on. Float64 keeps its dtype, but is no more accurate.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# log 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LOG_2_HIGH = 22713 / 2**15
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
_SQRT_HALF_BITS = 0x3F3504F3  # sqrt(1/2) as a float32.
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_LARGEST_EXP = 87  # Beyond it, exp(x) or exp(-x) leaves the normal range of float32.

# Polynomials, highest power first.
# A minimax fit of (log(1 + f) - f) / f^2 for 1 + f from sqrt(1/2) to sqrt(2). The logarithm's
# relative error is 4e-9.
_LOG = (
    -0.0762185924,
    0.129044996,
    -0.132429865,
    0.141818135,
    -0.166090812,
    0.200019746,
    -0.250015831,
    0.333333257,
    -0.499999883,
)
# Taylor's series of (exp(r) - 1 - r) / r^2.
_EXP = tuple(1 / math.factorial(power) for power in range(8, 1, -1))
# A minimax fit of -Phi^-1(exp(-w) / 2) / w as a ratio of polynomials in sqrt(w + 1/2). Its relative
# error is 3e-9 for w in [0, 45] and 2e-8 up to 50, and no term cancels in float32.
_NUMERATOR = (1.41464094, 12.1106733, 19.02533684, 5.236459265, 1.510698728)
_DENOMINATOR = (1.0, 8.585614646, 15.08847162, 9.48663655, 3.219365665, 0.7707538629)


@jax.jit
def divide(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """a / b, for finite arguments. A step of Newton's method squares the backend's error."""
    reciprocal = jnp.reciprocal(b)
    rough = a * reciprocal
    return rough + (a - rough * b) * reciprocal


@jax.jit
def log(x: jax.Array) -> jax.Array:
    """The natural logarithm, for x from 2^-126 to 2^126. Outside, the result means nothing."""
    exponent = _nearest_exponent(x)
    return _log_from_parts(exponent, x * _power_of_two(-exponent, x) - 1)


@jax.jit
def log1p(x: jax.Array) -> jax.Array:
    """log(1 + x), for x above -1 and up to 2^126."""
    exponent = _nearest_exponent(1 + x)
    shrink = _power_of_two(-exponent, x)
    # This is (1 + x) shrink - 1, in an order that keeps the digits of a small x.
    return _log_from_parts(exponent, x * shrink + (shrink - 1))


@jax.jit
def expm1(x: jax.Array) -> jax.Array:
    """exp(x) - 1, without cancellation near 0, for x up to 87."""
    power, r, remainder = _exp_parts(x)
    return power * (r + remainder) + (power - 1)


@jax.jit
def exp_remainder(x: jax.Array) -> jax.Array:
    """exp(x) - 1 - x, without cancellation near 0, for x up to 87."""
    power, r, remainder = _exp_parts(x)
    return power * remainder + (power * r + (power - 1 - x))


@jax.jit
def normal_quantile(w: jax.Array) -> jax.Array:
    """The z at which the two tails of the normal distribution hold exp(-w), for w up to 50."""
    t = jnp.sqrt(w + 0.5)
    return divide(w * _horner(_NUMERATOR, t), _horner(_DENOMINATOR, t))


@jax.jit
def normal_depth(z: jax.Array) -> jax.Array:
    """-log(2 Phi(-z)), which inverts `normal_quantile`. It levels off at z = 12."""
    z = jnp.where(z > 12, 12, z)
    w = 0.5 * z * z + log1p(z)  # A first guess, from the shape of the tail.
    for _ in range(2):  # Newton's method, which does not need an accurate division.
        reached, slope = jax.jvp(normal_quantile, (w,), (jnp.ones_like(w),))
        w += (z - reached) / slope
    return w


@jax.jit
def normal_cdf(z: jax.Array) -> jax.Array:
    """Phi(z). It keeps its relative precision in the lower tail, down to z = -9.7."""
    tail = divide(0.5, expm1(normal_depth(jnp.abs(z))) + 1)
    return jnp.where(z < 0, tail, 1 - tail)


@jax.jit
def normal_score(p: jax.Array) -> jax.Array:
    """Phi^-1(p), for p strictly between 0 and 1."""
    return jnp.sign(p - 0.5) * normal_quantile(-log(2 * jnp.minimum(p, 1 - p)))


def _nearest_exponent(x: jax.Array) -> jax.Array:
    """The integer k that puts x / 2^k between sqrt(1/2) and sqrt(2)."""
    # Positive floats are ordered as their bits are, and each doubling adds one to the exponent.
    bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    return (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS


def _power_of_two(k: jax.Array, like: jax.Array) -> jax.Array:
    """2^k exactly, in the type of `like`."""
    bits = (k + _EXPONENT_BIAS) << _MANTISSA_BITS
    return jax.lax.bitcast_convert_type(bits, jnp.float32).astype(like.dtype)


def _log_from_parts(exponent: jax.Array, f: jax.Array) -> jax.Array:
    """log(2^exponent (1 + f)). The small terms are added first."""
    k = exponent.astype(f.dtype)
    return k * _LOG_2_HIGH + (f + (f * f * _horner(_LOG, f) + k * _LOG_2_LOW))


def _exp_parts(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """2^k, r and exp(r) - 1 - r, where x = k log 2 + r and |r| is at most log(2) / 2."""
    x = jnp.where(jnp.abs(x) > _LARGEST_EXP, _LARGEST_EXP * jnp.sign(x), x)
    k = jnp.floor(x * (1 / math.log(2)) + 0.5)
    r = x - k * _LOG_2_HIGH - k * _LOG_2_LOW
    power = _power_of_two(k.astype(jnp.int32), x)
    remainder = r * r * _horner(_EXP, r)
    return power, r, remainder


def _horner(coefficients: tuple[float, ...], x: jax.Array) -> jax.Array:
    """The polynomial with these coefficients, highest power first."""
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total
