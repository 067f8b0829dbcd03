"""Models of other libraries, which run behind a callback.

JAX cannot see behind a callback. A `Foreign` one tells us what we need to know of its network. The
other functions here recognise those libraries' models without importing the libraries, and give
back the errors that a user's code has raised inside XLA.
"""

import abc
import collections
import contextlib
import os
import sys
import types
from collections.abc import Iterable, Iterator

from smoothjax._program.program import Program, Step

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

    @abc.abstractmethod
    def rounds_its_inputs(self) -> bool:
        """Whether it is known to take floats in 32 bits or fewer, wherever it is used."""


class ForeignError(TypeError):
    """Raised while such a model is traced. It is shown whole, since JAX is not the cause."""


def foreign(step: Step) -> Foreign | None:
    """The network that a step calls, if any. The step's first operand is its batch."""
    callback = step.params.get("callback")
    callback = getattr(callback, "callback_func", callback)  # `jax.pure_callback` wraps it.
    return callback if isinstance(callback, Foreign) else None


def networks_of(program: Program) -> list[Foreign]:
    """Those that its steps call."""
    if not program.has_callbacks:  # This saves the walk, on every call of most models.
        return []
    return [network for network in map(foreign, program.body.walk()) if network is not None]


def is_promised(step: Step) -> bool:
    """Whether the step calls code whose rows the user has declared independent."""
    network = foreign(step)
    return network is not None and network.independent_rows


def rests_on_a_promise(programs: Iterable[Program]) -> bool:
    """Whether any of their steps `is_promised`."""
    return any(is_promised(step) for program in programs for step in program.body.walk())


def may_take_float64(programs: Iterable[Program]) -> bool:
    """Whether they call code that may get wider floats in use than JAX gives it."""
    steps = (step for program in programs if program.has_callbacks for step in program.body.walk())
    networks = (foreign(step) for step in steps if step.calls_out)
    return any(network is None or not network.rounds_its_inputs() for network in networks)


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
