"""A traced function, split into its operations and its arrays.

A function that is a static argument of `jax.jit` keeps the weights that it had when first seen.
A `Program` is traced anew on each call instead. Its arrays are arguments, and its operations
compare by value, so that new weights are always used and the compiled code is reused.
"""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.extremes import keeping_nan

# Calls that only wrap a body, and the parameter that holds it. Sampling takes no derivatives, so
# their bodies are inlined. That brings out the weights that an inner `jax.jit` has captured.
_WRAPPERS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Where a value is kept: the input is at 0, and the others follow in order of appearance."""

    index: int


@dataclasses.dataclass(frozen=True)
class _Step:
    """One primitive. Two steps are equal if they compute the same from the same slots."""

    signature: Hashable
    equation: core.JaxprEqn = dataclasses.field(compare=False)
    operands: tuple[Any, ...] = dataclasses.field(compare=False)  # Slots and literal values.


class Activation(NamedTuple):
    """A value that depends on the input. `sources` has the slot of each operand that does too."""

    slot: int
    sources: list[int | None]
    aval: Any
    equation: core.JaxprEqn


@dataclasses.dataclass(frozen=True)
class Program(Pytree):
    """A function of one array, at one shape. `None` in `steps` loads the next weight."""

    weights: tuple[Any, ...]
    steps: tuple[_Step | None, ...] = static_field()
    result: _Slot = static_field()
    output: jax.ShapeDtypeStruct = static_field()
    mend_extremes: bool = static_field(default=False)

    def __call__(self, rows: jax.Array) -> jax.Array:
        return self.evaluate({0: rows}, self.result.index)

    def evaluate(self, given: dict[int, jax.Array], wanted: int) -> jax.Array:
        """The value of one slot, when some slots are given. XLA drops what is not needed."""
        values, weights = [given[0]], iter(self.weights)
        for step in self.steps:
            if step is None:
                values.append(next(weights))
                continue
            primitive, params = step.equation.primitive, step.equation.params
            operation: Callable = functools.partial(
                primitive.bind, **primitive.get_bind_params(params)
            )
            if self.mend_extremes:
                operation = keeping_nan(step.equation, operation)
            operands = (values[x.index] if isinstance(x, _Slot) else x for x in step.operands)
            results = operation(*operands)
            for result in results if primitive.multiple_results else [results]:
                values.append(given.get(len(values), result))
        return values[wanted]

    def activations(self) -> Iterator[Activation]:
        """The values that depend on the input, in order."""
        varies = [True]
        for step in self.steps:
            if step is None:
                varies.append(False)
                continue
            sources = [
                x.index if isinstance(x, _Slot) and varies[x.index] else None for x in step.operands
            ]
            depends = any(source is not None for source in sources)
            for var in step.equation.outvars:
                if depends and isinstance(var.aval, jax.core.ShapedArray):
                    yield Activation(len(varies), sources, var.aval, step.equation)
                varies.append(depends)


def flatten(closed: Any, output: jax.ShapeDtypeStruct) -> Program:
    """Turns the result of `jax.make_jaxpr`, with one input and one output, into a `Program`."""
    weights: list[Any] = []
    steps: list[_Step | None] = []
    slots = map(_Slot, range(1, 2**31))

    def load(weight: Any) -> _Slot:
        # JAX may read a NumPy array after the call has returned, and its owner has changed it.
        weights.append(weight if isinstance(weight, jax.Array) else np.array(weight))
        steps.append(None)
        return next(slots)

    def inline(body: Any, arguments: list[Any]) -> list[Any]:
        jaxpr, consts = _parts(body)
        known = dict(zip(jaxpr.constvars, map(load, consts), strict=True))
        known.update(zip(jaxpr.invars, arguments, strict=True))
        for equation in jaxpr.eqns:
            operands = [_read(known, atom) for atom in equation.invars]
            if wrapped := _WRAPPERS.get(equation.primitive.name):
                results = inline(equation.params[wrapped], operands)
            else:
                steps.append(_Step(_signature(equation, operands), equation, tuple(operands)))
                results = [next(slots) for _ in equation.outvars]
            known.update(zip(equation.outvars, results, strict=True))
        return [_read(known, atom) for atom in jaxpr.outvars]

    (result,) = inline(closed, [_Slot(0)])
    result = result if isinstance(result, _Slot) else load(result)
    return Program(tuple(weights), tuple(steps), result, output)


def fingerprints(program: Program) -> dict[str, str]:
    """Digests of the weights and of the operations that are the same in every process."""
    weights, operations = hashlib.sha256(), hashlib.sha256()

    def visit(value: Any) -> None:
        if isinstance(value, tuple):
            for part in value:
                visit(part)
        elif isinstance(value, str | bytes | int | float | np.dtype | enum.Enum | _Slot):
            operations.update(repr(value).encode())

    for weight in program.weights:
        weights.update(repr(_describe(weight)).encode())
    visit((*(step and step.signature for step in program.steps), program.result))
    return {"weights": weights.hexdigest()[:16], "operations": operations.hexdigest()[:16]}


def _parts(body: Any) -> tuple[Any, Any]:
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def _read(known: dict[Any, Any], atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else known[atom]


def _signature(equation: core.JaxprEqn, operands: list[Any]) -> Hashable:
    name, params = equation.primitive.name, equation.params
    if name in _WRAPPERS:  # Its other parameters are names and rules for derivatives.
        params = {"body": params[_WRAPPERS[name]]}
    return (
        name,
        equation.primitive,
        tuple(x if isinstance(x, _Slot) else _describe(x) for x in operands),
        tuple((key, _describe_parameter(params[key])) for key in sorted(params)),
        tuple(str(var.aval) for var in equation.outvars),
    )


def _describe_parameter(value: Any) -> Hashable:
    """Nested bodies, as of `scan`, are described by value, with any arrays that they hold."""
    if isinstance(value, tuple | list):
        return tuple(map(_describe_parameter, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _describe(value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    jaxpr, consts = _parts(value)
    defined = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    known = {var: _Slot(index) for index, var in enumerate(defined)}
    results = (_read(known, atom) for atom in jaxpr.outvars)
    return (
        tuple(map(_describe, consts)),
        tuple(_signature(eqn, [_read(known, atom) for atom in eqn.invars]) for eqn in jaxpr.eqns),
        tuple(x if isinstance(x, _Slot) else _describe(x) for x in results),
    )


def _describe(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()
