"""A pass that gives the convolutions of a training step the forms that oneDNN runs fastest.

JAX writes both gradients of a convolution as convolutions, which XLA runs at a third of the speed
of the first one. Each is written anew here, with the same sums.

- The gradient in the kernel sums over the batch. It becomes a matrix product of the images'
  patches, a few images at a time, so that the patches stay in the cache.
- With a stride, the gradient in the images convolves an image that is mostly zeros. It becomes
  one small convolution for each position within a stride, without the zeros.
- Without a stride, that gradient only needs its channels last.

The pass runs on a step that has been differentiated, so it needs no rules for derivatives. JAX
0.12.1 gains from it. Its tests are in `tests/backend/test_rewritten_steps.py`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._passes.cpu.convolutions import moved
from smoothjax._passes.cpu.images import interleaved, padded
from smoothjax._program.parameters import Axes, ConvolutionStep, Padding
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import replace_steps

_CHANNELS_LAST = Axes.channels_last(4)
_FEWEST_PATCHES = 1536  # With fewer, adding each product to the total takes too large a share.
_SMALLEST_PRODUCT = 2**23  # In multiply-adds. XLA gives oneDNN no smaller one.
_MOST_COLOURS = 4  # A convolution of so few channels reads the inputs themselves.
_stored = jax.lax.optimization_barrier


def has_plain_convolution(program: Program) -> bool:
    """Whether `RewriteConvolutions` would change anything."""
    return any(map(_is_plain, program.body.walk()))


@dataclasses.dataclass(frozen=True)
class RewriteConvolutions:
    """The pass.

    Attributes:
        in_bfloat16: Whether float32 convolutions of the default precision multiply in bfloat16,
            as they do on a TPU.
    """

    in_bfloat16: bool

    def __call__(self, program: Program) -> Program:
        return replace_steps(program, _is_plain, self._convolve)

    def _convolve(self, step: Step, images: jax.Array, kernel: jax.Array) -> jax.Array:
        convolution = ConvolutionStep.of(step)
        axes = convolution.axes
        images = moved(images, axes.images, _CHANNELS_LAST.images)
        kernel = moved(kernel, axes.kernel, _CHANNELS_LAST.kernel)
        is_kernel_gradient = _is_kernel_gradient(convolution)

        # Weak noise on the inputs would be lost in bfloat16. A gradient loses nothing like it.
        reads_inputs = not is_kernel_gradient and images.shape[-1] <= _MOST_COLOURS
        if self.in_bfloat16 and convolution.has_default_precision and not reads_inputs:
            images = images.astype(jnp.bfloat16)
            kernel = kernel.astype(jnp.bfloat16)

        if is_kernel_gradient:
            output = _kernel_gradient(convolution, images, kernel)
        elif convolution.image_dilation != (1, 1):
            output = _without_zeros(convolution, images, kernel)
        else:
            output = _plain(images, kernel, convolution.padding, convolution.strides)
        return moved(output, _CHANNELS_LAST.output, axes.output).astype(step.output_types[0].dtype)


def _is_plain(step: Step) -> bool:
    """Whether it is an ungrouped, undilated convolution of images, or a gradient of one."""
    if step.kind is not Kind.CONVOLUTION:
        return False
    convolution = ConvolutionStep.of(step)
    arrays = (*step.operand_types, *step.output_types)
    if any(array.dtype not in (jnp.float32, jnp.bfloat16) or not array.size for array in arrays):
        return False
    if arrays[0].ndim != 4 or convolution.groups_channels or convolution.groups_rows:
        return False
    if _is_kernel_gradient(convolution):
        return True
    has_one_kind_of_stride = (1, 1) in (convolution.strides, convolution.image_dilation)
    return convolution.kernel_dilation == (1, 1) and has_one_kind_of_stride


def _is_kernel_gradient(convolution: ConvolutionStep) -> bool:
    """In that gradient, the batch and the channels have changed places."""
    sums_over_first_axis = convolution.axes.images[1] == 0
    return sums_over_first_axis and convolution.strides == convolution.image_dilation == (1, 1)


def _plain(
    images: jax.Array, kernel: jax.Array, padding: Padding, strides: Sequence[int] = (1, 1)
) -> jax.Array:
    """A convolution with its channels last. Negative padding crops the images first."""
    cropping = [(min(before, 0), min(after, 0)) for before, after in padding]
    widening = [(max(before, 0), max(after, 0)) for before, after in padding]
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        padded(images, cropping), kernel, strides, widening, dimension_numbers=layout
    )


def _kernel_gradient(
    convolution: ConvolutionStep, images: jax.Array, kernel: jax.Array
) -> jax.Array:
    """The sum, over all patches, of the patch times the gradient in its output pixel."""
    # Back to the layer's own view. XLA cancels these transposes against the earlier ones.
    images = _stored(images.transpose(3, 1, 2, 0))
    slopes = _stored(kernel.transpose(2, 0, 1, 3))
    batch, rows, columns, outputs = slopes.shape
    channels = images.shape[-1]
    window = _output_sides(convolution)

    entries = math.prod(window) * channels
    at_a_time = _group_size(batch, rows * columns, entries * outputs)

    def add_group(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        some_images, their_slopes = group
        whole = _stored(padded(some_images, convolution.padding))
        patches = _patches(whole, window, convolution.kernel_dilation, (rows, columns))
        return total + jax.lax.dot_general(patches, their_slopes, (((0,), (0,)), ((), ()))), None

    groups = (
        images.reshape(-1, at_a_time, *images.shape[1:]),
        slopes.reshape(-1, at_a_time * rows * columns, outputs),
    )
    nothing = jnp.zeros((entries, outputs), jnp.float32)
    total, _ = jax.lax.scan(add_group, nothing, groups)
    return total.reshape(*window, channels, outputs).transpose(2, 0, 1, 3)


def _group_size(batch: int, patches_of_image: int, kernel_size: int) -> int:
    """The fewest images whose patches are worth a product, of those that divide the batch."""
    fewest_patches = max(_FEWEST_PATCHES, _SMALLEST_PRODUCT / kernel_size)
    sizes = (size for size in range(1, batch) if batch % size == 0)
    return next((size for size in sizes if size * patches_of_image >= fewest_patches), batch)


def _patches(
    images: jax.Array, window: Sequence[int], strides: Sequence[int], counts: Sequence[int]
) -> jax.Array:
    """`[patches, entries]`. Each line of a patch is copied as one stretch of memory."""
    batch, height, width, channels = images.shape
    image, row, column, line = np.ix_(*map(np.arange, (batch, *counts, window[0])))
    pixel = (image * height + row * strides[0] + line) * width + column * strides[1]
    starts = (pixel * channels).reshape(-1, 1).astype(np.int32)
    numbers = jax.lax.GatherDimensionNumbers((1,), (), (0,))
    length = window[1] * channels
    lines = jax.lax.gather(images.ravel(), starts, numbers, (length,), mode="promise_in_bounds")
    return _stored(lines).reshape(-1, window[0] * length)


class _Phase(NamedTuple):
    """Along one axis, the convolution that gives every `stride`-th output.

    Attributes:
        taps: The entries of the kernel that meet no zero there.
    """

    taps: slice
    padding: tuple[int, int]


def _without_zeros(convolution: ConvolutionStep, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """A convolution of images that have zeros between their pixels, without those zeros."""
    sides = _output_sides(convolution)
    strides = convolution.image_dilation
    lengths = [math.ceil(side / stride) for side, stride in zip(sides, strides, strict=True)]
    shape = (len(images), *lengths, kernel.shape[-1])

    def phases(axis: int) -> list[_Phase]:
        stride = strides[axis]
        found = []
        for position in range(stride):
            start, first = divmod(convolution.padding[axis][0] - position, stride)
            num_taps = len(range(first, kernel.shape[axis], stride))
            end = lengths[axis] + num_taps - 1 - start - images.shape[1 + axis]
            found.append(_Phase(slice(first, None, stride), (start, end)))
        return found

    def part(down: _Phase, across: _Phase) -> jax.Array:
        taps = kernel[down.taps, across.taps]
        if not taps.size:  # The kernel is smaller than the stride.
            return jnp.zeros(shape, images.dtype)
        return _plain(images, taps, (down.padding, across.padding))

    whole = interleaved([[part(down, across) for across in phases(1)] for down in phases(0)])
    return whole[:, : sides[0], : sides[1]]


def _output_sides(convolution: ConvolutionStep) -> list[int]:
    shape = convolution.step.output_types[0].shape
    return [shape[axis] for axis in convolution.axes.output[2:]]
