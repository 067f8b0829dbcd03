"""Writing a pass: a function from a program to a program that computes the same.

A pass gives `rewrite` a *rule*. The rule sees each step in turn, also inside control flow, and
says what takes its place. What is new is written in ordinary JAX. This rule takes each dense
product in bfloat16:

    def rule(editor, step):
        if step.kind is not Kind.DOT:
            return editor.keep(step)

        def in_bfloat16(left, right):
            return apply_step(step, left.astype("bfloat16"), right.astype("bfloat16"))

        return editor.call(in_bfloat16, *editor.operands(step))

A pass that only replaces single steps, as this one does, is shorter with `replace_steps`.

A pass reads no weights, so it works while they are traced. Arrays that a new function captures
become further weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from smoothjax._program.building import Builder, Steps
from smoothjax._program.primitives import array_type, is_float_array
from smoothjax._program.program import Body, Load, Names, Program, Step
from smoothjax._program.signature import Operand, Variable, describe_operands

Pass = Callable[[Program], Program]


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A value of the program that is being written. Only its type is known."""

    operand: Operand
    aval: object

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        """Without any sharding, since the program may run on another mesh than it was traced on."""
        array = array_type(self.aval)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)

    @property
    def is_float(self) -> bool:
        """Whether it is an array of real or complex floats, and no `jax.Ref`."""
        return is_float_array(self.aval)


# Returns a value for each output of the step. To drop a step whose outputs nothing will ask for,
# it returns none.
Rule = Callable[["Editor", Step], Sequence[Value]]


def rewrite(program: Program, rule: Rule) -> Program:
    """The program with each step replaced by what the rule writes for it."""
    builder = Builder(program.weights)
    body = Editor(builder, rule).rewritten(program.body)
    return Program(tuple(builder.weights), body, program.output)


def replace_steps(
    program: Program, is_chosen: Callable[[Step], bool], function: Callable[..., Any]
) -> Program:
    """The program with `function(step, *operands)` in place of each chosen step."""

    def rule(editor: Editor, step: Step) -> list[Value]:
        if not is_chosen(step):
            return editor.keep(step)
        return editor.call(functools.partial(function, step), *editor.operands(step))

    return rewrite(program, rule)


class Editor:
    """Writes one body of the new program. A rule calls `operands`, `keep` and `call`.

    Variables are numbered anew, so a rewritten program compares by value as a traced one does.
    """

    def __init__(self, builder: Builder, rule: Rule) -> None:
        self._builder = builder
        self._rule = rule
        self._steps: Steps = []
        self._renamed: dict[Variable, Operand] = {}  # What stands for each old variable.
        self._names = Names()  # The named scopes of the step that is being replaced.

    def operands(self, step: Step, first: int = 0) -> list[Value]:
        """The operands of the present step or of an earlier one, from position `first` on."""
        pairs = zip(step.operands[first:], step.equation.invars[first:], strict=True)
        return [Value(self._new(operand), atom.aval) for operand, atom in pairs]

    def keep(self, step: Step, operands: Sequence[Value] | None = None) -> list[Value]:
        """Writes the step as it is, or with other operands of the same types."""
        if operands is None:
            operands = self.operands(step)
        given = tuple(value.operand for value in operands)
        bodies = tuple(Editor(self._builder, self._rule).rewritten(body) for body in step.bodies)
        outputs = self._builder.variables(len(step.outputs))
        signature = step.signature._replace(operands=describe_operands(given))
        self._steps.append(Step(signature, step.names, bodies, step.equation, given, outputs))
        pairs = zip(outputs, step.equation.outvars, strict=True)
        return [Value(output, var.aval) for output, var in pairs]

    def call(self, function: Callable[..., Any], *arguments: Value) -> list[Value]:
        """Writes the operations of a JAX function of arrays. The rule does not see them."""
        code = jax.make_jaxpr(function)(*(value.type for value in arguments))
        operands = [value.operand for value in arguments]
        results = self._builder.inline(code, operands, self._names, self._steps)
        return [Value(*pair) for pair in zip(results, code.out_avals, strict=True)]

    def rewritten(self, body: Body) -> Body:
        """Applies the rule to each step of the body."""
        inputs = self._builder.variables(len(body.inputs))
        self._renamed.update(zip(body.inputs, inputs, strict=True))
        for step in body.steps:
            if isinstance(step, Load):
                self._copy_load(step)
            else:
                self._replace(step)
        return Body.of(inputs, self._steps, [self._new(result) for result in body.results])

    def _copy_load(self, load: Load) -> None:
        (output,) = self._builder.variables(1)
        self._steps.append(dataclasses.replace(load, output=output))
        self._renamed[load.output] = output

    def _replace(self, step: Step) -> None:
        self._names = step.names
        values = self._rule(self, step)
        if not values:
            return
        for output, old, value in zip(step.outputs, step.output_types, values, strict=True):
            new = array_type(value.aval)
            # The steps that follow were traced for the old type.
            assert (new.shape, new.dtype) == (old.shape, old.dtype), f"A pass made {old} {new}."
            self._renamed[output] = value.operand

    def _new(self, operand: Operand) -> Operand:
        return self._renamed[operand] if isinstance(operand, Variable) else operand
