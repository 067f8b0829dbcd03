"""A pass that takes a sum for each channel as a product with a row of ones.

BatchNorm's statistics and the gradient of every bias are such sums. XLA adds them up one channel at
a time, so that it reads a single number from each line of memory. Its products read whole lines.
JAX 0.12.1 gains from this. See `tests/backend/test_rewritten_steps.py`.
"""

import math

import jax
import jax.numpy as jnp

from smoothjax._program.parameters import reduced_axes, terms_of
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import replace_steps

_FEWEST_TERMS = 1024  # Shorter sums take no time either way.
_FEWEST_CHANNELS = 8
_SHORT_SUM = 8


def sum_by_products(program: Program) -> Program:
    """The same function, up to the order of the terms."""
    return replace_steps(program, _is_long_sum_by_channel, _sum_by_channel)


def _is_long_sum_by_channel(step: Step) -> bool:
    if step.kind is not Kind.AXIS_SUM or not step.is_float32:
        return False
    shape = step.operand_types[0].shape
    keeps_the_last_axis = sorted(reduced_axes(step)) == list(range(len(shape) - 1))
    return keeps_the_last_axis and terms_of(step) >= _FEWEST_TERMS and shape[-1] >= _FEWEST_CHANNELS


def _sum_by_channel(step: Step, array: jax.Array) -> jax.Array:
    channels = array.shape[-1]
    terms = array.size // channels
    # XLA fuses a short sum with what computes its terms, which are then never stored.
    parts = math.gcd(terms, _SHORT_SUM)
    fewer = jax.lax.optimization_barrier(array.reshape(parts, -1, channels).sum(0))
    # Several pixels go side by side, so that each running total gets fewer terms to round.
    side_by_side = math.gcd(terms // parts, 32)
    rows = fewer.reshape(-1, side_by_side * channels)
    totals = jnp.ones(len(rows), array.dtype) @ rows
    return totals.reshape(side_by_side, channels).sum(0)
