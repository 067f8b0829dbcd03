"""Layers in int8: both operands are rounded to whole numbers up to 127, and summed in int32.

A kernel has a scale for each output channel. An input has one scale for all its channels, which
would round the small ones coarsely. So each channel is first divided by the root of its range, and
the kernel is multiplied by it: the two then share the difficulty (Xiao et al., 2023).

A convolution's input has a scale that is fixed by the calibration, and saturates beyond it. That of
a dense layer is centred, and each token has a scale from its own largest entry, so it never does.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._quantization.blocks import Blocking, Shapes, best_blocking
from smoothjax._quantization.layers import ConvolutionLayer, Layer
from smoothjax._quantization.observing import Observations, Seen
from smoothjax._quantization.plain import Plain
from smoothjax._quantization.sizes import FINITE, gain_of
from smoothjax._quantization.writing import MOST_ERROR, Held, Writer

_TOP = 127
# A row is void if it is so many times as large as all copies in the calibration. Fixed scales would
# leave little of it but its signs.
HEADROOM = 8
_QUIETEST = 2.0**-8  # A channel that was quieter, beside the loudest, may yet wake up.
_SMALLEST = 2.0**-60  # Of a scale, so that its reciprocal and its products stay finite.

# Times in units of one multiplication in float32, measured on a CPU with VNNI.
_PER_MULTIPLICATION = 0.28
_PER_ENTRY = 12  # Of a layer's input or output, to round or to scale it.


class _Rounded(NamedTuple):
    """A layer as `(round((x - centre) / steps) @ kernel) * scales + shift`.

    Attributes:
        steps: For each input channel, what one unit stands for, at most.
        scales: Likewise for each output channel.
        error: The deviation that rounding is expected to add, as a share of the output's.
    """

    centre: np.ndarray
    steps: np.ndarray
    kernel: np.ndarray
    scales: np.ndarray
    shift: np.ndarray
    error: float

    @property
    def largest_sum(self) -> float:
        return _TOP * gain_of(self.kernel)


class Int8Writer(Writer):
    def __init__(self, plain: Plain, calibration: Observations) -> None:
        super().__init__(plain, calibration)
        self._rounded: dict[Layer, _Rounded] = {}
        self._inputs: dict[object, tuple[jax.Array, jax.Array | None]] = {}
        for layer, seen in calibration.layers.items():
            if not _is_faster(layer):
                continue
            rounded = _round(layer, seen)
            if rounded.error <= MOST_ERROR and rounded.largest_sum < 2**31:
                self._rounded[layer] = rounded
                self.chosen.add(layer)

    @property
    def largest_input(self) -> float:
        """In a network of ReLUs, this one check proves that every later value is a number."""
        has_fixed_scales = any(isinstance(layer, ConvolutionLayer) for layer in self.chosen)
        return HEADROOM * self.calibration.largest_input if has_fixed_scales else math.inf

    def lower(self, layer: Layer) -> Held:
        rounded = self._rounded[layer]
        if isinstance(layer, ConvolutionLayer):
            sums = self._convolve(layer, rounded)
            bound = rounded.largest_sum * rounded.scales.max() + np.abs(rounded.shift).max()
        else:
            sums = self._multiply(layer, rounded)
            bound = math.inf
        outputs = sums * self._along(rounded.scales, sums) + self._along(rounded.shift, sums)
        dtype = layer.step.output_types[0].dtype
        is_safe = bound <= FINITE and dtype.itemsize >= 4
        return Held(layer.restore_output(outputs).astype(dtype), bound if is_safe else math.inf)

    def _convolve(self, layer: ConvolutionLayer, rounded: _Rounded) -> jax.Array:
        largest = self.calibration.layers[layer].input.reach.max()
        self.require(layer.input, needed=FINITE, checked=float(HEADROOM * largest))
        integers, _ = self._integers(layer, rounded)
        blocking = _blocking(layer)
        assert blocking is not None
        kernel = blocking.widen(rounded.kernel.reshape(blocking.shapes.kernel))
        if integers.ndim == 3:  # A sequence is an image of one line.
            return blocking.convolve(integers[:, None], jnp.asarray(kernel))[:, 0]
        return blocking.convolve(integers, jnp.asarray(kernel))

    def _multiply(self, layer: Layer, rounded: _Rounded) -> jax.Array:
        integers, token_scales = self._integers(layer, rounded)
        sums = jnp.matmul(integers, jnp.asarray(rounded.kernel), preferred_element_type=jnp.int32)
        return sums.astype(jnp.float32) * token_scales

    def _integers(self, layer: Layer, rounded: _Rounded) -> tuple[jax.Array, jax.Array | None]:
        """The layer's input in int8, and for a dense layer the scale of each token."""
        # Layers that read one value alike, as the three of attention do, round it just once.
        alike = layer.input, type(layer), layer.input_axes, rounded.steps.tobytes()
        if alike not in self._inputs:
            x = layer.arrange_input(self.values[layer.input].array).astype(jnp.float32)
            if isinstance(layer, ConvolutionLayer):
                self._inputs[alike] = _to_int8(x * self._along(1 / rounded.steps, x)), None
            else:
                x = (x - self._along(rounded.centre, x)) * self._along(1 / rounded.steps, x)
                self._inputs[alike] = _by_token(x)
        return self._inputs[alike]

    def _along(self, vector: np.ndarray, like: jax.Array) -> jax.Array:
        """A weight with an entry for each channel."""
        return self.scale(vector.reshape(*[1] * (like.ndim - 1), -1))


