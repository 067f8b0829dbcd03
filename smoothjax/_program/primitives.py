"""The one table of JAX's primitives, and what can be read from one equation of a jaxpr.

The table gives each primitive a `Kind` and a rule for its axes. Whatever it does not list is
`Kind.UNKNOWN`, which takes the safe path in every analysis. So if a release of JAX renames a
primitive, models that use it get slower and a test fails, but no certificate becomes false.
"""

import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from smoothjax._program import axes, exported
from smoothjax._program.caches import afresh

Equation = core.JaxprEqn
Code = core.Jaxpr | core.ClosedJaxpr


class Kind(enum.IntEnum):
    """What an operation does, as finely as any analysis needs to know."""

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    NEGATE = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    ROUND_MANTISSA = enum.auto()
    DOT = enum.auto()
    CONVOLUTION = enum.auto()
    AXIS_SUM = enum.auto()
    AXIS_MAX = enum.auto()
    AXIS_MIN = enum.auto()
    WINDOW_SUM = enum.auto()
    WINDOW_MAX = enum.auto()
    WINDOW_MIN = enum.auto()
    RUNNING_MAX = enum.auto()
    RUNNING_MIN = enum.auto()
    REDUCTION = enum.auto()  # By a function that it holds.
    RESHAPE = enum.auto()
    SQUEEZE = enum.auto()
    TRANSPOSE = enum.auto()
    SLICE = enum.auto()
    CONCATENATE = enum.auto()
    MERGE = enum.auto()  # Each entry of its output is a copy from one of its operands.
    BARRIER = enum.auto()  # The compiler joins nothing across it.
    TRANSFER = enum.auto()  # It moves its operands to other devices or memory.
    PLACEMENT = enum.auto()  # It only says which devices should hold its operand.
    RANDOM = enum.auto()  # A function of a random key.
    READ = enum.auto()  # Of a `jax.Ref`.
    SOLVER = enum.auto()  # Linear algebra, which the compiler may expand into products.
    OTHER = enum.auto()  # Any other function of its operands alone.
    CALL = enum.auto()  # It only wraps a body, as `jax.jit` does.
    SCAN = enum.auto()
    WHILE = enum.auto()
    COND = enum.auto()
    REPORT = enum.auto()  # It prints, or calls Python code that returns nothing.
    CALLBACK = enum.auto()  # It returns what Python code has computed.
    SHARD_MAP = enum.auto()
    UNKNOWN = enum.auto()


PRODUCTS = {Kind.DOT, Kind.CONVOLUTION}
# Whatever XLA hands to oneDNN has a product or one of these in it.
REDUCTIONS = {Kind.AXIS_SUM, Kind.AXIS_MAX, Kind.WINDOW_SUM, Kind.WINDOW_MAX, Kind.REDUCTION}
IDENTITIES = {Kind.BARRIER, Kind.TRANSFER}  # Each output is its own operand.
CALLBACKS = {Kind.CALLBACK, Kind.REPORT}  # These run Python code, if only to print.
OPAQUE = {Kind.SHARD_MAP, Kind.UNKNOWN}  # No analysis follows a value through these.
WRITES = {"swap", "addupdate"}  # To a `jax.Ref`. Their kind is unknown.

