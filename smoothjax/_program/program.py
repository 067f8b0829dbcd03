"""A traced function, split into its operations and its arrays.

A function that is a static argument of `jax.jit` keeps the weights that it had when first seen.
A `Program` is traced anew on each call instead. Its arrays are arguments, and its operations
compare by value, so that new weights are always used and the compiled code is reused.

A program has a `Body`, which is a list of steps. A `Load` names a weight, and a `Step` is one
primitive. Only the steps of control flow have bodies of their own. Any other code that a step
holds, such as that of a `shard_map`, is *sealed*: it can be searched, but not followed or changed.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import source_info_util

from smoothjax._program import primitives
from smoothjax._program.axes import Site, Sources
from smoothjax._program.primitives import CALLBACKS, OPAQUE, Equation, Kind, array_type, kind_of
from smoothjax._program.signature import Operand, Signature, Variable, describe_operands, parts
from smoothjax._pytree import Pytree, static_field

T = TypeVar("T")
Names = source_info_util.NameStack
# Control flow, and the parameters that hold its bodies.
NESTED = {Kind.SCAN: ["jaxpr"], Kind.WHILE: ["cond_jaxpr", "body_jaxpr"], Kind.COND: ["branches"]}


@dataclasses.dataclass(frozen=True)
class Load:
    """Gives a variable the value of a weight. A `mutable` one was a `jax.Ref`, and gets a copy."""

    weight: int
    output: Variable
    mutable: bool


@dataclasses.dataclass(frozen=True)
class Step:
    """One primitive. Two steps are equal if they compute the same from the same variables.

    Attributes:
        names: The named scopes around it, which profiles show.
        bodies: The body of a `scan`, the test and body of a `while`, or the branches of a `cond`.
        equation: JAX's own record of it, which only this package reads.
    """

    signature: Signature
    names: Names
    bodies: tuple["Body", ...]
    equation: Equation = dataclasses.field(compare=False)
    operands: tuple[Operand, ...] = dataclasses.field(compare=False)
    outputs: tuple[Variable, ...] = dataclasses.field(compare=False)

    @functools.cached_property
    def kind(self) -> Kind:
        return kind_of(self.equation)

    @functools.cached_property
    def kinds(self) -> set[Kind]:
        """Its own kind, and those of all the code that it holds."""
        return {self.kind, *map(kind_of, self._enclosed)}

    @functools.cached_property
    def _enclosed(self) -> list[Equation]:
        if not self.bodies:
            return list(primitives.enclosed(self.equation))
        # The bodies have had their wrappers opened, and may have been rewritten.
        return [
            equation
            for body in self.bodies
            for step in body.operations
            for equation in (step.equation, *step._enclosed)
        ]

    @property
    def params(self) -> Mapping[str, Any]:
        """For this package alone. Others use `parameters`."""
        return self.equation.params

    @functools.cached_property
    def operand_types(self) -> list[ShapedArray]:
        return [array_type(atom.aval) for atom in self.equation.invars]

    @functools.cached_property
    def output_types(self) -> list[ShapedArray]:
        return [array_type(var.aval) for var in self.equation.outvars]

    @property
    def sealed_types(self) -> list[ShapedArray]:
        """The types of what it computes in sealed code."""
        equations = [] if self.bodies else self._enclosed
        return [array_type(var.aval) for equation in equations for var in equation.outvars]

    @property
    def sealed_arrays(self) -> list[jax.Array | np.ndarray]:
        """The arrays in sealed code, such as the weights that an exported function has captured."""
        return [] if self.bodies else list(primitives.sealed_arrays(self.equation))

    @property
    def hides_bfloat16(self) -> bool:
        """Whether it computes in that type where no pass can reach."""
        return primitives.hides_bfloat16(self.equation)

    @property
    def calls_out(self) -> bool:
        """Whether it returns what Python code has computed. Its `bodies` speak for themselves."""
        return not self.bodies and Kind.CALLBACK in self.kinds

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it is known to be a function of its operands, which `vmap` may be trusted on."""
        return self.kinds.isdisjoint({Kind.CALLBACK, *OPAQUE})

    @property
    def is_precise(self) -> bool:
        """Whether it is known to round no more than float32 does. Callbacks are not seen into."""
        return all(map(primitives.is_precise, (self.equation, *self._enclosed)))

    @functools.cached_property
    def is_float32(self) -> bool:
        """Whether it takes and gives only float32, and is known to round no further."""
        types = (*self.operand_types, *self.output_types)
        return all(array.dtype == np.float32 for array in types) and self.is_precise

    @property
    def carried(self) -> slice:
        """Which operands a loop carries from turn to turn. They are its first outputs."""
        params = self.params
        if self.kind is Kind.WHILE:
            return slice(params["cond_nconsts"] + params["body_nconsts"], len(self.operands))
        if self.kind is not Kind.SCAN:
            return slice(0, 0)
        # JAX's releases disagree on how to say this. But a scan takes constants, the carry and what
        # is scanned, and returns the carry and what is stacked. Only the last of each has one more
        # axis outside the body than inside.
        inner, _ = parts(params["jaxpr"])
        stop = _count_equal_ranks(self.equation.invars, inner.invars)
        count = _count_equal_ranks(self.equation.outvars, inner.outvars)
        return slice(stop - count, stop)

    @property
    def tests_each_lane(self) -> bool:
        """Whether `vmap` has given a `while` a test for each of the values that it maps over."""
        return bool(self.params["cond_jaxpr"].out_avals[0].shape)

    def split_constants(self, values: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Given values for a `while`'s operands, those of its test's constants and its body's."""
        middle = self.params["cond_nconsts"]
        return values[:middle], values[middle : self.carried.start]

    def arguments(self, values: Sequence[T]) -> list[Sequence[T]]:
        """Given a value for each operand, returns the values for the inputs of each body."""
        if self.kind is Kind.WHILE:
            carry = values[self.carried]
            return [[*constants, *carry] for constants in self.split_constants(values)]
        if self.kind is Kind.COND:  # Its first operand chooses the branch.
            values = values[1:]
        return [values for _ in self.bodies]

    def among(self, variables: set[Variable]) -> list[bool]:
        """Whether each operand is one of the variables."""
        return [isinstance(operand, Variable) and operand in variables for operand in self.operands]

    def sources(self, output: int, axis: int, period: int) -> Sources:
        """The axis of each operand that an axis of an output comes from. See `axes`."""
        shapes = [operand.shape for operand in self.operand_types]
        site = Site(self.params, shapes, self.output_types[output].shape, axis, period)
        return primitives.rule_of(self.equation)(site)


@dataclasses.dataclass(frozen=True)
class Body:
    """A list of steps with its inputs and results. Variables are numbered across all bodies."""

    inputs: tuple[Variable, ...]
    steps: tuple[Step | Load, ...]
    results: tuple[Operand, ...] = dataclasses.field(compare=False)
    result_signature: Hashable  # Stands for `results` in comparisons, since a literal is an array.

    @classmethod
    def of(
        cls, inputs: Sequence[Variable], steps: Iterable[Step | Load], results: Sequence[Operand]
    ) -> Self:
        return cls(tuple(inputs), tuple(steps), tuple(results), describe_operands(results))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.steps, self.result_signature))

    @functools.cached_property
    def operations(self) -> list[Step]:
        """Its own steps, without the loads."""
        return [step for step in self.steps if isinstance(step, Step)]

    @functools.cached_property
    def kinds(self) -> set[Kind]:
        """Those of its steps, and of all the code that they hold."""
        return {kind for step in self.operations for kind in step.kinds}

    def variables(self) -> Iterator[Variable]:
        """Every variable that it defines, those of nested bodies too."""
        yield from self.inputs
        for step in self.steps:
            if isinstance(step, Load):
                yield step.output
            else:
                yield from step.outputs
                for body in step.bodies:
                    yield from body.variables()

    def walk(self) -> Iterator[Step]:
        """Every operation, those of nested bodies too."""
        for step in self.operations:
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
        """Whether it runs Python code, if only to print."""
        return not self.body.kinds.isdisjoint(CALLBACKS)

    @property
    def calls_out(self) -> bool:
        """Whether an output may depend on what Python code returns."""
        return any(step.calls_out for step in self.body.walk())

    @property
    def is_plain(self) -> bool:
        return all(step.is_plain for step in self.body.operations)

    @property
    def may_join_lanes(self) -> bool:
        """Whether `vmap` may let its lanes meet. It keeps a plain write to a `jax.Ref` apart."""
        for step in self.body.walk():
            if step.is_plain or step.kind in (Kind.SCAN, Kind.WHILE):  # The walk enters a loop.
                continue
            if step.equation.primitive.name not in primitives.WRITES:
                return True
        return False

    @property
    def is_precise(self) -> bool:
        return all(step.is_precise for step in self.body.operations)

    @functools.cached_property
    def has_state(self) -> bool:
        """Whether a step may pass a value on other than through its outputs, as by a `jax.Ref`."""
        harmless = (Kind.READ, Kind.REPORT, *NESTED)  # The walk enters what is nested.
        return any(step.equation.effects for step in self.body.walk() if step.kind not in harmless)

    def varying(self) -> set[Variable]:
        """The variables that may depend on the rows, on their context, or on more than weights."""
        return set(self._varying)  # A copy, which the caller may change.

    @functools.cached_property
    def _varying(self) -> set[Variable]:
        seeds = set(self.body.inputs)
        for step in self.body.walk():
            if step.kinds & CALLBACKS or (self.has_state and step.equation.effects):
                seeds.update(step.outputs)
        return self._following(seeds)

    def weighted(self) -> set[Variable]:
        """The variables that may depend on a weight."""
        bodies = [self.body, *(body for step in self.body.walk() for body in step.bodies)]
        loads = (step for body in bodies for step in body.steps if isinstance(step, Load))
        return self._following({load.output for load in loads})

    def _following(self, found: set[Variable]) -> set[Variable]:
        """Adds every variable that may depend on those found, in one walk."""
        for step in self.body.walk():
            if step.bodies:
                _follow_into_bodies(step, found)
            elif any(step.among(found)):
                found.update(step.outputs)
        return found


