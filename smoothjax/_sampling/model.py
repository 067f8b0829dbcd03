"""From the caller's model to a `Program`: evaluation mode, tracing and clear errors."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, linen, nnx

from smoothjax._sampling.program import Program, flatten
from smoothjax._sampling.tally import Tally, Votes
from smoothjax._validation import Context

Model = Callable[..., Any]  # Of a batch of rows, and of their context if there is any.
Shaped = jax.Array | np.ndarray | jax.ShapeDtypeStruct
_VOTES = Votes()


def evaluation_copy(model: Model) -> Model:
    """Copies every NNX module that the model exposes, with BatchNorm and Dropout frozen."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, nnx.Module):
            module = nnx.clone(leaf)
            module.eval()
            return module
        if inspect.ismethod(leaf) and isinstance(leaf.__self__, nnx.Module):
            return types.MethodType(leaf.__func__, convert(leaf.__self__))
        # Tracing would bake a NumPy scalar into the program, and a new one would recompile.
        return jnp.asarray(leaf) if isinstance(leaf, np.floating) else leaf

    if isinstance(model, linen.Module) and model.scope is None:
        raise TypeError(
            "`model` is a Linen module without its variables. "
            "Pass `jax.tree_util.Partial(net.apply, variables)`, with `train=False` if it has that."
        )
    if not callable(model):
        raise TypeError(f"`model` must be a function from a batch to its outputs, not {model!r}.")
    return jax.tree.map(convert, model, is_leaf=lambda leaf: isinstance(leaf, nnx.Module))


def trace_model(
    model: Model, inputs: Shaped, rows: int, context: Context = None, tally: Tally = _VOTES
) -> Program:
    """Traces the model on `rows` copies of an input. `model` is already in evaluation mode."""

    def trace(shape: tuple[int, ...]) -> Program:
        batch = jax.ShapeDtypeStruct((rows, *shape), inputs.dtype)
        program = _trace(model, batch, jax.tree.map(lambda x: _rows_like(x, rows), context))
        tally.check(program.output.shape, rows)
        return program

    try:
        return trace(inputs.shape[1:])
    except (TypeError, ValueError) as error:
        try:
            trace(inputs.shape)
        except (TypeError, ValueError):
            raise error from error.__cause__
        raise ValueError(
            f"`inputs` has shape {inputs.shape}, which the model takes for a single input. "
            "Add the batch axis: `x[None]`."
        ) from error


def call_model(model: Model, rows: jax.Array, context: Context) -> Any:
    """A model gets a second argument only if there is context."""
    return model(rows) if context is None else model(rows, context)


def _rows_like(array: Shaped, rows: int) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct((rows, *array.shape[1:]), dtype)


def _trace(model: Model, rows: jax.ShapeDtypeStruct, context: Context) -> Program:
    try:
        # A new function defeats JAX's cache of traces, which would hold on to old weights.
        trace = jax.make_jaxpr(lambda *both: call_model(model, *both), return_shape=True)
        closed, output = trace(rows, context)
    except errors.TraceContextError as error:
        raise TypeError(
            "`model` changes its own state when called, as BatchNorm and Dropout do in training "
            "mode. Pass the NNX module itself, or call `.eval()` on it before wrapping it."
        ) from error
    except Exception as error:
        reason = str(error).partition("\n")[0]
        second = "" if context is None else " and the rows of `context` as a second argument"
        raise TypeError(
            f"JAX cannot trace `model` on a batch of shape {rows.shape}. It must take that "
            f"shape{second}, and use `jax.numpy` instead of NumPy, PyTorch or `if` on values. "
            f"{type(error).__name__}: {reason}"
        ) from error
    if not isinstance(output, jax.ShapeDtypeStruct) or output.dtype.kind == "c":
        raise TypeError(f"`model` must return one array of real numbers, but returns {output}.")
    return flatten(closed, jax.ShapeDtypeStruct(output.shape, output.dtype))
