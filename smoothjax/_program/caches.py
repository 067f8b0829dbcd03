"""Keeping JAX's caches of traces from bringing back old weights, and from growing for good.

An inner `jax.jit`, `jax.checkpoint` or loop body is traced once, with the weights that it captured
then. A user context is part of the key of each such cache, so a new value makes them all miss.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import jax

_CONTEXT = jax.make_user_context()
_MOST_BYTES = 2**28  # Entries are dropped when their traces may hold this much.
_TRACE_BYTES = 2**21  # What a trace counts for, apart from its weights.
_held = 0  # The bytes that have been counted since entries were last dropped.


class _Occasion:
    """One trace of a model. Nothing can use the entries that have it in their keys again."""


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """Within this, every function is traced anew."""
    with _CONTEXT(_Occasion()):
        yield


@contextlib.contextmanager
def as_usual() -> Iterator[None]:
    """Undoes `afresh`, for code that is known to capture nothing."""
    with _CONTEXT(None):
        yield


def tidy(weight_bytes: int) -> None:
    """Counts a finished trace, and now and then drops the entries that all of them have left.

    `jax.clear_caches` would also drop all compiled code, the caller's too. This only makes JAX
    forget its traces of the functions that a model has called.
    """
    global _held
    _held += _TRACE_BYTES + weight_bytes
    if _held < _MOST_BYTES:
        return
    _held = 0
    for cache in _caches():
        # A key starts with a weak reference to the traced function, and JAX's settings at the time.
        for reference, settings, *_ in cache.cache_keys():
            is_used_up = type(settings) is tuple and _Occasion in map(type, settings)
            function = reference()
            if is_used_up and function is not None:
                cache.evict_weakref(function)


@functools.cache
def _caches() -> list[Any]:
    """JAX has no public list of them. Were their class renamed, only memory would be lost."""
    return [each for each in gc.get_objects() if type(each).__name__ == "WeakrefLRUCache"]
