"""A program as JSON and named arrays, for checkpoints.

A step is stored as a call of a public function of `jax.lax`, with its arguments by name. JAX keeps
those the same from release to release, as it does not keep its primitives' parameters. Only the
functions that are listed here can be called, so reading a file runs none of its code.

A step is `[name, operands, arguments]`. An operand is the number of an earlier value, where the
inputs come first. Or it is the name of an array, or a literal as `[type, value]`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smoothjax._program.building import flatten
from smoothjax._program.parameters import without_mesh
from smoothjax._program.program import Load, Program, Step
from smoothjax._program.signature import Operand, Variable

Tensors = Mapping[str, Any]


class NotStorable(TypeError):
    """The program has a step that cannot be stored. The message is its name."""


class _Call(NamedTuple):
    """How to make a step: the function, and which of the primitive's parameters it takes."""

    function: Callable[..., Any]
    arguments: tuple[str, ...] = ()


def _pooling(reduction: Callable, start: float) -> _Call:
    def pool(x: jax.Array, **window: Any) -> jax.Array:
        return lax.reduce_window(x, np.array(start, x.dtype), reduction, **window)

    names = "window_dimensions window_strides padding base_dilation window_dilation"
    return _Call(pool, tuple(names.split()))


def _convolve(x: jax.Array, kernel: jax.Array, dimension_numbers: Any, **others: Any) -> jax.Array:
    numbers = lax.ConvDimensionNumbers(*dimension_numbers)
    return lax.conv_general_dilated(x, kernel, dimension_numbers=numbers, **others)


def _gather(x: jax.Array, indices: jax.Array, dimension_numbers: Any, **others: Any) -> jax.Array:
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)
    return lax.gather(x, indices, numbers, **others)


def _round(x: jax.Array, rounding_method: int) -> jax.Array:
    return lax.round(x, lax.RoundingMethod(rounding_method))


_WITHOUT_ARGUMENTS = """
    abs acos add asin atan atan2 cbrt ceil clamp cos cosh div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt is_finite le log log1p logistic lt max min mul ne neg pow rem rsqrt select_n sign
    sin sinh sqrt square sub tan tanh
"""
_WITH_ARGUMENTS = {
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "shape broadcast_dimensions",
    "convert_element_type": "new_dtype",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "integer_pow": "y",
    "pad": "padding_config",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reshape": "new_sizes dimensions",
    "rev": "dimensions",
    "slice": "start_indices limit_indices strides",
    "split": "sizes axis",
    "squeeze": "dimensions",
    "top_k": "k axis",
    "transpose": "permutation",
    **dict.fromkeys(["cummax", "cummin", "cumprod", "cumsum"], "axis reverse"),
    **dict.fromkeys(["reduce_and", "reduce_max", "reduce_min", "reduce_or"], "axes"),
    **dict.fromkeys(["reduce_prod", "reduce_sum"], "axes"),
}
_CONVOLUTION = """
    window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count
    batch_group_count precision preferred_element_type
"""
_GATHER = "dimension_numbers slice_sizes unique_indices indices_are_sorted mode fill_value"
_CALLS: dict[str, _Call] = {
    **{name: _Call(getattr(lax, name)) for name in _WITHOUT_ARGUMENTS.split()},
    **{name: _Call(getattr(lax, f"bitwise_{name}")) for name in ("and", "not", "or", "xor")},
    **{
        name: _Call(getattr(lax, name), tuple(arguments.split()))
        for name, arguments in _WITH_ARGUMENTS.items()
    },
    "argmax": _Call(
        lambda x, axes, index_dtype: lax.argmax(x, axes[0], index_dtype), ("axes", "index_dtype")
    ),
    "concatenate": _Call(
        lambda *parts, dimension: lax.concatenate(parts, dimension), ("dimension",)
    ),
    "conv_general_dilated": _Call(_convolve, tuple(_CONVOLUTION.split())),
    "dynamic_slice": _Call(
        lambda x, *starts, slice_sizes: lax.dynamic_slice(
            x, starts, slice_sizes, allow_negative_indices=False
        ),
        ("slice_sizes",),
    ),
    "gather": _Call(_gather, tuple(_GATHER.split())),
    "optimization_barrier": _Call(lambda *values: lax.optimization_barrier(values)),
    "reduce_window_max": _pooling(lax.max, -np.inf),
    "reduce_window_min": _pooling(lax.min, np.inf),
    "reduce_window_sum": _pooling(lax.add, 0),
    "round": _Call(_round, ("rounding_method",)),
    "stack": _Call(lambda *parts, axis: jnp.stack(parts, axis), ("axis",)),
    "tile": _Call(jnp.tile, ("reps",)),
    "unstack": _Call(jnp.unstack, ("axis",)),
}


