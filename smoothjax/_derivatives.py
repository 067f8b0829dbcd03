"""Saying what a value's gradient is, or that it has none."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from smoothjax._validation import is_traced


@jax.custom_jvp
def with_gradient_of(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """`value` to the last bit, with all the derivatives of `surrogate`."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[1]))


def without_gradient(value: jax.Array, arguments: Any, message: str) -> jax.Array:
    """`value`, but a gradient of it in any of the arguments raises, where JAX would give 0."""
    return value + _zero(message, arguments).astype(value.dtype) if is_traced(arguments) else value


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _zero(message: str, arguments: Any) -> jax.Array:
    return jnp.float32(0)


def _refuse(message: str, *_: object) -> tuple:
    raise TypeError(message)


_zero.defvjp(lambda *both: (_zero(*both), None), _refuse)
