"""Looking for a NaN in the weights, since a fused ReLU may turn it into 0 on the way out.

oneDNN's ReLU does that, and by default so does cuDNN's. A model with NaN weights would then seem
constant, and be certified at the largest radius.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from smoothjax._program.interpreter import Interpreter, Values
from smoothjax._program.program import PRODUCTS, Body, Load, Operand, Program, Step
from smoothjax._program.signature import Slot

_LAYERS = PRODUCTS | {"add", "sub", "mul", "div", "dynamic_slice", "gather"}
_LAYERS |= {"shard_map", "custom_vmap_call"}  # Their bodies are not looked into.


def weights_are_sound(program: Program) -> jax.Array:
    """False if a layer has a NaN weight, or multiplies by an infinite one."""
    flaws = [
        (~jnp.isfinite(value) if step.name in PRODUCTS else jnp.isnan(value)).any()
        for step, operand, value in _constant_operands(program)
        if isinstance(operand, Slot) and step.name in _LAYERS
    ]
    return ~jnp.stack([False, *flaws]).any()


def _constant_operands(program: Program) -> Iterator[tuple[Step, Operand, jax.Array]]:
    """The floats that do not depend on the rows, with the steps in which they meet the rows.

    They are taken as the layer gets them, so the root of a negative variance is found too. Inside
    a `scan`, they are stacked over its turns.
    """
    varying = program.varying()

    def meets_rows(step: Step | Load) -> bool:
        return isinstance(step, Step) and not varying.isdisjoint(step.outputs)

    def visit(body: Body, given: Values, found: list[tuple[Step, Operand]]) -> list[jax.Array]:
        steps = (s for s in body.steps if not meets_rows(s) and not _calls_back(s))
        values = Interpreter().values(program, dataclasses.replace(body, steps=tuple(steps)), given)
        arrays: list = []
        for step in body.steps:
            if not isinstance(step, Step) or not meets_rows(step):
                continue
            known = [values.get(x) if isinstance(x, Slot) else x for x in step.operands]
            for x, atom, value in zip(step.operands, step.equation.invars, known, strict=True):
                if value is not None and _is_float(atom.aval):
                    found.append((step, x))
                    arrays.append(value)
            for inner, arguments in zip(step.bodies, step.arguments(known), strict=True):
                arrays += descend(step, inner, arguments, found)
        return arrays

    def descend(step: Step, body: Body, arguments: Sequence, found: list) -> list[jax.Array]:
        pairs = list(zip(body.inputs, arguments, strict=True))
        first = step.carried.stop if step.name == "scan" else len(pairs)
        fixed, scanned = (
            {slot: x for slot, x in part if x is not None and slot not in varying}
            for part in (pairs[:first], pairs[first:])
        )
        if not scanned:
            return visit(body, fixed, found)

        def turn(slices: list[jax.Array]) -> list[jax.Array]:
            return visit(body, fixed | dict(zip(scanned, slices, strict=True)), found)

        return jax.vmap(turn)(list(scanned.values()))

    found: list[tuple[Step, Operand]] = []
    arrays = visit(program.body, {}, found)
    return ((step, x, array) for (step, x), array in zip(found, arrays, strict=True))


def _is_float(aval: object) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.floating)


def _calls_back(step: Step | Load) -> bool:
    if isinstance(step, Load):
        return False
    inner = (nested for body in step.bodies for nested in body.walk())
    return any("callback" in each.name for each in (step, *inner))
