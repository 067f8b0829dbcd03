"""Descriptions of traced operations that are equal exactly when they compute the same."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from types import NoneType

import jax
import numpy as np
from jax.extend import core

from smoothjax._devices.hosts import to_numpy
from smoothjax._program.primitives import Code, Equation, Kind, kind_of

MAY_DRAW = {Kind.RANDOM, Kind.UNKNOWN}  # Their random bits depend on a setting of JAX's.
_CONSTANTS = int, float, complex, str, bytes, np.dtype, np.generic, np.ndarray, enum.Enum, NoneType


@dataclasses.dataclass(frozen=True, slots=True)
class Variable:
    """The name of a value in a program. Tracing numbers them in order of appearance."""

    index: int

    def __hash__(self) -> int:
        return self.index


Operand = Variable | np.ndarray | float  # A variable, or a literal.


def signature(
    equation: Equation, operands: Sequence[Operand], omit: Collection[str] = ()
) -> Hashable:
    """Describes one operation, apart from the omitted parameters."""
    kind, params = kind_of(equation), equation.params
    if kind is Kind.CALL:  # Its other parameters are names and rules for derivatives.
        params = {key: value for key, value in params.items() if isinstance(value, Code)}
    if kind in MAY_DRAW:
        params = {**params, "partitionable": partitionable(equation)}
    # An unknown primitive may consult any of its parameters when it is compiled.
    may_differ = kind is Kind.UNKNOWN and not all(map(_is_constant, params.values()))
    return (
        equation.primitive.name,
        object() if may_differ else equation.primitive,
        tuple(map(describe_operand, operands)),
        tuple((key, _describe_parameter(params[key])) for key in sorted(params) if key not in omit),
        tuple(_describe_type(var.aval) for var in equation.outvars),
    )


def partitionable(equation: Equation) -> bool:
    """Which of its two streams of random bits JAX was set to when it traced the operation."""
    with equation.ctx.manager:
        return jax.threefry_partitionable.value


def describe_operand(operand: Operand) -> Hashable:
    """Describes a literal by its value. A variable is its own description."""
    return operand if isinstance(operand, Variable) else describe_array(operand)


def describe_array(value: object) -> Hashable:
    """Its type, its shape and a digest of its entries."""
    array = to_numpy(value)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()


def parts(code: Code) -> tuple[core.Jaxpr, Sequence[jax.Array | np.ndarray]]:
    """The operations of a jaxpr, closed or not, and the arrays that it captured."""
    return (code.jaxpr, code.consts) if isinstance(code, core.ClosedJaxpr) else (code, ())


def read(known: Mapping[core.Var, Operand], atom: core.Var | core.Literal) -> Operand:
    """What stands for a variable of JAX's, or the value of a literal."""
    return atom.val if isinstance(atom, core.Literal) else known[atom]


def _is_constant(value: object) -> bool:
    """Whether a parameter is known not to change, or is described by all that it holds."""
    if type(value).__module__.partition(".")[0] in ("jax", "jaxlib"):  # One of JAX's own records.
        return not callable(value)
    if isinstance(value, tuple | list | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS)


def _describe_type(aval: object) -> Hashable:
    """A sharding changes no value, so it is left out."""
    if isinstance(aval, jax.core.ShapedArray):
        return aval.shape, _name_of(aval.dtype), aval.weak_type
    return str(aval)


_name_of = functools.cache(str)  # NumPy is slow to name a type.


def _describe_parameter(value: object) -> Hashable:
    """Bodies that are not unpacked, as of `reduce`, are described with any arrays they hold."""
    if isinstance(value, tuple | list):
        return tuple(map(_describe_parameter, value))
    if isinstance(value, np.ndarray | jax.Array):
        return describe_array(value)
    if not isinstance(value, Code):
        return value
    jaxpr, consts = parts(value)
    defined = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    known = {var: Variable(index) for index, var in enumerate(defined)}
    return (
        tuple(map(describe_array, consts)),
        tuple(signature(eqn, [read(known, atom) for atom in eqn.invars]) for eqn in jaxpr.eqns),
        tuple(describe_operand(read(known, atom)) for atom in jaxpr.outvars),
    )
