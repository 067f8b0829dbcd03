"""Looking for a NaN in the weights, since a fused ReLU may turn it into 0 on the way out.

oneDNN's ReLU does that, and by default so does cuDNN's. A model with NaN weights would then seem
constant, and be certified at the largest radius.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._program.interpreter import Interpreter, Values, any_true, fetch, may_hold_nan
from smoothjax._program.primitives import PRODUCTS, Kind
from smoothjax._program.program import Body, Program, Step
from smoothjax._program.signature import Operand, Variable

# These only pass values on, so a NaN that is written in the model's code, as in
# `jnp.where(valid, x, jnp.nan)`, reaches just the rows that it is meant for.
_PASSING = {Kind.MERGE, Kind.CONCATENATE, Kind.SCAN, Kind.WHILE}


def weights_are_sound(program: Program) -> jax.Array:
    """False if a NaN is combined with the rows, or if they may be multiplied by an infinity.

    Values are taken as each step gets them, so the root of a negative variance is found too.
    """
    varying, weighted = program.varying(), program.weighted()

    def is_weight(operand: Operand) -> bool:
        return operand in weighted if isinstance(operand, Variable) else np.ndim(operand) > 0

    def flaws(body: Body, given: Values) -> Iterator[jax.Array | np.bool_]:
        values = Interpreter().values(program, given, body=body, without=varying)

        def known(operand: Operand) -> bool:
            return not isinstance(operand, Variable) or operand in values

        for x in body.results:
            if known(x) and is_weight(x):
                yield _is_flawed(fetch(values, x), None)
        for step in body.operations:
            if step.kind is Kind.REPORT or (step.is_plain and varying.isdisjoint(step.outputs)):
                continue
            yield from (_is_flawed(array, step) for array in step.sealed_arrays)
            for x in step.operands[step.carried] if step.bodies else step.operands:
                if known(x) and (is_weight(x) or step.kind not in _PASSING):
                    yield _is_flawed(fetch(values, x), step)
            operands = [fetch(values, x) if known(x) else None for x in step.operands]
            for inner, arguments in zip(step.bodies, step.arguments(operands), strict=True):
                yield flawed_inside(step, inner, arguments)

    def flawed_inside(step: Step, body: Body, arguments: Sequence[jax.Array | None]) -> jax.Array:
        pairs = list(zip(body.inputs, arguments, strict=True))
        first = step.carried.stop if step.kind is Kind.SCAN else len(pairs)
        fixed, scanned = (
            {name: x for name, x in part if x is not None and name not in varying}
            for part in (pairs[:first], pairs[first:])
        )

        def turn(slices: list[jax.Array]) -> jax.Array:
            return any_true(flaws(body, fixed | dict(zip(scanned, slices, strict=True))))

        return jax.vmap(turn)(list(scanned.values())).any() if scanned else turn([])

    return ~any_true(flaws(program.body, {}))


def _is_flawed(value: jax.Array | np.ndarray, step: Step | None) -> jax.Array | np.bool_:
    """Minus infinity is a mask except in a product, and an unknown step may hold a product."""
    value = value[...] if isinstance(value, jax.Ref) else value
    if not may_hold_nan(value):
        return np.False_
    numpy = jnp if isinstance(value, jax.Array) else np
    if step is not None and step.kind in PRODUCTS:
        return ~numpy.isfinite(value).all()
    if step is not None and not step.is_plain and np.ndim(value) > 0:
        return (numpy.isnan(value) | (value == np.inf)).any()
    return numpy.isnan(value).any()
