"""From the caller's model to a `Program`: tracing, and errors that name the cause.

A model that fails to trace is tried in the ways that its author may have meant, such as on the
whole of `inputs` as one input. If one of those works, the error says so.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import errors

from smoothjax._program.building import flatten
from smoothjax._program.caches import afresh, tidy
from smoothjax._program.foreign import ForeignError, own_error
from smoothjax._program.modules import Model
from smoothjax._program.program import Program
from smoothjax._validation import Context

Shaped = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def trace_model(
    model: Model,
    inputs: Shaped,
    rows: int,
    context: Context = None,
    check: Callable[[tuple[int, ...], int], None] = lambda shape, rows: None,
) -> Program:
    """Traces the model on `rows` copies of an input. `model` is already in evaluation mode.

    Args:
        check: Raises `ValueError` unless the outputs of so many rows may have this shape.
    """

    def trace(model: Model, shape: tuple[int, ...]) -> Program:
        batch = jax.ShapeDtypeStruct((rows, *shape), inputs.dtype)
        rows_of_context = jax.tree.map(lambda array: _rows_like(array, rows), context)
        program = _trace(model, batch, rows_of_context)
        check(program.output.shape, rows)
        return program

    def works(model: Model, shape: tuple[int, ...]) -> bool:
        try:
            trace(model, shape)
        except Exception:
            return False
        return True

    try:
        return trace(model, inputs.shape[1:])
    except (TypeError, ValueError) as error:
        if own_error(error) is error:
            raise
        if works(model, inputs.shape):
            raise ValueError(
                f"`inputs` has shape {inputs.shape}, which the model treats as a single input. If "
                "it is one, add a batch axis with `x[None]`. If instead the model has captured an "
                "array of that shape, pass that array with a row for each input as `context=`."
            ) from error
        if works(jax.vmap(model), inputs.shape[1:]):
            raise type(error)(
                f"{error} The model does work on one input without a batch axis. If it is written "
                "for single inputs, as Equinox modules are, pass `jax.vmap(model)`."
            ) from error.__cause__
        raise


def call_model(model: Model, rows: jax.Array, context: Context) -> Any:
    """A model gets a second argument only if there is context."""
    return model(rows) if context is None else model(rows, context)


def _rows_like(array: Shaped, rows: int) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct((rows, *array.shape[1:]), dtype)


def _trace(model: Model, rows: jax.ShapeDtypeStruct, context: Context) -> Program:
    try:
        trace = jax.make_jaxpr(functools.partial(call_model, model), return_shape=True)
        with afresh():
            closed, output = trace(rows, context)
    except errors.TraceContextError as error:
        raise TypeError(
            "`model` changes the state of an NNX module that it has captured. If BatchNorm or "
            "Dropout is in training mode, call `.eval()` on the module first. If the module has "
            "random keys or uses `nnx.jit`, pass the NNX module itself. To call it through a "
            "`function(module, x)`, pass `jax.tree_util.Partial(function, module)`, with no "
            "`jax.jit` around the function."
        ) from error
    except (errors.ModifyScopeVariableError, errors.InvalidRngError) as error:
        raise TypeError(
            "`model` is a Linen module in training mode: it updates BatchNorm's statistics or "
            "draws Dropout's masks. Call it with `train=False`, or whatever turns those off, as in "
            "`jax.tree_util.Partial(net.apply, variables, train=False)`."
        ) from error
    except ForeignError:
        raise
    except Exception as error:
        if own_error(error) is error:  # JAX is not the cause.
            raise
        reason = str(error).partition("\n")[0]
        raise TypeError(
            f"JAX cannot trace `model` on a batch of shape {rows.shape}. "
            f"{_advice(error, reason, context)} {type(error).__name__}: {reason}"
        ) from error
    if not isinstance(output, jax.ShapeDtypeStruct) or output.dtype.kind == "c":
        raise TypeError(f"`model` must return one array of real numbers, but returns {output}.")
    program = flatten(closed, jax.ShapeDtypeStruct(output.shape, output.dtype))
    concrete = (weight for weight in program.weights if not isinstance(weight, jax.core.Tracer))
    tidy(sum(weight.nbytes for weight in concrete))
    return program


def _advice(error: Exception, reason: str, context: Context) -> str:
    """The likeliest cure, judged by the first line of the model's own error."""
    if "positional argument" in reason:
        return "The model is called with a second argument only if `context=` is passed."
    needs_values = isinstance(error, jax.errors.JAXTypeError)  # Its text has a shape too.
    if "shape" in reason and not needs_values:
        return (
            "Check that the model takes inputs of this size, with their axes in this order. It "
            "must also take any number of rows, so pass any array that has a row for each input "
            "as `context=`."
        )
    second = "" if context is None else " and the rows of `context` as a second argument"
    return (
        f"It must take that shape{second}, and use `jax.numpy` instead of NumPy, PyTorch or `if` "
        "on values. A PyTorch module needs `from_torch`, and NumPy code `from_function`."
    )
