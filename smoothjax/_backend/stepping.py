"""How the step of a training is rewritten and compiled for its device.

On a CPU, only oneDNN convolves at full speed or multiplies in bfloat16, and it needs a barrier
round each product. A step that gains from it is traced whole, with its gradients, and goes through
passes as a model does before it is certified.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._backend.tuning import Tuning
from smoothjax._passes.cpu.convolution_gradients import RewriteConvolutions, has_plain_convolution
from smoothjax._passes.cpu.convolutions import pad_beforehand, put_channels_last
from smoothjax._passes.cpu.matrix_units import can_be_isolated, isolate_products, suits_matrix_units
from smoothjax._passes.cpu.options import Options
from smoothjax._passes.cpu.pooling_gradients import rewrite_pooling_gradients
from smoothjax._passes.cpu.sums import sum_by_products
from smoothjax._program.building import flatten
from smoothjax._program.interpreter import run_body
from smoothjax._program.program import Program


class Stepping(NamedTuple):
    """A step, and the options that XLA must be given for it."""

    step: Callable[..., Any]
    options: Options


def choose_stepping(
    step: Callable[..., Any], arguments: tuple, model: Program, tuning: Tuning
) -> Stepping:
    """The fastest form of a step on one device, for arguments of these types."""
    as_it_is = Stepping(step, tuning.options)
    onednn = tuning.matrix_options or tuning.folding_options
    uses_matrix_units = bool(tuning.matrix_options) and suits_matrix_units(model)
    if not (tuning.has_eigen and onednn and (uses_matrix_units or has_plain_convolution(model))):
        return as_it_is

    code, results = jax.make_jaxpr(step, return_shape=True)(*arguments)
    program = flatten(code, jax.ShapeDtypeStruct((), jnp.float32))  # Its body has the results.
    if not can_be_isolated(program):  # The loss or a teacher may do what the model does not.
        return as_it_is
    passes = (
        RewriteConvolutions(in_bfloat16=bool(tuning.matrix_options)),
        put_channels_last,  # For those that the first has left, such as grouped ones.
        pad_beforehand,
        rewrite_pooling_gradients,
        sum_by_products,
        isolate_products,  # Last, since the others write products.
    )
    for one_pass in passes:
        program = one_pass(program)

    def rewritten(*arguments: Any) -> Any:
        leaves = run_body(program, program.body, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return Stepping(rewritten, tuning.options + onednn)
