"""Looking for a NaN in the weights, since a ReLU may turn it into 0 on the way out.

oneDNN's ReLU does that, and by default so does cuDNN's. A model with NaN weights would then seem
constant, and be certified at the largest radius.

So all that does not depend on the rows is computed once, and each such value is looked at where it
meets the rows. That also finds a NaN that no weight holds, such as the root of a negative variance.
"""

from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._program.interpreter import Values, compute_values, fetch, is_known
from smoothjax._program.primitives import PRODUCTS, Kind, is_float_array
from smoothjax._program.program import Body, Program, Step
from smoothjax._program.signature import Operand, Variable

Flag = jax.Array | np.bool_  # A scalar, which is traced if the weights are.

# These only pass values on, so a NaN that is written in the model's code, as in
# `jnp.where(valid, x, jnp.nan)`, reaches just the rows that it is meant for.
_PASSING = {Kind.MERGE, Kind.CONCATENATE, Kind.SCAN, Kind.WHILE}


def weights_are_sound(program: Program) -> jax.Array:
    """False if a NaN is combined with the rows, or if they may be multiplied by an infinity."""
    return ~_any_true(_Search(program).flaws(program.body, {}))


class _Search:
    """Goes through a program's bodies, with the values that do not depend on the rows."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._varying = program.varying()
        self._weighted = program.weighted()

    def flaws(self, body: Body, given: Values) -> Iterator[Flag]:
        """For each value that may meet the rows, whether it is flawed."""
        values = compute_values(self._program, given, body=body, without=self._varying)
        for result in body.results:
            if is_known(values, result) and self._is_weight(result):
                yield _is_flawed(fetch(values, result), None)
        for step in body.operations:
            prepares_weights = step.is_plain and self._varying.isdisjoint(step.outputs)
            if step.kind is not Kind.REPORT and not prepares_weights:
                yield from self._flaws_of_step(step, values)

    def _flaws_of_step(self, step: Step, values: Values) -> Iterator[Flag]:
        for array in step.sealed_arrays:
            yield _is_flawed(array, step)
        # Other operands of control flow are looked at where its bodies use them. A carry changes
        # from turn to turn, so it is looked at as it enters.
        for operand in step.operands[step.carried] if step.bodies else step.operands:
            may_be_meant = step.kind in _PASSING and not self._is_weight(operand)
            if is_known(values, operand) and not may_be_meant:
                yield _is_flawed(fetch(values, operand), step)

        operands = [
            fetch(values, operand) if is_known(values, operand) else None
            for operand in step.operands
        ]
        for body, arguments in zip(step.bodies, step.arguments(operands), strict=True):
            yield self._is_flawed_inside(step, body, arguments)

    def _is_flawed_inside(
        self, step: Step, body: Body, arguments: Sequence[jax.Array | None]
    ) -> jax.Array:
        """Searches a body. That of a scan is searched with each slice of its stacked weights."""
        first_scanned = step.carried.stop if step.kind is Kind.SCAN else len(arguments)
        fixed: Values = {}
        scanned: Values = {}
        for position, (name, value) in enumerate(zip(body.inputs, arguments, strict=True)):
            if value is None or name in self._varying:
                continue
            if position < first_scanned:
                fixed[name] = value
            else:
                scanned[name] = value

        def turn(slices: list[jax.Array]) -> jax.Array:
            return _any_true(self.flaws(body, fixed | dict(zip(scanned, slices, strict=True))))

        if not scanned:
            return turn([])
        return jax.vmap(turn)(list(scanned.values())).any()

    def _is_weight(self, operand: Operand) -> bool:
        """Whether it comes from a weight. A literal scalar is instead part of the model's code."""
        if isinstance(operand, Variable):
            return operand in self._weighted
        return np.ndim(operand) > 0


def _is_flawed(value: jax.Array | np.ndarray, user: Step | None) -> Flag:
    """Minus infinity is a mask except in a product, and an unknown step may hold a product."""
    if isinstance(value, jax.Ref):
        value = value[...]
    if not is_float_array(jax.typeof(value)):
        return np.False_
    numpy = jnp if isinstance(value, jax.Array) else np  # A literal adds nothing to the trace.
    if user is not None and user.kind in PRODUCTS:
        return ~numpy.isfinite(value).all()
    if user is not None and not user.is_plain and np.ndim(value) > 0:
        return (numpy.isnan(value) | (value == np.inf)).any()
    return numpy.isnan(value).any()


def _any_true(flags: Iterable[Flag]) -> jax.Array:
    """Like `any`, for scalars that may be traced."""
    return jnp.stack([False, *(flag for flag in flags if flag is not np.False_)]).any()
