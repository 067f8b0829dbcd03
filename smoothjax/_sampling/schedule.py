"""Which samples run next.

An input's samples form one sequence, and its position counts those that have run. The sequence
is cut into stretches, and the input may stop at the end of each. So its *needed* rows, those that
will be used whatever the votes, are the rest of its stretch. A round is as many whole calls as the
needed rows of all inputs fill. If they fill none, it is one call, whose spare rows run ahead.

The engine relies on this: only a round of a single call ever runs ahead.

Counts here are uint32, since selection and estimation may each have 2^31 - 1 samples.
"""

import jax
import jax.numpy as jnp

_LONGEST_ROUND = 2**30  # In rows.
_MOST_BLOCKS_BEHIND = 4


def plan_round(needed: jax.Array, left: jax.Array, urgent: jax.Array, rows: int) -> jax.Array:
    """How many rows each input gets. Rows beyond the last whole call are cut from the last inputs.

    Args:
        needed: Each input's needed rows. It is 0 for one that gets none.
        left: Its rows up to the end of its last stretch.
        urgent: Whether it is spared from the cut, as far as possible.
        rows: The rows in one model call, on all devices together.
    """
    at_work = needed > 0
    # The sums below must stay within uint32.
    num_at_work = jnp.maximum(at_work.sum(dtype=jnp.uint32), 1)
    needed = jnp.minimum(needed, jnp.maximum(_LONGEST_ROUND // num_at_work, 1))
    whole_calls = needed.sum(dtype=jnp.uint32) // rows

    # If the needed rows fill no call, the inputs with the fewest run ahead, all to the same level.
    # Otherwise the search has no bits, so the level is 1 and each input wants just what it needs.
    search_bits = jnp.where(whole_calls > 0, 0, rows.bit_length())
    level = _filling_level(needed, left, rows, search_bits)
    wanted = jnp.where(at_work, jnp.clip(level, needed, left), 0)

    total = jnp.maximum(whole_calls, 1) * rows
    for_urgent = first_rows(jnp.where(urgent, wanted, 0), total)
    for_others = first_rows(jnp.where(urgent, 0, wanted), total - for_urgent.sum(dtype=jnp.uint32))
    return for_urgent + for_others


def within_block(
    needed: jax.Array, position: jax.Array, block_size: int, rows: int
) -> tuple[jax.Array, jax.Array]:
    """Limits the needed rows to one block of positions, so that its noise is drawn only once.

    Returns them with the block's start, which is the position of the first input at work. Inputs
    that are a little behind catch up, and those far behind wait for a block of their own.
    """
    start = position[jnp.argmax(needed > 0)]
    # Unsigned numbers cannot go below 0, so each distance is taken from the later position.
    later = jnp.maximum(position, start)
    behind = later - position
    ahead = later - start
    room = block_size + behind - jnp.minimum(ahead, block_size)
    is_near = behind <= _MOST_BLOCKS_BEHIND * block_size
    limited = jnp.minimum(needed, jnp.where(is_near, room, 0))
    # Sharing is not worth a call that is partly empty.
    fills_a_call = limited.astype(jnp.float32).sum() >= rows
    return jnp.where(fills_a_call, limited, jnp.minimum(needed, rows)), start


def first_rows(quotas: jax.Array, rows: jax.Array) -> jax.Array:
    """What each input has of the first `rows` rows, if the inputs take their quotas in order."""
    ends = jnp.cumsum(quotas, dtype=jnp.uint32)
    starts = ends - quotas
    return jnp.minimum(ends, rows) - jnp.minimum(starts, rows)


def _filling_level(needed: jax.Array, left: jax.Array, rows: int, bits: jax.Array) -> jax.Array:
    """The least number of rows for each input that fills one call. With no `bits`, it is 1.

    It finds the largest number that is too few, one bit at a time from the highest.
    """

    def try_bit(turn: jax.Array, too_few: jax.Array) -> jax.Array:
        bit = jnp.uint32(1) << (bits - 1 - turn).astype(jnp.uint32)
        given = jnp.where(needed > 0, jnp.clip(too_few | bit, needed, left), 0)
        return jnp.where(given.astype(jnp.float32).sum() < rows, too_few | bit, too_few)

    return jax.lax.fori_loop(0, bits, try_bit, jnp.uint32(0)) + 1
