"""Laplace noise, which certifies an l1 ball."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from smoothjax._bounds.elementary import divide, normal_depth
from smoothjax._noise.base import Bits, Shape, exponential, random_sign
from smoothjax._noise.by_feature import (
    ScaledByFeature,
    count_noisy,
    divisors,
    only_noisy,
    smallest_scale,
    spares_clean,
)
from smoothjax._validation import Numbers


@dataclasses.dataclass(frozen=True, repr=False)
class Laplace(ScaledByFeature):
    """Laplace noise, which certifies the l1 radius `-scale * log(2 (1 - p))` (Teng et al., 2020).

    Here `p` is a lower bound on the probability of the top class. With a scale for each feature, it
    certifies every `delta` with `|delta / scale|_1 < -log(2 (1 - p))`, and the radius is that of
    the largest l1 ball among those. The sampler draws values of up to about 43 times the scale.

    Attributes:
        scale: A scalar, or an array that broadcasts to one input. The standard deviation is
            `sqrt(2) * scale`. A feature whose scale is 0 gets no noise, and may not change.
    """

    scale: Numbers

    norm = 1
    deviation_in_scales = math.sqrt(2)

    def draw(self, bits: Bits) -> jax.Array:
        noise = random_sign(bits, exponential(bits))
        return noise * jnp.broadcast_to(self.checked_scale, noise.shape)

    def log_density(self, noise: jax.Array) -> jax.Array:
        scale = divisors(self, noise.shape[1:])
        noise = only_noisy(self, noise)
        return -(jnp.abs(noise) * (1 / scale)[None]).sum(1) - jnp.log(scale).sum()

    def radius(self, z: jax.Array) -> jax.Array:
        return smallest_scale(self) * normal_depth(z)  # The depth is -log(2 (1 - p)).

    def radius_in(self, z: jax.Array, norm: float, shape: Shape) -> jax.Array:
        if norm == 1:
            return self.radius(z)
        # Another ball touches the l1 ball along the diagonal of the noisy features.
        size = count_noisy(self, shape)
        diagonal = size if norm == math.inf else jnp.sqrt(size)
        return divide(self.radius(z), diagonal) * (1 - 1e-6)

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        # In units of the smallest scale, the region is the ball of `radius`.
        rescaled = delta * divide(smallest_scale(self), divisors(self, delta.shape))
        return spares_clean(self, delta) & super().covers(z, rescaled)
