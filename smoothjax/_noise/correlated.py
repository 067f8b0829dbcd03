"""Gaussian noise that is stronger along a few directions, and certifies a tilted ellipsoid.

The matrix `L` is never formed, since it has an entry for each pair of features. Products with it
and with its inverse go through the few directions.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._noise.base import Bits, Noise, Shape
from smoothjax._noise.gaussian import gaussian_score, standard_normal
from smoothjax._validation import Numbers, as_float, is_traced

_MOST_ELONGATION = 256  # In sigmas. Beyond it, rounding the strong noise would absorb the weak.
# By default, an accelerator rounds the factors of a product, which would distort the noise.
_product = functools.partial(jnp.matmul, precision="highest")


@dataclasses.dataclass(frozen=True, repr=False)
class CorrelatedGaussian(Noise):
    """Gaussian noise `L e`, where `e` is standard normal and `L = sigma I + F^T F`.

    The rows of `F` are the flattened `directions`. Along a direction `f` that is orthogonal to the
    others, the standard deviation is `sigma + |f|^2`, and across all of them it is `sigma`. The
    noise certifies the ellipsoid `|L^-1 delta|_2 < Phi^-1(p)`, which `Certificate.covers` tests.
    The radius is `sigma * Phi^-1(p)`, since that ball lies inside.

    Attributes:
        sigma: A scalar.
        directions: Shaped `[rank, *shape of one input]`. Their squared lengths may sum to at most
            256 sigmas. They must not depend on the input that is being certified.

    Examples:
        The model ignores a common shift of both features, and the noise proves much of that.

        >>> noise = sj.CorrelatedGaussian(0.5, [[1.0, 1.0]])
        >>> cert = sj.certify(jax.random.key(0), lambda x: x, jnp.array([[1.0, 0.0]]), noise)
        >>> print(f"{cert.radius[0]:.1f}", cert.covers(jnp.array([[2.0, 2.0]])))
        0.7 [ True]
    """

    sigma: ArrayLike
    directions: Numbers

    norm = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        library = jnp if is_traced(self.directions) else np
        directions = library.array(self.directions, np.float32)
        if directions.ndim == 0 or len(directions) == 0:
            raise ValueError("`directions` must be shaped [rank, *shape of one input].")
        object.__setattr__(self, "directions", directions)
        if not is_traced(self):
            total = np.square(directions, dtype=float).sum()
            if not total <= _MOST_ELONGATION * self.scale_as_given:
                raise ValueError(
                    f"The squared lengths of `directions` sum to {total:.3g}, but must be finite "
                    f"and at most {_MOST_ELONGATION} times `sigma`. Raise `sigma`, or shorten them."
                )

    def draw(self, bits: Bits) -> jax.Array:
        return self._multiply(standard_normal(bits))

    def stretch(self, directions: jax.Array) -> jax.Array:
        return self._multiply(directions.reshape(len(directions), -1)).reshape(directions.shape)

    def log_density(self, noise: jax.Array) -> jax.Array:
        rank, size = self._rows.shape
        # `L` has the eigenvalues of the core, and `sigma` in every other direction.
        log_determinant = (size - rank) * jnp.log(self.checked_scale)
        log_determinant += jnp.linalg.slogdet(self._core)[1]
        return -0.5 * jnp.square(self._solve(noise)).sum(1) - log_determinant

    def radius(self, z: jax.Array) -> jax.Array:
        return z * self.checked_scale

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        # For any u, |L^-1 delta| <= |u| + |delta - L u| / sigma, so the solve need not be exact.
        length = jnp.linalg.norm
        sigma = self.checked_scale
        flat = delta.reshape(1, -1)
        u = self._solve(flat)
        u += self._solve(flat - self._multiply(u))  # A smaller residual makes the bound tighter.
        residual = length(flat - self._multiply(u))
        # The residual is itself rounded, by a share of the two vectors that it is the gap between.
        most_gain = sigma + jnp.square(self._rows).sum()  # At least the norm of `L`.
        rounding = 1e-6 * (length(flat) + most_gain * length(u))
        return length(u) + 2 * (residual + rounding) / sigma < z

    def score_from_bounds(self, z_top: jax.Array, z_rest: jax.Array | None = None) -> jax.Array:
        return gaussian_score(z_top, z_rest)

    def check_input_shape(self, shape: Shape) -> None:
        super().check_input_shape(shape)
        own = np.shape(self.directions)
        if own[1:] != tuple(shape):
            raise ValueError(
                f"`directions` has shape {own}, but must be [rank, *shape of one input], and one "
                f"input has shape {shape}."
            )

    @property
    def checked_scale(self) -> jax.Array:
        sigma = super().checked_scale
        # This is for traced fields. It is a little looser than `__post_init__`, which sums in
        # float64, so that rounding refuses nothing that passed there.
        fits = jnp.square(self._rows).sum() <= (_MOST_ELONGATION + 1) * sigma
        return jnp.where(fits, sigma, jnp.nan)

    def __repr__(self) -> str:
        return f"CorrelatedGaussian(sigma={self.sigma!s}, directions={np.shape(self.directions)})"

    @property
    def _rows(self) -> jax.Array:
        """`F`, as `[rank, features]`."""
        rank, *shape = np.shape(self.directions)
        return as_float(self.directions).reshape(rank, math.prod(shape))

    @property
    def _core(self) -> jax.Array:
        """`sigma I + F F^T`, which is as small as the rank."""
        gram = _product(self._rows, self._rows.T)
        return gram + self.checked_scale * jnp.eye(len(gram), dtype=gram.dtype)

    def _multiply(self, flat: jax.Array) -> jax.Array:
        """`L` times each row."""
        return self.checked_scale * flat + _product(_product(flat, self._rows.T), self._rows)

    def _solve(self, flat: jax.Array) -> jax.Array:
        """`L^-1` of each row, by Woodbury's identity."""
        along = _product(_product(flat, self._rows.T), jnp.linalg.solve(self._core, self._rows))
        return (flat - along) / self.checked_scale
