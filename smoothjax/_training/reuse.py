"""Using the compiled step of an earlier call of `fit` again."""

import hashlib
from collections.abc import Hashable, Sequence

import jax
import numpy as np

_KEPT = 4
_MOST_CAPTURED = 2**18  # Entries. Writing more of them out costs more than it may save.
_steps: dict[Hashable, jax.stages.Wrapped] = {}


def reused(step: jax.stages.Wrapped, arguments: Sequence, how: Hashable) -> jax.stages.Wrapped:
    """An earlier jitted function whose program is the same on these arguments, or else this one.

    Functions are compared by their programs, with all that they capture. Comparing the Python
    objects would miss a model or a loss that has changed since. `how` holds what else decides the
    compiled code.
    """
    traced = step.trace(*arguments)
    captured = sum(np.size(array) for array in traced.jaxpr.consts)
    # These settings and callbacks make a program depend on objects that its text does not show.
    if captured > _MOST_CAPTURED or jax.config.values.get("jax_use_simplified_jaxpr_constants"):
        return step
    text = traced.lower().as_text()
    if traced.jaxpr.effects or "callback" in text or jax.config.values["jax_disable_jit"]:
        return step
    key = (hashlib.sha256(text.encode()).digest(), jax.tree.structure(arguments), how)
    _steps[key] = step = _steps.pop(key, step)
    for old in list(_steps)[:-_KEPT]:
        _steps.pop(old, None)
    return step