# A kind, the rule for its axes, and its primitives. A primitive is known by JAX's own object, such
# as `jax.lax.add_p`, so a user's that borrows the name stays unknown. Those with a `?` are private
# or not in every release, and can only go by their names.
_ROWS: list[tuple[Kind, axes.Rule, str]] = [
    (Kind.ADD, axes.elementwise, "add"),
    (Kind.SUBTRACT, axes.elementwise, "sub"),
    (Kind.MULTIPLY, axes.elementwise, "mul"),
    (Kind.DIVIDE, axes.elementwise, "div"),
    (Kind.NEGATE, axes.elementwise, "neg"),
    (Kind.MAX, axes.elementwise, "max"),
    (Kind.MIN, axes.elementwise, "min"),
    (Kind.ROUND_MANTISSA, axes.elementwise, "reduce_precision"),
    (Kind.OTHER, axes.elementwise, "add_jaxvals rem abs sign pow integer_pow square sqrt rsqrt"),
    (Kind.OTHER, axes.elementwise, "cbrt floor ceil round nextafter exp exp2 expm1 log log1p"),
    (Kind.OTHER, axes.elementwise, "logistic erf erfc erf_inv lgamma digamma igamma igammac zeta"),
    (Kind.OTHER, axes.elementwise, "polygamma bessel_i0e bessel_i1e regularized_incomplete_beta"),
    (Kind.OTHER, axes.elementwise, "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh"),
    (Kind.OTHER, axes.elementwise, "atanh real imag complex conj eq ne lt le gt ge eq_to lt_to"),
    (Kind.OTHER, axes.elementwise, "le_to is_finite and or xor not clz population_count mulhi"),
    (Kind.OTHER, axes.elementwise, "shift_left shift_right_logical shift_right_arithmetic copy"),
    (Kind.OTHER, axes.elementwise, "convert_element_type stop_gradient name stage pvary? log2?"),
    (Kind.OTHER, axes.elementwise, "clamp one_minus_square? fma? fmuladd?"),
    (Kind.DOT, axes.product, "dot_general"),
    (Kind.CONVOLUTION, axes.convolution, "conv_general_dilated"),
    (Kind.AXIS_SUM, axes.reduce, "reduce_sum"),
    (Kind.AXIS_MAX, axes.reduce, "reduce_max"),
    (Kind.AXIS_MIN, axes.reduce, "reduce_min"),
    (Kind.REDUCTION, axes.reduce, "reduce"),
    (Kind.OTHER, axes.reduce, "reduce_prod reduce_and reduce_or reduce_xor argmax argmin"),
    (Kind.WINDOW_SUM, axes.window, "reduce_window_sum"),
    (Kind.WINDOW_MAX, axes.window, "reduce_window_max"),
    (Kind.WINDOW_MIN, axes.window, "reduce_window_min"),
    (Kind.REDUCTION, axes.window, "reduce_window"),
    (Kind.RUNNING_MAX, axes.along("axis"), "cummax"),
    (Kind.RUNNING_MIN, axes.along("axis"), "cummin"),
    (Kind.OTHER, axes.along("axis"), "cumsum cumprod cumlogsumexp top_k"),
    (Kind.OTHER, axes.along("dimension"), "sort"),
    (Kind.RESHAPE, axes.nowhere, "reshape"),
    (Kind.SQUEEZE, axes.nowhere, "squeeze"),
    (Kind.TRANSPOSE, axes.transpose, "transpose"),
    (Kind.SLICE, axes.static_slice, "slice"),
    (Kind.CONCATENATE, axes.concatenate, "concatenate"),
    (Kind.MERGE, axes.elementwise, "select_n"),
    (Kind.MERGE, axes.pad, "pad"),
    (Kind.MERGE, axes.stack, "stack"),
    (Kind.MERGE, axes.dynamic_slice, "dynamic_update_slice"),
    (Kind.MERGE, axes.scatter, "scatter"),
    (Kind.OTHER, axes.scatter, "scatter_add scatter_sub scatter_mul scatter_min scatter_max"),
    (Kind.OTHER, axes.dynamic_slice, "dynamic_slice"),
    (Kind.OTHER, axes.gather, "gather"),
    (Kind.OTHER, axes.broadcast, "broadcast_in_dim"),
    (Kind.OTHER, axes.bitcast, "bitcast_convert_type"),
    (Kind.OTHER, axes.fft, "fft"),
    (Kind.OTHER, axes.iota, "iota"),
    (Kind.OTHER, axes.reverse, "rev"),
    (Kind.OTHER, axes.split, "split"),
    (Kind.OTHER, axes.tile, "tile"),
    (Kind.OTHER, axes.unstack, "unstack"),
    (Kind.SOLVER, axes.nowhere, "cholesky eig eigh hessenberg householder_product lu qr schur svd"),
    (Kind.SOLVER, axes.nowhere, "triangular_solve tridiagonal_solve tridiagonal linear_solve"),
    (Kind.OTHER, axes.nowhere, "lu_pivots_to_permutation select_and_gather_add"),
    (Kind.OTHER, axes.nowhere, "select_and_scatter_add threefry2x32 platform_index?"),
    (Kind.RANDOM, axes.nowhere, "random_seed random_split random_fold_in random_bits"),
    (Kind.RANDOM, axes.nowhere, "random_wrap? random_unwrap?"),
    (Kind.BARRIER, axes.nowhere, "optimization_barrier"),
    (Kind.TRANSFER, axes.nowhere, "device_put"),
    (Kind.PLACEMENT, axes.elementwise, "sharding_constraint reshard?"),
    (Kind.READ, axes.nowhere, "get"),
    (Kind.CALL, axes.nowhere, "jit remat closed_call custom_jvp_call custom_vjp_call"),
    (Kind.SCAN, axes.nowhere, "scan"),
    (Kind.WHILE, axes.nowhere, "while"),
    (Kind.COND, axes.nowhere, "cond"),
    (Kind.REPORT, axes.nowhere, "debug_print?"),
    (Kind.CALLBACK, axes.nowhere, "pure_callback? io_callback? buffer_callback? debug_callback?"),
    (Kind.SHARD_MAP, axes.nowhere, "shard_map?"),
]


class _Entry(NamedTuple):
    kind: Kind
    rule: axes.Rule


def _build_table() -> tuple[dict[core.Primitive | str, _Entry], list[str]]:
    """The entry of each primitive, and the public names that this release of JAX lacks."""
    public = vars(jax.lax) | vars(jax.lax.linalg) | vars(core.primitives)
    table: dict[core.Primitive | str, _Entry] = {}
    missing = []
    for kind, rule, names in _ROWS:
        for name in names.split():
            if name.endswith("?"):
                table[name.removesuffix("?")] = _Entry(kind, rule)
            elif f"{name}_p" in public:
                table[public[f"{name}_p"]] = _Entry(kind, rule)
            else:
                missing.append(name)
    return table, missing