def _to_int8(x: jax.Array) -> jax.Array:
    clipped = jax.lax.clamp(np.float32(-_TOP), x, np.float32(_TOP))
    return jnp.round(clipped).astype(jnp.int8)


def _by_token(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each line in int8, and its scale. A NaN or an infinity in the line makes the scale NaN."""
    # The bits of a float's size sort as the size does, with NaN above infinity. A maximum of the
    # floats themselves may drop a NaN.
    bits = jax.lax.bitcast_convert_type(jnp.abs(x), jnp.int32).max(1, keepdims=True)
    largest = jax.lax.bitcast_convert_type(bits, jnp.float32)
    scales = jnp.where(largest <= FINITE, jnp.maximum(largest, _SMALLEST) / _TOP, jnp.nan)
    return _to_int8(x * (1 / scales)), scales


def _round(layer: Layer, seen: Seen) -> _Rounded:
    inputs = seen.input
    # A convolution is padded with zeros, which must stay zeros.
    centre = np.zeros_like(inputs.mean) if isinstance(layer, ConvolutionLayer) else inputs.mean
    ranges = np.maximum(inputs.high - centre, centre - inputs.low)
    loudest = max(ranges.max(), _SMALLEST)
    steps = np.sqrt(loudest * np.maximum(ranges, _QUIETEST * loudest)) / _TOP

    outputs = layer.kernel.shape[-1]
    exact = layer.kernel.reshape(-1, len(steps), outputs) * steps.astype(np.float32)[:, None]
    scales = np.maximum(np.abs(exact).max((0, 1)) / _TOP, _SMALLEST)
    whole = np.rint(exact / scales)
    lost = exact - whole * scales

    # The mean input meets the exact kernel, so rounding leaves the mean output as it was.
    shift = np.einsum("tio,i->o", exact, centre / steps)
    shift += np.einsum("tio,i->o", lost, (inputs.mean - centre) / steps)
    # Rounding to a whole number adds a variance of 1 / 12.
    added = np.square(exact).sum(dtype=np.float64) / 12
    added += np.square(lost).sum((0, 2)) @ (inputs.variance / steps**2)
    error = math.sqrt(added / max(seen.output.variance.sum(), _SMALLEST**2))
    kernel = whole.astype(np.int8).reshape(layer.kernel.shape)
    return _Rounded(centre, steps, kernel, scales, shift, error)


def _is_faster(layer: Layer) -> bool:
    """Goes by the shapes alone, so that the same layers are chosen on every machine."""
    if isinstance(layer, ConvolutionLayer):
        blocking = _blocking(layer)
        if blocking is None:
            return False
        multiplications = blocking.multiplications
    else:
        dense = Shapes((1, 1, *layer.kernel.shape), (1, 1), ((0, 0), (0, 0)), (1, 1))
        multiplications = layer.positions * Blocking(dense, (1, 1), 1).multiplications
    entries = layer.step.operand_types[layer.side].size + layer.step.output_types[0].size
    return _PER_MULTIPLICATION * multiplications + _PER_ENTRY * entries < layer.multiplications


def _blocking(layer: ConvolutionLayer) -> Blocking | None:
    """None for the kinds of convolution that have no fast form in int8."""
    settings = layer.settings
    if settings.is_dilated or settings.groups_channels or np.min(settings.padding, initial=0) < 0:
        return None
    shape = layer.step.output_types[0].shape
    sides = tuple(shape[axis] for axis in settings.axes.output[2:])
    shapes = Shapes(layer.kernel.shape, settings.strides, settings.padding, sides)
    if len(sides) == 1:
        shapes = dataclasses.replace(
            shapes,
            kernel=(1, *shapes.kernel),
            strides=(1, *shapes.strides),
            padding=((0, 0), *shapes.padding),
            output=(1, *sides),
        )
    return best_blocking(shapes) if len(shapes.output) == 2 else None
