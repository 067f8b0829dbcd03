"""Descriptions of traced operations that are equal exactly when they compute the same."""

import dataclasses
import functools
import hashlib
import numbers
import types
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from smoothjax._storage import to_numpy

# Calls that only wrap a body, and the parameter that holds it. Sampling takes no derivatives, so
# their bodies are inlined. That brings out the weights that an inner `jax.jit` has captured.
WRAPPERS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_VALUES = (numbers.Number, str, bytes, np.dtype, jax.ShapeDtypeStruct, jax.tree_util.PyTreeDef)
_DEEPEST = 12  # Closures may hold themselves.


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a value is kept. Slots are numbered in order of appearance."""

    index: int


@dataclasses.dataclass(frozen=True, eq=False)
class _Callback:
    """A Python function that the model calls, which may be a new `lambda` on each trace.

    Compiled code goes on calling the first such function. So two are compared by what their
    variables hold at the time of asking, since a closure's variables may have been rebound.
    """

    function: object

    def __hash__(self) -> int:
        return hash(type(self.function))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and _alike(self.function, other.function, _DEEPEST)


def signature(
    equation: core.JaxprEqn, operands: Sequence[object], omit: Collection[str] = ()
) -> Hashable:
    """Describes one operation, apart from the omitted parameters."""
    name, params = equation.primitive.name, equation.params
    if name in WRAPPERS:  # Its other parameters are names and rules for derivatives.
        params = {"body": params[WRAPPERS[name]]}
    if "callback" in params:
        params = {**params, "callback": _Callback(params["callback"])}
    return (
        name,
        equation.primitive,
        tuple(map(describe_operand, operands)),
        tuple((key, _describe_parameter(params[key])) for key in sorted(params) if key not in omit),
        tuple(_describe_type(var.aval) for var in equation.outvars),
    )


def describe_operand(operand: object) -> Hashable:
    """A slot stands for itself."""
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


def _alike(first: Any, second: Any, depth: int) -> bool:
    """Whether either may be used for the other. What can be mutated must be the same object."""
    if first is second:
        return True
    if type(first) is not type(second) or not depth:
        return False
    if isinstance(first, _VALUES):
        return first == second and repr(first) == repr(second)  # Minus zero equals zero.
    if isinstance(first, tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_alike(*pair, depth - 1) for pair in pairs)
    contents = _contents(first), _contents(second)
    return None not in contents and _alike(*contents, depth)


def _contents(value: Any) -> tuple | None:
    """All that a function or a frozen record consists of."""
    if isinstance(value, types.FunctionType):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # A variable has no value yet.
            return None
        if str(value.__module__).startswith("jax."):  # Its wrappers never change their dicts.
            cells = [_items(cell) if isinstance(cell, dict) else cell for cell in cells]
        defaults = value.__defaults__, _items(value.__kwdefaults__ or {}), _items(vars(value))
        return value.__code__, value.__globals__, *defaults, *cells
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, _items(value.keywords)
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return None


def _items(mapping: Mapping) -> tuple:
    return tuple(mapping.items())
