"""Descriptions of traced operations that are equal exactly when they compute the same."""

import dataclasses
import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from smoothjax._devices.hosts import to_numpy

# Calls that only wrap a body, and the parameter that holds it. Sampling takes no derivatives, so
# their bodies are inlined. That brings out the weights that an inner `jax.jit` has captured.
WRAPPERS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a value is kept. Slots are numbered in order of appearance."""

    index: int


def signature(
    equation: core.JaxprEqn, operands: Sequence[object], omit: Collection[str] = ()
) -> Hashable:
    """Describes one operation, apart from the omitted parameters."""
    name, params = equation.primitive.name, equation.params
    if name in WRAPPERS:  # Its other parameters are names and rules for derivatives.
        params = {"body": params[WRAPPERS[name]]}
    if name.startswith("random_"):
        params = {**params, "partitionable": partitionable(equation)}
    return (
        name,
        equation.primitive,
        tuple(map(describe_operand, operands)),
        tuple((key, _describe_parameter(params[key])) for key in sorted(params) if key not in omit),
        tuple(_describe_type(var.aval) for var in equation.outvars),
    )


def partitionable(equation: core.JaxprEqn) -> bool:
    """Which of its two streams of random bits JAX was set to when it traced the operation."""
    with equation.ctx.manager:
        return jax.threefry_partitionable.value


def describe_operand(operand: object) -> Hashable:
    """Describes a literal by its value. A slot is its own description."""
    return operand if isinstance(operand, Slot) else describe_array(operand)


def describe_array(value: object) -> Hashable:
    """Its type, its shape and a digest of its entries."""
    array = to_numpy(value)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()


def parts(code: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The operations of a jaxpr, closed or not, and the arrays that it captured."""
    return getattr(code, "jaxpr", code), getattr(code, "consts", ())


def read(known: Mapping[core.Var, Any], atom: core.Var | core.Literal) -> Any:
    """What is known of a variable, or the value of a literal."""
    return atom.val if isinstance(atom, core.Literal) else known[atom]


def _describe_type(aval: object) -> Hashable:
    """A sharding changes no value, so it is left out."""
    if isinstance(aval, jax.core.ShapedArray):
        return aval.shape, str(aval.dtype), aval.weak_type
    return str(aval)


def _describe_parameter(value: object) -> Hashable:
    """Bodies that are not unpacked, as of `reduce`, are described with any arrays they hold."""
    if isinstance(value, tuple | list):
        return tuple(map(_describe_parameter, value))
    if isinstance(value, np.ndarray | jax.Array):
        return describe_array(value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    jaxpr, consts = parts(value)
    defined = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    known = {var: Slot(index) for index, var in enumerate(defined)}
    return (
        tuple(map(describe_array, consts)),
        tuple(signature(eqn, [read(known, atom) for atom in eqn.invars]) for eqn in jaxpr.eqns),
        tuple(describe_operand(read(known, atom)) for atom in jaxpr.outvars),
    )