def to_stored(program: Program) -> tuple[dict[str, Any], dict[str, Any]]:
    """The program's description, and the arrays that it names."""
    tensors = {}
    known: dict[Variable, int | str] = {name: n for n, name in enumerate(program.body.inputs)}
    count = len(known)

    def reference(operand: Operand) -> object:
        if isinstance(operand, Variable):
            return known[operand]
        return [jax.typeof(operand).dtype.name, np.asarray(operand).tolist()]

    steps = []
    for step in program.body.steps:
        if isinstance(step, Load):
            name = f"weights.{step.weight}"
            known[step.output] = name
            tensors[name] = program.weights[step.weight]
            continue
        steps.append([step.signature.name, list(map(reference, step.operands)), _arguments(step)])
        for output in step.outputs:
            known[output] = count
            count += 1
    return {"steps": steps, "result": reference(program.body.results[0])}, tensors


def from_stored(
    description: Mapping[str, Any], tensors: Tensors, inputs: Sequence[jax.ShapeDtypeStruct]
) -> Program:
    """Traces the described steps on inputs of these types. JAX checks that they fit together."""
    weights = {name: jnp.asarray(tensor) for name, tensor in tensors.items()}
    run = functools.partial(_run, description, weights)
    code, output = jax.make_jaxpr(run, return_shape=True)(*inputs)
    return flatten(code, jax.ShapeDtypeStruct(output.shape, output.dtype))


def as_if_loaded(program: Program, inputs: Sequence[jax.ShapeDtypeStruct]) -> Program:
    """The program as it would come back from a file, so that a log takes the two for one model."""
    try:
        return from_stored(*to_stored(program), inputs)
    except NotStorable:
        return program


def _arguments(step: Step) -> dict[str, Any]:
    name = step.signature.name
    if name not in _CALLS or not step.is_plain:
        raise NotStorable(name)
    params = without_mesh(step)
    params.pop("weak_type", None)  # It guides the tracing of later steps, which is done.
    wanted = _CALLS[name].arguments
    if any(value is not None for key, value in params.items() if key not in wanted):
        raise NotStorable(name)
    return {key: _to_json(params[key], name) for key in wanted if params.get(key) is not None}


def _to_json(value: Any, step_name: str) -> Any:
    if type(value) in (tuple, list, lax.ConvDimensionNumbers, lax.GatherDimensionNumbers):
        return [_to_json(part, step_name) for part in value]
    if isinstance(value, lax.Precision | lax.GatherScatterMode):
        return value.name.lower().replace("fill_or_drop", "fill")  # As `jax.lax` spells them.
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, bool | int | float | np.generic):
        return np.asarray(value).item()
    raise NotStorable(step_name)


def _from_json(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_from_json(key, part) for part in value)
    return jnp.dtype(value) if key.endswith(("_dtype", "_type")) else value


def _run(description: Mapping[str, Any], weights: Tensors, *inputs: jax.Array) -> jax.Array:
    values = list(inputs)

    def operand(reference: Any) -> Any:
        if isinstance(reference, list):
            dtype, value = reference
            return np.array(value, jnp.dtype(dtype))
        return weights[reference] if isinstance(reference, str) else values[reference]

    for name, references, stored in description["steps"]:
        if name not in _CALLS or not stored.keys() <= set(_CALLS[name].arguments):
            raise ValueError(f"this release has no step {name!r:.40} with {list(stored)!s:.80}.")
        arguments = {key: _from_json(key, value) for key, value in stored.items()}
        values += jax.tree.leaves(_CALLS[name].function(*map(operand, references), **arguments))
    return operand(description["result"])
