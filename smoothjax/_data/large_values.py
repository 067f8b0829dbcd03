"""Refusing large values without noise, which float32 would change before a model outside JAX.

In use, such a model gets the value itself, such as the date 20240101. A certificate would be for
its neighbour 20240100, which the model may answer differently. A model that gets float32 in use
too, as one in JAX does, needs no such check. Nor does a value with added noise, which must be far
above any rounding, or one that `exact_values.py` brings to the model as it is.

Fractions are refused in one case: `read_table` has rounded them, for a model of a DataFrame.
"""

from typing import Any

import jax
import numpy as np

from smoothjax._data.exact_values import TakesExactValues, carries_inputs, wants_cells_as_written
from smoothjax._data.intake import Features, columns_of
from smoothjax._devices.hosts import to_numpy
from smoothjax._noise.base import Noise
from smoothjax._noise.by_feature import may_have_clean_features
from smoothjax._validation import Context, input_type, is_traced

_EXACT = 2**24  # Up to this, float32 holds every whole number.


def features_without_noise(noise: Noise) -> np.ndarray:
    """Which features may reach the model as they are. It broadcasts to one input."""
    if noise.norm == 0:  # It hides some features, and leaves the others.
        return np.array(True)
    if is_traced(noise.scale_as_given) or not may_have_clean_features(noise):
        return np.array(False)
    return np.asarray(noise.scale_as_given) == 0


def check_clean_values(model: object, inputs: Any, noise: Noise) -> None:
    """For the features without noise, of inputs that are in the model's order."""
    is_bare = features_without_noise(noise)
    if not is_bare.any() or isinstance(inputs, jax.Array) or is_traced(inputs):
        return
    if isinstance(model, TakesExactValues) and carries_inputs(inputs, noise):
        return
    values = to_numpy(inputs)
    if isinstance(inputs, Features) and values.dtype == np.float32:
        _check_read_for(model, values, is_bare)
        is_changed = np.abs(values) >= _EXACT  # The table's own cells are no longer known.
    else:
        is_changed = _would_change(values)
    positions = np.flatnonzero(is_changed.any(axis=0) & is_bare)
    if len(positions):
        titles = columns_of(inputs)
        first = positions[0]
        raise _too_large(f"The column {titles[first]!r}" if titles else f"Feature {first}")


def _check_read_for(model: object, rounded: np.ndarray, is_bare: np.ndarray) -> None:
    """Refuses fractions that `read_table` has rounded, for a model that knows a DataFrame."""
    was_fitted_on_frame = wants_cells_as_written(model) and columns_of(model)
    if was_fitted_on_frame and ((rounded % 1 != 0) & is_bare).any():
        raise ValueError(
            "The table was read in float32, which has rounded fractions in a column without noise. "
            "The model may answer otherwise for the values themselves. Pass `like=model` to "
            "`read_table`, or pass a DataFrame."
        )


def check_context_values(model: object, context: Context) -> None:
    """For a context that `check_context` has made into arrays."""
    if isinstance(model, TakesExactValues):
        return
    for array in jax.tree.leaves(context):
        if isinstance(array, np.ndarray) and _would_change(array).any():
            raise _too_large("`context`")


def _would_change(values: np.ndarray) -> np.ndarray:
    """Whether each value is so large that JAX would hold another whole number in its place."""
    if values.dtype != np.float64:
        return np.zeros(values.shape, bool)
    with np.errstate(over="ignore"):
        held = values.astype(input_type(values.dtype))
    return (np.abs(values) > _EXACT) & (held != values)


def _too_large(holder: str) -> ValueError:
    return ValueError(
        f"{holder} gets no noise, and has values of {_EXACT:,} or more, which float32 rounds. The "
        "model runs outside JAX, and may answer otherwise for the values themselves. Subtract an "
        "offset from them, and fit the model again. If the rounded values are what you mean, pass "
        "a plain array in float32."
    )
