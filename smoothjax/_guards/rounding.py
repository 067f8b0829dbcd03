"""Comparing two runs of a model on the same rows, which may differ by rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._program.foreign import foreign
from smoothjax._program.program import Program
from smoothjax._validation import as_float

_MASKED = -(2.0**13)  # A logit below this is taken for a mask, whose size says nothing of rounding.
_SAMPLED = 8  # About this many rows of a batch set its typical size.


class Rounding(NamedTuple):
    """The gaps that rounding may cause between a row alone and in a batch.

    Attributes:
        least: A gap up to this is taken for rounding at once.
        most: A gap above this never is.
        is_fine: Whether the model is known to compute in float32 or wider.
    """

    least: jax.Array
    most: jax.Array
    is_fine: jax.Array


def rounding_of(program: Program) -> Rounding:
    """What to expect of a model. An accelerator rounds the operands of float32 products."""
    networks = [foreign(step) for step in program.body.walk() if step.calls_out]
    bits = {network and network.float_bits for network in networks}
    if not program.is_precise or 16 in bits:
        return Rounding(jnp.float32(2**-5), jnp.float32(2**-2), jnp.bool_(False))
    fine = jax.lax.platform_dependent(cpu=lambda: None not in bits, default=lambda: False)
    return Rounding(jnp.float32(2**-13), jnp.where(fine, 2**-8, jnp.float32(2**-3)), fine)


def gap(a: jax.Array, b: jax.Array, batch: jax.Array | None = None) -> jax.Array:
    """For each row, the largest difference of two outputs as a share of their size.

    An output that is small by cancellation rounds as a large one does. So no size counts as less
    than the typical size in `batch`, by default in `a`. A NaN equals a NaN, and is infinitely far
    from a number.
    """
    a, b = jnp.broadcast_arrays(as_float(a), as_float(b))
    least = _typical_size(a if batch is None else as_float(batch))
    share = jnp.abs(a - b) / jnp.maximum(jnp.maximum(jnp.abs(a), jnp.abs(b)), least)
    same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    share = jnp.where(same, 0, jnp.where(jnp.isnan(share), jnp.inf, share))
    return share.reshape(len(a), -1).max(1).astype(jnp.float32)


def _typical_size(outputs: jax.Array) -> jax.Array:
    """The median, over some rows, of the size of their two highest outputs."""
    rows = outputs[:: max(len(outputs) // _SAMPLED, 1)]
    rows = rows.reshape(len(rows), -1, rows.shape[-1] if rows.ndim > 1 else 1)
    highest, _ = jax.lax.top_k(jnp.where(jnp.isfinite(rows), rows, -jnp.inf), min(2, rows.shape[2]))
    sizes = jnp.where(highest > _MASKED, jnp.abs(highest), 0).max(2).mean(1)
    return jnp.sort(sizes)[(len(sizes) - 1) // 2]
