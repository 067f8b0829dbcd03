"""Sharing a model's first layer along with the noise.

Where a model starts with an affine map, `W (x + e) + b = (W x + b) + W e`. With shared noise, the
second term serves every input, and in a small dense network it is most of the arithmetic.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp

from smoothjax._program.interpreter import Interpreter, fetch
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program, Step
from smoothjax._program.signature import Variable

_ALIGNED = {Kind.ADD, Kind.SUBTRACT, Kind.NEGATE, Kind.SLICE, Kind.CONCATENATE}  # No axis moves.


@dataclasses.dataclass(frozen=True)
class AffineSplit:
    """A program as `rest(start(rows))`, where `start` is affine and ends with the step `cut`."""

    program: Program
    cut: Step
    rows: jax.ShapeDtypeStruct
    run: Interpreter

    def start(self, inputs: jax.Array) -> jax.Array:
        """The affine map of any number of inputs."""
        size = self.rows.shape[0]
        padded = jnp.pad(inputs, [(0, -len(inputs) % size)] + [(0, 0)] * (inputs.ndim - 1))
        features = jax.lax.map(self._start, padded.reshape(-1, *self.rows.shape))
        return features.reshape(-1, *features.shape[2:])[: len(inputs)]

    def linear(self, noise: jax.Array) -> jax.Array:
        """The linear part of the map, on one batch of flat noise."""
        noise = noise.reshape(self.rows.shape)
        return jax.jvp(self._start, (jnp.zeros_like(noise),), (noise,))[1].reshape(len(noise), -1)

    def rest(self, features: jax.Array) -> jax.Array:
        """The outputs, from one batch of values at the cut."""
        values = self.run.values(self.program, {self.cut.outputs[0]: features})
        return fetch(values, self.program.body.results[0])

    def _start(self, rows: jax.Array) -> jax.Array:
        body, (end,) = self.program.body, self.cut.outputs
        later = {x for x in body.variables() if x.index > end.index}
        return self.run.values(self.program, {body.inputs[0]: rows}, without=later)[end]


def split_affine(program: Program, inputs: jax.Array, run: Interpreter) -> AffineSplit | None:
    """Cuts the program after its affine start, if all that follows depends on that value alone.

    The value must be no larger than the input, since it is kept for every input. The program must
    take no context.
    """
    rows = jax.ShapeDtypeStruct((program.rows, *inputs.shape[1:]), inputs.dtype)
    varying, cut = program.varying(), None
    # What is left out only prepares weights, in ways that may be repeated.
    steps = [
        step
        for step in program.body.operations
        if any(step.among(varying)) or not (step.is_plain and varying.isdisjoint(step.outputs))
    ]
    for position, step in enumerate(steps):
        if not (step.is_float32 and _is_affine(step, step.among(varying), program.rows)):
            break
        later = (x for after in steps[position + 1 :] for x in after.operands)
        needed = (
            x for x in (*later, *program.body.results) if isinstance(x, Variable) and x in varying
        )
        alone = all(x.index >= step.outputs[0].index for x in needed)
        shape = step.output_types[0].shape
        if alone and shape[:1] == rows.shape[:1] and math.prod(shape) <= rows.size:
            cut = step
    return None if cut is None else AffineSplit(program, cut, rows, run)


def _is_affine(step: Step, varies: list[bool], rows: int) -> bool:
    """Whether it is affine in the rows, and leaves each an equal, consecutive part of axis 0.

    Shapes cannot tell the second: under `vmap`, `W @ x` puts first a hidden axis that may be as
    long as the batch.
    """
    if len(step.outputs) != 1:
        return False
    shape = step.output_types[0].shape
    match step.kind:
        case Kind.RESHAPE:
            return step.params["dimensions"] is None and len(shape) > 0 and shape[0] % rows == 0
        case Kind.SQUEEZE:
            return 0 not in step.params["dimensions"]
        case Kind.TRANSPOSE | Kind.DOT | Kind.CONVOLUTION if shape:
            sources = tuple(step.sources(output=0, axis=0, period=1) or ())
            return sources in ((0,), (0, None)) and not any(varies[1:])
        case Kind.MULTIPLY:
            linear = not all(varies)
        case Kind.DIVIDE:
            linear = not varies[1]
        case kind:
            linear = kind in _ALIGNED
    types = itertools.compress(step.operand_types, varies)
    return linear and all(x.shape[:1] == shape[:1] for x in types)
