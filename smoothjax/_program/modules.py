"""Calling the caller's model in evaluation mode, without changing any of the caller's objects.

NNX modules that are the model, or leaves of it, are simply copied. Those that it reaches in another
way, as through a closure, cannot be replaced. They are found by following Python's references, so
that they can be put right if Flax leaves them empty.
"""

import contextlib
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, linen, nnx

from smoothjax._program.foreign import is_instance_of, is_torch_module, refuse_estimator

Model = Callable[..., Any]  # Of a batch of rows, and of their context if there is any.

# The globals of these packages are not searched: they are very many, and hold no user's model.
_LIBRARIES = {"jax", "jaxlib", "flax", "numpy", "equinox", "optax", "chex", "torch", "smoothjax"}
_LIBRARIES |= {"ml_dtypes", *sys.stdlib_module_names}
_MOST_ENTRIES = 10_000  # A larger container is taken to hold data, and is not searched.
_NOT_SEARCHED = (types.ModuleType, types.FrameType, jax.core.Tracer, nnx.Variable)


def evaluation_copy(model: Model) -> Model:
    """A model that runs copies of the NNX modules in it, with BatchNorm and Dropout frozen.

    The copies are made anew in each call. Flax lets a module change its state, even a count of
    random keys, only under the JAX transformation in which the module was made.
    """
    if isinstance(model, linen.Module) and model.scope is None:
        raise TypeError(
            "`model` is a Linen module without its variables. Pass "
            "`jax.tree_util.Partial(net.apply, variables)`, and add `train=False` if the module "
            "takes that argument."
        )
    check_callable(model)
    leaves, structure = jax.tree.flatten(model, lambda leaf: isinstance(leaf, nnx.Module))
    # Tracing would bake a NumPy scalar into the program, and a new one would recompile.
    leaves = [jnp.asarray(leaf) if isinstance(leaf, np.floating) else leaf for leaf in leaves]

    def call(*arguments: object) -> Any:
        copy = jax.tree.unflatten(structure, map(_frozen, leaves))
        return _call_guarded(copy, arguments)

    return call


def check_callable(model: object) -> None:
    """Refuses what is no function of JAX arrays, and says how to make one of it."""
    if is_torch_module(model):
        raise TypeError("`model` is a PyTorch module. Pass `smoothjax.from_torch(model)`.")
    refuse_estimator(model)
    if not callable(model):
        hint = " Pass its `.model`." if hasattr(model, "model") else ""
        raise TypeError(
            f"`model` must be a function from a batch to its outputs, not a "
            f"{type(model).__name__}.{hint}"
        )


def _frozen(leaf: object) -> object:
    if isinstance(leaf, nnx.Module):
        module = nnx.clone(leaf)
        module.eval()
        return module
    if inspect.ismethod(leaf) and isinstance(leaf.__self__, nnx.Module):
        return types.MethodType(leaf.__func__, _frozen(leaf.__self__))
    return leaf


def _call_guarded(model: Model, arguments: Sequence[object]) -> Any:
    """Calls a model that may reach NNX modules of the caller's, as through a closure.

    `nnx.jit` and its kin empty each module that they are given, to fill it with its new state.
    Under a JAX transformation the filling fails. Then the modules are put back, and the call is
    made again while they hold the contents of copies in evaluation mode.
    """
    nodes = list(reachable_nodes(model))
    contents = [dict(vars(node)) for node in nodes]
    try:
        return model(*arguments)
    except errors.TraceContextError:
        if all(map(vars, nodes)):  # None was emptied, so the error has another cause.
            raise
    finally:
        # One that was filled before the failure belongs to the trace, and could never be changed.
        if not all(map(vars, nodes)):
            for node, content in zip(nodes, contents, strict=True):
                _fill(node, content)
    copies = nnx.clone(nodes)
    for copy in copies:
        if isinstance(copy, nnx.Module):
            copy.eval()
    with lending(nodes, copies):
        return model(*arguments)


@contextlib.contextmanager
def lending(nodes: Sequence[object], copies: Sequence[object]) -> Iterator[None]:
    """Lends NNX objects the contents of their copies, and gives them their own back at the end.

    Flax lets a module change only under the trace in which it was made. A closure cannot be handed
    a copy, so the copy moves into the object that the closure holds.
    """
    with contextlib.ExitStack() as stack:
        for node, copy in zip(nodes, copies, strict=True):
            stack.callback(_fill, node, dict(vars(node)))
            _fill(node, vars(copy))
        yield


def _fill(node: object, content: dict[str, object]) -> None:
    vars(node).clear()
    vars(node).update(content)


def reachable_nodes(model: Model) -> Iterator[nnx.Pytree]:
    """The NNX objects that the model holds, captures or names, however indirectly."""
    seen: dict[int, object] = {}  # It holds each value, so that no other can get the same id.
    pending: list[object] = [model]
    while pending:
        value = pending.pop()
        if id(value) in seen or not gc.is_tracked(value):  # An untracked value holds no module.
            continue
        seen[id(value)] = value
        if issubclass(type(value), nnx.Pytree):
            yield value  # type: ignore[misc]
        pending.extend(_neighbours(value))


def _neighbours(value: Any) -> list[object]:
    """The values that this one refers to, if a user's module could be among them."""
    kind = type(value)  # `isinstance` would run the code of proxies and lazy modules.
    if kind is types.FunctionType:
        is_users = not is_library(value.__globals__.get("__name__"))
        named = _named(value.__code__, value.__globals__) if is_users else []
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]
    if issubclass(kind, type):
        return [] if is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    is_data = kind in (list, tuple, dict) and len(value) > _MOST_ENTRIES
    if is_data or issubclass(kind, _NOT_SEARCHED):
        return []
    # A forest has thousands of objects, and the walk would take longer than its prediction.
    if is_torch_module(value) or is_instance_of(value, "sklearn.base", "BaseEstimator"):
        return []
    return gc.get_referents(value)


def _named(code: types.CodeType, scope: dict[str, object]) -> list[object]:
    """The globals that some code names, and those of Python modules, as in `zoo.net`."""
    names = _names_in(code)
    imported = {name: sys.modules[name] for name in names & sys.modules.keys()}
    scopes: list[Mapping[str, object]] = [scope, imported]
    found: list[object] = []
    for searched in scopes:  # The list grows while it is read.
        for value in [searched[name] for name in names if name in searched]:
            found.append(value)
            is_users_file = type(value) is types.ModuleType and not is_library(value.__name__)
            if is_users_file and not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))
    return found


def _names_in(code: types.CodeType) -> set[str]:
    """The globals and attributes that it names, with those of its inner functions."""
    inner = (part for part in code.co_consts if isinstance(part, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def is_library(module: object) -> bool:
    """Whether a Python module of this name belongs to a package that holds no user's code."""
    return str(module).partition(".")[0] in _LIBRARIES
