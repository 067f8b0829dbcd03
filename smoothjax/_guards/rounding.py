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


def gap(a: jax.Array, b: jax.Array, size: jax.Array | None = None) -> jax.Array:
    """For each row, the largest difference of two outputs as a share of `size`.

    By default that is the `typical_size` of `a`. An output of over four times that size rounds in
    proportion to its own. A NaN equals a NaN, and is infinitely far from a number.
    """
    size = typical_size(a) if size is None else size
    a, b = jnp.broadcast_arrays(as_float(a), as_float(b))
    least = jnp.broadcast_to(size, a.shape).astype(a.dtype)
    share = jnp.abs(a - b) / jnp.maximum(jnp.maximum(jnp.abs(a), jnp.abs(b)) / 4, least)
    same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    share = jnp.where(same, 0, jnp.where(jnp.isnan(share), jnp.inf, share))
    return share.reshape(len(a), -1).max(1).astype(jnp.float32)


def typical_size(outputs: jax.Array) -> jax.Array:
    """The size of a row's two highest logits. A small difference of large terms rounds alike."""
    highest, _ = jax.lax.top_k(rows := _logits(outputs), min(2, rows.shape[2]))
    return _median(jnp.where(jnp.isfinite(highest), jnp.abs(highest), 0).max(2).mean(1))


def typical_lead(outputs: jax.Array) -> jax.Array:
    """How far a row's highest logit is above its mean, which no common offset changes."""
    real = jnp.isfinite(rows := _logits(outputs))
    return _median(jnp.where(real.any(2), rows.max(2) - rows.mean(2, where=real), 0).mean(1))


def own_sizes(outputs: jax.Array) -> jax.Array:
    """A size for each output of a row, where they may be in different units."""
    rows = _sampled(outputs)
    return _median(jnp.where(jnp.isfinite(rows), jnp.abs(rows), 0))


def _logits(outputs: jax.Array) -> jax.Array:
    """Some rows as `[rows, pixels, classes]`, with minus infinity for a mask or a NaN."""
    rows = _sampled(outputs)
    rows = rows.reshape(len(rows), -1, rows.shape[-1] if rows.ndim > 1 else 1)
    return jnp.where(jnp.isfinite(rows) & (rows > _MASKED), rows, -jnp.inf)


def _sampled(outputs: jax.Array) -> jax.Array:
    return as_float(outputs[:: max(len(outputs) // _SAMPLED, 1)])


def _median(values: jax.Array) -> jax.Array:
    return jnp.sort(values, 0)[(len(values) - 1) // 2]