_TABLE, MISSING = _build_table()  # A test requires that none is missing.
_UNLISTED = _Entry(Kind.UNKNOWN, axes.nowhere)


def _entry(primitive: core.Primitive) -> _Entry:
    return _TABLE.get(primitive) or _TABLE.get(primitive.name, _UNLISTED)


def kind_of(equation: Equation) -> Kind:
    kind = _entry(equation.primitive).kind
    if kind is Kind.CALLBACK and not equation.outvars:
        return Kind.REPORT
    if kind is Kind.RANDOM:
        names = {dtype.name for dtype in dtypes_of(equation)}
        # Under `vmap`, generators other than Threefry use only the first key.
        if any(name.startswith("key") and name != "key<fry>" for name in names):
            return Kind.UNKNOWN
    return kind


def rule_of(equation: Equation) -> axes.Rule:
    return _entry(equation.primitive).rule


def enclosed(equation: Equation) -> Iterator[Equation]:
    """The equations in all the code that an equation holds, however deeply."""
    for jaxpr in core.jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from enclosed(inner)


def array_type(aval: object) -> jax.core.ShapedArray:
    """The type of an array, or of the array in a `jax.Ref`. Anything else counts as empty."""
    if isinstance(aval, jax.core.ShapedArray):
        return aval
    return getattr(aval, "inner_aval", jax.core.ShapedArray((0,), bool))


def is_float_array(aval: object) -> bool:
    """Whether it is the type of an array of real or complex floats, and not of a `jax.Ref`."""
    return isinstance(aval, jax.core.ShapedArray) and jax.dtypes.issubdtype(aval.dtype, np.inexact)


def dtypes_of(equation: Equation) -> list[np.dtype]:
    """Those of its operands and its outputs."""
    return [array_type(atom.aval).dtype for atom in (*equation.invars, *equation.outvars)]


def is_precise(equation: Equation) -> bool:
    """Whether it is known to round no more than float32 does, apart from what it encloses."""
    kind = kind_of(equation)
    if kind in (Kind.ROUND_MANTISSA, Kind.UNKNOWN):
        return False
    if kind in PRODUCTS and _rounds_its_operands(equation):
        return False
    floats = (dtype for dtype in dtypes_of(equation) if jax.dtypes.issubdtype(dtype, np.floating))
    return all(dtype.itemsize >= 4 for dtype in floats)


def _rounds_its_operands(product: Equation) -> bool:
    """With `precision="BF16_BF16_F32"`, a product rounds although all its types say float32."""
    presets = jax.lax.DotAlgorithmPreset
    full = (None, presets.DEFAULT, presets.F32_F32_F32, presets.F64_F64_F64, *jax.lax.Precision)
    asked = product.params["precision"]
    # A `DotAlgorithm` is a named tuple, and is one choice. A plain tuple has one for each operand.
    choices = asked if type(asked) is tuple else [asked]
    return any(choice not in full for choice in choices)


def wrapped(equation: Equation) -> Code | None:
    """Code that computes just what the equation does, if it is a mere wrapper.

    Sampling takes no derivatives, so the rules for them are of no use.
    """
    primitive = equation.primitive
    params = equation.params
    if kind_of(equation) is Kind.CALL:
        return params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
    if primitive.name != "call_hi_primitive":  # What `jax_remat3` and its kin make of a wrapper.
        return None
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return None
    # Such a wrapper holds a Python function, which is traced only now.
    lowered = jax.make_jaxpr(functools.partial(primitive.to_lojax, **params))
    with afresh():
        return lowered(*avals[: len(equation.invars)])


def sealed_arrays(equation: Equation) -> Iterator[jax.Array | np.ndarray]:
    """The arrays that are part of an equation or of the code that it holds, not its operands."""
    for value in _all_parameters(equation):
        if isinstance(value, jax.export.Exported):
            yield from exported.suspect_floats(value)
        elif isinstance(value, jax.Array | np.ndarray) and value.ndim:
            yield value
        elif isinstance(value, core.ClosedJaxpr):
            yield from (array for array in value.consts if not isinstance(array, jax.Ref))


def hides_bfloat16(equation: Equation) -> bool:
    """Whether it computes in that type in code that no pass or replay can follow."""
    if kind_of(equation) not in OPAQUE:
        return False
    for value in _all_parameters(equation):
        if isinstance(value, jax.export.Exported) and exported.mentions_bfloat16(value):
            return True
    outputs = (output for inner in enclosed(equation) for output in inner.outvars)
    return any(array_type(output.aval).dtype == jax.numpy.bfloat16 for output in outputs)


def _all_parameters(equation: Equation) -> list[object]:
    """The values of its own parameters, and of those of all that it encloses."""
    return jax.tree.leaves([each.params for each in (equation, *enclosed(equation))])
