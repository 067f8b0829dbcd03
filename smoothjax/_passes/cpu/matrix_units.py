"""Giving products in bfloat16 to a CPU's matrix units, which only oneDNN uses.

On JAX 0.12.1, XLA hands oneDNN a product together with the bias and the ReLU that follow it. That
ReLU turns a NaN into 0, and a float32 bias is rounded to bfloat16. Barriers keep each product
alone, so that oneDNN only multiplies. See `test_onednn_drops_a_nan` in
`tests/backend/test_workarounds.py`.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._passes.cpu.bfloat16 import stored
from smoothjax._program.parameters import ConvolutionStep
from smoothjax._program.primitives import PRODUCTS, REDUCTIONS, Kind
from smoothjax._program.program import Program, Step, remembered
from smoothjax._program.rewriting import Editor, Value, rewrite


@remembered
def suits_matrix_units(program: Program) -> bool:
    """Whether it has a product in bfloat16, and none that `isolate_products` could not reach."""
    return jnp.bfloat16 in _product_types(program) and can_be_isolated(program)


def can_be_isolated(program: Program) -> bool:
    """Whether `isolate_products` reaches all that oneDNN would take, and all of that is floats."""
    return (
        all(jnp.issubdtype(dtype, jnp.floating) for dtype in _product_types(program))
        and program.is_plain
        and not any(step.kind is Kind.SOLVER for step in program.body.walk())
    )


def _product_types(program: Program) -> list[np.dtype]:
    return [step.output_types[0].dtype for step in program.body.walk() if step.kind in PRODUCTS]


def isolate_products(program: Program) -> Program:
    """The same function, with barriers around each product and after each reduction.

    A reduction gets one because oneDNN would also take a softmax or a layer norm.
    """
    return rewrite(program, _isolating)


def _isolating(editor: Editor, step: Step) -> Sequence[Value]:
    if step.kind in REDUCTIONS:
        return [stored(editor, output) for output in editor.keep(step)]
    if step.kind not in PRODUCTS:
        return editor.keep(step)
    operands = editor.operands(step)
    if _is_grouped_in_bfloat16(step):
        return editor.call(functools.partial(_alone_in_float32, step), *operands)
    (product,) = editor.keep(step, [stored(editor, operand) for operand in operands])
    return [stored(editor, product)]


def _is_grouped_in_bfloat16(step: Step) -> bool:
    return (
        step.kind is Kind.CONVOLUTION
        and ConvolutionStep.of(step).groups_channels
        and step.operand_types[0].dtype == jnp.bfloat16
    )


def _alone_in_float32(step: Step, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """In float32, a grouped convolution has the same products, and is a hundred times as fast."""
    barrier = jax.lax.optimization_barrier
    convolve = dataclasses.replace(ConvolutionStep.of(step), sum_type=None)
    output = convolve(barrier(images.astype(jnp.float32)), barrier(kernel.astype(jnp.float32)))
    return barrier(output).astype(step.output_types[0].dtype)
