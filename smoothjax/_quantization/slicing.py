"""Poolings and reductions, written as arithmetic on slices.

Once the products are in int8, these take a third of a CPU's time, because XLA does not vectorise
them. It does vectorise the maximum or the sum of two slices.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._program.parameters import Window, reduced_axes, window_of
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Step

_MOST_SLICES = 12  # XLA writes the code before them once for each.
_LANES = 32  # The width of a slice is a multiple of this.
_SHORTEST_LINE = 128


def in_slices(step: Step, x: jax.Array) -> jax.Array | None:
    """The output of a step with this first operand, or None if it has no faster form."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    if step.kind is Kind.WINDOW_MAX:
        window = window_of(step)
        is_small = math.prod(window.sizes) <= _MOST_SLICES and not window.is_dilated
        return _max_pool(x, window) if is_small else None
    if step.kind not in (Kind.AXIS_MAX, Kind.AXIS_SUM) or x.dtype.itemsize < 4:
        return None
    if reduced_axes(step) != (x.ndim - 1,):
        return None
    if step.kind is Kind.AXIS_MAX:
        return line_maxima(x)
    return _along_lines(x, jax.lax.add, jax.lax.reduce_sum)


def line_maxima(x: jax.Array) -> jax.Array:
    """The maxima over the last axis."""
    return _along_lines(x, jax.lax.max, jax.lax.reduce_max)


def _along_lines(x: jax.Array, combine: Callable, reduce: Callable) -> jax.Array:
    length = x.shape[-1]
    if length < _SHORTEST_LINE:
        return reduce(x, (x.ndim - 1,))
    width = _LANES * math.ceil(length // _LANES / _MOST_SLICES)
    whole = length - length % width
    slices = [x[..., start : start + width] for start in range(0, whole, width)]
    result = _along_lines(functools.reduce(combine, slices), combine, reduce)
    if whole < length:
        result = combine(result, _along_lines(x[..., whole:], combine, reduce))
    return result


def _max_pool(x: jax.Array, window: Window) -> jax.Array:
    padding = [(before, after, 0) for before, after in window.padding]
    x = jax.lax.pad(x, np.array(-np.inf, x.dtype), padding)
    spans = [side - size + 1 for side, size in zip(x.shape, window.sizes, strict=True)]
    slices = [
        jax.lax.slice(x, start, np.add(start, spans).tolist(), window.strides)
        for start in itertools.product(*map(range, window.sizes))
    ]
    return functools.reduce(jax.lax.max, slices)
