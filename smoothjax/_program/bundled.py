"""Tracing a bundled network only once.

A model is traced anew on each call because its code may have captured anything. A network that is
wholly made of the classes and functions listed here has captured nothing: it computes what its
structure and its arrays say. JAX may therefore keep its trace, with the arrays as arguments.
Anything else, and any patch to that code, takes the usual way.

That matters on a GPU, which idles while a call is planned. Tracing ResNet-110 takes a quarter of a
second, and its 100,000 samples take about one.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Hashable
from types import FunctionType, ModuleType, NoneType
from typing import Any

import jax
import numpy as np
from flax import nnx

from smoothjax._program.caches import as_usual
from smoothjax._program.modules import Model, evaluation_copy, is_library

# `ViT` and `Denoiser` are left out, since they check the call while they are traced.
_NETWORKS = "bandnet", "network", "convnet", "deepnet", "fastnet", "lenet", "mlp", "resnet"
_SOURCES = (
    *(f"smoothjax._networks.{name}" for name in _NETWORKS),
    *("flax.nnx.nn.", "flax.nnx.helpers", "flax.nnx.variablelib", "jax._src.lax.", "jax.numpy"),
)
_CALLED = nnx, jax.lax, jax.nn, jax.numpy  # Where those find their functions.
_PLAIN = bool, int, float, str, NoneType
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
    survey = _Survey()
    if not (survey.is_closed((owner, method)) and all(map(_is_unpatched, survey.used))):
        return evaluation_copy(model)

    skeleton = _skeleton_for(tuple(survey.description))
    if skeleton.structure is None:
        skeleton.fill(owner, method, survey)
    arrays = [survey.arrays[number] for number in skeleton.numbers]

    def call(*arguments: object) -> Any:
        with as_usual():
            return _apply(skeleton, arrays, *arguments)

    return call


class _Survey:
    """One walk through a network. It is several times as quick as `nnx.split`.

    Attributes:
        description: All that it has met but the values of arrays, in order. Networks with equal
            descriptions differ in nothing else.
        arrays: The distinct arrays.
        numbers: The place of each among them, by its `id`.
        used: The classes and files whose code the network may run.
    """

    def __init__(self) -> None:
        self.description: list[Any] = []  # Each entry can be hashed.
        self.arrays: list[jax.Array] = []
        self.numbers: dict[int, int] = {}
        self.used = set[type | ModuleType](_CALLED)

    def is_closed(self, value: Any, depth: int = 0) -> bool:
        """Whether the value holds only plain data and listed code."""
        kind = type(value)
        if kind in _PLAIN or issubclass(kind, np.dtype):
            self.description.append(repr(value))  # Unlike `==`, it tells 1 from True and from 1.0.
            return True
        if issubclass(kind, type | FunctionType):
            self.description.append(value)
            return _is_listed(value)
        parts = self._parts_of(value)
        if parts is None or depth == _DEEPEST:
            return False
        self.description.append((kind, *parts))
        return all(self.is_closed(part, depth + 1) for part in parts.values())

    def _parts_of(self, value: Any) -> dict[Any, object] | None:
        """By their names. None unless the value is a tuple, or a listed module or variable."""
        kind = type(value)
        if kind is tuple:
            return dict(enumerate(value))
        if not (issubclass(kind, (nnx.Variable, nnx.Module)) and _is_listed(kind)):
            return None
        self.used.update(kind.__mro__)
        if issubclass(kind, nnx.Module):
            self.used.add(sys.modules[kind.__module__])
            return {name: part for name, part in vars(value).items() if name not in _UNREAD}
        array = value.get_raw_value()
        if not isinstance(array, jax.Array):
            return None
        if id(array) not in self.numbers:
            self.numbers[id(array)] = len(self.arrays)
            self.arrays.append(array)
        self.description.append(self.numbers[id(array)])
        return value.get_metadata()  # A variable's hooks are among these.


@dataclasses.dataclass(eq=False)
class _Skeleton:
    """A network without its arrays. It equals only itself, so JAX finds its trace at once.

    Attributes:
        numbers: For each leaf of its state, the place of that array in a survey.
    """

    structure: Any = None
    layout: Any = None
    method: Any = None
    numbers: tuple[int, ...] = ()

    def fill(self, network: nnx.Module, method: object, survey: _Survey) -> None:
        structure, state = nnx.split(network)
        arrays, self.layout = jax.tree.flatten(state)
        self.numbers = tuple(survey.numbers[id(array)] for array in arrays)
        self.method = method
        self.structure = structure  # Last, since it tells other threads that the rest is there.


@functools.lru_cache(maxsize=64)
def _skeleton_for(description: tuple[Hashable, ...]) -> _Skeleton:
    return _Skeleton()


@functools.partial(jax.jit, static_argnums=0)
def _apply(skeleton: _Skeleton, arrays: list, *arguments: object) -> Any:
    state = jax.tree.unflatten(skeleton.layout, arrays)
    module = nnx.merge(skeleton.structure, state, copy=True)
    module.eval()
    return module(*arguments) if skeleton.method is None else skeleton.method(module, *arguments)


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
