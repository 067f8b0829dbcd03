"""A traced function, split into its operations and its arrays.

A function that is a static argument of `jax.jit` keeps the weights that it had when first seen.
A `Program` is traced anew on each call instead. Its arrays are arguments, and its operations
compare by value, so that new weights are always used and the compiled code is reused.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from smoothjax._program.callbacks import Callback, recognise
from smoothjax._program.primitives import OPAQUE, Kind, enclosed, is_precise, kind_of
from smoothjax._program.signature import WRAPPERS, Slot, describe_operand, parts, read, signature
from smoothjax._pytree import Pytree, static_field
from smoothjax._validation import is_enclosed

Operand = Slot | np.ndarray | float  # Where a value is kept, or a literal.
Names = source_info_util.NameStack
CONVOLUTION = "conv_general_dilated"
PRODUCTS = {CONVOLUTION, "dot_general"}
# Control flow, and the parameters that hold its bodies.
_NESTED = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}


@dataclasses.dataclass(frozen=True)
class Load:
    """Puts a weight in a slot. A `mutable` one was a `jax.Ref`, and gets a fresh one."""

    weight: int
    output: Slot
    mutable: bool


@dataclasses.dataclass(frozen=True)
class Step:
    """One primitive. Two steps are equal if they compute the same from the same slots.

    Attributes:
        names: The named scopes around it, which profiles show.
        bodies: The body of a `scan`, the test and body of a `while`, or the branches of a `cond`.
    """

    signature: Hashable
    names: Names
    bodies: tuple["Body", ...]
    equation: core.JaxprEqn = dataclasses.field(compare=False)
    operands: tuple[Operand, ...] = dataclasses.field(compare=False)
    outputs: tuple[Slot, ...] = dataclasses.field(compare=False)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @functools.cached_property
    def kind(self) -> Kind:
        return kind_of(self.equation)

    @functools.cached_property
    def kinds(self) -> set[Kind]:
        """Its own kind, and those of all that it holds."""
        return {self.kind, *map(kind_of, enclosed(self.equation))}

    @property
    def calls_out(self) -> bool:
        """Whether it returns what Python code has computed. Its `bodies` speak for themselves."""
        return not self.bodies and Kind.CALLBACK in self.kinds

    @property
    def is_plain(self) -> bool:
        """Whether it is known to be a function of its operands, which `vmap` may be trusted on."""
        return self.kinds.isdisjoint({Kind.CALLBACK, *OPAQUE})

    @property
    def is_precise(self) -> bool:
        """Whether it is known to round no more than float32 does. Callbacks are not seen into."""
        return all(map(is_precise, (self.equation, *enclosed(self.equation))))

    @property
    def carried(self) -> slice:
        """Which operands of a loop are carried from turn to turn. They are its first outputs."""
        params = self.equation.params
        if self.name == "while":
            return slice(params["cond_nconsts"] + params["body_nconsts"], len(self.operands))
        # JAX's releases disagree on how to say this, but what is scanned has one more axis.
        inner, _ = parts(params["jaxpr"])
        stop = _equal_ranks(self.equation.invars, inner.invars)
        return slice(stop - _equal_ranks(self.equation.outvars, inner.outvars), stop)

    def arguments(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """Given a value for each operand, returns the values for the inputs of each body."""
        if self.name == "while":
            own = self.equation.params["cond_nconsts"]
            return [[*values[:own], *values[self.carried]], values[own:]]
        return [values[1:] if self.name == "cond" else values for _ in self.bodies]


@dataclasses.dataclass(frozen=True)
class Body:
    """A list of steps with its inputs and results. Slots are numbered across all bodies."""

    inputs: tuple[Slot, ...]
    steps: tuple[Step | Load, ...]
    results: tuple[Operand, ...] = dataclasses.field(compare=False)
    result_signature: Hashable

    def walk(self) -> Iterator[Step]:
        """Every step, those of nested bodies too."""
        for step in self.steps:
            if isinstance(step, Step):
                yield step
                for body in step.bodies:
                    yield from body.walk()


@dataclasses.dataclass(frozen=True)
class Program(Pytree):
    """A function of a batch of rows and the arrays of their context, at one batch size."""

    weights: tuple[jax.Array | np.ndarray, ...]
    body: Body = static_field()
    output: jax.ShapeDtypeStruct = static_field()

    @property
    def rows(self) -> int:
        return self.output.shape[0]

    @property
    def has_callbacks(self) -> bool:
        """Whether it runs Python code, whose cost and weights cannot be seen."""
        return any("callback" in step.name for step in self.body.walk())

    @property
    def calls_out(self) -> bool:
        """Whether an output may depend on what Python code returns."""
        return any(step.calls_out for step in self.body.walk())

    @property
    def is_plain(self) -> bool:
        return all(step.is_plain for step in self.body.walk())

    @property
    def is_precise(self) -> bool:
        return all(step.is_precise for step in self.body.walk())

    def varying(self) -> set[Slot]:
        """The slots whose values may depend on the rows or on their context."""
        found = set(self.body.inputs)

        def visit(body: Body) -> None:
            for step in body.steps:
                if isinstance(step, Load):
                    continue
                varies = [isinstance(x, Slot) and x in found for x in step.operands]
                if any(varies):
                    found.update(step.outputs)
                    if step.name in ("scan", "while"):
                        varies[step.carried] = [True] * len(varies[step.carried])
                for inner, flags in zip(step.bodies, step.arguments(varies), strict=True):
                    found.update(itertools.compress(inner.inputs, flags))
                    visit(inner)

        if any(step.name in ("swap", "addupdate") for step in self.body.walk()):
            # A `jax.Ref` that is written to may hold anything when it is read.
            reads = (step for step in self.body.walk() if step.name in ("get", "swap", "freeze"))
            found.update(slot for step in reads for slot in step.outputs)
        visit(self.body)
        return found


def flatten(closed: core.ClosedJaxpr, output: jax.ShapeDtypeStruct) -> Program:
    """Turns the result of `jax.make_jaxpr`, with one output, into a `Program`."""
    weights: list[jax.Array | np.ndarray] = []
    slots = map(Slot, itertools.count())

    def load(weight: Any, steps: list[Step | Load]) -> Slot:
        mutable = isinstance(weight, jax.Ref)
        value = weight[...] if mutable else weight
        # JAX may read a NumPy array after the call has returned, and its owner has changed it.
        weights.append(value if isinstance(value, jax.Array) else np.array(value))
        steps.append(Load(len(weights) - 1, slot := next(slots), mutable))
        return slot

    def inline(code: Any, arguments: Sequence[Operand], names: Names, steps: list) -> list[Operand]:
        jaxpr, consts = parts(code)
        known: dict[core.Var, Operand] = dict(zip(jaxpr.invars, arguments, strict=True))
        known.update({var: load(x, steps) for var, x in zip(jaxpr.constvars, consts, strict=True)})
        for equation in jaxpr.eqns:
            operands = tuple(read(known, atom) for atom in equation.invars)
            scope, params = names + equation.source_info.name_stack, equation.params
            if wrapped := WRAPPERS.get(equation.primitive.name):
                scope = scope.extend(params["name"]) if "name" in params else scope
                results: Sequence[Operand] = inline(params[wrapped], operands, scope, steps)
            else:
                nested = _NESTED.get(equation.primitive.name, ())
                bodies = tuple(map(build, jax.tree.leaves([params[name] for name in nested])))
                results = outputs = tuple(next(slots) for _ in equation.outvars)
                same = signature(equation, operands, omit=(*nested, "callback"))
                if "callback" in params:
                    # A caller's compiled code keeps its callbacks for good, so it shares none.
                    callback = (Callback if is_enclosed() else recognise)(params["callback"])
                    equation = equation.replace(params={**params, "callback": callback.function})
                    same = same, callback
                steps.append(Step(same, scope, bodies, equation, operands, outputs))
            known.update(zip(equation.outvars, results, strict=True))
        return [read(known, atom) for atom in jaxpr.outvars]

    def build(code: Any) -> Body:
        inputs = tuple(next(slots) for _ in parts(code)[0].invars)
        steps: list[Step | Load] = []
        results = inline(code, inputs, Names(), steps)
        if code is closed and not isinstance(results[0], Slot):
            results = [load(results[0], steps)]
        return Body(inputs, tuple(steps), tuple(results), tuple(map(describe_operand, results)))

    body = build(closed)
    return Program(tuple(weights), body, output)


def _equal_ranks(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))
