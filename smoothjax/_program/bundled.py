"""Tracing a bundled network only once.

A model is traced anew on each call because its code may have captured anything. A network that is
wholly made of the classes and functions listed here has captured nothing: it computes what its
structure and its arrays say. JAX may therefore keep its trace, with the arrays as arguments.
"""

import functools
import inspect
import sys
from types import FunctionType, NoneType
from typing import Any

import jax
import numpy as np
from flax import nnx

from smoothjax._program.caches import as_usual
from smoothjax._program.modules import Model, evaluation_copy

# `ViT` and `Denoiser` are left out, since they check the call while they are traced.
_NETWORKS = "bandnet", "base", "convnet", "fastnet", "lenet", "mlp", "resnet"
_SOURCES = (
    *(f"smoothjax.models._{name}" for name in _NETWORKS),
    *("flax.nnx.nn.", "flax.nnx.helpers", "flax.nnx.variablelib", "jax._src.lax.", "jax.numpy"),
)
_UNREAD = ("intake", "_pytree__nodes", "_pytree__state")  # By a network's call.


def for_tracing(model: Model) -> Model:
    """Like `evaluation_copy`, but a bundled network is not traced again."""
    owner, method = (model.__self__, model.__func__) if inspect.ismethod(model) else (model, None)
    if not (isinstance(owner, nnx.Module) and callable(model) and _is_closed((owner, method))):
        return evaluation_copy(model)
    structure, state = nnx.split(owner)
    arrays, layout = jax.tree.flatten(state)

    def call(*arguments: object) -> Any:
        with as_usual():
            return _apply(structure, layout, method, arrays, *arguments)

    return call


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply(structure: Any, layout: Any, method: Any, arrays: list, *arguments: object) -> Any:
    (module := nnx.merge(structure, jax.tree.unflatten(layout, arrays), copy=True)).eval()
    return module(*arguments) if method is None else method(module, *arguments)


def _is_closed(value: object, depth: int = 0) -> bool:
    """Whether it holds only plain data and listed code. A module that holds itself does not."""
    if type(value) in (bool, int, float, str, NoneType) or isinstance(value, np.dtype):
        return True
    if isinstance(value, type | FunctionType):
        return _is_listed(value)
    parts: Any
    if type(value) is tuple:
        parts = value
    elif isinstance(value, nnx.Variable) and _is_listed(type(value)):
        parts = value.get_metadata().values()
    elif isinstance(value, nnx.Module) and _is_listed(type(value)):
        parts = (part for name, part in vars(value).items() if name not in _UNREAD)
    else:
        return False
    return depth < 20 and all(_is_closed(part, depth + 1) for part in parts)


def _is_listed(code: type | FunctionType) -> bool:
    """Whether a listed file defines it by name. A closure or a wrapper only borrows a name."""
    found: object = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code and code.__module__.startswith(_SOURCES)
