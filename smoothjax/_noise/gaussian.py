"""Gaussian noise, which certifies an l2 ball or an ellipsoid."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from smoothjax._noise.base import Bits, Noise, Shape, exponential, random_sign
from smoothjax._validation import Numbers

# A minimax fit of -Phi^-1(exp(-w) / 2) / w as a ratio of polynomials in sqrt(w + 1/2), highest
# power first. Its relative error is 3e-9 for w in [0, 45], and no term cancels in float32.
_NUMERATOR = (1.41464094, 12.1106733, 19.02533684, 5.236459265, 1.510698728)
_DENOMINATOR = (1.0, 8.585614646, 15.08847162, 9.48663655, 3.219365665, 0.7707538629)


@dataclasses.dataclass(frozen=True, repr=False)
class Gaussian(Noise):
    """Gaussian noise, which certifies the l2 radius `sigma * Phi^-1(p)` (Cohen et al., 2019).

    With a sigma for each feature, it certifies the ellipsoid `|delta / sigma|_2 < Phi^-1(p)`
    (Eiras et al., 2022), and the radius is that of the largest l2 ball inside. The sampler
    reaches 9 sigma.

    Attributes:
        sigma: The standard deviation: a scalar, or an array that broadcasts to one input. It must
            not be chosen from the input that is certified.
    """

    sigma: Numbers

    norm = 2
    scale_per_feature = True

    def draw(self, bits: Bits) -> jax.Array:
        noise = standard_normal(bits)
        return noise * jnp.broadcast_to(self.checked_scale, noise.shape)

    def radius(self, z: jax.Array) -> jax.Array:
        return z * self.checked_scale.min()

    def radius_in(self, z: jax.Array, norm: float, shape: Shape) -> jax.Array:
        if norm != math.inf:
            return self.radius(z)
        sigma = self.checked_scale.ravel()
        length = jnp.linalg.norm(sigma.min() / sigma) * math.sqrt(math.prod(shape) / sigma.size)
        return self.radius(z) / length

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        sigma = jnp.broadcast_to(self.checked_scale, delta.shape)
        return jnp.linalg.norm((delta / sigma).ravel()) < z

    def for_flat_inputs(self, shape: Shape) -> Noise:
        if not jnp.ndim(self.scale_as_given):
            return self
        return jax.tree.map(lambda sigma: jnp.broadcast_to(sigma, shape).ravel(), self)

    def score_from_bounds(self, z_top: jax.Array, z_rest: jax.Array | None = None) -> jax.Array:
        return z_top if z_rest is None else (z_top + z_rest) / 2


def standard_normal(bits: Bits) -> jax.Array:
    """Inverts the tail probability. The sign goes on first, so that XLA makes one loop of it."""
    w = exponential(bits)
    t = jnp.sqrt(w + 0.5)
    return random_sign(bits, w) * _horner(_NUMERATOR, t) / _horner(_DENOMINATOR, t)


def _horner(coefficients: tuple[float, ...], x: jax.Array) -> jax.Array:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total
