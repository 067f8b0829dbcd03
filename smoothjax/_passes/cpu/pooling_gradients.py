"""A pass that takes the gradient of a max pooling by comparing shifted images.

XLA finds each window's largest entry one number at a time, and scatters likewise. That was a third
of a ResNet-18's training step on JAX 0.12.1. See `tests/backend/test_rewritten_steps.py`.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp

from smoothjax._passes.cpu.images import interleaved, padded
from smoothjax._program.parameters import Window, window_of_max_gradient
from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import Editor, Value, rewrite

_MOST_TAPS = 16  # Each pixel of a window is an operation of its own.


def rewrite_pooling_gradients(program: Program) -> Program:
    """The same function. Of equal entries in a window, the first still gets the gradient."""

    def rule(editor: Editor, step: Step) -> list[Value]:
        window = window_of_max_gradient(step)
        if window is None or not _pools_pixels(window):
            return editor.keep(step)
        return editor.call(functools.partial(_gradient, window), *editor.operands(step))

    return rewrite(program, rule)


def _pools_pixels(window: Window) -> bool:
    """Whether it is a small window over images with their channels last."""
    if len(window.sizes) != 4 or window.sizes[1] * window.sizes[2] > _MOST_TAPS:
        return False
    return all(
        window.sizes[axis] == window.strides[axis] == 1 and window.padding[axis] == (0, 0)
        for axis in (0, 3)
    )


def _gradient(window: Window, slopes: jax.Array, images: jax.Array) -> jax.Array:
    """The gradient in the images, from that in the pooled ones."""
    sizes = window.sizes[1:3]
    strides = window.strides[1:3]
    padding = window.padding[1:3]
    counts = slopes.shape[1:3]
    whole = jax.lax.optimization_barrier(padded(images, padding, -jnp.inf))
    taps = list(itertools.product(*map(range, sizes)))

    def under(row: int, column: int) -> jax.Array:
        """The pixel at this place in every window."""
        return whole[:, row :: strides[0], column :: strides[1]][:, : counts[0], : counts[1]]

    largest = under(0, 0)
    winner = jnp.zeros(slopes.shape, jnp.int8)
    for number, tap in enumerate(taps[1:], 1):
        winner = jnp.where(under(*tap) > largest, jnp.int8(number), winner)
        largest = jnp.maximum(under(*tap), largest)
    winner = jax.lax.optimization_barrier(winner)

    # The padded image is cut into blocks of one stride. A tap reaches one place in each block.
    sides = whole.shape[1:3]
    blocks = [math.ceil(side / stride) for side, stride in zip(sides, strides, strict=True)]
    nothing = jnp.zeros((len(images), *blocks, images.shape[3]), slopes.dtype)
    parts = [[nothing] * strides[1] for _ in range(strides[0])]
    for number, (row, column) in enumerate(taps):
        down, row_in_block = divmod(row, strides[0])
        right, column_in_block = divmod(column, strides[1])
        shift = [(down, blocks[0] - counts[0] - down), (right, blocks[1] - counts[1] - right)]
        own = jnp.where(winner == number, slopes, 0)
        parts[row_in_block][column_in_block] += padded(own, shift)

    (top, _), (left, _) = padding
    gradient = interleaved(jax.lax.optimization_barrier(parts))
    return gradient[:, top : top + images.shape[1], left : left + images.shape[2]]
