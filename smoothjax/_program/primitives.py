"""The one table of JAX's primitives. Whatever it does not list is `Kind.UNKNOWN`."""

import enum
import functools
import re
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend import core

from smoothjax._program import axes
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
    IDENTITY = enum.auto()  # Each output is its own operand.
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
# Every fusion of oneDNN's has a product or one of these in it.
REDUCTIONS = {Kind.AXIS_SUM, Kind.AXIS_MAX, Kind.WINDOW_SUM, Kind.WINDOW_MAX, Kind.REDUCTION}
CALLBACKS = {Kind.CALLBACK, Kind.REPORT}  # These run Python code, if only to print.
OPAQUE = {Kind.SHARD_MAP, Kind.UNKNOWN}  # No analysis follows a value through these.
WRITES = {"swap", "addupdate"}  # To a `jax.Ref`. Their kind is unknown.

# A kind, the rule for its axes, and its primitives. Each is looked up in JAX at import, where a
# rename fails. Those with a `?` are private or not in every release, so they go by their names,
# and a rename makes them unknown.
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
    (Kind.IDENTITY, axes.nowhere, "optimization_barrier device_put"),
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
_PUBLIC = vars(jax.lax) | vars(jax.lax.linalg) | vars(core.primitives)
_TABLE: dict[core.Primitive | str, tuple[Kind, axes.Rule]] = {
    name[:-1] if name.endswith("?") else _PUBLIC[f"{name}_p"]: (kind, rule)
    for kind, rule, names in _ROWS
    for name in names.split()
}


def _entry(primitive: core.Primitive) -> tuple[Kind, axes.Rule]:
    return _TABLE.get(primitive) or _TABLE.get(primitive.name, (Kind.UNKNOWN, axes.nowhere))


def kind_of(equation: Equation) -> Kind:
    kind = _entry(equation.primitive)[0]
    if kind is Kind.CALLBACK and not equation.outvars:
        return Kind.REPORT
    if kind is Kind.RANDOM:  # Under `vmap`, the other generators use only the first key.
        dtypes = {array_type(x.aval).dtype.name for x in (*equation.invars, *equation.outvars)}
        if any(name.startswith("key") and name != "key<fry>" for name in dtypes):
            return Kind.UNKNOWN
    return kind


def rule_of(equation: Equation) -> axes.Rule:
    return _entry(equation.primitive)[1]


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


def is_precise(equation: Equation) -> bool:
    """Whether it is known to round no more than float32 does, apart from what it encloses."""
    kind = kind_of(equation)
    if kind in PRODUCTS:
        asked, presets = equation.params["precision"], jax.lax.DotAlgorithmPreset
        full = (None, presets.DEFAULT, presets.F32_F32_F32, presets.F64_F64_F64, *jax.lax.Precision)
        if any(x not in full for x in (asked if type(asked) is tuple else [asked])):
            return False
    dtypes = (array_type(x.aval).dtype for x in (*equation.invars, *equation.outvars))
    narrow = any(x.itemsize < 4 and jax.dtypes.issubdtype(x, np.floating) for x in dtypes)
    return not narrow and kind not in (Kind.ROUND_MANTISSA, Kind.UNKNOWN)


def wrapped(equation: Equation) -> Code | None:
    """Code that computes just what the equation does, if it is a mere wrapper.

    Sampling takes no derivatives, so the rules for them are of no use.
    """
    primitive, params = equation.primitive, equation.params
    if kind_of(equation) is Kind.CALL:
        return params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
    if primitive.name != "call_hi_primitive":  # What `jax_remat3` and its kin make of a wrapper.
        return None
    avals = [x.aval for x in (*equation.invars, *equation.outvars)]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return None
    lowered = jax.make_jaxpr(functools.partial(primitive.to_lojax, **params))
    with afresh():
        return lowered(*avals[: len(equation.invars)])


def sealed_arrays(equation: Equation) -> Iterator[jax.Array | np.ndarray]:
    """The arrays that are part of an equation or of the code that it holds, not its operands."""
    for each in (equation, *enclosed(equation)):
        for value in jax.tree.leaves(each.params):
            if isinstance(value, jax.export.Exported):
                yield from _exported_floats(value)
            elif isinstance(value, jax.Array | np.ndarray) and value.ndim:
                yield value
            elif isinstance(value, core.ClosedJaxpr):
                yield from (x for x in value.consts if not isinstance(x, jax.Ref))


def seals_bfloat16(equation: Equation) -> bool:
    """Whether the code that an equation holds computes in bfloat16."""
    inner = list(enclosed(equation))
    values = jax.tree.leaves([each.params for each in (equation, *inner)])
    return any(
        isinstance(value, jax.export.Exported) and "bf16>" in value.mlir_module()
        for value in values
    ) or any(array_type(x.aval).dtype == jax.numpy.bfloat16 for e in inner for x in e.outvars)


def _exported_floats(exported: jax.export.Exported) -> Iterator[np.ndarray]:
    """Of each array of floats in the code, the entries that are written in hexadecimal.

    Those are all of a large array, and at least every NaN and infinity of a small one. An array
    that is only an upper limit may hold infinity. A kernel's minus infinity is given as NaN.
    """
    pattern = r"(%\w+) = [^\n]*?dense<([^>]*)> : tensor<(?:\d+x)+(bf16|f\d+\w*)>"
    for function in exported.mlir_module().split("func.func"):
        for name, entries, kind in re.findall(pattern, function):
            order = 1 if entries.startswith('"') else -1  # Lists have the highest byte first.
            data = b"".join(bytes.fromhex(x)[::order] for x in re.findall(r"0x(\w+)", entries))
            dtype = re.sub(r"(\d)e", r"\1_e", kind.lower().replace("f", "float", 1), count=1)
            values = np.frombuffer(data, jax.numpy.dtype(dtype)).astype(np.float64)
            users = _users(name, function) if np.isinf(values).any() else set()
            if users & {"dot_general", "convolution"}:
                values = np.array([np.nan])
            yield values[values != np.inf] if users == {"minimum"} else values


def _users(name: str, function: str) -> set[str]:
    """The operations of an exported function that take a value, perhaps after it is rearranged."""
    found = set[str]()
    for line in re.findall(rf"^ *\S.*[ (]{name}\b.*$", function, re.MULTILINE):
        used = re.match(r"\s*(%\w+) = stablehlo\.(\w+)", line)
        moves = used and re.fullmatch(
            r"\w*(broadcast_in_dim|reshape|convert|transpose|slice)", used[2]
        )
        found |= _users(used[1], function) if used and moves else {used[2] if used else "other"}
    return found
