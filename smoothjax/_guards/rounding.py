"""Comparing two runs of a model on the same rows, which may differ by rounding.

A row's outputs change in their last bits with the size of its batch. To tell that from a model that
mixes its rows, a difference is measured as a *gap*: a share of the typical size of the outputs.
`rounding_of` says which gaps the model's precision can explain.
"""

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
    # None stands for a callback whose precision cannot be seen.
    bits = {None if network is None else network.float_bits for network in networks}
    if not program.is_precise or 16 in bits:
        return Rounding(least=jnp.float32(2**-5), most=jnp.float32(2**-2), is_fine=jnp.bool_(False))
    is_fine = jax.lax.platform_dependent(cpu=lambda: None not in bits, default=lambda: False)
    most = jnp.where(is_fine, 2**-8, jnp.float32(2**-3))
    return Rounding(least=jnp.float32(2**-13), most=most, is_fine=is_fine)


def gap(first: jax.Array, second: jax.Array, size: jax.Array | None = None) -> jax.Array:
    """For each row, the largest difference of two outputs as a share of `size`.

    By default that is the `typical_size` of the first. An output of over four times that size
    rounds in proportion to its own. A NaN equals a NaN, and is infinitely far from a number.
    """
    if size is None:
        size = typical_size(first)
    first, second = jnp.broadcast_arrays(as_float(first), as_float(second))
    typical = jnp.broadcast_to(size, first.shape).astype(first.dtype)
    own = jnp.maximum(jnp.abs(first), jnp.abs(second))
    share = jnp.abs(first - second) / jnp.maximum(own / 4, typical)
    # Equal infinities and equal zeros give a share of NaN too, so equality is tested apart.
    same = (first == second) | (jnp.isnan(first) & jnp.isnan(second))
    share = jnp.where(same, 0, jnp.where(jnp.isnan(share), jnp.inf, share))
    return share.reshape(len(first), -1).max(1).astype(jnp.float32)


def typical_size(outputs: jax.Array) -> jax.Array:
    """The size of a row's two highest logits. A small difference of large terms rounds alike."""
    logits = _logits(outputs)
    highest, _ = jax.lax.top_k(logits, min(2, logits.shape[2]))
    sizes = jnp.where(jnp.isfinite(highest), jnp.abs(highest), 0).max(2)
    return _median(sizes.mean(1))


def typical_lead(outputs: jax.Array) -> jax.Array:
    """How far a row's highest logit is above its mean, which no common offset changes."""
    logits = _logits(outputs)
    is_real = jnp.isfinite(logits)
    leads = jnp.where(is_real.any(2), logits.max(2) - logits.mean(2, where=is_real), 0)
    return _median(leads.mean(1))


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
    """The lower median along the first axis, so that one wild row of two does not count."""
    return jnp.sort(values, 0)[(len(values) - 1) // 2]
