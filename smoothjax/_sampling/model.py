"""From the caller's model to a `Program`: evaluation mode, tracing and clear errors."""

import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, linen, nnx

from smoothjax._sampling.program import Program, flatten

Model = Callable[[jax.Array], Any]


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


def trace_model(model: Model, inputs: Any, rows: int, *, classifier: bool = True) -> Program:
    """Traces the model on `rows` copies of an input. `model` is already in evaluation mode."""
    try:
        return _trace(model, (rows, *inputs.shape[1:]), inputs.dtype, classifier)
    except (TypeError, ValueError) as error:
        try:
            _trace(model, (rows, *inputs.shape), inputs.dtype, classifier)
        except (TypeError, ValueError):
            raise error from error.__cause__
        raise ValueError(
            f"`inputs` has shape {inputs.shape}, which the model takes for a single input. "
            "Add the batch axis: `x[None]`."
        ) from error


def check_logits(shape: tuple[int, ...], rows: int) -> None:
    """Requires a score for each of two or more classes in each row."""
    if shape in ((rows,), (rows, 1)):
        raise ValueError(
            "`model` returns one number for each input, but must return a logit for each class. "
            "For a binary score `s`, return `jnp.stack([-s, s], axis=-1)`."
        )
    if len(shape) != 2 or shape[0] != rows or not shape[1]:
        raise ValueError(
            f"`model` must return logits shaped [batch, classes], but for a batch of {rows} "
            f"returns {shape}."
        )


def _trace(model: Model, shape: tuple[int, ...], dtype: Any, classifier: bool) -> Program:
    try:
        # A new lambda defeats JAX's cache of traces, which would hold on to old weights.
        trace = jax.make_jaxpr(lambda rows: model(rows), return_shape=True)
        closed, output = trace(jax.ShapeDtypeStruct(shape, dtype))
    except errors.TraceContextError as error:
        raise TypeError(
            "`model` changes its own state when called, as BatchNorm and Dropout do in training "
            "mode. Pass the NNX module itself, or call `.eval()` on it before wrapping it."
        ) from error
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(
            f"JAX cannot trace `model` on a batch of shape {shape}. It must take that shape, and "
            f"use `jax.numpy` instead of NumPy, PyTorch or `if` on values. "
            f"{type(error).__name__}: {reason}"
        ) from error
    if not isinstance(output, jax.ShapeDtypeStruct) or output.dtype.kind == "c":
        raise TypeError(f"`model` must return one array of real numbers, but returns {output}.")
    if classifier:
        check_logits(output.shape, shape[0])
    elif output.shape[:1] != shape[:1] or not math.prod(output.shape):
        raise ValueError(
            f"`fn` must return an array shaped [batch, ...], but for a batch of {shape[0]} "
            f"returns {output.shape}."
        )
    return flatten(closed, jax.ShapeDtypeStruct(output.shape, output.dtype))
