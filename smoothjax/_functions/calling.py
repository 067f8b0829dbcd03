"""The callback in which a function of NumPy arrays runs on a batch.

What the function returns is checked, and then narrowed to JAX's type in a way that keeps the class
of each row.
"""

import dataclasses
import threading
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import Buffer, ExecutionContext

from smoothjax._backend.hosting import buffer_call, on_the_host, with_rows
from smoothjax._data.exact_values import ExactValues
from smoothjax._functions.adapter import Adapter
from smoothjax._program.foreign import Foreign
from smoothjax._validation import Context, from_tensor

# Each of JAX's devices calls from a thread of its own, and a user's function may not expect that.
_LOCK = threading.RLock()
# A function hides its arrays. One of images is taken for a network, with so many entries for each
# feature, which is slower in a large batch.
_GROWTH_OF_IMAGES = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Caller(Foreign):
    """Runs an adapter. It is called as a buffer callback.

    Attributes:
        row_shape: That of one row's output.
        dtype: The type of the outputs in JAX.
    """

    adapter: Adapter
    row_shape: tuple[int, ...]
    dtype: np.dtype
    independent_rows: bool = False
    is_slow_to_call: bool = False
    activation: int = 0
    largest_weight: int = 0
    float_bits: int | None = None

    @classmethod
    def of(
        cls, adapter: Adapter, batch: jax.Array, row_shape: tuple[int, ...], independent_rows: bool
    ) -> "Caller":
        dtype = np.dtype(np.float64 if batch.dtype == np.float64 else np.float32)
        caller = cls(adapter, row_shape, dtype, independent_rows)
        if batch.ndim < 4:
            return dataclasses.replace(caller, is_slow_to_call=True)
        return dataclasses.replace(caller, activation=_GROWTH_OF_IMAGES * batch.size // len(batch))

    def traced(self, batch: jax.Array, context: Context) -> jax.Array:
        """The outputs, under any transformation of JAX."""
        result = jax.ShapeDtypeStruct((len(batch), *self.row_shape), self.dtype)
        if _shares_memory():
            return buffer_call(self, result)(batch, context)
        copying = _Copying(**vars(self))
        return jax.pure_callback(copying, result, batch, context, vmap_method="sequential")

    def __call__(
        self, execution: ExecutionContext, result: Buffer, batch: Buffer, context: Context
    ) -> None:
        self.fill(np.asarray(result), batch, context)

    def fill(self, result: np.ndarray, batch: Any, context: Context) -> None:
        def work() -> None:
            result[...] = self.outputs(batch, context)

        on_the_host(work)

    def outputs(self, batch: Any, context: Context) -> np.ndarray:
        """The outputs, computed on this thread."""
        with _LOCK:
            values = numbers_from(self.adapter, batch, context)
            shape = (batch.shape[0], *self.row_shape)
            return _narrowed(with_rows(values, shape, "The function"), self.dtype)

    def fingerprint(self) -> bytes:
        return self.adapter.digest()

    def rounds_its_inputs(self) -> bool:
        return self.adapter.rounds_its_inputs()


class _Copying(Caller):
    """The same, as a callback for which JAX copies the batch to the host and the result back."""

    def __call__(self, batch: Any, context: Context) -> np.ndarray:  # type: ignore[override]
        result = np.empty((len(batch), *self.row_shape), self.dtype)
        self.fill(result, batch, context)
        return result


def _shares_memory() -> bool:
    """Whether NumPy can read XLA's buffers where they are."""
    return jax.default_backend() == "cpu"


def numbers_from(adapter: Adapter, batch: Any, context: Context) -> np.ndarray:
    """Calls the function, and requires one array of real numbers."""
    batch, context = jax.tree.map(np.asarray, (batch, context))
    if isinstance(context, ExactValues):
        batch, context = context.restore(batch)
    returned = from_tensor(adapter.outputs(batch, context))
    is_several = isinstance(returned, tuple | dict)
    values = None if is_several else np.asarray(returned)
    if values is None or values.dtype.kind not in "biuf":
        raise TypeError(
            "The function of `from_function` must return one array of real numbers, such as a "
            f"score for each class, but returns {returned!r:.200}."
        )
    return values


def _narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in that type, in which each row has the same highest class.

    Rounding can make a tie of two scores, which would go to the lower class. The certificate would
    then be for a class that the function never chose. So such a tie is broken by the last bit.
    """
    with np.errstate(over="ignore"):  # A tie of infinities votes for no class.
        narrow = values.astype(dtype)
    if values.ndim < 2 or not values.size:
        return narrow
    tiny = np.finfo(dtype).tiny
    narrow[np.abs(narrow) < tiny] = 0  # XLA takes subnormal numbers for 0 anyway.
    if np.array_equal(narrow, values):
        return narrow

    winners = values.argmax(-1)
    is_wrong = narrow.argmax(-1) != winners
    rows = narrow[is_wrong]
    is_winner = np.arange(values.shape[-1]) == winners[is_wrong][:, None]
    highest = rows.max(-1, keepdims=True)
    # The others move down, so that a probability stays within [0, 1]. At 0 the winner moves up.
    lowered = np.where(is_winner, rows, np.minimum(rows, np.nextafter(highest, -np.inf)))
    raised = np.where(is_winner, tiny, rows)
    narrow[is_wrong] = np.select([highest == 0, np.isfinite(highest)], [raised, lowered], rows)
    return narrow
