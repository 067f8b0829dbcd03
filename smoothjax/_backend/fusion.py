"""Which models may run on oneDNN, whose fused operations are right only for some.

Its ReLU turns a NaN into 0, so none may arise: no operation may make one from finite values, and
no value may overflow. XLA's rewriting for it has faults too. It takes any vector that is added to
a convolution for the bias of its channels, applies a SiLU for every user of a convolution, and
rounds a float32 bias to a bfloat16 product's type. So only one family is let through: float32
networks with their channels last, made of convolutions, dense layers, scales and shifts for each
channel, shortcuts, slices, ReLU and pooling. A model that gives it nothing to fuse is safe too.
"""

import math

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from smoothjax._backend.folding import unpair
from smoothjax._program.interpreter import Interpreter, fetch
from smoothjax._program.primitives import PRODUCTS, REDUCTIONS, Kind
from smoothjax._program.program import NESTED, Program, Step
from smoothjax._program.signature import Variable

_BINARY = {Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE, Kind.MAX}
_LARGEST = 2.0**120  # A little below the largest float32.


def suits_fusion(program: Program) -> bool:
    """Whether the operations are safe on oneDNN. `stays_finite` then checks the weights."""
    varying, steps = program.varying(), unpair(program).body.operations
    on_rows = [step for step in steps if not varying.isdisjoint(step.outputs)]
    kinds = [step.kind for step in on_rows]
    if Kind.CONVOLUTION not in kinds or len(program.body.inputs) > 1 or program.has_callbacks:
        return False
    # oneDNN would also take a product among the steps that only prepare the weights.
    if any(s.kinds & PRODUCTS or not s.is_plain for s in steps if varying.isdisjoint(s.outputs)):
        return False
    first = min(place for place, kind in enumerate(kinds) if kind in PRODUCTS)
    return all(_suits(step, varying, place < first) for place, step in enumerate(on_rows))


def suits_matrix_units(program: Program) -> bool:
    """Whether it has a product in bfloat16, and none that an `Interpreter` could not isolate."""
    steps = list(program.body.walk())
    types = [step.output_types[0].dtype for step in steps if step.kind in PRODUCTS]
    return (
        jnp.bfloat16 in types
        and all(jnp.issubdtype(dtype, jnp.floating) for dtype in types)  # Others get slower.
        and program.is_plain
        and not any(step.kind is Kind.SOLVER for step in steps)
    )


def isolates_itself(program: Program) -> bool:
    """Whether it has only dense products, and its own barrier after each. Training relies on it."""
    steps = program.body.operations
    made = {step.outputs[0] for step in steps if step.kind is Kind.DOT}
    return (
        not any(step.kinds & {Kind.CONVOLUTION, *REDUCTIONS, *NESTED} for step in steps)
        and all(step.is_barrier for step in steps if any(step.among(made)))
        and program.body.results[0] not in made
    )


@jax.jit
def stays_finite(program: Program, largest_input: jax.Array) -> jax.Array:
    """Whether no value can overflow, by bounds on their sizes, channel by channel."""
    varying, program = program.varying(), unpair(program)
    constants = Interpreter().values(program, {}, without=varying)
    bounds = {program.body.inputs[0]: largest_input}
    for step in program.body.operations:
        if not varying.isdisjoint(step.outputs):
            sizes = [
                fetch(bounds, x) if varies else jnp.abs(fetch(constants, x))
                for x, varies in zip(step.operands, step.among(varying), strict=True)
            ]
            bounds[step.outputs[0]] = _bound(step, [size.astype(jnp.float32) for size in sizes])
    return jnp.stack([(bound < _LARGEST).all() for bound in bounds.values()]).all()


def _suits(step: Step, varying: set[Variable], before_products: bool) -> bool:
    if not step.is_float32:
        return False
    avals, output = step.operand_types, step.output_types[0]
    params, varies = step.params, step.among(varying)
    match step.kind:
        case Kind.CONVOLUTION:
            axes, rank = params["dimension_numbers"], output.ndim
            channels_last = axes.lhs_spec == axes.out_spec == (0, rank - 1, *range(1, rank - 1))
            return channels_last and not varies[1] and params["batch_group_count"] == 1
        case Kind.DOT:
            dense = (((avals[0].ndim - 1,), (0,)), ((), ()))
            return params["dimension_numbers"] == dense and avals[1].ndim == 2 and not varies[1]
        case Kind.ADD | Kind.SUBTRACT | Kind.MAX if all(varies):
            return avals[0].shape == avals[1].shape
        case kind if kind in _BINARY and not all(varies):
            rows, constant = avals if varies[0] else avals[::-1]
            suits = constant.size == 1 if kind is Kind.MAX else _by_channel(constant)
            divides_by_rows = kind is Kind.DIVIDE and varies[1]
            return rows.shape == output.shape and (suits or before_products) and not divides_by_rows
        case Kind.WINDOW_MAX | Kind.WINDOW_SUM:  # A window of padding alone is infinite.
            sides = zip(params["padding"], params["window_dimensions"], strict=True)
            undilated = {*params["base_dilation"], *params["window_dilation"]} == {1}
            return undilated and all(max(padding) < window for padding, window in sides)
        case Kind.RESHAPE:
            return params["dimensions"] is None
    return step.kind in (Kind.AXIS_SUM, Kind.AXIS_MAX, Kind.SLICE, Kind.SQUEEZE)


def _by_channel(array: ShapedArray | jax.Array) -> bool:
    return math.prod(array.shape[:-1]) == 1


def _bound(step: Step, sizes: list[jax.Array]) -> jax.Array:
    """A bound on the size of a step's output, from bounds on the sizes of its operands.

    A NaN among them becomes infinity first, so that no maximum can drop it.
    """
    sizes = [sizes[0], 1 / sizes[1]] if step.kind is Kind.DIVIDE else sizes
    sizes = [jnp.where(jnp.isnan(size), jnp.inf, size) for size in sizes]
    params = step.params
    if step.kind in PRODUCTS:
        axes = params["dimension_numbers"].rhs_spec[:2] if step.kind is Kind.CONVOLUTION else (1, 0)
        kernel = jnp.moveaxis(sizes[1], axes, (0, 1))
        gains = kernel.reshape(*kernel.shape[:2], -1).sum(2)  # [outputs, inputs]
        inputs = sizes[0] if sizes[0].shape == gains.shape[1:] else sizes[0].max()
        return (gains * jnp.broadcast_to(jnp.maximum(inputs, 1), gains.shape)).sum(1)
    if step.kind in _BINARY:
        first, second = jnp.broadcast_arrays(
            *(jnp.ravel(size if _by_channel(size) else size.max()) for size in sizes)
        )
        return first * second if step.kind in (Kind.MULTIPLY, Kind.DIVIDE) else first + second
    if step.kind in (Kind.AXIS_SUM, Kind.WINDOW_SUM):
        shape = step.operand_types[0].shape
        terms = params.get("window_dimensions") or [shape[axis] for axis in params["axes"]]
        return sizes[0].max() * math.prod(terms)
    return sizes[0].max()
