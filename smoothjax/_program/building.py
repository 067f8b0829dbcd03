"""Making a `Program` from what JAX has traced, and from another program."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from jax.extend import core

from smoothjax._program.foreign import Callback, recognise
from smoothjax._program.primitives import Code, kind_of, wrapped
from smoothjax._program.program import NESTED, Body, Load, Names, Program, Step
from smoothjax._program.signature import Operand, Variable, describe_operand, parts, read, signature
from smoothjax._validation import is_enclosed

Steps = list[Step | Load]


def flatten(closed: core.ClosedJaxpr, output: jax.ShapeDtypeStruct) -> Program:
    """Turns the result of `jax.make_jaxpr`, with one output, into a `Program`."""
    builder = _Builder([], 0)
    body = builder.body(closed, outermost=True)
    return Program(tuple(builder.weights), body, output)


def join(
    program: Program, chains: Iterable[Sequence[Step]], function: Callable[..., jax.Array]
) -> Program:
    """Replaces each chain of steps by `function(chain, *operands)`.

    In a chain, the only use of each output but the last is as the first operand of the next step.
    The function gets all the other operands, in order, and its last operation gives its result.
    """
    builder = _Builder(list(program.weights), 1 + max(x.index for x in program.body.variables()))
    replaced: dict[int, Steps] = {}
    for chain in chains:
        pairs = [list(zip(step.operands, step.operand_types, strict=True)) for step in chain]
        operands, types = zip(*pairs[0], *(x for rest in pairs[1:] for x in rest[1:]), strict=True)
        steps: Steps = []
        code = jax.make_jaxpr(functools.partial(function, chain))(*types)
        results, last = builder.inline(code, operands, chain[0].names, steps), steps.pop()
        assert isinstance(last, Step) and list(last.outputs) == results
        replaced |= {id(step): [] for step in chain}
        replaced[id(chain[-1])] = [*steps, dataclasses.replace(last, outputs=chain[-1].outputs)]
    joined = program.with_steps(x for s in program.body.steps for x in replaced.get(id(s), [s]))
    return dataclasses.replace(joined, weights=tuple(builder.weights))


class _Builder:
    """Collects the weights, and numbers the variables from `first` on."""

    def __init__(self, weights: list[jax.Array | np.ndarray], first: int) -> None:
        self.weights, self.variables = weights, map(Variable, itertools.count(first))

    def body(self, code: Code, outermost: bool = False) -> Body:
        inputs = tuple(next(self.variables) for _ in parts(code)[0].invars)
        steps: Steps = []
        results = self.inline(code, inputs, Names(), steps)
        if outermost and not isinstance(results[0], Variable):
            results = [self.load(results[0], steps)]
        return Body(inputs, tuple(steps), tuple(results), tuple(map(describe_operand, results)))

    def load(self, weight: jax.Array | jax.Ref | np.ndarray | float, steps: Steps) -> Variable:
        value = weight[...] if isinstance(weight, jax.Ref) else weight
        # JAX may read a NumPy array after the call has returned, and its owner has changed it.
        self.weights.append(value if isinstance(value, jax.Array) else np.array(value))
        variable = next(self.variables)
        steps.append(Load(len(self.weights) - 1, variable, isinstance(weight, jax.Ref)))
        return variable

    def inline(
        self, code: Code, arguments: Sequence[Operand], names: Names, steps: Steps
    ) -> list[Operand]:
        """Appends the code's steps. Opening its wrappers brings out the weights inside them."""
        jaxpr, consts = parts(code)
        known: dict[core.Var, Operand] = dict(zip(jaxpr.invars, arguments, strict=True))
        known.update(zip(jaxpr.constvars, [self.load(x, steps) for x in consts], strict=True))
        for equation in jaxpr.eqns:
            operands = tuple(read(known, atom) for atom in equation.invars)
            scope, params = names + equation.source_info.name_stack, equation.params
            if (inner := wrapped(equation)) is not None:
                scope = scope.extend(params["name"]) if "name" in params else scope
                results: Sequence[Operand] = self.inline(inner, operands, scope, steps)
            else:
                nested = NESTED.get(kind_of(equation), ())
                bodies = tuple(map(self.body, jax.tree.leaves([params[name] for name in nested])))
                results = outputs = tuple(next(self.variables) for _ in equation.outvars)
                same = signature(equation, operands, omit=(*nested, "callback"))
                if "callback" in params:
                    # A caller's compiled code keeps its callbacks for good, so it shares none.
                    callback = (Callback if is_enclosed() else recognise)(params["callback"])
                    equation = equation.replace(params={**params, "callback": callback.function})
                    same = same, callback
                steps.append(Step(same, scope, bodies, equation, operands, outputs))
            known.update(zip(equation.outvars, results, strict=True))
        return [read(known, atom) for atom in jaxpr.outvars]
