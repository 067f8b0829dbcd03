"""What every noise family provides."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._pytree import Pytree
from smoothjax._validation import as_float, check_positive, is_traced

# Random bits: two arrays of independent, uniform uint32 words, with an entry for each feature.
Bits = tuple[jax.Array, jax.Array]
Shape = tuple[int, ...]

# An input may be so large that neighbouring floats are this share of the noise scale apart.
_COARSEST_SPACING = 2.0**-9


class Noise(Pytree, abc.ABC):
    """The base class of noise families: subclass it as a frozen dataclass to add one.

    The first field is the family's scale, a positive number. Votes reach a family as the score
    `z = Phi^-1(p)`, where `p` is a lower bound on the probability of the top class: unlike `p`,
    the score keeps its precision near `p = 1`.

    Attributes:
        norm: The norm in which the family states its radius: 1, 2 or `math.inf`.
    """

    norm: ClassVar[float]
    scale_per_feature: ClassVar[bool] = False  # Whether the scale may be an array.
    deviation_in_scales: ClassVar[float] = (
        1.0  # The standard deviation in scales. It guides training only.
    )

    @abc.abstractmethod
    def draw(self, bits: Bits) -> jax.Array:
        """Turns random bits into noise, entry by entry.

        Args:
            bits: Two arrays of uniform uint32 words, shaped `[..., features]`.
        """

    @abc.abstractmethod
    def radius(self, z: jax.Array) -> jax.Array:
        """The radius, in the family's `norm`, that a score `z >= 0` proves. It must round down."""

    def radius_in(self, z: jax.Array, norm: float, shape: Shape) -> jax.Array:
        """The radius in any norm, for inputs of this shape. By default, of the inscribed ball."""
        return self.radius(z) * inscribed(norm, self.norm, math.prod(shape))

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        """Whether one score proves one perturbation harmless. By default, if it is in the ball."""
        return jnp.linalg.norm(delta.ravel(), self.norm) * (1 + 1e-6) < self.radius(z)

    def __post_init__(self: Any) -> None:
        name, value = self._scale_name, self._raw_scale
        check_positive(name, value)
        if isinstance(value, list | tuple):
            value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        if np.ndim(value) and not self.scale_per_feature:
            raise ValueError(f"`{name}` must be a scalar, but has shape {np.shape(value)}.")
        if not is_traced(value):  # One type for every spelling, so that none recompiles.
            value = np.array(value, np.float32)[()]
        object.__setattr__(self, name, value)

    def __repr__(self: Any) -> str:
        fields = [field.name for field in dataclasses.fields(self) if field.init]
        values = ", ".join(f"{name}={getattr(self, name)!s}" for name in fields)
        return f"{type(self).__name__}({values})"

    @property
    def _scale_name(self: Any) -> str:
        return dataclasses.fields(self)[0].name

    @property
    def _raw_scale(self) -> Any:
        return getattr(self, self._scale_name)

    @property
    def checked_scale(self) -> jax.Array:
        """The scale in float32 or wider, and NaN where a traced one is not positive and finite."""
        scale = as_float(self._raw_scale)
        return jnp.where((scale > 0) & (scale < jnp.inf), scale, jnp.nan)

    def for_flat_inputs(self, shape: Shape) -> "Noise":
        """The same noise, for inputs of this shape that have been flattened."""
        return self

    def for_certificate(self) -> "Noise":
        """What a certificate must keep to answer `radius_in` and `covers`."""
        return self

    def add_to_inputs(self, inputs: jax.Array, noise: jax.Array) -> jax.Array:
        """The noisy copies that the model sees."""
        return inputs + noise.astype(inputs.dtype)

    def score_from_bounds(self, z_top: jax.Array, z_rest: jax.Array | None = None) -> jax.Array:
        """The score that binomial bounds support. `z_rest` bounds Phi^-1(1 - p_runner_up)."""
        if z_rest is not None:
            raise ValueError(
                f"The runner-up bound is not proved for {type(self).__name__} noise. "
                'Use `bound="one_vs_rest"`, without a runner-up count.'
            )
        return z_top

    def check_input_shape(self, shape: Shape) -> None:
        """Requires that the noise fits one input of this shape."""
        own = np.shape(self._raw_scale)
        if len(own) > len(shape) or any(
            mine not in (1, size) for mine, size in zip(own[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(
                f"`{self._scale_name}` has shape {own}, which does not broadcast to one input, of "
                f"shape {shape}. A scale for each input would be unsound, and is not offered."
            )

    def accepts_input(self, x: jax.Array) -> jax.Array:
        """Whether the guarantee extends to one input. False for NaN and infinity."""
        limit = self.checked_scale * (_COARSEST_SPACING / float(jnp.finfo(x.dtype).eps))
        return jnp.all(jnp.abs(x) < jnp.broadcast_to(limit, x.shape))

    def describe_refusal(self) -> str:
        """Why `accepts_input` turns a finite input down, and the remedy."""
        return (
            f"is too large for {self}: rounding would absorb part of the noise. "
            f"Centre or rescale the inputs, or raise `{self._scale_name}`."
        )


def check_noise(noise: Any) -> None:
    """Requires a noise family, where a bare sigma is the usual mistake."""
    if not isinstance(noise, Noise):
        raise TypeError(
            f"`noise` must be a noise family, such as `sj.Gaussian(0.5)`, not {noise!r}."
        )


def families(base: type = Noise) -> dict[str, type]:
    """Every noise family that has been defined, by name."""
    found: dict[str, type] = {}
    subclasses: list[type] = base.__subclasses__()
    for family in subclasses:
        found = {**families(family), family.__name__: family, **found}
    return found


def rebuild_noise(description: dict[str, Any]) -> Noise | None:
    """The noise that a file describes. None for a user's family that has not been imported."""
    fields = dict(description)
    family = families().get(fields.pop("kind"))
    return family(**fields) if family else None


def inscribed(inner: float, outer: float, size: int) -> float:
    """The radius of the largest `inner`-norm ball in the unit `outer`-norm ball. Rounds down."""
    exponent = 1 / inner - 1 / outer
    return 1.0 if exponent >= 0 else size**exponent * (1 - 1e-6)


def random_sign(bits: Bits, magnitude: jax.Array) -> jax.Array:
    """Applies the first of the 64 bits as a sign."""
    return jnp.where(bits[0] >> 31 == 1, -magnitude, magnitude)


def exponential(bits: Bits) -> jax.Array:
    """A standard exponential from the bits after the sign. It reaches 43; 24 bits stop at 17."""
    high = (bits[0] & 0x7FFFFFFF).astype(jnp.int32).astype(jnp.float32)
    low = (bits[1] >> 1).astype(jnp.int32).astype(jnp.float32)
    return -jnp.log(high * 2.0**-31 + (low + 0.5) * 2.0**-62)
