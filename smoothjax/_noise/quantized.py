"""Gaussian noise rounded to the grid of the inputs, so that no rounding error can leak them.

The noise is a whole number of the grid's steps. Its distribution is held in a table of 63-bit tail
probabilities, computed once on the host. What error the table leaves is taken from the bound.
"""

import copy
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from smoothjax._bounds.elementary import expm1, log1p, normal_depth, normal_quantile
from smoothjax._noise.base import Bits, Noise, Shape, random_sign
from smoothjax._noise.gaussian import gaussian_score, standard_normal
from smoothjax._pytree import static_field
from smoothjax._validation import check_count, is_traced

_SAMPLER_ERROR = 1e-7  # Taken from p: the most total variation distance allowed for one input.
_TABLE_REACH = 9.5  # In sigmas. Beyond it, the tail probability is under 2^-63.
_CLIP_REACH = 8  # In sigmas beyond [0, 1].
_MAX_STEPS = 2**16  # With sigma up to this many steps, float32 finds the step to within 0.1.


@dataclasses.dataclass(frozen=True, repr=False)
class QuantizedGaussian(Noise):
    """Gaussian noise rounded to a grid, for a certificate that holds in floating point.

    The inputs must be `k / (levels - 1)` for whole `k`, in [0, 1], as 8-bit images are. The noise
    is added to `k` in integers, so no rounding error can reveal the input to the model (after
    Voracek and Hein, 2023). The l2 radius is that of `Gaussian`, after 1e-7 has been subtracted
    from the top class's probability to allow for the error of the sampler. It covers only
    perturbations that stay on the grid.

    Attributes:
        sigma: The standard deviation before rounding, as a scalar. It cannot be traced, because a
            table is computed from it in float64. Build the object outside `jax.jit` and pass it in.
        levels: The number of points on the grid.
    """

    sigma: ArrayLike
    _: dataclasses.KW_ONLY
    levels: int = static_field(default=256)
    _tails: tuple[np.ndarray, np.ndarray] = dataclasses.field(init=False, compare=False)

    norm = 2

    def __post_init__(self) -> None:
        if is_traced(self.sigma):
            raise TypeError(
                "`sigma` must be concrete for QuantizedGaussian. Build the noise outside the JAX "
                "transformation, and pass it in as an argument."
            )
        super().__post_init__()
        levels = check_count("levels", self.levels, minimum=2)
        sigma_in_steps = float(self.scale_as_given) * (levels - 1)
        if max(sigma_in_steps, levels) > _MAX_STEPS:
            raise ValueError(f"`levels` and `sigma * (levels - 1)` must be at most {_MAX_STEPS}.")
        object.__setattr__(self, "_tails", _tabulate_tails(sigma_in_steps))

    def draw(self, bits: Bits) -> jax.Array:
        # Float32 narrows the magnitude to k or k + 1. An exact comparison of 63 bits decides.
        magnitude = jnp.abs(standard_normal(bits)) * self.checked_scale * (self.levels - 1)
        k = magnitude.astype(jnp.int32)
        high_words, low_words = self._tails
        tail_high = jnp.take(high_words, k, mode="clip")
        tail_low = jnp.take(low_words, k, mode="clip")
        # The bits after the sign are a uniform number, and small ones give large magnitudes.
        high = bits[0] & 0x7FFFFFFF
        low = bits[1]
        beyond = (high < tail_high) | ((high == tail_high) & (low < tail_low))
        steps = random_sign(bits, k + beyond.astype(jnp.int32))
        return self._from_steps(steps, jnp.float32)

    def radius(self, z: jax.Array) -> jax.Array:
        return z * self.checked_scale

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        nearest = self._from_steps(self._to_steps(delta), delta.dtype)
        return self._on_grid(delta) & super().covers(z, nearest)

    def for_certificate(self) -> Noise:
        region = copy.copy(self)
        object.__setattr__(region, "_tails", None)
        return region

    def add_to_inputs(self, inputs: jax.Array, noise: jax.Array) -> jax.Array:
        top = self.levels - 1
        reach = jnp.ceil(_CLIP_REACH * self.checked_scale * top).astype(jnp.int32)
        steps = jnp.clip(self._to_steps(inputs) + self._to_steps(noise), -reach, top + reach)
        # The second term is exactly zero. It lets gradients reach the inputs, for attacks.
        return self._from_steps(steps, inputs.dtype) + (inputs - jax.lax.stop_gradient(inputs))

    def score_from_bounds(self, z_top: jax.Array, z_rest: jax.Array | None = None) -> jax.Array:
        return gaussian_score(_discount(z_top), None if z_rest is None else _discount(z_rest))

    def check_input_shape(self, shape: Shape) -> None:
        super().check_input_shape(shape)
        if is_traced(self.sigma):  # Then `accepts_input` refuses too many features.
            return
        most = int(self._most_features())
        if math.prod(shape) > most:
            raise ValueError(
                f"The sampler of {self} is exact enough for at most {most} features, but each "
                f"input has {math.prod(shape)}. Use fewer `levels`, or use `Gaussian`."
            )

    def accepts_input(self, x: jax.Array) -> jax.Array:
        k = self._to_steps(x)
        inside = jnp.all((k >= 0) & (k < self.levels))
        return inside & self._on_grid(x) & (float(x.size) <= self._most_features())

    def describe_refusal(self) -> str:
        top = self.levels - 1
        return (
            f"is not on the grid k / {top} in [0, 1] that {self} certifies. Move preprocessing "
            f"into the model, or snap the inputs: `jnp.round(inputs.clip(0, 1) * {top}) / {top}`."
        )

    def _most_features(self) -> float | jax.Array:
        """How many features keep the sampler within its allowance.

        For one feature, the total variation distance is at most the sum of the table's errors.
        Entry k is off by (4 + 3 x^2) 2^-53 of itself, at x sigmas, and by 2^-63: in all, under
        7e-16 for each step in sigma. The further step covers coarse grids.
        """
        return _SAMPLER_ERROR / (7e-16 * (self.scale_as_given * (self.levels - 1) + 1))

    def _to_steps(self, x: jax.Array) -> jax.Array:
        """The nearest whole number of steps."""
        return jnp.round(x * (self.levels - 1)).astype(jnp.int32)

    def _from_steps(self, steps: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Multiplies, because a TPU's division can be off by more than a step."""
        return steps.astype(dtype) * (1 / (self.levels - 1))

    def _on_grid(self, x: jax.Array) -> jax.Array:
        """Allows an error of a few ulps, since `k / 255` and `k * (1 / 255)` can differ."""
        nearest = self._from_steps(self._to_steps(x), x.dtype)
        return jnp.all(jnp.abs(x - nearest) <= 2.0**-21)


def _tabulate_tails(sigma_in_steps: float) -> tuple[np.ndarray, np.ndarray]:
    """2^63 P(|rounded noise| > k), for each k, as high and low words."""
    # Sizes are powers of two, so that most sweeps over sigma compile once.
    size = max(4096, 2 ** math.ceil(math.log2(_TABLE_REACH * sigma_in_steps + 2)))
    width = sigma_in_steps * math.sqrt(2)
    tails = [int(math.erfc((k + 0.5) / width) * 2**63) for k in range(size)]
    high, low = np.divmod(np.array(tails, np.uint64), np.uint64(2**32))
    return high.astype(np.uint32), low.astype(np.uint32)


def _discount(z: jax.Array) -> jax.Array:
    """Phi^-1(Phi(z) - error), computed in the smaller tail. Rounds down."""
    side = jnp.where(z > 0, 1, -1).astype(z.dtype)
    depth = normal_depth(jnp.abs(z))
    growth = side * (2 * _SAMPLER_ERROR) * (1 + expm1(depth))  # The relative change of that tail.
    discounted = side * normal_quantile(depth - log1p(growth)) - 1e-5
    return jnp.where(growth <= -1, -jnp.inf, discounted)  # There the error is all of Phi(z).
