"""Two workarounds for bfloat16 in code that may still be differentiated.

Each is a way to bind the operations of a replay. `tests/training/test_safe_calls.py` compares the
gradients with those of float32.

- The gradient of a broadcast, as of a bias, is a sum. XLA adds that up in bfloat16, which stops
  growing after a few hundred terms. So a broadcast is made in float32, which changes no value.
  JAX 0.10.2 and 0.12.1 need this.
- Without options, JAX 0.12.1 also needs the barriers of `bfloat16.py`. A gradient passes each
  barrier too, so the backward pass of an operation stands alone as well.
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
    return _bind_widened(operation, operands, _stored)


def bind_with_wide_sums(operation: Operation, operands: Arrays) -> Arrays:
    """The operation's results, such that the sums in its gradient are taken in float32."""
    return _bind_widened(operation, operands, keep=lambda value: value)


def _bind_widened(operation: Operation, operands: Arrays, keep: Callable[[Any], Any]) -> Arrays:
    """Makes each broadcast in float32, and passes each value through `keep`."""

    def in_float32(broadcast: Callable[[jax.Array], jax.Array], operand: Any) -> jax.Array:
        wide = jnp.asarray(keep(operand)).astype(jnp.float32)
        return keep(broadcast(wide).astype(jnp.bfloat16))

    def widened(operand: Any) -> Any:
        """An elementwise operation would broadcast a smaller operand by itself."""
        shape = operation.output_shape
        if _may_have_gradient(operand) and operand.shape != shape:
            return in_float32(functools.partial(jnp.broadcast_to, shape=shape), operand)
        return operand

    if operation.is_broadcast and _may_have_gradient(operands[0]):
        return [in_float32(lambda wide: operation.bind([wide])[0], operands[0])]
    if operation.is_elementwise:
        operands = [widened(operand) for operand in operands]
    results = operation.bind([keep(operand) for operand in operands])
    return [keep(result) for result in results]


def _may_have_gradient(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and _is_bfloat16(value)


def _stored(value: Any) -> Any:
    return jax.lax.optimization_barrier(value) if _is_bfloat16(value) else value


def _is_bfloat16(value: Any) -> bool:
    kind = jax.typeof(value)  # It may be a `jax.Ref` or a token, which take no barrier.
    return isinstance(kind, jax.core.ShapedArray) and kind.dtype == jnp.bfloat16
