"""Descriptions of traced operations that are equal exactly when they compute the same.

JAX's own records compare by identity, so two traces of one model would never share compiled code.
A `Signature` holds only values. Where it cannot tell whether two operations are the same, it says
that they differ, which costs a compilation and never a wrong result.
"""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from types import NoneType
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from smoothjax._devices.hosts import to_numpy
from smoothjax._program.primitives import Code, Equation, Kind, kind_of

MAY_DRAW = {Kind.RANDOM, Kind.UNKNOWN}  # Their random bits depend on a setting of JAX's.
_CONSTANTS = int, float, complex, str, bytes, np.dtype, np.generic, np.ndarray, enum.Enum, NoneType


@dataclasses.dataclass(frozen=True, slots=True)
class Variable:
    """The name of a value in a program. They are numbered in order of appearance."""

    index: int

    def __hash__(self) -> int:
        return self.index  # Every call hashes a whole program, and the default is slower.


Operand = Variable | np.ndarray | float  # A variable, or a literal.


class Signature(NamedTuple):
    """All that decides what one operation computes, apart from the bodies of control flow."""

    name: str  # A fingerprint digests this, since the primitive itself has no lasting form.
    primitive: Hashable
    operands: tuple[Hashable, ...]
    parameters: tuple[Hashable, ...]
    # Operations broadcast, so an output's type does not settle those of its operands. A weight with
    # one row and one with a row for each input can give the same output, but not the same proof.
    operand_types: tuple[Hashable, ...]
    output_types: tuple[Hashable, ...]
    callback: Hashable = None


def signature(
    equation: Equation, operands: Sequence[Operand], omit: Collection[str] = ()
) -> Signature:
    """Describes one operation, apart from the omitted parameters."""
    kind = kind_of(equation)
    params = equation.params
    if kind is Kind.CALL:  # Its other parameters are names and rules for derivatives.
        params = {key: value for key, value in params.items() if isinstance(value, Code)}
    if kind in MAY_DRAW:
        params = {**params, "partitionable": partitionable(equation)}

    primitive: Hashable = equation.primitive
    if kind is Kind.UNKNOWN and not all(map(_is_constant, params.values())):
        # It may consult a parameter when it is compiled, so it equals no other operation.
        primitive = object()
    return Signature(
        name=equation.primitive.name,
        primitive=primitive,
        operands=describe_operands(operands),
        parameters=tuple(
            (key, _describe_parameter(params[key])) for key in sorted(params) if key not in omit
        ),
        operand_types=tuple(_describe_type(operand.aval) for operand in equation.invars),
        output_types=tuple(_describe_type(output.aval) for output in equation.outvars),
    )


def partitionable(equation: Equation) -> bool:
    """Which of its two streams of random bits JAX was set to when it traced the operation."""
    with equation.ctx.manager:
        return jax.threefry_partitionable.value


def describe_operands(operands: Sequence[Operand]) -> tuple[Hashable, ...]:
    """Describes each literal by its value. A variable is its own description."""
    return tuple(
        operand if isinstance(operand, Variable) else describe_array(operand)
        for operand in operands
    )


def describe_array(value: object) -> Hashable:
    """Its type, its shape and a digest of its entries."""
    array = to_numpy(value)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()


def parts(code: Code) -> tuple[core.Jaxpr, Sequence[jax.Array | np.ndarray]]:
    """The operations of a jaxpr, closed or not, and the arrays that it captured."""
    if isinstance(code, core.ClosedJaxpr):
        return code.jaxpr, code.consts
    return code, ()


def read(
    known: Mapping[core.Var, Operand], atoms: Sequence[core.Var | core.Literal]
) -> tuple[Operand, ...]:
    """What stands for each variable of JAX's, and the value of each literal."""
    return tuple(atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms)


def _is_constant(value: object) -> bool:
    """Whether a parameter is known not to change, or is described by all that it holds."""
    package = type(value).__module__.partition(".")[0]
    if package in ("jax", "jaxlib"):  # JAX's own records are frozen, but a function may capture.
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
    if isinstance(value, tuple | list):
        return tuple(map(_describe_parameter, value))
    if isinstance(value, np.ndarray | jax.Array):
        return describe_array(value)
    if isinstance(value, Code):
        return _describe_code(value)
    return value


def _describe_code(code: Code) -> Hashable:
    """Describes code that is not unpacked, as that of `reduce`, with any arrays that it holds."""
    jaxpr, captured = parts(code)
    computed = (output for equation in jaxpr.eqns for output in equation.outvars)
    defined = [*jaxpr.constvars, *jaxpr.invars, *computed]
    known = {var: Variable(index) for index, var in enumerate(defined)}
    return (
        tuple(map(describe_array, captured)),
        tuple(signature(equation, read(known, equation.invars)) for equation in jaxpr.eqns),
        describe_operands(read(known, jaxpr.outvars)),
    )
