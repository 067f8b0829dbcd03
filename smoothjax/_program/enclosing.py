"""Telling whether a call is made inside one of JAX's transformations."""

from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from smoothjax._validation import is_traced


def is_enclosed(*values: Any) -> bool:
    """Whether a JAX transformation encloses a call on the values.

    A `jax.grad` or `jax.vmap` counts even if it reaches none of them, since JAX lets no mesh be
    read or set inside one.
    """
    with jax.core.eval_context():
        outermost = get_opaque_trace_state()
    return is_traced(values) or get_opaque_trace_state() != outermost
