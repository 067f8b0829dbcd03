"""Recognising a callback that an earlier trace has called.

A model may make a new `lambda` on each call. It is compared with recent callbacks by its code and
all that it has captured, so that the model still reuses its compiled code.
"""

import collections
import dataclasses
import functools
import numbers
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_VALUES = (numbers.Number, str, bytes, np.dtype, jax.ShapeDtypeStruct, jax.tree_util.PyTreeDef)
_DEEPEST = 12  # Limits the recursion, since a closure may refer to itself.
_RECENT: collections.deque["Callback"] = collections.deque(maxlen=64)


@dataclasses.dataclass(frozen=True, eq=False)
class Callback:
    """A function that the model calls. It equals only itself."""

    function: object


def recognise(function: object) -> Callback:
    """An earlier callback that does the same as this function, or else a new one.

    A `lambda` is new on each trace, and would be compiled anew. But compiled code goes on calling
    the earlier function, so the two must be alike now: its variables may have been rebound since.
    """
    for earlier in tuple(_RECENT):
        if _alike(earlier.function, function, _DEEPEST):
            return earlier
    callback = Callback(function)
    _RECENT.append(callback)
    return callback


def _alike(first: Any, second: Any, depth: int) -> bool:
    """Whether either may be used for the other. What can be mutated must be the same object."""
    if first is second:
        return True
    if type(first) is not type(second) or depth == 0:
        return False
    if isinstance(first, _VALUES):
        return first == second and repr(first) == repr(second)  # Minus zero equals zero.
    if isinstance(first, tuple) and not hasattr(first, "__dict__"):  # Attributes could change.
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_alike(*pair, depth - 1) for pair in pairs)
    first_contents = _contents(first)
    second_contents = _contents(second)
    if first_contents is None or second_contents is None:
        return False
    return _alike(first_contents, second_contents, depth)


def _contents(value: Any) -> tuple | None:
    """All that a function or a frozen record consists of. None for any other value."""
    if isinstance(value, types.FunctionType):
        return _function_contents(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, _items(value.keywords), _items(vars(value))
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return fields, _items(getattr(value, "__dict__", {}))  # With what it has cached.
    return None


def _function_contents(function: types.FunctionType) -> tuple | None:
    try:
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable has no value yet.
        return None
    if str(function.__module__).startswith("jax."):  # Its wrappers never change their dicts.
        captured = [_items(value) if isinstance(value, dict) else value for value in captured]
    return (
        function.__code__,
        function.__globals__,
        function.__defaults__,
        _items(function.__kwdefaults__ or {}),
        _items(vars(function)),
        *captured,
    )


def _items(mapping: Mapping) -> tuple:
    return tuple(mapping.items())
