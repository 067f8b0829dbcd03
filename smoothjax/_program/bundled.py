"""Tracing a bundled network only once.

A model is traced anew on each call because its code may have captured anything. A network that is
wholly made of the classes and functions listed here has captured nothing: it computes what its
structure and its arrays say. JAX may therefore keep its trace, with the arrays as arguments.
Anything else, and any patch to that code, takes the usual way.
"""

import functools
import inspect
import sys
from types import FunctionType, ModuleType, NoneType
from typing import Any

import jax
import numpy as np
from flax import nnx

from smoothjax._program.caches import as_usual
from smoothjax._program.modules import Model, evaluation_copy, is_library

# `ViT` and `Denoiser` are left out, since they check the call while they are traced.
_NETWORKS = "bandnet", "network", "convnet", "fastnet", "lenet", "mlp", "resnet"
_SOURCES = (
    *(f"smoothjax._networks.{name}" for name in _NETWORKS),
    *("flax.nnx.nn.", "flax.nnx.helpers", "flax.nnx.variablelib", "jax._src.lax.", "jax.numpy"),
)
_CALLED = nnx, jax.lax, jax.nn, jax.numpy  # Where those find their functions.
_UNREAD = ("intake", "_pytree__nodes", "_pytree__state")  # By a network's call.


def for_tracing(model: Model) -> Model:
    """Like `evaluation_copy`, but a bundled network is not traced again."""
    owner, method = (model.__self__, model.__func__) if inspect.ismethod(model) else (model, None)
    used = set[type | ModuleType](_CALLED)
    closed = isinstance(owner, nnx.Module) and _is_closed((owner, method), used)
    if not (closed and callable(model) and all(map(_is_unpatched, used))):
        return evaluation_copy(model)
    structure, state = nnx.split(owner)
    try:
        hash(structure)
    except TypeError:
        return evaluation_copy(model)
    arrays, layout = jax.tree.flatten(state)

    def call(*arguments: object) -> Any:
        with as_usual():
            return _apply(structure, layout, method, arrays, *arguments)

    return call


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply(structure: Any, layout: Any, method: Any, arrays: list, *arguments: object) -> Any:
    (module := nnx.merge(structure, jax.tree.unflatten(layout, arrays), copy=True)).eval()
    return module(*arguments) if method is None else method(module, *arguments)


def _is_closed(value: object, used: set[type | ModuleType], depth: int = 0) -> bool:
    """Whether it holds only plain data and listed code, whose classes and files join `used`."""
    if type(value) in (bool, int, float, str, NoneType) or isinstance(value, np.dtype):
        return True
    if isinstance(value, type | FunctionType):
        return _is_listed(value)
    parts: Any
    if type(value) is tuple:
        parts = value
    elif not (isinstance(value, nnx.Variable | nnx.Module) and _is_listed(type(value))):
        return False
    elif isinstance(value, nnx.Module):
        parts = (part for name, part in vars(value).items() if name not in _UNREAD)
        used.update(type(value).__mro__, [sys.modules[type(value).__module__]])
    elif isinstance(value.get_raw_value(), jax.Array):
        parts = value.get_metadata().values()
        used.update(type(value).__mro__)
    else:
        return False
    # A module may hold itself.
    return depth < 20 and all(_is_closed(part, used, depth + 1) for part in parts)


def _is_unpatched(space: type | ModuleType) -> bool:
    """Whether a class or a file has the functions that it first had, all from libraries."""
    first, now = _first_functions(space), vars(space)
    added = isinstance(space, type) and sum(map(callable, now.values())) != len(first or ())
    return first is not None and not added and all(now.get(k) is f for k, f in first.items())


@functools.cache
def _first_functions(space: type | ModuleType) -> dict[str, object] | None:
    found = {name: value for name, value in vars(space).items() if callable(value)}
    homes = (
        f.__globals__.get("__name__")
        if type(f) is FunctionType
        else getattr(f, "__module__", "jax")
        for f in found.values()
    )
    return found if all(home is None or is_library(home) for home in homes) else None


def _is_listed(code: type | FunctionType) -> bool:
    """Whether a listed file defines it by name. A closure or a wrapper only borrows a name."""
    found: object = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code and code.__module__.startswith(_SOURCES)
