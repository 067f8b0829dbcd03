"""Sharing a model's first layer along with the noise.

Where a model starts with an affine map, `W (x + e) + b = (W x + b) + W e`. With shared noise, the
second term serves every input, and in a small dense network it is most of the arithmetic.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._program.interpreter import Interpreter, fetch
from smoothjax._program.program import Operand, Program, Step
from smoothjax._program.signature import Slot

_LINEAR = {"add", "sub", "neg", "reshape", "squeeze", "transpose", "slice", "concatenate"}
_PRODUCTS = {"mul", "div", "dot_general", "conv_general_dilated"}  # Linear in the first operand.
_ALIGNED = {"add", "sub", "neg", "mul", "div", "slice", "concatenate"}  # They move no axis.


class _Value(NamedTuple):
    """The result of a step that depends on the rows.

    `sources` has the slot of each operand that depends on them too, and None for the others.
    """

    step: Step
    sources: list[Slot | None]

    @property
    def slot(self) -> Slot:
        return self.step.outputs[0]

    @property
    def aval(self) -> Any:
        return self.step.equation.outvars[0].aval


@dataclasses.dataclass(frozen=True)
class AffineSplit:
    """A program as `rest(start(rows))`, where `start` is affine and ends at the value `cut`."""

    program: Program
    cut: _Value
    rows: jax.ShapeDtypeStruct
    run: Interpreter

    def start(self, inputs: jax.Array) -> jax.Array:
        """The affine map of any number of inputs."""
        size = self.rows.shape[0]
        padded = jnp.pad(inputs, [(0, -len(inputs) % size)] + [(0, 0)] * (inputs.ndim - 1))
        features = jax.lax.map(self._start, padded.reshape(-1, *self.rows.shape))
        return features.reshape(-1, *self.cut.aval.shape[1:])[: len(inputs)]

    def linear(self, noise: jax.Array) -> jax.Array:
        """The linear part of the map, on one batch of flat noise."""
        noise = noise.reshape(self.rows.shape)
        return jax.jvp(self._start, (jnp.zeros_like(noise),), (noise,))[1].reshape(len(noise), -1)

    def rest(self, features: jax.Array) -> jax.Array:
        """The outputs, from one batch of values at the cut."""
        body = self.program.body
        values = self.run.values(self.program, body, {self.cut.slot: features})
        return fetch(values, body.results[0])

    def _start(self, rows: jax.Array) -> jax.Array:
        body = self.program.body
        end = next(place for place, step in enumerate(body.steps, 1) if step is self.cut.step)
        # Steps that only have an effect, such as printing, are left to `rest`.
        steps = (step for step in body.steps[:end] if not isinstance(step, Step) or step.outputs)
        head = dataclasses.replace(body, steps=tuple(steps))
        return self.run.values(self.program, head, {body.inputs[0]: rows})[self.cut.slot]


def split_affine(program: Program, inputs: jax.Array, run: Interpreter) -> AffineSplit | None:
    """Cuts the program after its affine start, if all that follows depends on that value alone.

    The value must be no larger than the input, since it is kept for every input. The program must
    take no context.
    """
    rows = jax.ShapeDtypeStruct((program.rows, *inputs.shape[1:]), inputs.dtype)
    varying, cut = program.varying(), None

    def sources(operands: Sequence[Operand]) -> list[Slot | None]:
        return [x if isinstance(x, Slot) and x in varying else None for x in operands]

    steps = [step for step in program.body.steps if isinstance(step, Step)]
    values = [_Value(step, found) for step in steps if any(found := sources(step.operands))]
    for position, value in enumerate(values):
        if not (_is_affine(value) and _keeps_rows(value, program.rows)):
            break
        if not value.aval.dtype == inputs.dtype == jnp.float32:
            break
        later = [slot for after in values[position + 1 :] for slot in after.sources]
        later += sources(program.body.results)
        alone = all(slot is None or slot.index >= value.slot.index for slot in later)
        shape = value.aval.shape
        if alone and shape[:1] == rows.shape[:1] and math.prod(shape) <= rows.size:
            cut = value
    return None if cut is None else AffineSplit(program, cut, rows, run)


def _is_affine(value: _Value) -> bool:
    name = value.step.name
    if name in _PRODUCTS:
        return value.sources[1] is None or (name == "mul" and value.sources[0] is None)
    return name in _LINEAR


def _keeps_rows(value: _Value, rows: int) -> bool:
    """Whether each row still owns an equal, consecutive part of axis 0, as in the operands.

    Shapes cannot tell: under `vmap`, `W @ x` puts first a hidden axis that may be as long.
    """
    equation, shape = value.step.equation, value.aval.shape
    match equation.primitive.name, equation.params:
        case "reshape", {"dimensions": order}:
            return order is None and len(shape) > 0 and shape[0] % rows == 0
        case "transpose", {"permutation": order}:
            return order[0] == 0
        case "squeeze", {"dimensions": axes}:
            return 0 not in axes
        case "dot_general", {"dimension_numbers": ((summed, _), (paired, _))}:
            return 0 not in summed and not paired
        case "conv_general_dilated", {"dimension_numbers": axes, "batch_group_count": groups}:
            return axes.lhs_spec[0] == axes.out_spec[0] == 0 and groups == 1
        case name, _:
            avals: list[Any] = [atom.aval for atom in equation.invars]
            operands = zip(avals, value.sources, strict=True)
            shapes = (aval.shape for aval, source in operands if source is not None)
            return name in _ALIGNED and all(own[:1] == shape[:1] for own in shapes)
