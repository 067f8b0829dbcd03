"""Rewriting convolutions into the form that oneDNN runs fastest.

It fuses a bias, a shortcut and a ReLU into a convolution, but not the scale of a BatchNorm. So a
scale for each channel is moved into the kernel, which changes only the rounding in float32.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from smoothjax._program.building import join
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Load, Program, Step
from smoothjax._program.signature import Variable

# A `platform_dependent` in this named scope helps Eigen's convolutions, and hinders oneDNN's.
FOR_EIGEN = "for_eigen"


def fold(program: Program) -> Program:
    """The same function, with each convolution joined to the scales and shifts that follow it."""
    program = unpair(program)
    steps = program.body.operations
    used = (*(x for step in steps for x in step.operands), *program.body.results)
    uses = collections.Counter(x for x in used if isinstance(x, Variable))
    chains: dict[Variable, list[Step]] = {}  # A convolution and what follows, by the last output.
    for step in steps:
        if step.kind is Kind.CONVOLUTION and step.is_float32:
            chains[step.outputs[0]] = [step]
        x = next(iter(step.operands), None)
        if not isinstance(x, Variable) or x not in chains:
            continue
        if uses[x] == 1 and _scales_channels(step, chains[x][0]):
            chains[step.outputs[0]] = [*chains.pop(x), step]
    longer = (chain for chain in chains.values() if len(chain) > 1)
    return join(program, longer, functools.partial(_folded, program))


def unpair(program: Program) -> Program:
    """Takes the plain convolution wherever a model offers Eigen another."""
    return program.with_steps(map(_unpaired, program.body.steps))


def _unpaired(step: Step | Load) -> Step | Load:
    if isinstance(step, Load) or step.kind is not Kind.COND:
        return step
    default = step.bodies[-1]
    if not str(step.names).endswith(FOR_EIGEN) or len(default.steps) != 1:
        return step
    (plain,) = default.steps
    if isinstance(plain, Load) or plain.operands != default.inputs:  # `vmap` has rewritten it.
        return step
    return dataclasses.replace(
        plain,
        signature=(step.signature, plain.signature),
        names=step.names,
        operands=step.operands[1:],
        outputs=step.outputs,
    )


def _folded(
    program: Program, chain: Sequence[Step], x: jax.Array, kernel: jax.Array, *constants: jax.Array
) -> jax.Array:
    axes = chain[0].params["dimension_numbers"]
    scale, shift = (jnp.full(kernel.shape[axes.rhs_spec[0]], v, x.dtype) for v in (1, 0))
    for step, constant in zip(chain[1:], constants, strict=True):
        value = jnp.broadcast_to(jnp.ravel(constant), scale.shape)
        if step.kind is Kind.MULTIPLY:
            scale, shift = scale * value, shift * value
        else:
            shift = shift + value if step.kind is Kind.ADD else shift - value
    kernel = kernel * jax.lax.broadcast_in_dim(scale, kernel.shape, axes.rhs_spec[:1])
    (y,) = Interpreter().apply(program, chain[0], [x, kernel])
    return y + jax.lax.broadcast_in_dim(shift, y.shape, axes.out_spec[1:2])


def _scales_channels(step: Step, convolution: Step) -> bool:
    """Whether the step applies one float32 to each channel of the convolution's output."""
    if step.kind not in (Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY) or not step.is_float32:
        return False
    channels = convolution.params["dimension_numbers"].out_spec[1]
    (before, other), (after,) = step.operand_types, step.output_types
    flat = all(size == 1 for axis, size in enumerate(other.shape) if axis != channels)
    return flat and before.shape == after.shape
