"""Which samples run next.

An input's samples form one sequence, and its position counts those that have run. The sequence
is cut into stretches, and the input may stop at the end of each. So its sure rows, those that will
be used whatever the votes, are the rest of its stretch. A round is as many whole model calls as the
sure rows of all inputs fill. If they fill none, it is one call, whose spare rows run ahead.

Counts here are uint32, since selection and estimation may each have 2^31 - 1 samples.
"""

import jax
import jax.numpy as jnp

_LONGEST_ROUND = 2**30  # In rows.
_MOST_BLOCKS_BEHIND = 4


def plan_round(sure: jax.Array, left: jax.Array, urgent: jax.Array, rows: int) -> jax.Array:
    """How many rows each input gets. Rows beyond the last whole call are cut from the last inputs.

    Args:
        sure: Each input's sure rows. It is 0 for one that gets none.
        left: Its rows up to the end of its last stretch.
        urgent: Whether it is spared from the cut, as far as possible.
        rows: The rows in one model call, on all devices together.
    """
    at_work = sure > 0
    # The sums below must stay within uint32.
    num_at_work = jnp.maximum(at_work.sum(dtype=jnp.uint32), 1)
    sure = jnp.minimum(sure, jnp.maximum(_LONGEST_ROUND // num_at_work, 1))
    whole_calls = sure.sum(dtype=jnp.uint32) // rows

    # If the sure rows fill no call, the inputs with the fewest run ahead, all to the same level.
    search_bits = jnp.where(whole_calls > 0, 0, rows.bit_length())
    level = _filling_level(sure, left, rows, search_bits)
    wanted = jnp.where(at_work, jnp.clip(level, sure, left), 0)

    total = jnp.maximum(whole_calls, 1) * rows
    for_urgent = first_rows(jnp.where(urgent, wanted, 0), total)
    for_others = first_rows(jnp.where(urgent, 0, wanted), total - for_urgent.sum(dtype=jnp.uint32))
    return for_urgent + for_others


def within_block(
    sure: jax.Array, position: jax.Array, block: int, rows: int
) -> tuple[jax.Array, jax.Array]:
    """Limits the sure rows to one block of positions, so that its noise is drawn only once.

    Returns them with the block's start, which is the position of the first input at work. Inputs
    that are a little behind catch up, and those far behind wait for a block of their own.
    """
    start = position[jnp.argmax(sure > 0)]
    # Unsigned numbers cannot go below 0, so each distance is taken from the later position.
    later = jnp.maximum(position, start)
    behind = later - position
    ahead = later - start
    room = block + behind - jnp.minimum(ahead, block)
    limited = jnp.minimum(sure, jnp.where(behind <= _MOST_BLOCKS_BEHIND * block, room, 0))
    # Sharing is not worth a call that is partly empty.
    fills_a_call = limited.astype(jnp.float32).sum() >= rows
    return jnp.where(fills_a_call, limited, jnp.minimum(sure, rows)), start


def first_rows(quotas: jax.Array, rows: jax.Array) -> jax.Array:
    """What each input has of the first `rows` rows, if the inputs take their quotas in order."""
    ends = jnp.cumsum(quotas, dtype=jnp.uint32)
    starts = ends - quotas
    return jnp.minimum(ends, rows) - jnp.minimum(starts, rows)


def _filling_level(sure: jax.Array, left: jax.Array, rows: int, bits: jax.Array) -> jax.Array:
    """The least number of rows for each input that fills one call. With no `bits`, it is 1.

    It finds the largest number that is too few, one bit at a time from the highest.
    """

    def try_bit(turn: jax.Array, too_few: jax.Array) -> jax.Array:
        bit = jnp.uint32(1) << (bits - 1 - turn).astype(jnp.uint32)
        given = jnp.where(sure > 0, jnp.clip(too_few | bit, sure, left), 0)
        return jnp.where(given.astype(jnp.float32).sum() < rows, too_few | bit, too_few)

    return jax.lax.fori_loop(0, bits, try_bit, jnp.uint32(0)) + 1
