"""Sharing a model's first layer along with the noise.

Where a model starts with an affine map, `W (x + e) + b = (W x + b) + W e`. With shared noise, the
second term serves every input, and in a small dense network it is most of the arithmetic.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from smoothjax._sampling.program import Activation, Program

_LINEAR = {"add", "sub", "neg", "reshape", "squeeze", "transpose", "slice", "concatenate"}
_PRODUCTS = {"mul", "div", "dot_general", "conv_general_dilated"}  # Linear in the first operand.
_ALIGNED = {"add", "sub", "neg", "mul", "div", "slice", "concatenate"}  # They move no axis.


@dataclasses.dataclass(frozen=True)
class AffineSplit:
    """A program as `rest(start(rows))`, where `start` is affine and ends at the value `cut`."""

    program: Program
    cut: Activation
    rows: jax.ShapeDtypeStruct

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
        given = {0: jnp.zeros_like(self.rows), self.cut.slot: features}
        return self.program.evaluate(given, self.program.result.index)

    def _start(self, rows: jax.Array) -> jax.Array:
        return self.program.evaluate({0: rows}, self.cut.slot)


def split_affine(program: Program, inputs: jax.Array) -> AffineSplit | None:
    """Cuts the program after its affine start, if all that follows depends on that value alone.

    The value must be no larger than the input, since it is kept for every input.
    """
    rows = jax.ShapeDtypeStruct((program.output.shape[0], *inputs.shape[1:]), inputs.dtype)
    activations, cut = list(program.activations()), None
    for position, value in enumerate(activations):
        full_precision = value.aval.dtype == inputs.dtype == jnp.float32
        if not (full_precision and _is_affine(value) and _keeps_rows(value, rows.shape[0])):
            break
        later = (slot for after in activations[position + 1 :] for slot in after.sources)
        alone = all(slot is None or slot >= value.slot for slot in (*later, program.result.index))
        shape = value.aval.shape
        if alone and shape[:1] == rows.shape[:1] and math.prod(shape) <= rows.size:
            cut = value
    return None if cut is None else AffineSplit(program, cut, rows)


def _is_affine(value: Activation) -> bool:
    name = value.equation.primitive.name
    if name in _PRODUCTS:
        return value.sources[1] is None or (name == "mul" and value.sources[0] is None)
    return name in _LINEAR


def _keeps_rows(value: Activation, rows: int) -> bool:
    """Whether each row still owns an equal, consecutive part of axis 0, as in the operands.

    Shapes cannot tell: under `vmap`, `W @ x` puts first a hidden axis that may be as long.
    """
    equation, shape = value.equation, value.aval.shape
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
