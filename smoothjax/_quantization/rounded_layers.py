"""A layer's kernel and scales in int8, and whether it gains from them. All of this is NumPy.

A kernel has a scale for each output channel. An input has one scale for all its channels, which
would round the small ones coarsely. So each channel is first divided by the root of its range, and
the kernel is multiplied by it: the two then share the difficulty (Xiao et al., 2023).
"""

import math
from typing import NamedTuple

import numpy as np

from smoothjax._quantization.blocks import Blocking, Shapes, best_blocking
from smoothjax._quantization.layers import ConvolutionLayer, LinearLayer
from smoothjax._quantization.observing import Seen
from smoothjax._quantization.sizes import gain_of

TOP = 127  # The largest integer. The smallest is its negative.
SMALLEST = 2.0**-60  # Of a scale, so that its reciprocal and its products stay finite.
_QUIETEST = 2.0**-8  # A channel that was quieter, beside the loudest, may yet wake up.

# Times in units of one multiplication in float32, measured on a CPU with VNNI.
_PER_MULTIPLICATION = 0.28
_PER_ENTRY = 12  # Of a layer's input or output, to round or to scale it.
_LEAST_PER_TAP = 256  # Of a convolution in float32, however few channels it has.


class RoundedLayer(NamedTuple):
    """A layer as `(((x - centre) / steps) @ kernel) * scales + shift`, with a kernel of integers.

    Attributes:
        centre: For each input channel, its mean. It is 0 in a convolution, which pads with zeros.
        steps: For each input channel, what one unit stands for. All that the calibration saw fits.
        zero: The integer that stands for the centre. After a ReLU it is the smallest, so that all
            the others serve positive values.
        error: The deviation that rounding is expected to add, as a share of the output's.
    """

    centre: np.ndarray
    steps: np.ndarray
    zero: int
    kernel: np.ndarray
    scales: np.ndarray
    shift: np.ndarray
    error: float

    @property
    def largest_sum(self) -> float:
        """The most that any output can add up to, in int32."""
        return TOP * gain_of(self.kernel)

    @property
    def sums_of_zeros(self) -> np.ndarray:
        """What each output adds up to if every input is the integer `zero`."""
        return self.zero * self.kernel.reshape(-1, len(self.scales)).sum(0, dtype=np.int64)


def round_layer(layer: LinearLayer, seen: Seen) -> RoundedLayer:
    inputs = seen.input
    is_convolution = isinstance(layer, ConvolutionLayer)
    centre = np.zeros_like(inputs.mean) if is_convolution else inputs.mean
    zero = -TOP if is_convolution and inputs.low.min() == 0 else 0
    ranges = np.maximum(inputs.high - centre, centre - inputs.low)
    loudest = max(ranges.max(), SMALLEST)
    steps = np.sqrt(loudest * np.maximum(ranges, _QUIETEST * loudest)) / (TOP - zero)

    outputs = layer.kernel.shape[-1]
    exact = layer.kernel.reshape(-1, len(steps), outputs) * steps.astype(np.float32)[:, None]
    scales = np.maximum(np.abs(exact).max((0, 1)) / TOP, SMALLEST)
    whole = np.rint(exact / scales)
    lost = exact - whole * scales

    # The mean input meets the exact kernel, so rounding leaves the mean output as it was.
    shift = np.einsum("tio,i->o", exact, centre / steps)
    shift += np.einsum("tio,i->o", lost, (inputs.mean - centre) / steps)
    # Rounding to a whole number adds a variance of 1 / 12.
    added = np.square(exact).sum(dtype=np.float64) / 12
    added += np.sum(np.square(lost).sum((0, 2)) * inputs.variance / steps**2)
    error = math.sqrt(added / max(seen.output.variance.sum(), SMALLEST**2))
    kernel = whole.astype(np.int8).reshape(layer.kernel.shape)
    return RoundedLayer(centre, steps, zero, kernel, scales, shift, error)


def is_faster_in_int8(layer: LinearLayer) -> bool:
    """Goes by the shapes alone, so that the same layers are chosen on every machine."""
    before: float = layer.multiplications
    if isinstance(layer, ConvolutionLayer):
        blocking = blocking_of(layer)
        if blocking is None:
            return False
        before *= max(_LEAST_PER_TAP / math.prod(layer.kernel.shape[-2:]), 1)
    else:  # It is a convolution of one tap, along a line of tokens.
        no_padding = ((0, 0), (0, 0))
        shapes = Shapes((1, 1, *layer.kernel.shape), (1, 1), no_padding, (1, layer.positions))
        blocking = Blocking(shapes, block=(1, 1), joined=1)
    entries = layer.step.operand_types[layer.side].size + layer.step.output_types[0].size
    return _PER_MULTIPLICATION * blocking.multiplications + _PER_ENTRY * entries < before


def blocking_of(layer: ConvolutionLayer) -> Blocking | None:
    """None for the kinds of convolution that have no fast form in int8."""
    settings = layer.settings
    if settings.is_dilated or settings.groups_channels or np.min(settings.padding, initial=0) < 0:
        return None
    kernel = layer.kernel.shape
    sides = tuple(layer.step.output_types[0].shape[axis] for axis in settings.axes.output[2:])
    if len(sides) == 2:
        return best_blocking(Shapes(kernel, settings.strides, settings.padding, sides))
    if len(sides) == 1:  # A sequence is an image of one line.
        padding = ((0, 0), *settings.padding)
        return best_blocking(Shapes((1, *kernel), (1, *settings.strides), padding, (1, *sides)))
    return None
