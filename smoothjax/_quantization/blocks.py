"""Convolutions in int8, in the shape that a CPU's integer instructions are fast at.

YNNPACK takes 32 input channels and 64 output channels at a time, whether or not a layer has so
many. With 16 of each, XLA does not even hand it the layer, which then takes 20 times as long. So a
narrow layer joins neighbouring pixels of a line into one with more channels, and computes a block
of output pixels from each patch. The kernel grows by zeros, and each sum is exactly what it was.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._program.parameters import Padding

_INPUT_LANES = 32
_OUTPUT_LANES = 64
_TOO_NARROW = 16  # XLA gives YNNPACK no layer with at most so many inputs and outputs.
_SIDES = (1, 2, 4, 8)  # Of a block.


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A convolution of images.

    Attributes:
        kernel: Its height, its width, its input channels and its output channels.
        output: The height and width of its output.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Padding
    output: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A way to compute a convolution.

    Attributes:
        block: The height and width of the output pixels that come from one patch.
        joined: How many input pixels of a line count as one.
    """

    shapes: Shapes
    block: tuple[int, ...]
    joined: int

    @property
    def blocks(self) -> list[int]:
        """How many there are, down and across."""
        pairs = zip(self.shapes.output, self.block, strict=True)
        return [math.ceil(side / size) for side, size in pairs]

    @property
    def steps(self) -> list[int]:
        """The input pixels from one patch to the next."""
        return np.multiply(self.block, self.shapes.strides).tolist()

    @property
    def patch(self) -> tuple[int, int]:
        """Its height and width in input pixels."""
        last_start = np.subtract(self.steps, self.shapes.strides)
        height, width = np.add(last_start, self.shapes.kernel[:2]).tolist()
        return height, _rounded_up(width, self.joined)

    @property
    def kernel_shape(self) -> tuple[int, int, int, int]:
        *_, inputs, outputs = self.shapes.kernel
        height, width = self.patch
        return height, width // self.joined, self.joined * inputs, math.prod(self.block) * outputs

    @property
    def multiplications(self) -> int:
        """With those of the lanes that stay empty."""
        height, width, inputs, outputs = self.kernel_shape
        lanes = _rounded_up(inputs, _INPUT_LANES) * _rounded_up(outputs, _OUTPUT_LANES)
        return math.prod(self.blocks) * height * width * lanes

    def widen(self, kernel: np.ndarray) -> np.ndarray:
        """The kernel that gives a whole block."""
        height, width, inputs, outputs = kernel.shape
        wide = np.zeros((*self.patch, inputs, *self.block, outputs), kernel.dtype)
        for down, across in np.ndindex(self.block):
            top, left = np.multiply((down, across), self.shapes.strides)
            wide[top : top + height, left : left + width, :, down, across] = kernel
        return wide.reshape(self.kernel_shape)

    def convolve(self, images: jax.Array, wide_kernel: jax.Array, zero: int) -> jax.Array:
        """The sums as float32, `[batch, height, width, channels]`. The padding holds `zero`."""
        edges = [(0, 0, 0), *self._edges(images.shape[1:3]), (0, 0, 0)]
        # The barrier keeps XLA from taking the padding into the convolution. If the kernel were
        # then larger than the image, the sums would be wrong on JAX 0.10.2, and 0.12.1 would fail
        # to compile them. See `test_a_kernel_may_be_larger_than_its_image` in `tests/quantization`.
        if np.any(edges):
            images = jax.lax.optimization_barrier(jax.lax.pad(images, np.int8(zero), edges))
        sums = jax.lax.conv_general_dilated(
            images.reshape(*images.shape[:2], -1, wide_kernel.shape[2]),
            wide_kernel,
            window_strides=(self.steps[0], self.steps[1] // self.joined),
            padding="VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            preferred_element_type=jnp.int32,
        )
        return self._pixels(sums.astype(jnp.float32))  # cuDNN needs the cast to follow at once.

    def _edges(self, sides: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
        """The padding that makes an image of these sides as large as the patches need."""
        for axis, (before, _) in enumerate(self.shapes.padding):
            needed = (self.blocks[axis] - 1) * self.steps[axis] + self.patch[axis]
            after = needed - before - sides[axis]
            if self.joined == 1:  # Spare pixels do no harm, unless they must be joined into one.
                after = max(after, 0)
            yield before, after, 0

    def _pixels(self, blocks: jax.Array) -> jax.Array:
        batch, down, across, _ = blocks.shape
        lines = blocks.reshape(batch, down, across, self.block[0], -1).swapaxes(2, 3)
        pixels = lines.reshape(batch, down * self.block[0], across * self.block[1], -1)
        height, width = self.shapes.output
        return pixels[:, :height, :width]


def best_blocking(shapes: Shapes) -> Blocking | None:
    """The one with the fewest multiplications. Among equals it is the simplest."""
    return min(_blockings(shapes), key=_cost, default=None)


def _blockings(shapes: Shapes) -> Iterator[Blocking]:
    for block in itertools.product(_SIDES, _SIDES):
        step = block[1] * shapes.strides[1]
        for joined in range(1, step + 1):
            blocking = Blocking(shapes, block, joined)
            if step % joined == 0 and max(blocking.kernel_shape[2:]) > _TOO_NARROW:
                yield blocking


def _cost(blocking: Blocking) -> float:
    """Moving pixels about takes time too, so a block must save a fifth."""
    is_plain = blocking.block == (1, 1) and blocking.joined == 1
    return blocking.multiplications * (0.8 if is_plain else 1)


def _rounded_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
