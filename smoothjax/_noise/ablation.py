"""Random ablation, which certifies an l0 radius. It uses only what any user's family can."""

import copy
import dataclasses
import math
import numbers
from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import erf
from jax.typing import ArrayLike

from smoothjax._noise.base import Bits, Noise, Shape
from smoothjax._pytree import static_field

MOST_CHANNELS = 4  # An image with more is more likely to have its channels on another axis.
_SERIES_TERMS = 24  # Of -log(1 - x) for x up to 1/2, which leaves less than float32's rounding.


class Hiding:
    """What the families share that put `fill` wherever their noise is 0, and add nothing."""

    fill: float

    norm: ClassVar[float] = 0
    accepts_integer_inputs: ClassVar[bool] = True

    def add_to_inputs(self, inputs: jax.Array, noise: jax.Array) -> jax.Array:
        if jnp.issubdtype(inputs.dtype, jnp.integer) and not isinstance(self.fill, int):
            raise ValueError(
                f"`fill` must be a whole number for inputs of {inputs.dtype}, not {self.fill}."
            )
        return jnp.where(noise > 0, inputs, jnp.asarray(self.fill).astype(inputs.dtype))

    def accepts_input(self, x: jax.Array) -> jax.Array:
        return jnp.isfinite(x).all()

    def for_flat_inputs(self, shape: Shape) -> Self:
        # `draw` sees flat rows, but must know which entries are one pixel or one column.
        shaped = copy.copy(self)
        object.__setattr__(shaped, "_shape", tuple(shape))
        return shaped


@dataclasses.dataclass(frozen=True, repr=False)
class Ablation(Hiding, Noise):
    """Keeps each feature with some probability, and hides the others behind a fill value.

    A feature is a token, or a pixel with all its channels. If two inputs differ in `r` features,
    all of those are hidden with probability `(1 - keep)^r`. This certifies the l0 radius
    `log(3/2 - p) / log(1 - keep)`, where `p` is a lower bound on the probability of the top class
    (after Levine and Feizi, 2020). Inputs may be integers. Those of 8 or 16 bits reach the model
    as `int32`.

    Guarantee:
        As for `certify`, with a radius that counts features: the prediction holds if fewer than
        `radius` of them are replaced by any values. So a radius of 2.7 allows two. Features must
        stay in their places: inserting or deleting a token changes all that follow it. The radius
        rounds down.

    Attributes:
        keep: The probability that a feature is kept. It must be below 0.5 to certify against the
            replacement of even one feature.
        fill: What the model sees in place of a hidden feature, such as the mean pixel or the ID of
            a mask token.
        channel_axis: The axis of one input whose entries are kept or hidden together, or None if
            each entry is a feature. By default, it is the last axis of an input with three axes,
            and None for any other.

    Examples:
        >>> model = lambda tokens: jnp.stack([(tokens == 7).sum(1), (tokens == 8).sum(1)], -1)
        >>> cert = sj.certify(jax.random.key(0), model, jnp.full((1, 50), 8), sj.Ablation(0.1))
        >>> print(cert.prediction, cert.radius.astype(int))
        [1] [6]
    """

    keep: ArrayLike
    _: dataclasses.KW_ONLY
    fill: float = static_field(default=0)
    channel_axis: int | Literal["auto"] | None = static_field(default="auto")
    _shape: Shape = static_field(default=(), init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        keep = self.scale_as_given
        if isinstance(keep, numbers.Real) and not keep < 1:
            raise ValueError(f"`keep` is a probability, and must be below 1, not {keep}.")
        if isinstance(self.channel_axis, numbers.Integral):
            object.__setattr__(self, "channel_axis", int(self.channel_axis))
        elif self.channel_axis not in ("auto", None):
            raise TypeError(f"`channel_axis` must be an axis or None, not {self.channel_axis!r}.")
        object.__setattr__(self, "fill", check_fill(self.fill))

    def draw(self, bits: Bits) -> jax.Array:
        """Returns 1 for each kept entry and 0 for each hidden one. `keep` is rounded down."""
        words = bits[0]
        axis = self._channels(self._shape)
        if axis is not None:  # All channels take the word of the first.
            shaped = words.reshape(*words.shape[:-1], *self._shape)
            first = jax.lax.slice_in_dim(shaped, 0, 1, axis=words.ndim - 1 + axis)
            words = jnp.broadcast_to(first, shaped.shape).reshape(words.shape)
        threshold = (self.checked_scale * 2.0**32).astype(jnp.uint32)
        return (words < threshold).astype(jnp.float32)

    def radius(self, z: jax.Array) -> jax.Array:
        lead = erf(z * math.sqrt(0.5)) / 2  # p - 1/2
        # The margin covers a TPU's `erf` and division, and the series in the denominator.
        return _minus_log(lead) / _minus_log(self.checked_scale) * (1 - 1e-4)

    def radius_in(self, z: jax.Array, norm: float, shape: Shape) -> jax.Array:
        """Zero in any norm but l0, since even a tiny ball has points that change every feature."""
        return self.radius(z) if norm == 0 else jnp.zeros_like(z)

    def covers(self, z: jax.Array, delta: jax.Array) -> jax.Array:
        changed = delta != 0
        axis = self._channels(delta.shape)
        if axis is not None:
            changed = changed.any(axis)
        count = changed.sum(dtype=z.dtype)
        return (count < self.radius(z)) & ~jnp.isnan(delta).any()

    def check_input_shape(self, shape: Shape) -> None:
        super().check_input_shape(shape)
        axis = self.channel_axis
        if isinstance(axis, int) and not -len(shape) <= axis < len(shape):
            raise ValueError(f"`channel_axis` is {axis}, but one input has shape {shape}.")
        if axis == "auto" and len(shape) == 3 and shape[2] > MOST_CHANNELS:
            raise ValueError(
                f"One input has shape {shape}, which is not an image with its channels last. Give "
                "`Ablation` a `channel_axis`: 0 for channels first, or None to count each entry."
            )

    @property
    def checked_scale(self) -> jax.Array:
        keep = super().checked_scale
        return jnp.where(keep < 1, keep, jnp.nan)

    def _channels(self, shape: Shape) -> int | None:
        """The axis whose entries are one feature, counted from the front, if there is one."""
        if self.channel_axis == "auto":
            return 2 if len(shape) == 3 else None
        if self.channel_axis is None or not shape:
            return None
        return self.channel_axis % len(shape)


def check_fill(fill: object) -> float:
    """Returns a finite Python number. A whole one becomes an `int`, so 0 and 0.0 act alike."""
    if isinstance(fill, jax.Array) and fill.ndim == 0:
        fill = fill.item()
    if not isinstance(fill, numbers.Real) or not abs(float(fill)) < 2**31:
        raise ValueError(f"`fill` must be one number between -2^31 and 2^31, not {fill!r}.")
    number = float(fill)
    return int(number) if number.is_integer() else number


def _minus_log(x: jax.Array) -> jax.Array:
    """-log(1 - x) for x in [0, 1), by its series. A TPU's own logarithm is too rough."""
    # The series is slow above 1/2. There, a power of two comes out of 1 - x first.
    mantissa, exponent = jnp.frexp(jax.lax.stop_gradient(1 - x))
    small = jnp.where(x > 0.5, 1 - mantissa, x)
    total = jnp.zeros_like(x)
    for power in range(_SERIES_TERMS, 0, -1):
        total = (total + 1 / power) * small
    return total - jnp.where(x > 0.5, exponent.astype(x.dtype) * math.log(2), 0)
