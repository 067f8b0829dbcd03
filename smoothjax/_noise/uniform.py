"""Uniform noise, which certifies every shift that leaves the two boxes overlapping enough."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.scipy.special import erf

from smoothjax._bounds.elementary import divide, expm1, log1p
from smoothjax._noise.base import Bits, Shape, random_sign
from smoothjax._noise.by_feature import (
    ScaledByFeature,
    count_noisy,
    divisors,
    smallest_scale,
    spares_clean,
)
from smoothjax._validation import Numbers


@dataclasses.dataclass(frozen=True, repr=False)
class Uniform(ScaledByFeature):
    """Uniform noise, which certifies the l1 radius `2 w (p - 1/2)` (Yang et al., 2020).

    Here `p` is a lower bound on the probability of the top class. The whole certified region is
    larger than that ball: it is every `delta` with `prod(1 - |delta_i| / 2w) > 3/2 - p`. With `d`
    features, it contains the l-infinity ball of radius `2 w (1 - (3/2 - p)^(1/d))`.

    Attributes:
        half_width: `w`, where each feature's noise is uniform on `[-w, w]`. It is a scalar, or an
            array that broadcasts to one input. The region then has each feature's own `w`, and
            the radii the smallest. A feature whose `w` is 0 gets no noise, and may not change.
    """

    half_width: Numbers

    norm = 1
    deviation_in_scales = 1 / math.sqrt(3)

    def draw(self, bits: Bits) -> jax.Array:
        # The 23 bits after the sign choose one of as many equal cells, and the noise is its middle.
        cell = ((bits[0] >> 8) & 0x7FFFFF).astype(jnp.int32).astype(jnp.float32)
        width = jnp.broadcast_to(self.checked_scale, cell.shape)
        return width * random_sign(bits, (cell + 0.5) * 2.0**-23)

    def radius(self, z: jax.Array) -> jax.Array:
        return 2 * smallest_scale(self) * _lead(z)

    def radius_in(self, z: jax.Array, norm: float, shape: Shape) -> jax.Array:
        if norm == 1:
            return self.radius(z)
        # On an l2 sphere the overlap is least along the diagonal, as long as no feature moves by
        # more than w. None can: the l2 radius found here is below w.
        size = count_noisy(self, shape)
        # Written as 1 - x^(1/d), this would lose its digits when there are many features.
        side = -2 * smallest_scale(self) * expm1(divide(log1p(-_lead(z)), size))
        return side if norm == math.inf else side * jnp.sqrt(size)

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        # A feature that loses half of the overlap fails the test alone, so the cap changes nothing.
        width = divisors(self, delta.shape)
        lost = jnp.minimum(divide(jnp.abs(delta), 2 * width), 0.75)
        return spares_clean(self, delta) & (jnp.sum(log1p(-lost)) > log1p(-_lead(z)))


def _lead(z: jax.Array) -> jax.Array:
    """p - 1/2, rounded down: where p is near 1, the margin in z no longer covers rounding."""
    return erf(z * math.sqrt(0.5)) * (0.5 - 1e-5)
