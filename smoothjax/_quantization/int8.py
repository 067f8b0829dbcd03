"""Layers in int8: both operands are rounded to whole numbers up to 127, and summed in int32.

A layer's input gets its scale in one of two ways.

- From its own largest entry, for each token of a dense layer and for each row of a late
  convolution. Nothing is then clipped. Late layers need that, since a rare image drives them many
  times as high as the others do.
- From the calibration, for a convolution of many pixels. That saves a pass over a large array, and
  so many pixels show the range well. A value beyond the range saturates.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._program.primitives import Kind
from smoothjax._program.program import Step
from smoothjax._program.signature import Variable
from smoothjax._quantization.layers import ConvolutionLayer, LinearLayer
from smoothjax._quantization.observing import Observations
from smoothjax._quantization.plain import Plain
from smoothjax._quantization.rounded_layers import (
    SMALLEST,
    TOP,
    RoundedLayer,
    blocking_of,
    is_faster_in_int8,
    round_layer,
)
from smoothjax._quantization.sizes import FINITE, bound_of_constant
from smoothjax._quantization.slicing import line_maxima
from smoothjax._quantization.writing import MOST_ERROR, Held, Writer

# A row is void if it is so many times as large as all copies in the calibration. Fixed scales would
# leave little of it but its signs.
_HEADROOM = 8
# A channel's range is fixed only if the calibration saw at least so many values of it.
_FEWEST_VALUES = 2**13


class _Integers(NamedTuple):
    """A layer's input in int8. It is `(values - zero) * scale`, in units of the layer's steps.

    Attributes:
        scale: That of the row or of each token, or None if it is fixed at 1.
        most: A bound on the scale.
    """

    values: jax.Array
    scale: jax.Array | None
    most: float


class Int8Writer(Writer):
    """Lowers each layer that gets faster, and that rounding does not hurt."""

    def __init__(self, plain: Plain, calibration: Observations) -> None:
        super().__init__(plain, calibration)
        self._rounded: dict[LinearLayer, RoundedLayer] = {}
        for layer in filter(is_faster_in_int8, calibration.layers):
            rounded = round_layer(layer, calibration.layers[layer])
            if rounded.error <= MOST_ERROR and rounded.largest_sum < 2**31:
                self._rounded[layer] = rounded
        self.chosen = set(self._rounded)
        self._convolving = {
            layer.input: layer for layer in self._rounded if isinstance(layer, ConvolutionLayer)
        }
        self._inputs: dict[Hashable, _Integers] = {}

    @property
    def largest_input(self) -> float:
        """In a network of ReLUs, this one check proves that every later value is a number."""
        if any(map(self._has_fixed_scale, self.chosen)):
            return _HEADROOM * self.calibration.largest_input
        return math.inf

    def lower(self, layer: LinearLayer) -> Held:
        rounded = self._rounded[layer]
        integers = self._integers(layer)
        sums = _sums(layer, rounded, integers.values)
        if integers.scale is None:
            shift = rounded.shift - rounded.sums_of_zeros * rounded.scales
        else:
            shift = rounded.shift
            if rounded.zero:
                sums -= self._along(rounded.sums_of_zeros, sums)
            sums *= integers.scale
        outputs = sums * self._along(rounded.scales, sums) + self._along(shift, sums)

        largest = 2 * rounded.largest_sum * integers.most  # Taking the zeros away can double a sum.
        largest = largest * float(rounded.scales.max()) if largest <= FINITE else math.inf
        array = layer.restore_output(outputs).astype(layer.step.output_types[0].dtype)
        return Held.of(array, largest + bound_of_constant(shift))

    def keep(self, step: Step) -> Sequence[Held]:
        """A shortcut takes a value in int8 if a convolution does, so no floats are stored."""
        joins_two = all(self.plain.constant(operand) is None for operand in step.operands)
        if step.kind is not Kind.ADD or not joins_two or not step.is_float32:
            return super().keep(step)
        names = cast(tuple[Variable, ...], step.operands)
        return self.apply(step, [self._for_shortcut(name) for name in names])

    def _for_shortcut(self, name: Variable) -> Held:
        layer = self._convolving.get(name)
        if layer is None:
            return self.values[name]
        rounded = self._rounded[layer]
        integers = self._integers(layer)
        units = integers.values.astype(jnp.float32) - np.float32(rounded.zero)
        if integers.scale is not None:
            units *= integers.scale
        array = layer.restore_input(units * self._along(rounded.steps, units))
        return Held.of(array, 2 * TOP * integers.most * float(rounded.steps.max()))

    def _has_fixed_scale(self, layer: LinearLayer) -> bool:
        pixels = layer.step.operand_types[layer.side].size // layer.kernel.shape[-2]
        is_well_seen = pixels * self.calibration.copies >= _FEWEST_VALUES
        return isinstance(layer, ConvolutionLayer) and is_well_seen

    def _integers(self, layer: LinearLayer) -> _Integers:
        """Layers that read one value alike, as the three of attention do, round it just once."""
        reading = layer.input, layer.input_axes, self._rounded[layer].steps.tobytes()
        if reading not in self._inputs:
            self._inputs[reading] = self._round_input(layer)
        return self._inputs[reading]

    def _round_input(self, layer: LinearLayer) -> _Integers:
        rounded = self._rounded[layer]
        is_fixed = self._has_fixed_scale(layer)
        if is_fixed:
            largest = float(self.calibration.layers[layer].input.reach.max())
            self.require(layer.input, needed=FINITE, checked=_HEADROOM * largest)
        array, bound = self.values[layer.input]
        x = layer.arrange_input(array).astype(jnp.float32)
        if rounded.centre.any():
            x -= self._along(rounded.centre, x)
        units = x * self._along(1 / rounded.steps, x)
        if is_fixed:
            return _Integers(_to_int8(units, rounded.zero), None, 1.0)

        scale = _largest_of_each(units) / (TOP - rounded.zero)
        most = (bound + bound_of_constant(rounded.centre)) / float(rounded.steps.min())
        most = most / (TOP - rounded.zero) if most <= FINITE else math.inf
        return _Integers(_to_int8(units * (1 / scale), rounded.zero), scale, most)

    def _along(self, vector: np.ndarray, like: jax.Array) -> jax.Array:
        """A weight with an entry for each channel."""
        return self.scale(vector.reshape(*[1] * (like.ndim - 1), -1))


def _sums(layer: LinearLayer, rounded: RoundedLayer, integers: jax.Array) -> jax.Array:
    """The product of integers, as float32."""
    if not isinstance(layer, ConvolutionLayer):
        kernel = jnp.asarray(rounded.kernel)
        return jnp.matmul(integers, kernel, preferred_element_type=jnp.int32).astype(jnp.float32)
    blocking = blocking_of(layer)
    assert blocking is not None
    kernel = jnp.asarray(blocking.widen(rounded.kernel.reshape(blocking.shapes.kernel)))
    if integers.ndim == 3:  # A sequence is an image of one line.
        return blocking.convolve(integers[:, None], kernel, rounded.zero)[:, 0]
    return blocking.convolve(integers, kernel, rounded.zero)


def _to_int8(units: jax.Array, zero: int) -> jax.Array:
    shifted = units + np.float32(zero) if zero else units
    clipped = jax.lax.clamp(np.float32(-TOP), shifted, np.float32(TOP))
    # Without the barrier, XLA computes each shortcut anew from all the sums before it.
    return jax.lax.optimization_barrier(jnp.round(clipped).astype(jnp.int8))


def _largest_of_each(x: jax.Array) -> jax.Array:
    """The largest size in each `x[i]`. It is NaN if that has a NaN or an infinity."""
    # The bits of a float's size sort as the size does, with NaN above infinity. A maximum of the
    # floats themselves may drop a NaN.
    bits = jax.lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    bits = line_maxima(bits)
    if bits.ndim > 1:  # It is a convolution's, and has the maximum of each pixel.
        bits = bits.reshape(len(x), -1).max(1)
    largest = jax.lax.bitcast_convert_type(bits, jnp.float32)
    largest = jnp.where(largest <= FINITE, jnp.maximum(largest, SMALLEST), jnp.nan)
    return largest.reshape(-1, *[1] * (x.ndim - 1))
