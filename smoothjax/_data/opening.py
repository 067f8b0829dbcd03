"""From what the caller passes as a data set to inputs and labels on the host."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.items import Items, from_one_hot, has_items
from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import Numbers, check_batch, check_count, check_one_array


def open_data(
    inputs: Any, labels: ArrayLike | None, every: int, indices: Numbers | None, integers: bool
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The inputs as something like an array on the host, their labels, and the chosen indices."""
    check_one_array(inputs)
    given = None if labels is None else from_one_hot(to_numpy(labels), "`labels`")
    if has_items(inputs, labelled=given is not None):
        chosen = _choose(len(inputs), every, indices)
        items = Items(inputs, given, first=int(chosen[0]) if len(chosen) else 0, integers=integers)
        return items, items.labels, chosen
    if given is None:
        raise TypeError(
            "`labels` can be None only for a data set whose items hold them. Pass the labels, or "
            "unpack what `image_folder` returns: `*folder`."
        )
    if hasattr(inputs, "__dlpack__") or not hasattr(inputs, "dtype"):
        inputs = to_numpy(inputs)  # A tensor or a list. Other arrays may be on a disk.
    check_batch(inputs, integers=integers)
    return inputs, given, _choose(len(inputs), every, indices)


def _choose(size: int, every: int, indices: Numbers | None) -> np.ndarray:
    if indices is None:
        return np.arange(0, size, check_count("every", every), dtype=np.int64)
    if every != 1:
        raise ValueError("Pass `every` or `indices`, not both.")
    chosen = np.asarray(indices)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError("`indices` must be a list of integers. For a mask, use `np.flatnonzero`.")
    if np.any((chosen < 0) | (chosen >= size)) or len(np.unique(chosen)) < len(chosen):
        raise ValueError(f"`indices` must be distinct, and from 0 to {size - 1}.")
    return chosen.astype(np.int64)
