"""The checks of arguments that many public functions share.

Shapes and types are always checked. Values are checked where they are concrete, and pass where
they are traced, so each check is safe under `jit`, `vmap` and `grad`.
"""

import importlib
import numbers
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

MAX_COUNT = 2**31 - 1
_LIBRARIES = "smoothjax", "jax", "flax", "contextlib"

Numbers = ArrayLike | Sequence[float]  # Settings, unlike data, may come as a list.
Context = Any  # A pytree of arrays, each with a row for each input, or None.


def warn(message: str) -> None:
    """Warns at the line of the caller's code that called the library."""
    level = 1
    for depth, (frame, _) in enumerate(traceback.walk_stack(sys._getframe()), start=1):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES:
            level = depth
            break
    warnings.warn(message, stacklevel=level)


def is_traced(*values: Any) -> bool:
    """Whether any leaf of the values is unknown until a JAX transformation runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_compiling() -> bool:
    """Whether the caller's code is being compiled, as under `jit`. Even constants are traced."""
    return is_traced(jax.lax.iota(jnp.int32, 1))


def is_key(array: object) -> bool:
    """Whether it is an array of typed random keys."""
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_float(value: Any) -> jax.Array:
    """Converts to a JAX array of float32 or wider."""
    array = jnp.asarray(value)
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def from_tensor(value: Any) -> Any:
    """A PyTorch tensor, of any type and on any device, as a NumPy array. Other values pass."""
    # PyTorch is never imported here. Whoever has a tensor has imported it already.
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    if not issubclass(type(value), tensor_type):
        return value
    if str(value.dtype).startswith(("torch.bfloat", "torch.float8")):  # NumPy lacks these.
        value = value.float()
    return value.numpy(force=True)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> None:
    """Requires every entry to be finite and positive, in float32 too."""
    if is_traced(value):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "iufV":  # V is how NumPy sees bfloat16.
        raise TypeError(f"`{name}` must be a number or an array of numbers, not {value!r}.")
    array = array.astype(float)
    limits = np.finfo(np.float32)
    least = 0 if or_zero else limits.tiny
    if not np.all((array >= least) & (array <= limits.max)):  # NaN fails both.
        sign = "zero or positive" if or_zero else "positive"
        raise ValueError(f"`{name}` must be {sign} and finite, but is {value}.")


def check_count(name: str, value: Any, *, minimum: int = 1) -> int:
    """Requires a concrete integer that fits int32."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"`{name}` must be a Python integer, such as 100_000, not {value!r}. "
            "Under `jax.jit`, make it a static argument."
        )
    if not minimum <= int(value) <= MAX_COUNT:
        raise ValueError(f"`{name}` must be from {minimum} to {MAX_COUNT} (int32), not {value}.")
    return int(value)


def check_radius(radius: ArrayLike) -> jax.Array | np.ndarray:
    """Requires one radius. A concrete one stays so under `jit`, where it can then be checked."""
    check_positive("radius", radius, or_zero=True)
    if np.ndim(radius):
        raise ValueError("`radius` must be a scalar. For several, use `jax.vmap`.")
    if is_traced(radius):
        return jnp.asarray(radius, np.float32)
    return np.asarray(radius, np.float32)


def check_inputs(inputs: Any, *, integers: bool = False) -> jax.Array:
    """Requires a batch of floats, or perhaps of `integers`, and widens it to 32 bits at least."""
    inputs = from_tensor(inputs)
    check_one_array(inputs)
    check_no_wrapping("`inputs`", inputs)
    array = inputs if isinstance(inputs, jax.Array) else jnp.asarray(inputs)
    check_batch(array, integers=integers)
    return array.astype(input_type(array.dtype))


def check_no_wrapping(name: str, values: Any) -> None:
    """Refuses 64-bit integers that JAX would silently turn into others."""
    if isinstance(values, jax.Array) or not str(getattr(values, "dtype", "")).endswith("int64"):
        return
    array = np.asarray(values)
    lost = array[array != array.astype(input_type(array.dtype))]
    if len(lost):
        raise ValueError(
            f"{name} holds {lost[0]}, which does not fit 32 bits. Number such values from 0, or "
            "turn on `jax_enable_x64`."
        )


def input_type(dtype: Any) -> np.dtype:
    """The type in which the model gets inputs of this one."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.int32 if jnp.issubdtype(dtype, jnp.integer) else np.float32)


def check_one_array(inputs: Any) -> None:
    """Refuses several arrays in a dict or a tuple. A tuple of alike rows counts as one array."""
    several = isinstance(inputs, Mapping)
    if isinstance(inputs, tuple):
        arrays = [part for part in inputs if hasattr(part, "dtype")]
        forms = {(part.shape, part.dtype.kind == "f") for part in arrays}
        several = len(forms) > 1
    if several:
        raise TypeError(
            f"`inputs` must be one array, not a {type(inputs).__name__} of arrays. Pass the array "
            "that gets noise as `inputs` and the others as `context=`: the model is then called "
            "as `model(noisy, context)`."
        )


