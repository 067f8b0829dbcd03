"""A pass that folds a BatchNorm into the convolution before it.

oneDNN and cuDNN run a convolution, a bias, a shortcut and a ReLU as one kernel, but not if a scale
lies between them. So the scales and shifts that follow a convolution become a scale of its kernel
and one bias. That changes only the rounding in float32.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._program.interpreter import compute_values, fetch
from smoothjax._program.parameters import ConvolutionStep
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import Editor, Value, rewrite
from smoothjax._program.signature import Variable

# A convolution, and then steps that each scale or shift the output of the one before.
Chain = list[Step]


class Layer(NamedTuple):
    """The weights of a chain, once it is folded."""

    kernel: jax.Array
    bias: jax.Array


def fold(program: Program, layers: Sequence[Layer] | None = None) -> Program:
    """The same function, with each convolution joined to the scales and shifts that follow it.

    Args:
        layers: Its `folded_layers`. Without them, each call of the model scales its kernels anew.
    """
    chains = _find_chains(program)
    links = {step.outputs for chain in chains.values() for step in chain}
    ready = {} if layers is None else dict(zip(_with_fixed_kernels(program), layers, strict=True))

    def rule(editor: Editor, step: Step) -> Sequence[Value]:
        if step.outputs not in links:
            return editor.keep(step)
        chain = chains.get(step.outputs[0])
        if chain is None:  # All is written at the chain's last step, when each constant exists.
            return []
        convolution, *later = chain
        constants = [constant for link in later for constant in editor.operands(link, first=1)]
        folded = functools.partial(_folded, chain, ready.get(step.outputs[0]))
        return editor.call(folded, *editor.operands(convolution), *constants)

    return rewrite(program, rule)


def folded_layers(program: Program) -> list[Layer]:
    """The folded weights, so that they can be computed once for many calls of the model."""
    values = compute_values(program, {}, without=program.varying())
    layers = []
    for chain in _with_fixed_kernels(program).values():
        kernel, *constants = (fetch(values, step.operands[1]) for step in chain)
        layers.append(_layer(chain, kernel, constants))
    return layers


def _with_fixed_kernels(program: Program) -> dict[Variable, Chain]:
    """The chains in which neither the kernel nor any scale or shift depends on the rows."""
    varying = program.varying()
    return {
        output: chain
        for output, chain in _find_chains(program).items()
        if not any(step.among(varying)[1] for step in chain)
    }


def _find_chains(program: Program) -> dict[Variable, Chain]:
    """The chains outside control flow that have something to fold, by their last outputs."""
    steps = program.body.operations
    used = [*(operand for step in steps for operand in step.operands), *program.body.results]
    uses = collections.Counter(operand for operand in used if isinstance(operand, Variable))
    chains: dict[Variable, Chain] = {}
    for step in steps:
        if step.kind is Kind.CONVOLUTION and step.is_float32:
            chains[step.outputs[0]] = [step]
            continue
        first = step.operands[0] if step.operands else None
        if not isinstance(first, Variable) or first not in chains:
            continue
        # Another user would need the value as it was before the scale.
        if uses[first] == 1 and _scales_channels(step, convolution=chains[first][0]):
            chains[step.outputs[0]] = [*chains.pop(first), step]
    return {output: chain for output, chain in chains.items() if len(chain) > 1}


def _scales_channels(step: Step, convolution: Step) -> bool:
    """Whether the step applies one float32 to each channel of the convolution's output."""
    if step.kind not in (Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY) or not step.is_float32:
        return False
    channel_axis = ConvolutionStep.of(convolution).axes.output[1]
    before, constant = step.operand_types
    is_flat = all(size == 1 for axis, size in enumerate(constant.shape) if axis != channel_axis)
    return is_flat and before.shape == step.output_types[0].shape


def _folded(
    chain: Chain,
    ready: Layer | None,
    images: jax.Array,
    kernel: jax.Array,
    *constants: jax.Array,
) -> jax.Array:
    convolve = ConvolutionStep.of(chain[0])
    scaled, bias = _layer(chain, kernel, constants) if ready is None else ready
    output = convolve(images, scaled)
    return output + jax.lax.broadcast_in_dim(bias, output.shape, [convolve.axes.output[1]])


def _layer(chain: Chain, kernel: jax.Array, constants: Sequence[jax.Array]) -> Layer:
    output_channels = ConvolutionStep.of(chain[0]).axes.kernel[0]

    # After each step of the chain, its value is `scale * convolution + shift`.
    scale = jnp.ones(kernel.shape[output_channels], kernel.dtype)
    shift = jnp.zeros_like(scale)
    for step, constant in zip(chain[1:], constants, strict=True):
        value = jnp.broadcast_to(jnp.ravel(constant), scale.shape)
        if step.kind is Kind.MULTIPLY:
            scale = scale * value
            shift = shift * value
        elif step.kind is Kind.ADD:
            shift = shift + value
        else:
            shift = shift - value
    return Layer(kernel * jax.lax.broadcast_in_dim(scale, kernel.shape, [output_channels]), shift)
