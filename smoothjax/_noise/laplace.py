"""Laplace noise, which certifies an l1 ball."""

import dataclasses
import math

import jax
from jax.typing import ArrayLike

from smoothjax._bounds.elementary import normal_depth
from smoothjax._noise.base import Bits, Noise, exponential, random_sign


@dataclasses.dataclass(frozen=True, repr=False)
class Laplace(Noise):
    """Laplace noise, which certifies the l1 radius `-scale * log(2 (1 - p))` (Teng et al., 2020).

    Here `p` is a lower bound on the probability of the top class. The sampler draws values of up
    to about 43 times the scale.

    Attributes:
        scale: The scale of each feature's noise. Its standard deviation is `sqrt(2) * scale`.
    """

    scale: ArrayLike

    norm = 1
    deviation_in_scales = math.sqrt(2)

    def draw(self, bits: Bits) -> jax.Array:
        return self.checked_scale * random_sign(bits, exponential(bits))

    def radius(self, z: jax.Array) -> jax.Array:
        return self.checked_scale * normal_depth(z)
