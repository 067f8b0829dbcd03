"""Gaussian noise, which certifies an l2 ball or an ellipsoid."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from smoothjax._bounds.elementary import divide, normal_quantile
from smoothjax._noise.base import Bits, Shape, exponential, random_sign
from smoothjax._noise.by_feature import (
    ScaledByFeature,
    divisors,
    only_noisy,
    smallest_scale,
    spares_clean,
)
from smoothjax._validation import Numbers


@dataclasses.dataclass(frozen=True, repr=False)
class Gaussian(ScaledByFeature):
    """Gaussian noise, which certifies the l2 radius `sigma * Phi^-1(p)` (Cohen et al., 2019).

    Here `p` is a lower bound on the probability of the top class, and `Phi` is the standard normal
    distribution function. With a sigma for each feature, the noise certifies the ellipsoid
    `|delta / sigma|_2 < Phi^-1(p)` (Eiras et al., 2022), and the radius is that of the largest l2
    ball inside it. The sampler draws values of up to about 9 sigma.

    Attributes:
        sigma: The standard deviation: a scalar, or an array that broadcasts to one input. It must
            not depend on the input that is being certified. A feature whose sigma is 0 gets no
            noise, and may not change: every radius is then over the other features.

    Examples:
        >>> model = lambda x: jnp.hstack([-x[:, :1], x[:, :1]])
        >>> x, noise = jnp.array([[1.0, 7.0]]), sj.Gaussian([0.5, 0.0])
        >>> cert = sj.certify(jax.random.key(0), model, x, noise, num_samples=1000)
        >>> print(cert.covers(jnp.array([[0.5, 0.0]])), cert.covers(jnp.array([[0.0, 0.001]])))
        [ True] [False]
    """

    sigma: Numbers

    norm = 2

    def draw(self, bits: Bits) -> jax.Array:
        noise = standard_normal(bits)
        return noise * jnp.broadcast_to(self.checked_scale, noise.shape)

    def log_density(self, noise: jax.Array) -> jax.Array:
        sigma = divisors(self, noise.shape[1:])
        noise = only_noisy(self, noise)
        return -0.5 * jnp.square(noise * (1 / sigma)[None]).sum(1) - jnp.log(sigma).sum()

    def radius(self, z: jax.Array) -> jax.Array:
        return z * smallest_scale(self)

    def radius_in(self, z: jax.Array, norm: float, shape: Shape) -> jax.Array:
        if norm != math.inf:
            return self.radius(z)  # The l1 and l2 balls both touch along the smallest sigma.
        # A cube touches the ellipsoid at its corner, where each feature has moved by the radius.
        sigma = divisors(self, self.checked_scale.shape)
        corner = only_noisy(self, divide(smallest_scale(self), sigma))
        length = jnp.linalg.norm(corner.ravel())
        features_per_sigma = math.prod(shape) / sigma.size
        return divide(self.radius(z), length * math.sqrt(features_per_sigma))

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        in_sigmas = divide(delta, divisors(self, delta.shape))
        return spares_clean(self, delta) & (jnp.linalg.norm(in_sigmas.ravel()) < z)

    def score_from_bounds(self, z_top: jax.Array, z_rest: jax.Array | None = None) -> jax.Array:
        return gaussian_score(z_top, z_rest)


def check_gaussian(noise: object, purpose: str) -> None:
    """Requires exactly `Gaussian`, not a subclass, for proofs that use the shift bound directly."""
    if type(noise) is not Gaussian:
        raise TypeError(
            f"`noise` must be a `Gaussian` for {purpose}, not {noise!r}. The guarantee is proved "
            "only for plain Gaussian noise."
        )


def gaussian_score(z_top: jax.Array, z_rest: jax.Array | None) -> jax.Array:
    """The top class's bound, or half of its gap to the runner-up's (Cohen et al., 2019)."""
    if z_rest is None:
        return z_top
    return (z_top + z_rest) * 0.5


def standard_normal(bits: Bits) -> jax.Array:
    """A standard normal sample, found by inverting its tail probability.

    `jax.random.normal` ends at 5.4 in float32. With thousands of features, a model could notice
    that, and be certified beyond its true radius.
    """
    return random_sign(bits, normal_quantile(exponential(bits)))
