"""Noise that is independent from feature to feature, with a scale for each, which may be 0.

A feature whose scale is 0 is *clean*: it gets no noise, and may not change. With the clean features
held at their values, the model is a function of the others alone, and the family's theorem is
applied to that function. So every radius and region lies among the noisy features.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._noise.base import Noise, Shape
from smoothjax._validation import as_float, check_positive, is_traced


class ScaledByFeature(Noise):
    """What `Gaussian`, `Laplace` and `Uniform` share."""

    scale_per_feature = True

    @property
    def checked_scale(self) -> jax.Array:
        """The scale in float32 or wider, and NaN where a traced one is not valid.

        It is 0 for a clean feature, with no gradient, so that training leaves the feature clean.
        """
        return jnp.where(is_clean(self), 0, super().checked_scale)

    def accepts_input(self, x: jax.Array) -> jax.Array:
        # A clean feature has no noise for rounding to absorb, so it need only be finite.
        clean = is_clean(self, x.shape)
        return jnp.all(clean & jnp.isfinite(x) | self._leaves_room_for_noise(x))

    def for_flat_inputs(self, shape: Shape) -> Noise:
        if jnp.ndim(self.scale_as_given) == 0:
            return self
        return jax.tree.map(lambda scale: jnp.broadcast_to(scale, shape).ravel(), self)

    def _check_scale(self, name: str, value: Any) -> None:
        if is_traced(value):
            return
        scale = np.asarray(value)
        if scale.ndim == 0:
            check_positive(name, value)
            return
        check_positive(name, value, or_zero=True)
        if not scale.any():
            raise ValueError(f"`{name}` must be positive for at least one feature, but is {value}.")
        # Float32 would round a tiny scale to 0, and so drop its feature from the certificate.
        check_positive(name, scale[scale != 0])


def is_clean(noise: Noise, shape: Shape | None = None) -> jax.Array:
    """Which features get no noise, in the shape of the scale or in another, such as a batch's."""
    clean = jnp.bool_(False)
    if isinstance(noise, ScaledByFeature) and jnp.ndim(noise.scale_as_given):
        zero = _is_zero(as_float(noise.scale_as_given))
        clean = zero & ~zero.all()  # Noise that is 0 everywhere is not valid.
    return clean if shape is None else jnp.broadcast_to(clean, shape)


def may_have_clean_features(noise: Noise) -> bool:
    """Whether a feature gets no noise. For traced noise, whether that is possible."""
    scale = noise.scale_as_given
    if not isinstance(noise, ScaledByFeature) or np.ndim(scale) == 0:
        return False
    return is_traced(scale) or not np.all(scale)


def smallest_scale(noise: Noise) -> jax.Array:
    """The smallest scale of a feature that gets noise."""
    return jnp.where(is_clean(noise), jnp.inf, noise.checked_scale).min()


def divisors(noise: Noise, shape: Shape) -> jax.Array:
    """Each feature's scale, and 1 for a clean feature, so that all are safe to divide by."""
    return jnp.broadcast_to(jnp.where(is_clean(noise), 1, noise.checked_scale), shape)


def count_noisy(noise: Noise, shape: Shape) -> jax.Array:
    """How many features of an input of this shape get noise, as a float."""
    clean = is_clean(noise)
    return as_float((~clean).sum()) * (math.prod(shape) / clean.size)


def only_noisy(noise: Noise, values: jax.Array) -> jax.Array:
    """The values of one input or of a batch, with 0 for each clean feature."""
    return jnp.where(is_clean(noise, values.shape), 0, values)


def spares_clean(noise: Noise, delta: jax.Array) -> jax.Array:
    """Whether a perturbation leaves every clean feature exactly as it is."""
    return jnp.all(_is_zero(delta) | ~is_clean(noise, delta.shape))


def _is_zero(values: jax.Array) -> jax.Array:
    """Looks at the bits, since to a device's `==` a subnormal number is 0 too."""
    values = jax.lax.stop_gradient(as_float(values))
    bits = jax.lax.bitcast_convert_type(values, jnp.dtype(f"uint{8 * values.dtype.itemsize}"))
    return bits << 1 == 0  # The shift drops the sign.
