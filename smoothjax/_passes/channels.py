"""A pass that pads the few channels of an image, so that a GPU's matrix units can take the stem.

cuDNN's fast kernels read 16 bytes of channels at a time. XLA pads for that only in float16, and
only where no bias or ReLU has joined the convolution. Zeros in both operands change no sum.
"""

import jax
import jax.numpy as jnp

from smoothjax._program.parameters import ConvolutionStep
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import replace_steps

_BYTES_READ = 16


def pad_channels(program: Program) -> Program:
    """The same function, with at least 16 bytes of input channels in each convolution of floats."""
    return replace_steps(program, _has_few_channels, _padded)


def _has_few_channels(step: Step) -> bool:
    return step.kind is Kind.CONVOLUTION and _missing_channels(step) > 0


def _missing_channels(step: Step) -> int:
    convolution = ConvolutionStep.of(step)
    images, _ = step.operand_types
    if convolution.groups_channels or not jnp.issubdtype(images.dtype, jnp.floating):
        return 0
    return _BYTES_READ // images.dtype.itemsize - images.shape[convolution.axes.images[1]]


def _padded(step: Step, images: jax.Array, kernel: jax.Array) -> jax.Array:
    convolve = ConvolutionStep.of(step)

    def with_zeros(array: jax.Array, axis: int) -> jax.Array:
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, _missing_channels(step))
        return jnp.pad(array, widths)

    return convolve(
        with_zeros(images, convolve.axes.images[1]), with_zeros(kernel, convolve.axes.kernel[1])
    )
