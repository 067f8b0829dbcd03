"""Bands of columns, whose votes certify against patches."""

import dataclasses

import jax
import jax.numpy as jnp

from smoothjax._noise.ablation import MOST_CHANNELS, Hiding, check_fill
from smoothjax._noise.base import Bits, Noise, Shape
from smoothjax._pytree import static_field
from smoothjax._validation import check_count


@dataclasses.dataclass(frozen=True, repr=False)
class Bands(Hiding, Noise):
    """Keeps one band of adjacent columns, and hides the rest behind a fill value.

    This is the noise for certificates against patches. A band wraps round the edge of the input.
    `fit` trains on bands at random positions. `certify_dataset` takes a vote from the band at every
    position, as `certify_patch` does. This noise certifies no radius, so `certify` refuses it.

    Attributes:
        band: The number of columns that are kept.
        fill: What the model sees in place of the hidden columns, such as the mean pixel.
        axis: The axis of one input along which the band moves. For channels first, pass 2.
    """

    band: int = static_field()
    _: dataclasses.KW_ONLY
    fill: float = static_field(default=0)
    axis: int = static_field(default=1)
    _shape: Shape = static_field(default=(), init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "band", check_count("band", self.band))
        object.__setattr__(self, "axis", check_count("axis", self.axis, minimum=0))
        object.__setattr__(self, "fill", check_fill(self.fill))

    def draw(self, bits: Bits) -> jax.Array:
        first_word = bits[0][..., 0]
        return bands_at(self, self._shape, first_word % self._shape[self.axis])

    def radius(self, z: jax.Array) -> jax.Array:
        raise ValueError(
            "`Bands` certifies against patches and has no radius. Use `certify_patch` or "
            "`certify_dataset`."
        )

    def check_input_shape(self, shape: Shape) -> None:
        if self.axis >= len(shape) or self.band > shape[self.axis]:
            raise ValueError(
                f"A `band` of {self.band} must fit along `axis` {self.axis} of one input, which "
                f"has shape {shape}."
            )
        has_two_long_axes = len(shape) == 3 and sorted(shape)[1] > MOST_CHANNELS
        if has_two_long_axes and shape[self.axis] <= MOST_CHANNELS:
            raise ValueError(
                f"`axis` {self.axis} of an input of shape {shape} looks like its channels. A patch "
                "covers every channel, so set `axis` to the axis of the columns."
            )


def bands_at(bands: Bands, shape: Shape, starts: jax.Array) -> jax.Array:
    """Flat masks for inputs of this shape, which are 1 in the band that begins at each start."""
    columns = jax.lax.broadcasted_iota(jnp.int32, shape, bands.axis).ravel()
    # The new axes are explicit, since a user may have forbidden JAX to promote ranks.
    columns = columns[(None,) * starts.ndim]
    ahead = columns - starts.astype(jnp.int32)[..., None]
    wrapped = jnp.where(ahead < 0, ahead + shape[bands.axis], ahead)
    return (wrapped < bands.band).astype(jnp.float32)
