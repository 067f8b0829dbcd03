"""Laplace noise, which certifies an l1 ball."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from smoothjax._bounds.elementary import divide, normal_depth
from smoothjax._noise.base import Bits, Noise, Shape, exponential, random_sign, with_flat_scale
from smoothjax._validation import Numbers


@dataclasses.dataclass(frozen=True, repr=False)
class Laplace(Noise):
    """Laplace noise, which certifies the l1 radius `-scale * log(2 (1 - p))` (Teng et al., 2020).

    Here `p` is a lower bound on the probability of the top class. With a scale for each feature, it
    certifies every `delta` with `|delta / scale|_1 < -log(2 (1 - p))`, and the radius is that of
    the largest l1 ball among those. The sampler draws values of up to about 43 times the scale.

    Attributes:
        scale: A scalar, or an array that broadcasts to one input. The standard deviation is
            `sqrt(2) * scale`.
    """

    scale: Numbers

    norm = 1
    scale_per_feature = True
    deviation_in_scales = math.sqrt(2)

    def draw(self, bits: Bits) -> jax.Array:
        noise = random_sign(bits, exponential(bits))
        return noise * jnp.broadcast_to(self.checked_scale, noise.shape)

    def log_density(self, noise: jax.Array) -> jax.Array:
        scale = jnp.broadcast_to(self.checked_scale, noise.shape[1:])
        return -(jnp.abs(noise) * (1 / scale)[None]).sum(1) - jnp.log(scale).sum()

    def radius(self, z: jax.Array) -> jax.Array:
        return self.checked_scale.min() * normal_depth(z)  # The depth is -log(2 (1 - p)).

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        scale = jnp.broadcast_to(self.checked_scale, delta.shape)
        # In units of the smallest scale, the region is the ball of `radius`.
        return super().covers(z, delta * divide(self.checked_scale.min(), scale))

    def for_flat_inputs(self, shape: Shape) -> Noise:
        return with_flat_scale(self, shape)
