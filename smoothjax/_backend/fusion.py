"""Which models may run on oneDNN, whose fused operations are right only for some.

Its ReLU turns a NaN into 0, so none may arise: no operation may make one from finite values, and
no value may overflow. XLA's rewriting for it has faults too. It takes any vector that is added to
a convolution for the bias of its channels, applies a SiLU for every user of a convolution, and
rounds a float32 bias to a bfloat16 product's type. So only one family is let through: float32
networks with their channels last, made of convolutions, dense layers, scales and shifts for each
channel, shortcuts, ReLU and pooling.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from smoothjax._backend.folding import unpaired
from smoothjax._program.interpreter import Interpreter, fetch
from smoothjax._program.program import CONVOLUTION, PRODUCTS, Load, Program, Step
from smoothjax._program.signature import Slot

_BINARY = {"add", "sub", "mul", "div", "max"}
_SUMS = {"reduce_sum", "reduce_window_sum"}
_LARGEST = 2.0**120  # A little below the largest float32.


def suits_fusion(program: Program) -> bool:
    """Whether the operations are safe on oneDNN. `stays_finite` then checks the weights."""
    varying = program.varying()
    steps = [unpaired(step) for step in program.body.steps]
    on_rows = [s for s in steps if isinstance(s, Step) and not varying.isdisjoint(s.outputs)]
    fixed = [s for s in steps if isinstance(s, Step) and varying.isdisjoint(s.outputs)]
    names = [step.name for step in on_rows]
    if CONVOLUTION not in names or len(program.body.inputs) > 1 or program.has_callbacks:
        return False
    if any(s.name in PRODUCTS or any(core.jaxprs_in_params(s.equation.params)) for s in fixed):
        return False
    first = min(place for place, name in enumerate(names) if name in PRODUCTS)
    return all(_is_plain(step, varying, place < first) for place, step in enumerate(on_rows))


@jax.jit
def stays_finite(program: Program, largest_input: jax.Array) -> jax.Array:
    """Whether no value can overflow, by bounds on their sizes, channel by channel."""
    varying, steps = program.varying(), tuple(map(unpaired, program.body.steps))
    fixed = tuple(s for s in steps if isinstance(s, Load) or varying.isdisjoint(s.outputs))
    constants = Interpreter().values(program, dataclasses.replace(program.body, steps=fixed), {})
    bounds = {program.body.inputs[0]: largest_input}
    for step in steps:
        if isinstance(step, Step) and not varying.isdisjoint(step.outputs):
            sizes = [
                bounds[x] if isinstance(x, Slot) and x in bounds else jnp.abs(fetch(constants, x))
                for x in step.operands
            ]
            bounds[step.outputs[0]] = _bound(step, [size.astype(jnp.float32) for size in sizes])
    return jnp.stack([(bound < _LARGEST).all() for bound in bounds.values()]).all()


def _is_plain(step: Step, varying: set[Slot], before_products: bool) -> bool:
    atoms: list[Any] = [*step.equation.invars, *step.equation.outvars]
    avals = [atom.aval for atom in atoms]
    varies = [isinstance(x, Slot) and x in varying for x in step.operands]
    params, output = step.equation.params, avals[-1]
    if any(getattr(aval, "dtype", None) != jnp.float32 for aval in avals):
        return False
    match step.name:
        case "conv_general_dilated":
            axes, rank = params["dimension_numbers"], output.ndim
            channels_last = axes.lhs_spec == axes.out_spec == (0, rank - 1, *range(1, rank - 1))
            return channels_last and not varies[1] and params["batch_group_count"] == 1
        case "dot_general":
            dense = (((avals[0].ndim - 1,), (0,)), ((), ()))
            return params["dimension_numbers"] == dense and avals[1].ndim == 2 and not varies[1]
        case "add" | "sub" if all(varies):
            return avals[0].shape == avals[1].shape
        case "add" | "sub" | "mul" | "div" | "max" if not all(varies):
            rows, constant = avals[:2] if varies[0] else avals[1::-1]
            suits = constant.size == 1 if step.name == "max" else _by_channel(constant)
            divides_by_rows = step.name == "div" and varies[1]
            return rows.shape == output.shape and (suits or before_products) and not divides_by_rows
        case "reduce_window_max" | "reduce_window_sum":  # A window of padding alone is infinite.
            sides = zip(params["padding"], params["window_dimensions"], strict=True)
            undilated = {*params["base_dilation"], *params["window_dilation"]} == {1}
            return undilated and all(max(padding) < window for padding, window in sides)
        case "reshape":
            return params["dimensions"] is None
    return step.name in ("reduce_sum", "reduce_max", "squeeze")


def _by_channel(array: Any) -> bool:
    return math.prod(array.shape[:-1]) == 1


def _bound(step: Step, sizes: list[jax.Array]) -> jax.Array:
    """A bound on the size of a step's output, from bounds on the sizes of its operands.

    A NaN among them becomes infinity first, so that no maximum can drop it.
    """
    sizes = [sizes[0], 1 / sizes[1]] if step.name == "div" else sizes
    sizes = [jnp.where(jnp.isnan(size), jnp.inf, size) for size in sizes]
    params = step.equation.params
    if step.name in PRODUCTS:
        axes = params["dimension_numbers"].rhs_spec[:2] if step.name == CONVOLUTION else (1, 0)
        kernel = jnp.moveaxis(sizes[1], axes, (0, 1))
        gains = kernel.reshape(*kernel.shape[:2], -1).sum(2)  # [outputs, inputs]
        inputs = sizes[0] if sizes[0].shape == gains.shape[1:] else sizes[0].max()
        return (gains * jnp.broadcast_to(jnp.maximum(inputs, 1), gains.shape)).sum(1)
    if step.name in _BINARY:
        first, second = jnp.broadcast_arrays(
            *(jnp.ravel(size if _by_channel(size) else size.max()) for size in sizes)
        )
        return first * second if step.name in ("mul", "div") else first + second
    if step.name in _SUMS:
        atom: Any = step.equation.invars[0]
        terms = params.get("window_dimensions") or [
            atom.aval.shape[axis] for axis in params["axes"]
        ]
        return sizes[0].max() * math.prod(terms)
    return sizes[0].max()
