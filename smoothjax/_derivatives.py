"""Saying what a value's gradient is, or that it has none.

JAX's own derivative of a vote is 0, and its errors do not say what to use instead. These functions
leave a value as it is, and change only what happens when it is differentiated.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from smoothjax._validation import is_traced

_ONLY_FIRST = "This value has only a first derivative, by `jax.grad` or `jax.jacrev`."


@jax.custom_jvp
def with_gradient_of(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """`value` to the last bit, with all the derivatives of `surrogate`."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[1]))


def without_gradient(value: jax.Array, arguments: Any, message: str) -> jax.Array:
    """`value`, but a derivative of it in any of the arguments raises, where JAX would give 0."""
    if not is_traced(arguments):
        return value
    return value + _zero(message, backwards_only(arguments, message)).astype(value.dtype)


def zeros_with_gradient(
    zeros: jax.Array, weighted: Callable[[jax.Array], jax.Array], advice: str
) -> jax.Array:
    """Zeros whose gradient is computed only in a backward pass, and costs nothing otherwise.

    Args:
        weighted: From the cotangent of the zeros to a scalar. The gradient of that scalar, in the
            values that the function has captured, is the one that is passed on.
        advice: Begins the error if that gradient cannot be taken.
    """
    # A rule for a gradient reaches only arguments. Tracing turns what was captured into those.
    code = jax.make_jaxpr(weighted)(zeros)
    captured = {place: value for place, value in enumerate(code.consts) if is_traced(value)}
    concrete = [None if is_traced(value) else value for value in code.consts]
    jaxpr = code.jaxpr

    @jax.custom_vjp
    def attached(zeros: jax.Array, captured: dict[int, Any]) -> jax.Array:
        return zeros

    def forward(zeros: Any, captured: dict[int, Any]) -> tuple[jax.Array, Any]:
        wanted = {place: leaf.value for place, leaf in captured.items() if leaf.perturbed}
        others = {place: leaf.value for place, leaf in captured.items() if not leaf.perturbed}
        return zeros.value, (wanted, others)

    def scalar(wanted: dict[int, Any], others: dict[int, Any], cotangent: jax.Array) -> jax.Array:
        known = wanted | others
        constants = [known.get(place, value) for place, value in enumerate(concrete)]
        (result,) = jax.core.eval_jaxpr(jaxpr, constants, cotangent)
        return result

    def backward(saved: Any, cotangent: jax.Array | SymbolicZero) -> tuple[None, dict[int, Any]]:
        arguments = *saved, instantiated(cotangent)
        try:
            # Under `jit`, the forward half of the gradient is dropped, since nothing uses it.
            found = jax.jit(jax.grad(scalar, allow_int=True))(*jax.lax.stop_gradient(arguments))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise TypeError(f"{advice} {error}") from error
        gradients = dict.fromkeys(saved[1])  # None stands for a gradient of zero.
        for place, gradient in found.items():
            if gradient.dtype == jax.dtypes.float0:
                gradients[place] = None
            else:
                gradients[place] = without_gradient(gradient, arguments, _ONLY_FIRST)
        return None, gradients

    attached.defvjp(forward, backward, symbolic_zeros=True)
    return attached(zeros, backwards_only(captured, _ONLY_FIRST))


def backwards_only(tree: Any, message: str) -> Any:
    """The same pytree. `jax.grad` passes through it, but `jax.jvp` and `jax.hessian` raise.

    Apply it to the arguments of a `jax.custom_vjp`, so that this error comes before JAX's own.
    """

    def marked(leaf: Any) -> Any:
        if is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating):
            return _backwards_only(message, leaf)
        return leaf

    return jax.tree.map(marked, tree)


def instantiated(cotangent: jax.Array | SymbolicZero) -> jax.Array | np.ndarray:
    """An array of zeros in place of JAX's symbol for one."""
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    if cotangent.dtype == jax.dtypes.float0:  # That of an integer, which only NumPy can hold.
        return np.zeros(cotangent.shape, cotangent.dtype)
    return jnp.zeros(cotangent.shape, cotangent.dtype)


def _refuse(message: str, *_: object) -> NoReturn:
    raise TypeError(message)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _zero(message: str, arguments: Any) -> jax.Array:
    return jnp.float32(0)


_zero.defvjp(lambda message, arguments: (_zero(message, arguments), None), _refuse)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backwards_only(message: str, value: jax.Array) -> jax.Array:
    return value


@_backwards_only.defjvp
def _mark_tangent(message: str, values: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    marked = _tangent_p.bind(values[0], tangents[0], message=message)
    return _backwards_only(message, values[0]), marked


def _batch_tangent(operands: tuple, axes: tuple, *, message: str) -> tuple[jax.Array, Any]:
    value_axis, tangent_axis = axes
    if value_axis is None:  # Only `jax.jacfwd` has many tangents for one value.
        _refuse(message)
    return _tangent_p.bind(*operands, message=message), tangent_axis


# A rule cannot tell which mode has called it. But reverse mode only transposes what the rule does
# to a tangent, and forward mode runs it. This operation of a value and its tangent gives the
# tangent back. It can be transposed, but not run.
_tangent_p = core.Primitive("smoothjax_backwards_only")
_tangent_p.def_abstract_eval(lambda value, tangent, *, message: tangent)
_tangent_p.def_impl(lambda *operands, message: _refuse(message))
mlir.register_lowering(_tangent_p, lambda *operands, message: _refuse(message))
ad.primitive_jvps[_tangent_p] = lambda *operands, message: _refuse(message)
ad.primitive_transposes[_tangent_p] = lambda cotangent, *operands, message: [None, cotangent]
batching.primitive_batchers[_tangent_p] = _batch_tangent
