"""A proof that no overflow can become a vote, in a network whose ReLUs may drop a NaN.

A library that joins a ReLU to a convolution may turn a NaN into 0. In the networks that
`suits_onednn` lets through, only an overflow or a bad weight can make a NaN. So a bound on the size
of each value is carried through the network, with one number for each channel where that is easy.

The bound gains a factor of 10 to 100 in each layer, so a deep network fails it though it is far
from overflow. Such a network gets *gauges*. Every few layers, a gauge reads the largest entry of
one value in each row, as the model runs. A row in which any gauge reads more than `CEILING` gets
outputs of NaN. The bound may then go on from `CEILING` after each gauge.

Why that is sound. Take one row, and go through the steps in their order, up to and with the first
gauge that reads more than the ceiling, or to the end if none does.

1. Each value so far is within its bound. The input is, since the noise and the accepted inputs are
   bounded. A step's output is if its operands are, since `_bound` only grows with theirs. And a
   gauged value that has passed is also within the ceiling, which is all that later bounds assume.
   Other rows have no part in this, since the program has been proved to keep its rows apart.
2. `what_stays_finite` has found every bound below `_LARGEST`, and for a gauged value that is the
   bound *before* the ceiling applies. So nothing has overflowed yet, and no NaN has arisen. In
   particular each gauge so far has read a true value, and not what a ReLU has left of a NaN.
3. If no gauge reads too much, that covers the whole row. Otherwise later values may be anything,
   later readings too. But the first verdict is a boolean that stays true, and the outputs are NaN.

`fold` comes after this, and changes which values exist. The bound of a product is at least 1 and
takes its inputs as at least 1. So the bound at the end of a folded chain also covers the product of
its scales, the scaled kernel, the bias, and each partial sum in any order. `_LARGEST` leaves a
factor of 256 for rounding, and for what a library computes on the way.

A row above the ceiling may well be finite. So that it keeps its vote, `Compilation.run` computes
such a row again, unfolded and with each product kept apart from its ReLU.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._program.interpreter import compute_values, fetch
from smoothjax._program.parameters import ConvolutionStep, terms_of
from smoothjax._program.primitives import PRODUCTS, Kind
from smoothjax._program.program import Program, Step, last_uses
from smoothjax._program.rewriting import Editor, Value, rewrite
from smoothjax._program.signature import Variable

ARITHMETIC = {Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE, Kind.MAX}
_LARGEST = 2.0**120  # A little below the largest float32.
CEILING = 2.0**40  # Far above what trained networks compute.
_PRODUCTS_PER_GAUGE = 9  # Each may then raise the bound about 400 times.


class Finite(NamedTuple):
    """Whether no value can overflow unseen: in the program as it is, and after `add_gauges`."""

    as_it_is: jax.Array
    with_gauges: jax.Array


@jax.jit
def what_stays_finite(program: Program, largest_input: jax.Array) -> Finite:
    """The program must be one that `suits_onednn`, and be proved to keep its rows apart."""
    # Without gauges, it is as if their ceiling were infinite.
    ceilings = jnp.array([jnp.inf, CEILING], jnp.float32)
    return Finite(*jax.vmap(_stays_finite, (None, None, 0))(program, largest_input, ceilings))


def add_gauges(program: Program) -> Program:
    """The same function, but with outputs of NaN for a row in which a gauge reads too much."""
    gauged = _gauged(program)
    verdicts: list[Value] = []

    def rule(editor: Editor, step: Step) -> Sequence[Value]:
        outputs = editor.keep(step)
        if not gauged.isdisjoint(step.outputs):
            value, verdict = editor.call(_read_gauge, *outputs)
            outputs = [value]
            verdicts.append(verdict)
        if verdicts and _gives_the_result(step, program):
            return editor.call(_void_where_any, *outputs, *verdicts)
        return outputs

    return rewrite(program, rule)


def varies_by_channel_alone(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape has one entry, or one for each index of the last axis."""
    return math.prod(shape[:-1]) == 1


