"""Rewriting convolutions into the form that oneDNN runs fastest.

It fuses a bias, a shortcut and a ReLU into a convolution, but not the scale of a BatchNorm. So a
scale for each channel is moved into the kernel, which changes only the rounding in float32.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from smoothjax._program.program import CONVOLUTION, Body, Load, Step
from smoothjax._program.signature import Slot

# A `platform_dependent` in this named scope helps Eigen's convolutions, and hinders oneDNN's.
FOR_EIGEN = "for_eigen"


@dataclasses.dataclass(frozen=True)
class Folded(Step):
    """A convolution, and then each operation in `after` with one further operand."""

    after: tuple[str, ...] = ()

    def apply(self, convolve: Callable[..., jax.Array], operands: Sequence) -> jax.Array:
        x, kernel, *constants = operands
        axes = self.equation.params["dimension_numbers"]
        scale, shift = (jnp.full(kernel.shape[axes.rhs_spec[0]], v, x.dtype) for v in (1, 0))
        for name, constant in zip(self.after, constants, strict=True):
            value = jnp.broadcast_to(jnp.ravel(constant), scale.shape)
            if name == "mul":
                scale, shift = scale * value, shift * value
            else:
                shift = shift + value if name == "add" else shift - value
        y = convolve(x, kernel * jax.lax.broadcast_in_dim(scale, kernel.shape, axes.rhs_spec[:1]))
        return y + jax.lax.broadcast_in_dim(shift, y.shape, axes.out_spec[1:2])


def fold(body: Body) -> Body:
    """The same function, with each convolution joined to the scales and shifts that follow it."""
    steps = [unpaired(step) for step in body.steps]
    operands = (x for step in steps if isinstance(step, Step) for x in step.operands)
    uses = collections.Counter(x for x in (*operands, *body.results) if isinstance(x, Slot))
    convolutions: dict[Slot, Step] = {}  # Those whose output has one use, which is still to come.
    kept: list[Step | Load] = []
    for step in steps:
        if isinstance(step, Step):
            first = next(iter(step.operands), None)
            before = convolutions.get(first) if isinstance(first, Slot) else None
            if before is not None and _scales_channels(step, before):
                kept = [other for other in kept if other is not before]
                step = _joined(before, step)
            if step.name == CONVOLUTION and uses[step.outputs[0]] == 1:
                convolutions[step.outputs[0]] = step
        kept.append(step)
    return dataclasses.replace(body, steps=tuple(kept))


def _joined(convolution: Step, step: Step) -> Folded:
    after = (*convolution.after, step.name) if isinstance(convolution, Folded) else (step.name,)
    operands = (*convolution.operands, step.operands[1])
    return Folded(None, convolution.names, (), convolution.equation, operands, step.outputs, after)


def unpaired(step: Step | Load) -> Step | Load:
    """Takes the plain convolution where a model offers Eigen another."""
    if isinstance(step, Load) or step.name != "cond" or not str(step.names).endswith(FOR_EIGEN):
        return step
    plain, *others = step.bodies[-1].walk()
    if others or plain.operands != step.bodies[-1].inputs:  # `vmap` has rewritten it.
        return step
    return dataclasses.replace(
        plain, names=step.names, operands=step.operands[1:], outputs=step.outputs
    )


def _scales_channels(step: Step, convolution: Step) -> bool:
    """Whether the step applies one float32 to each channel of the convolution's output."""
    if step.name not in ("add", "sub", "mul"):
        return False
    channels = convolution.equation.params["dimension_numbers"].out_spec[1]
    atoms: list[Any] = [*step.equation.invars, *step.equation.outvars, *convolution.equation.invars]
    before, other, after, *_ = avals = [atom.aval for atom in atoms]
    types, same_shape = {aval.dtype for aval in avals}, before.shape == after.shape
    flat = all(size == 1 for axis, size in enumerate(other.shape) if axis != channels)
    return types == {jnp.dtype("float32")} and same_shape and flat
