"""Python code that a model calls: a network that another framework runs, or any other callback.

JAX cannot see behind a callback. A `Foreign` one tells us what we need to know of its network. Any
other is compared with recent callbacks by its code and all that it has captured, so that a model
which makes a new `lambda` on each call still reuses its compiled code.
"""

import abc
import collections
import contextlib
import dataclasses
import functools
import numbers
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from smoothjax._program.program import Program, Step

_VALUES = (numbers.Number, str, bytes, np.dtype, jax.ShapeDtypeStruct, jax.tree_util.PyTreeDef)
_DEEPEST = 12  # Limits the recursion, since a closure may refer to itself.
_RECENT: collections.deque["Callback"] = collections.deque(maxlen=64)
_RAISED: collections.deque[Exception] = collections.deque(maxlen=4)  # Each keeps its frames alive.


class Foreign(abc.ABC):
    """A callback that reports the sizes and weights of its network, which JAX cannot see.

    Attributes:
        activation: The entries of the largest array that it computes, for each row.
        largest_weight: The entries of its largest array of weights.
        float_bits: The bits of the narrowest floats that it computes in, or None if that cannot be
            seen.
        precision: The name of the narrowest type that it computes in, for logs, or None likewise.
        independent_rows: Whether the user has promised that each row of its output is one fixed
            function of the same row of its operands.
        is_slow_to_call: Whether a call costs so much beyond its rows that batches should be large.
    """

    activation: int
    largest_weight: int
    float_bits: int | None
    precision: str | None = None
    independent_rows: bool = False
    is_slow_to_call: bool = False

    @abc.abstractmethod
    def fingerprint(self) -> bytes:
        """A digest of its weights as they are now, which is the same in every process."""


class ForeignError(TypeError):
    """Raised while such a model is traced. It is shown whole, since JAX is not the cause."""


def foreign(step: Step) -> Foreign | None:
    """The network that a step calls, if any. The step's first operand is its batch."""
    callback = step.params.get("callback")
    callback = getattr(callback, "callback_func", callback)  # `jax.pure_callback` wraps it.
    return callback if isinstance(callback, Foreign) else None


def calls_a_network(program: Program) -> bool:
    """Whether any of its steps is `foreign`."""
    return program.has_callbacks and any(map(foreign, program.body.walk()))


def is_promised(step: Step) -> bool:
    """Whether the step calls code whose rows the user has declared independent."""
    network = foreign(step)
    return network is not None and network.independent_rows


def rests_on_a_promise(programs: Iterable[Program]) -> bool:
    """Whether any of their steps `is_promised`."""
    return any(is_promised(step) for program in programs for step in program.body.walk())


def is_torch_module(value: object) -> bool:
    """Whether the value is a `torch.nn.Module`. It does not import PyTorch."""
    return is_instance_of(value, "torch.nn", "Module")


def is_instance_of(value: object, module: str, name: str) -> bool:
    """Whether the value is of a library's class. Whoever has one has imported that library."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_estimator(value: object) -> bool:
    """Whether it has the methods of scikit-learn. A model of Keras has too, but can be called."""
    return not callable(value) and hasattr(value, "fit") and hasattr(value, "predict")


def refuse_estimator(model: object) -> None:
    """Raises for a model that only `from_function` takes, and says so."""
    if _needs_from_function(model):
        raise TypeError(
            f"JAX cannot run this {type(model).__name__}. To certify an estimator, a booster or an "
            "ONNX file, pass `smoothjax.from_function(model)`. It is trained and saved by its own "
            "library."
        )


def _needs_from_function(value: object) -> bool:
    if isinstance(value, types.MethodType):
        # A user's own class may well compute in JAX, so only a library's methods count.
        value = value.__self__
        known = is_instance_of(value, "sklearn.base", "BaseEstimator")
    elif isinstance(value, str | os.PathLike):
        return str(value).lower().endswith(".onnx")
    else:
        known = is_estimator(value)
    return known or any(is_instance_of(value, name, "Booster") for name in ("xgboost", "lightgbm"))


@contextlib.contextmanager
def keeping_errors() -> Iterator[None]:
    """Encloses a user's code. What it raises passes on, and `own_error` can find it later."""
    try:
        yield
    except Exception as error:
        _RAISED.append(error)
        raise


def own_error(error: BaseException) -> Exception | None:
    """The user's exception that this error is, or that it quotes. XLA keeps only the text."""
    _, _, quoted = str(error).partition("Traceback")
    for raised in reversed(tuple(_RAISED)):
        last_line = f"{type(raised).__name__}: {raised}".rstrip(": \n")
        if raised is error or last_line in quoted:
            return raised
    return None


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
