"""A call whose number of inputs is not known yet, as when `jax.export` gets a symbolic shape.

The engine has a fixed number of slots. So a loop hands it one input after another, each with the
key that it would have had in a batch. An input's noise is therefore the same either way.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from smoothjax._sampling.keys import as_key, input_keys
from smoothjax._sampling.question import Answer
from smoothjax._validation import Context, check_context


def has_symbolic_size(inputs: Any) -> bool:
    """Whether the number of inputs is left open."""
    shape = inputs.shape if isinstance(inputs, jax.Array) else ()
    return bool(shape) and jax.export.is_symbolic_dim(shape[0])


def one_by_one(
    answer: Callable[[jax.Array, jax.Array, Context], Answer],
    key: jax.Array,
    inputs: Any,
    context: Context,
    share_noise: bool,
) -> Answer:
    """What `answer(keys, inputs, context)` would give for all the inputs at once."""
    size = inputs.shape[0]
    context = jax.tree.map(jnp.asarray, check_context(context, size))
    items = input_keys(key, size, share_noise), inputs, context

    def for_copies(count: int, item: tuple) -> Answer:
        words, rows, rows_of_context = jax.tree.map(lambda x: jnp.stack([x] * count), item)
        return answer(as_key(words), rows, rows_of_context)

    stacked = jax.lax.map(lambda item: for_copies(1, item), items)
    first = jax.tree.map(lambda array: array[0], items)
    of_a_pair = jax.eval_shape(lambda item: for_copies(2, item), first)
    return jax.tree.map(_joined, stacked, of_a_pair)


def _joined(stacked: jax.Array, of_a_pair: jax.ShapeDtypeStruct) -> jax.Array:
    """One array of the answer. Its axis of inputs is the one that is longer for a pair."""
    for axis, length in enumerate(of_a_pair.shape):
        if length != stacked.shape[axis + 1]:
            return jnp.moveaxis(stacked.squeeze(axis + 1), 0, axis)
    return stacked[0]  # It is the same for all inputs, as the noise's sigma is.
