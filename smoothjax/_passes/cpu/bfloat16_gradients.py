"""The barriers of `bfloat16.py`, for code that may still be differentiated.

That file rewrites a program, which runs only forwards. Here each operation of a replay is bound
between barriers. A gradient passes each barrier too, so the backward pass of the operation also
stands alone. JAX 0.12.1 needs this. `tests/training/test_safe_calls.py` compares the
gradients with those of float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from smoothjax._program.replay import Arrays, Operation, Recording


def uses_bfloat16(recording: Recording) -> bool:
    """Whether any operation computes in that type, however deeply it is nested."""
    return any(
        operation.hides_bfloat16 or jnp.bfloat16 in operation.dtypes
        for operation in recording.operations()
    )


def bind_between_barriers(operation: Operation, operands: Arrays) -> Arrays:
    """The operation's results, such that XLA fuses it with no other in bfloat16."""
    if operation.hides_bfloat16:
        raise ValueError(
            "The model computes in bfloat16 inside a `shard_map`, a `custom_vmap` or an exported "
            "call. On a CPU, XLA may compile that wrongly where a gradient can pass. Use float32 "
            "for that part, or take it out of its wrapper."
        )
    # The gradient of a broadcast is a sum. On its own, XLA adds that up in bfloat16, which stops
    # growing after a few hundred terms. So a broadcast is made in float32, which changes no value.
    if operation.is_broadcast:
        return [_in_float32(lambda operand: operation.bind([operand])[0], *operands)]
    if operation.is_elementwise:
        operands = [_widened(operand, operation.output_shape) for operand in operands]
    results = operation.bind([_stored(operand) for operand in operands])
    return [_stored(result) for result in results]


def _widened(operand: Any, shape: tuple[int, ...]) -> Any:
    """Makes the broadcast explicit that an elementwise operation would make of a traced operand."""
    if isinstance(operand, jax.core.Tracer) and _is_bfloat16(operand) and operand.shape != shape:
        return _in_float32(functools.partial(jnp.broadcast_to, shape=shape), operand)
    return operand


def _in_float32(broadcast: Callable[[Any], jax.Array], operand: Any) -> jax.Array:
    if not _is_bfloat16(operand):
        return broadcast(operand)
    wide = jnp.asarray(_stored(operand)).astype(jnp.float32)
    return _stored(broadcast(wide).astype(jnp.bfloat16))


def _stored(value: Any) -> Any:
    return jax.lax.optimization_barrier(value) if _is_bfloat16(value) else value


def _is_bfloat16(value: Any) -> bool:
    kind = jax.typeof(value)  # It may be a `jax.Ref` or a token, which take no barrier.
    return isinstance(kind, jax.core.ShapedArray) and kind.dtype == jnp.bfloat16
