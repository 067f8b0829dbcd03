"""A TPU's float32 arithmetic, emulated at the limits that JAX's `docs/accuracy.md` gives."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The most ulps on any generation. `ndtri` is no primitive: it inherits from `log` and division.
ULPS = {
    lax.log_p: 4034,
    lax.log1p_p: 4034,
    lax.expm1_p: 1772,
    lax.logistic_p: 243,
    lax.div_p: 198,
    lax.integer_pow_p: 198,  # Negative powers only: a reciprocal.
    lax.erfc_p: 157,
    lax.exp_p: 116,
    lax.erf_p: 9,
    lax.sqrt_p: 3,
    lax.rsqrt_p: 3,
}
PATTERNS = ["up", "down", 1, 2]  # A number seeds a sign that changes from value to value.

_pattern = jax.make_user_context()  # Keeps the traces of each pattern apart in JAX's caches.


@contextlib.contextmanager
def tpu_errors(pattern):
    """Gives every result of these primitives its largest error. `None` changes nothing.

    Use it without `vmap` and `grad`: they bind a primitive again, which repeats the error.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_pattern(pattern))
        for primitive, ulps in ULPS.items() if pattern else ():
            inexact = _inexact(primitive.bind, ulps, pattern)
            stack.enter_context(mock.patch.object(primitive, "bind", inexact))
        yield


def _inexact(bind, ulps, pattern):
    def inexact(*arguments, **parameters):
        result = bind(*arguments, **parameters)
        if result.dtype != jnp.float32 or parameters.get("y", -1) >= 0:
            return result
        word = lax.bitcast_convert_type(result, jnp.uint32)
        binade = lax.bitcast_convert_type(word & 0x7F800000, jnp.float32)
        error = jnp.where(jnp.isfinite(result), binade * (ulps * 2.0**-23), 0)
        if isinstance(pattern, str):
            return result + error if pattern == "up" else result - error
        odd = np.random.default_rng([pattern, ulps]).integers(2**32, dtype=np.uint32) | 1
        return result + jnp.where((word * odd) >> 31 == 1, error, -error)

    return inexact