def _gauged(program: Program) -> set[Variable]:
    """The values that get a gauge. They depend on the operations alone, and not on the weights.

    Each is the only value of the rows that is still needed at that point, as between two residual
    blocks, and goes into a product. So it is in memory anyway, and no fusion is lost.
    """
    varying = program.varying()
    steps = [step for step in program.body.operations if not varying.isdisjoint(step.outputs)]
    last_use = last_uses(steps)
    multiplied = {step.operands[0] for step in steps if step.kind in PRODUCTS}

    gauged = set()
    needed = set(program.body.inputs)
    products = 0
    for place, step in enumerate(steps):
        if _gives_the_result(step, program):  # Nothing after it can reach a vote.
            break
        (output,) = step.outputs
        needed = {value for value in (*needed, output) if last_use.get(value, place) > place}
        if step.kind in PRODUCTS:
            products += 1
        # No step of such a program reorders axes, so a first axis of this length is the rows'.
        has_rows_first = step.output_types[0].shape[:1] == (program.rows,)
        is_suited = needed == {output} and output in multiplied and has_rows_first
        if is_suited and products >= _PRODUCTS_PER_GAUGE:
            gauged.add(output)
            products = 0
    return gauged


def _gives_the_result(step: Step, program: Program) -> bool:
    (result,) = program.body.results
    return isinstance(result, Variable) and result in step.outputs


def _read_gauge(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same value, and whether each row of it is above the ceiling."""
    sizes = jnp.abs(value).reshape(len(value), -1)
    # A CPU reduces an axis several times as slowly as it takes the maximum of its pieces.
    pieces = jnp.split(sizes, math.gcd(sizes.shape[1], 32), axis=1)
    is_above = functools.reduce(jnp.maximum, pieces).max(1, initial=0) > CEILING
    # Without the barrier, XLA reads all gauges at the end, and keeps their values until then.
    return jax.lax.optimization_barrier((value, is_above))


def _void_where_any(outputs: jax.Array, *verdicts: jax.Array) -> jax.Array:
    is_void = jnp.stack(verdicts).any(0)
    return jnp.where(jnp.expand_dims(is_void, range(1, outputs.ndim)), jnp.nan, outputs)


def _stays_finite(program: Program, largest_input: jax.Array, ceiling: jax.Array) -> jax.Array:
    varying = program.varying()
    gauged = _gauged(program)
    constants = compute_values(program, {}, without=varying)
    bounds = {program.body.inputs[0]: largest_input}
    before_gauges = [largest_input]
    for step in program.body.operations:
        if varying.isdisjoint(step.outputs):
            continue
        sizes = [
            fetch(bounds, operand) if varies else jnp.abs(fetch(constants, operand))
            for operand, varies in zip(step.operands, step.among(varying), strict=True)
        ]
        bound = _bound(step, [size.astype(jnp.float32) for size in sizes])
        before_gauges.append(bound)
        (output,) = step.outputs
        bounds[output] = jnp.minimum(bound, ceiling) if output in gauged else bound
    # A NaN fails the comparison too.
    return (jnp.concatenate([jnp.ravel(bound) for bound in before_gauges]) < _LARGEST).all()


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
        output_axis, input_axis, *window = ConvolutionStep.of(step).axes.kernel
        gains = kernel.sum(window)
        if output_axis < input_axis:
            gains = gains.T
    else:
        gains = kernel
    if inputs.shape != gains.shape[:1]:  # The gains are [inputs, outputs].
        inputs = inputs.max()
    # Both ones are for the sake of folding, as the top of this file explains.
    return (gains * jnp.maximum(inputs, 1).reshape(-1, 1)).sum(0) + 1


def _for_each_channel(size: jax.Array) -> jax.Array:
    return jnp.ravel(size if varies_by_channel_alone(size.shape) else size.max())
