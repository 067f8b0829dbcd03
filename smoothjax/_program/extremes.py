"""Maxima and minima that keep a NaN.

Before JAX 0.12, XLA gives large reductions on a CPU to YNNPACK, whose maximum and minimum drop a
NaN. After a ReLU and a mean, a model that computes NaN would then seem constant, and be certified
at the largest radius.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from smoothjax._backend.tuning import NO_YNNPACK, Tuning

# The primitives, and the side that each picks.
_SIGNS = {
    **dict.fromkeys(["max", "reduce_max", "reduce_window_max"], 1),
    **dict.fromkeys(["min", "reduce_min", "reduce_window_min"], -1),
}


def may_drop_nan(tuning: Tuning) -> bool:
    """Whether maxima and minima need `keeping_nan`, because YNNPACK may run them."""
    return jax.__version_info__ < (0, 12) and NO_YNNPACK not in tuning.options


def keeping_nan(equation: Any, operation: Callable[..., Any]) -> Callable[..., Any]:
    """The equation's operation, mended for a CPU if it is a maximum or a minimum of floats."""
    name = equation.primitive.name
    if name in ("reduce", "reduce_window") and len(equation.outvars) == 1:
        body = equation.params["jaxpr"].eqns
        name = body[0].primitive.name if len(body) == 1 else name
    sign = _SIGNS.get(name)
    if sign is None or not jnp.issubdtype(dtype := equation.outvars[0].aval.dtype, jnp.floating):
        return operation

    def mended(*operands: Any) -> Any:
        marks = (jnp.where(jnp.isnan(x), sign, 0).astype(dtype) for x in operands)
        results = operation(*marks), operation(*operands)  # Lists of one, for a generic reduction.
        return jax.tree.map(lambda mark, x: jnp.where(mark == sign, jnp.nan, x), *results)

    return lambda *operands: jax.lax.platform_dependent(*operands, cpu=mended, default=operation)
