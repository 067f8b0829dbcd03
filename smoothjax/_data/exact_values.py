"""Bringing float64 values without noise to a model outside JAX, exactly as they were given.

JAX rounds them to float32, which a model may notice. Boosted trees often split at a value of their
data, such as a price of 2.64, and float32 makes that 2.6400001, which is on the other side. So the
bits of such values travel beside each row as its context, and are put back before the model runs.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from smoothjax._devices.hosts import to_numpy
from smoothjax._noise.base import Noise
from smoothjax._noise.by_feature import may_have_clean_features
from smoothjax._validation import Context, input_type, is_traced


class TakesExactValues:
    """A model that accepts `ExactValues` as its context."""

    _knows_only_float32: bool  # As after fitting on the arrays of `read_table`.


def wants_cells_as_written(model: object) -> bool:
    """Whether `read_table` is to give it float64."""
    return isinstance(model, TakesExactValues) and not model._knows_only_float32


class ExactValues(NamedTuple):
    """A context, and what float32 loses. Each float64 is held as two words on a last axis.

    Attributes:
        context: The caller's own, if any.
        input_bits: Those of a table's cells, with NaN for each that gets noise. Or None.
        context_bits: Those of each array of the context, or None in the place of one that is exact.
    """

    context: Context
    input_bits: Any
    context_bits: Context

    def restore(self, batch: np.ndarray) -> tuple[np.ndarray, Context]:
        """The noisy rows and their context as the model is to get them. All are on the host."""

        def restored(held: np.ndarray, bits: np.ndarray | None) -> np.ndarray:
            if bits is None:
                return held
            exact = np.ascontiguousarray(bits).view(np.float64)[..., 0]
            return np.where(np.isnan(exact), held, exact)

        context = jax.tree.map(restored, self.context, self.context_bits)
        return restored(batch, self.input_bits), context


def with_exact_values(inputs: Any, context: Context, noise: Noise) -> Context:
    """The context for a model that `TakesExactValues`, from one that `check_context` has passed.

    Only types and shapes decide its form, so all parts of a data set get the same.
    """
    input_bits = None
    if carries_inputs(inputs, noise):
        values = to_numpy(inputs)
        noise.check_input_shape(values.shape[1:])
        is_clean = np.asarray(noise.scale_as_given) == 0
        input_bits = _bits(np.where(is_clean, values, np.nan))
    context_bits = jax.tree.map(lambda array: _bits(array) if _is_rounded(array) else None, context)
    if input_bits is None and not jax.tree.leaves(context_bits):
        return context
    return ExactValues(context, input_bits, context_bits)


def carries_inputs(inputs: Any, noise: Noise) -> bool:
    """Whether they are a table in float64 with clean features. A model of images wants float32."""
    is_in_jax = isinstance(inputs, jax.Array) or is_traced(inputs, noise.scale_as_given)
    if is_in_jax or not may_have_clean_features(noise):
        return False
    values = to_numpy(inputs)
    return values.ndim == 2 and _is_rounded(values)


def _is_rounded(array: Any) -> bool:
    is_float64 = isinstance(array, np.ndarray) and array.dtype == np.float64
    return is_float64 and input_type(array.dtype) != np.float64


def _bits(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values)[..., None].view(np.uint32)