def remembered(analysis: Callable[[Program], T]) -> Callable[[Program], T]:
    """Runs an analysis just once for equal programs. It may read no weight, nor keep a step.

    Every call plans anew while the device idles, and compiled code keeps its program alive.
    """
    found = weakref.WeakKeyDictionary[Body, dict[jax.ShapeDtypeStruct, T]]()

    @functools.wraps(analysis)
    def look_up(program: Program) -> T:
        by_output = found.setdefault(program.body, {})
        if program.output not in by_output:
            by_output[program.output] = analysis(program)
        return by_output[program.output]

    return look_up


def last_uses(steps: Sequence[Step]) -> dict[Variable, int]:
    """For each variable that the steps take, the place of the last one that does."""
    return {
        operand: place
        for place, step in enumerate(steps)
        for operand in step.operands
        if isinstance(operand, Variable)
    }


def _follow_into_bodies(step: Step, found: set[Variable]) -> None:
    """Adds the outputs of control flow and the inputs of its bodies, before the walk enters it."""
    reached = step.among(found)
    inside = (variable for body in step.bodies for variable in body.variables())
    if any(reached) or not found.isdisjoint((*step.outputs, *inside)):
        # Anything in a loop may reach any part of its carry by the next turn.
        found.update(step.outputs)
        reached[step.carried] = [True] * len(reached[step.carried])
    for body, flags in zip(step.bodies, step.arguments(reached), strict=True):
        found.update(name for name, flag in zip(body.inputs, flags, strict=True) if flag)


def _count_equal_ranks(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    pairs = zip(outer, inner, strict=True)
    return sum(outside.aval.ndim == inside.aval.ndim for outside, inside in pairs)
