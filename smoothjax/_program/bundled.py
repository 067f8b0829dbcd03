"""Tracing a bundled network only once.

A model is traced anew on each call because its code may have captured anything. A network that is
wholly made of the classes and functions listed here has captured nothing: it computes what its
structure and its arrays say. JAX may therefore keep its trace, with the arrays as arguments.
Anything else, and any patch to that code, takes the usual way.

For ResNet-110 that cuts the tracing of each call from 270 to 55 ms of processor time. On a GPU, its
100,000 samples take little over a second.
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
_DEEPEST = 20  # Limits the recursion, since a module may hold itself.
_UNREAD = ("intake", "_pytree__nodes", "_pytree__state")  # By a network's call.


def for_tracing(model: Model) -> Model:
    """Like `evaluation_copy`, but a bundled network is not traced again."""
    owner: object = model
    method = None
    if inspect.ismethod(model):
        owner = model.__self__
        method = model.__func__
    if not (isinstance(owner, nnx.Module) and callable(model)):
        return evaluation_copy(model)
    used = set[type | ModuleType](_CALLED)
    if not (_is_closed((owner, method), used) and all(map(_is_unpatched, used))):
        return evaluation_copy(model)

    structure, state = nnx.split(owner)
    try:  # It will be a static argument.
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
    module = nnx.merge(structure, jax.tree.unflatten(layout, arrays), copy=True)
    module.eval()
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
        parts = value.get_metadata().values()  # A variable's hooks are among these.
        used.update(type(value).__mro__)
    else:
        return False
    return depth < _DEEPEST and all(_is_closed(part, used, depth + 1) for part in parts)


def _is_unpatched(space: type | ModuleType) -> bool:
    """Whether a class or a file has the functions that it first had, all from libraries."""
    first = _first_functions(space)
    if first is None:
        return False
    now = vars(space)
    # A method that is added to a class may override one that it inherits.
    if isinstance(space, type) and sum(map(callable, now.values())) != len(first):
        return False
    return all(now.get(name) is function for name, function in first.items())


@functools.cache
def _first_functions(space: type | ModuleType) -> dict[str, object] | None:
    """Its functions when it is first seen. None if a user had already put in one of their own."""
    found = {name: value for name, value in vars(space).items() if callable(value)}
    homes = map(_home_of, found.values())
    return found if all(home is None or is_library(home) for home in homes) else None


def _home_of(function: object) -> object:
    """The file that defines it. `functools.wraps` copies `__module__`, but not the globals."""
    if type(function) is FunctionType:
        return function.__globals__.get("__name__")
    return getattr(function, "__module__", "jax")


def _is_listed(code: type | FunctionType) -> bool:
    """Whether a listed file defines it by name. A closure or a wrapper only borrows a name."""
    found: object = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code and code.__module__.startswith(_SOURCES)
