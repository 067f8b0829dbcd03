"""A proof that no value of a network overflows, for inputs up to a given size.

A library that joins a ReLU to a convolution may turn a NaN into 0. In the networks that
`suits_onednn` lets through, only an overflow or a bad weight can make a NaN. So a bound on the size
of each value is carried through the network, with one number for each channel where that is easy.
The bound grows with each layer, and very deep networks fail it though they are far from overflow.
"""

import math

import jax
import jax.numpy as jnp

from smoothjax._program.interpreter import compute_values, fetch
from smoothjax._program.parameters import ConvolutionStep, terms_of
from smoothjax._program.primitives import PRODUCTS, Kind
from smoothjax._program.program import Program, Step

ARITHMETIC = {Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE, Kind.MAX}
_LARGEST = 2.0**120  # A little below the largest float32.


@jax.jit
def stays_finite(program: Program, largest_input: jax.Array) -> jax.Array:
    """Whether no value can overflow. The program must be one that `suits_onednn`."""
    varying = program.varying()
    constants = compute_values(program, {}, without=varying)
    bounds = {program.body.inputs[0]: largest_input}
    for step in program.body.operations:
        if varying.isdisjoint(step.outputs):
            continue
        sizes = [
            fetch(bounds, operand) if varies else jnp.abs(fetch(constants, operand))
            for operand, varies in zip(step.operands, step.among(varying), strict=True)
        ]
        bounds[step.outputs[0]] = _bound(step, [size.astype(jnp.float32) for size in sizes])
    return jnp.stack([(bound < _LARGEST).all() for bound in bounds.values()]).all()


def varies_by_channel_alone(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape has one entry, or one for each index of the last axis."""
    return math.prod(shape[:-1]) == 1


def _bound(step: Step, sizes: list[jax.Array]) -> jax.Array:
    """A bound on the size of a step's output, from bounds on the sizes of its operands."""
    if step.kind is Kind.DIVIDE:  # The divisor is a constant, so its size is exact.
        sizes = [sizes[0], 1 / sizes[1]]
    # A maximum could drop a NaN, but keeps an infinity.
    sizes = [jnp.where(jnp.isnan(size), jnp.inf, size) for size in sizes]
    if step.kind in PRODUCTS:
        return _product_bound(step, *sizes)
    if step.kind in ARITHMETIC:
        first, second = jnp.broadcast_arrays(*map(_for_each_channel, sizes))
        return first * second if step.kind in (Kind.MULTIPLY, Kind.DIVIDE) else first + second
    if step.kind in (Kind.AXIS_SUM, Kind.WINDOW_SUM):
        return sizes[0].max() * terms_of(step)
    return sizes[0].max()


def _product_bound(step: Step, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """A bound for each output channel of a convolution or a dense layer."""
    if step.kind is Kind.CONVOLUTION:
        kernel = jnp.moveaxis(kernel, ConvolutionStep.of(step).axes.kernel[:2], (0, 1))
    else:
        kernel = kernel.T
    gains = kernel.reshape(*kernel.shape[:2], -1).sum(2)  # [outputs, inputs]
    if inputs.shape != gains.shape[1:]:
        inputs = inputs.max()
    # With inputs of at least 1, this also bounds the kernel once a scale is folded into it.
    return (gains * jnp.broadcast_to(jnp.maximum(inputs, 1), gains.shape)).sum(1)


def _for_each_channel(size: jax.Array) -> jax.Array:
    return jnp.ravel(size if varies_by_channel_alone(size.shape) else size.max())
