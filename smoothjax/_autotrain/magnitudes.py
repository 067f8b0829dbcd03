"""Refusing, before any time is spent on training, data that are too large to be certified.

Rounding absorbs noise that is tiny beside the value it is added to, so `certify` refuses such an
input. The same rule is put here to the largest value of each feature.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from smoothjax._autotrain.architectures import sample_rows
from smoothjax._data.labelled import Readable, rows_at, scaled
from smoothjax._noise.base import Noise
from smoothjax._noise.quantized import QuantizedGaussian
from smoothjax._pooling import pooled_size, split_pooling
from smoothjax._program.modules import Model
from smoothjax._validation import as_float


def check_magnitudes(model: Model, inputs: Readable, noise: Noise, columns: Sequence[str]) -> None:
    """Names the first feature that is too large for the noise, by `columns` if there are any."""
    # Noise that hides features has no such limit. `QuantizedGaussian` also refuses inputs off its
    # grid, and those are fine to train on.
    if not noise.norm or isinstance(noise, QuantizedGaussian):
        return
    shape = inputs.shape[1:]
    noise.check_input_shape(shape)
    extremes = _extremes(inputs)
    if not np.isfinite(extremes).all():  # `fit` has its own words for that.
        return
    side = split_pooling(model, noise, shape).side
    places = np.arange(extremes.size).reshape(shape)

    def is_refused_up_to(place: int) -> bool:
        leading = as_float(np.where(places <= place, extremes, 0))
        return not noise.accepts_input(pooled_size(leading, side))

    if not is_refused_up_to(extremes.size):
        return
    place = bisect.bisect_left(range(extremes.size - 1), True, key=is_refused_up_to)
    if len(shape) != 1:
        name = f"The entry at {tuple(map(int, np.unravel_index(place, shape)))}"
    elif columns:
        name = f"The column {columns[place]!r}"
    else:
        name = f"Column {place}"
    raise ValueError(
        f"The trained model could not be certified on these inputs. {name} reaches "
        f"{extremes.flat[place]:.3g}, which {noise.describe_refusal()}"
    )


def _extremes(inputs: Readable) -> np.ndarray:
    """For each feature, the value furthest from 0. Of inputs on a disk, only a sample is read."""
    if not isinstance(inputs, np.ndarray):
        inputs = rows_at(inputs, sample_rows(inputs))
    low = scaled(np.asarray(inputs.min(0)), integers=False)
    high = scaled(np.asarray(inputs.max(0)), integers=False)
    return np.where(-low > high, low, high)