def check_context(context: Context, num_inputs: int) -> Context:
    """Requires a row for each input in every array. Lists become arrays, and none is moved."""

    def holds_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def check(path: tuple, leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(from_tensor(leaf))
        name = f"`context{jax.tree_util.keystr(path)}`"
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
            raise TypeError(f"{name} must be an array of numbers, not of {array.dtype}.")
        if array.shape[:1] != (num_inputs,):
            raise ValueError(
                f"{name} must have a row for each of the {num_inputs} inputs, but has shape "
                f"{array.shape}. What all inputs have in common belongs inside the model."
            )
        check_no_wrapping(name, array)
        return array

    if isinstance(context, Mapping) and jax.tree_util.all_leaves([context]):
        context = dict(context)  # Such as what a tokenizer returns.
    return jax.tree.map_with_path(check, context, is_leaf=holds_numbers)


def is_allowed(dtype: Any, integers: bool) -> bool:
    """Whether the type is floating point or, if `integers` are allowed, one of those."""
    return jnp.issubdtype(dtype, jnp.floating) or (integers and jnp.issubdtype(dtype, jnp.integer))


def check_batch(inputs: np.ndarray | jax.Array, *, integers: bool = False) -> None:
    """Like `check_inputs`, without moving the data."""
    if not is_allowed(inputs.dtype, integers):
        raise TypeError(
            f"`inputs` must be floating point, not {inputs.dtype}: the noise is in their units. "
            "For 8-bit images, pass `inputs / 255`. Integers, such as tokens, are accepted only "
            "with `Ablation` and `Bands`, and only where no gradient of the inputs is needed."
        )
    if any(map(jax.export.is_symbolic_dim, inputs.shape)):
        raise ValueError(
            "`inputs` needs a fixed shape. Only the number of inputs may be symbolic, and only for "
            "`predict`, `certify` and the like. Otherwise export once for each shape."
        )
    if not inputs.shape:
        raise ValueError("`inputs` needs a leading batch axis. For one input, pass `x[None]`.")


def is_channels_first(shape: Sequence[int]) -> bool:
    """Whether a batch of this shape looks like images `[batch, channels, height, width]`."""
    return len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4


def _concrete_on_host(labels: Any) -> Any:
    """Under `jit`, JAX would trace what is done to a concrete array too. NumPy does not."""
    return labels if is_traced(labels) else np.asarray(from_tensor(labels))


def check_labels(labels: Any, num_inputs: int, num_classes: int | None = None) -> None:
    """Requires one class index for each input."""
    array = _concrete_on_host(labels)
    if array.shape != (num_inputs,):
        raise ValueError(
            f"`labels` must hold one class index for each of the {num_inputs} inputs, "
            f"but has shape {array.shape}."
        )
    if not num_inputs:
        return
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`labels` must be integers, not {array.dtype}. Use `labels.astype(int)`.")
    if is_traced(array):
        return
    if array.min() < 0 or (num_classes is not None and array.max() >= num_classes):
        allowed = "0 or more" if num_classes is None else f"from 0 to {num_classes - 1}"
        raise ValueError(
            f"`labels` must be {allowed}, but run from {array.min()} to {array.max()}."
        )


def is_soft(labels: Any) -> bool:
    """Whether the labels are floats with a column for each class."""
    return np.ndim(labels) == 2 and jnp.issubdtype(getattr(labels, "dtype", int), jnp.floating)


def top_labels(labels: Any, num_classes: int) -> Any:
    """The most probable class of each soft label. Other labels pass."""
    if not is_soft(labels):
        return labels
    if labels.shape[1] != num_classes:
        raise ValueError(
            f"Soft `labels` need a column for each of the {num_classes} classes, not "
            f"{labels.shape[1]}."
        )
    if not is_traced(labels):
        labels = np.asarray(labels, float)
        if not ((labels >= 0).all() and (abs(labels.sum(1) - 1) <= 0.01).all()):
            raise ValueError("Each row of soft `labels` must hold probabilities that sum to 1.")
    return labels.argmax(1)


def as_labels(labels: Any) -> jax.Array | np.ndarray:
    """In int32. Concrete labels stay so under `jit`, where they can then still be checked."""
    if is_traced(labels):
        return jnp.asarray(labels).astype(np.int32)
    return _concrete_on_host(labels).astype(np.int32)


def check_masks(labels: Any, shape: tuple[int, ...], num_classes: int) -> None:
    """Requires a class index, or -1, for each pixel of this shape."""
    array = _concrete_on_host(labels)
    if array.shape != shape or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"`labels` must hold an integer for each pixel, shaped {shape}, but are {array.dtype} "
            f"of shape {array.shape}."
        )
    if is_traced(array) or not array.size:
        return
    if array.min() < -1 or array.max() >= num_classes:
        raise ValueError(
            f"`labels` must be from 0 to {num_classes - 1}, or -1 for a pixel that is to be left "
            f"out, but run from {array.min()} to {array.max()}."
        )


def check_norm(norm: ArrayLike) -> None:
    """Requires one of the three supported norms."""
    if norm not in (1, 2, np.inf):
        raise ValueError(f"`norm` must be 1, 2 or math.inf, not {norm!r}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with smoothjax's `{extra}` extra. "
            f'In a checkout of smoothjax, run: pip install ".[{extra}]"'
        ) from error
