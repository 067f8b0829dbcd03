"""Making a `Program` from what JAX has traced.

A jaxpr is a tree: `jit`, `checkpoint` and custom derivatives each wrap a jaxpr of their own, which
may have captured arrays. The builder opens every such wrapper, so that only control flow stays
nested, and turns every captured array into a weight.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from smoothjax._program.callbacks import Callback, recognise
from smoothjax._program.primitives import Code, Equation, Kind, kind_of, wrapped
from smoothjax._program.program import NESTED, Body, Load, Names, Program, Step
from smoothjax._program.signature import Operand, Variable, parts, read, signature
from smoothjax._validation import is_compiling

Steps = list[Step | Load]


# The bodies of traces that are a single call, by the called code and then by its wiring. Only the
# code of a bundled network is ever met twice: see `bundled`.
_FLATTENED = weakref.WeakKeyDictionary[Code, dict[tuple[int, ...], Body]]()


def flatten(closed: core.ClosedJaxpr, output: jax.ShapeDtypeStruct) -> Program:
    """Turns the result of `jax.make_jaxpr`, with one output, into a `Program`."""
    call = _single_call(closed)
    known = {} if call is None else _FLATTENED.setdefault(call.code, {})
    if call is not None and call.wiring in known:
        return Program(tuple(closed.consts), known[call.wiring], output)

    builder = Builder()
    body = builder.body(closed, outermost=True)
    program = Program(tuple(builder.weights), body, output)
    # Code that holds arrays or calls out may mean something else by the next time.
    holds_arrays = len(program.weights) != len(closed.consts)
    if call is not None and program.is_plain and not (holds_arrays or program.has_callbacks):
        known[call.wiring] = body
    return program


class _Call(NamedTuple):
    """A trace that only passes its inputs and captured arrays to some code.

    Attributes:
        wiring: The counts of its arrays, and which captured array or input each operand is.
    """

    code: Code
    wiring: tuple[int, ...]


def _single_call(closed: core.ClosedJaxpr) -> _Call | None:
    jaxpr, captured = parts(closed)
    if len(jaxpr.eqns) != 1 or kind_of(jaxpr.eqns[0]) is not Kind.CALL:
        return None
    (equation,) = jaxpr.eqns
    code = wrapped(equation)
    passes_on = all(isinstance(atom, core.Var) for atom in equation.invars)
    if code is None or not passes_on or list(equation.outvars) != list(jaxpr.outvars):
        return None
    if any(isinstance(array, jax.Ref) or not isinstance(array, jax.Array) for array in captured):
        return None  # These must be copied.
    places: dict[object, int] = {
        var: place for place, var in enumerate([*jaxpr.constvars, *jaxpr.invars])
    }
    operands = (places[var] for var in equation.invars)
    return _Call(code, (len(captured), len(places), *operands))


class Builder:
    """Collects the weights of one program, and numbers its variables."""

    def __init__(self, weights: Sequence[jax.Array | np.ndarray] = ()) -> None:
        self.weights = list(weights)
        self._numbers = itertools.count()

    def variables(self, count: int) -> tuple[Variable, ...]:
        """So many new variables."""
        return tuple(Variable(next(self._numbers)) for _ in range(count))

    def body(self, code: Code, outermost: bool = False) -> Body:
        jaxpr, _ = parts(code)
        inputs = self.variables(len(jaxpr.invars))
        steps: Steps = []
        results = self.inline(code, inputs, Names(), steps)
        if outermost and not isinstance(results[0], Variable):
            # A constant model returns a literal. As a weight, it is checked and digested.
            results = (self._load(results[0], steps),)
        return Body.of(inputs, steps, results)

    def inline(
        self, code: Code, arguments: Sequence[Operand], names: Names, steps: Steps
    ) -> tuple[Operand, ...]:
        """Appends the code's operations to `steps`, and returns its results."""
        jaxpr, captured = parts(code)
        known: dict[core.Var, Operand] = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, array in zip(jaxpr.constvars, captured, strict=True):
            known[var] = self._load(array, steps)

        for equation in jaxpr.eqns:
            operands = read(known, equation.invars)
            scope = names + equation.source_info.name_stack
            inner = wrapped(equation)
            if inner is None:
                step = self._step(equation, operands, scope)
                steps.append(step)
                results: Sequence[Operand] = step.outputs
            else:
                if "name" in equation.params:
                    scope = scope.extend(equation.params["name"])
                results = self.inline(inner, operands, scope, steps)
            known.update(zip(equation.outvars, results, strict=True))
        return read(known, jaxpr.outvars)

    def _load(self, weight: jax.Array | jax.Ref | np.ndarray | float, steps: Steps) -> Variable:
        value = weight[...] if isinstance(weight, jax.Ref) else weight
        if not isinstance(value, jax.Array):
            # JAX may read a NumPy array after the call has returned, and its owner has changed it.
            value = np.array(value)
        (variable,) = self.variables(1)
        steps.append(Load(len(self.weights), variable, mutable=isinstance(weight, jax.Ref)))
        self.weights.append(value)
        return variable

    def _step(self, equation: Equation, operands: tuple[Operand, ...], names: Names) -> Step:
        params = equation.params
        nested = NESTED.get(kind_of(equation), ())
        bodies = tuple(map(self.body, jax.tree.leaves([params[name] for name in nested])))
        outputs = self.variables(len(equation.outvars))
        described = signature(equation, operands, omit=(*nested, "callback"))
        if "callback" in params:
            callback = _callback_for(params["callback"])
            equation = equation.replace(params={**params, "callback": callback.function})
            described = described._replace(callback=callback)
        return Step(described, names, bodies, equation, operands, outputs)


def _callback_for(function: object) -> Callback:
    if is_compiling():  # A caller's compiled code keeps its callbacks for good, so it shares none.
        return Callback(function)
    return recognise(function)
