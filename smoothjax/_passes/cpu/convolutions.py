"""Passes that give convolutions the forms that a CPU runs fastest.

JAX 0.10.2 and 0.12.1 both gain from each. Their tests are in `tests/backend/test_passes.py`.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from smoothjax._program.parameters import Axes, ConvolutionStep
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import replace_steps

_NARROW = 16  # The most channels of a convolution whose pixels are paired.


def put_channels_last(program: Program) -> Program:
    """The same function, with each convolution's channels last, between transposes.

    XLA does that itself, but only outside loops, and the engine is a loop. It runs any other layout
    ten times as slowly. See `test_a_loop_keeps_the_channels_first` in `test_workarounds.py`.
    """
    return replace_steps(program, _has_another_layout, _with_channels_last)


def _has_another_layout(step: Step) -> bool:
    return step.kind is Kind.CONVOLUTION and not _convolves_channels_last(step)


def _convolves_channels_last(step: Step) -> bool:
    if step.kind is not Kind.CONVOLUTION:
        return False
    return ConvolutionStep.of(step).axes == Axes.channels_last(step.output_types[0].ndim)


def _with_channels_last(step: Step, images: jax.Array, kernel: jax.Array) -> jax.Array:
    convolution = ConvolutionStep.of(step)
    old = convolution.axes
    new = Axes.channels_last(images.ndim)
    convolve = dataclasses.replace(convolution, axes=new)
    output = convolve(moved(images, old.images, new.images), moved(kernel, old.kernel, new.kernel))
    return moved(output, new.output, old.output)


def moved(array: jax.Array, old: Sequence[int], new: Sequence[int]) -> jax.Array:
    """Moves axis `old[i]` to `new[i]`."""
    return jax.lax.transpose(array, [old[new.index(axis)] for axis in range(array.ndim)])


def pad_beforehand(program: Program) -> Program:
    """The same function, with the padding of some convolutions as a step of its own.

    - If the images are smaller than the kernel, XLA swaps the two, and runs the result in a plain
      loop. The last layers of ImageNet's ResNets are like that for inputs of 64 pixels or fewer.
    - With negative padding, XLA may give wrong sums on JAX 0.10.2.

    See `test_padding_beforehand_gives_the_same` in `test_rewritten_steps.py`.
    """
    return replace_steps(program, _needs_padding_first, _padded_first)


def _needs_padding_first(step: Step) -> bool:
    if not _convolves_channels_last(step):
        return False
    images, kernel = step.operand_types
    sides = zip(images.shape[1:-1], kernel.shape[:-2], strict=True)
    crops = any(min(ends) < 0 for ends in ConvolutionStep.of(step).padding)
    return crops or any(of_images < of_kernel for of_images, of_kernel in sides)


def _padded_first(step: Step, images: jax.Array, kernel: jax.Array) -> jax.Array:
    convolution = ConvolutionStep.of(step)
    by_axis = zip(convolution.padding, convolution.image_dilation, strict=True)
    spatial = [(before, after, dilation - 1) for (before, after), dilation in by_axis]
    whole = jax.lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])
    plain = dataclasses.replace(
        convolution, padding=((0, 0),) * len(spatial), image_dilation=(1,) * len(spatial)
    )
    return plain(jax.lax.optimization_barrier(whole), kernel)


def pair_pixels(program: Program) -> Program:
    """The same function, with narrow convolutions that compute two pixels from each patch.

    With few channels, Eigen spends longer gathering the patches than multiplying them. This saves
    7% of the processor time of a ResNet-8, and leaves every bit as it was. It is for Eigen alone:
    YNNPACK gains nothing, and oneDNN could no longer take the bias and the ReLU with it.
    """
    return replace_steps(program, _is_narrow, _paired)


def _is_narrow(step: Step) -> bool:
    """Whether it is like the first layers of a ResNet for CIFAR, on images of an even width."""
    if not _convolves_channels_last(step):
        return False
    convolution = ConvolutionStep.of(step)
    images, kernel = step.operand_types
    return (
        convolution.strides == (1, 1)
        and convolution.padding == ((1, 1), (1, 1))
        and not (convolution.is_dilated or convolution.groups_channels or convolution.groups_rows)
        and kernel.shape[:2] == (3, 3)
        and max(kernel.shape[2:]) <= _NARROW
        and images.shape[2] % 2 == 0
        and jnp.issubdtype(images.dtype, jnp.floating)
    )


def _paired(step: Step, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """A kernel one column wider gives the channels of a left pixel, and then those of a right."""
    left = jnp.pad(kernel, ((0, 0), (0, 1), (0, 0), (0, 0)))
    right = jnp.pad(kernel, ((0, 0), (1, 0), (0, 0), (0, 0)))
    convolve = dataclasses.replace(ConvolutionStep.of(step), strides=(1, 2))
    pairs = convolve(images, jnp.concatenate([left, right], axis=-1))
    return pairs.reshape(step.output_types[0].shape)
