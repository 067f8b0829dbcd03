"""Whether a noise and a context suit what a model, or its table, knows of its inputs."""

from typing import Any

import jax
import numpy as np

from smoothjax._data.classes import some_names
from smoothjax._data.intake import Intake, intake_of
from smoothjax._data.titles import frame_titles
from smoothjax._noise.base import Noise
from smoothjax._validation import Context, is_traced


def check_suited(model: object, inputs: Any, noise: Noise, context: Context) -> None:
    """For inputs that are in the model's order."""
    known = intake_of(model)
    table = known if known.categories else intake_of(inputs)
    check_kept_clean(table, noise)
    if table.categories and isinstance(inputs, np.ndarray | jax.Array) and not is_traced(inputs):
        _check_codes(table, inputs)

    given = parts_of_context(context)
    if known.context and given and given != known.context:
        raise ValueError(
            f"The model was trained with a context of {known.context!s:.300}, but this one has "
            f"{given!s:.300}. Give it the same parts, in the same order."
        )


def check_kept_clean(table: Intake, noise: Noise) -> None:
    """Refuses noise on a code. Noise that hides features suits a category too."""
    if not table.categories or noise.norm == 0 or is_traced(noise.scale_as_given):
        return
    noise.check_input_shape((len(table.columns),))
    scale = np.broadcast_to(noise.scale_as_given, len(table.columns))
    is_noised = table.is_categorical & (scale != 0)
    if is_noised.any():
        titles = [table.columns[position] for position in np.flatnonzero(is_noised)]
        kept = ", ".join(f"{each:g}" for each in np.where(table.is_categorical, 0, scale))
        raise ValueError(
            f"A categorical column takes no noise, but {noise} adds some to {some_names(titles)}. "
            f"Give those a sigma of 0, as `sj.Gaussian([{kept:.300}])` does. So does "
            "`sj.Gaussian(0.1 * table.spread)`, for the `table` that `read_table` makes of the "
            "training data."
        )


def parts_of_context(context: Context) -> tuple[str, ...]:
    """The keys and the titles in a context, in order. A plain array has none."""
    names = []
    leaves = jax.tree.leaves_with_path(context, is_leaf=lambda node: isinstance(node, list))
    for path, leaf in leaves:
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        names += [f"{key}.{title}".lstrip(".") for title in frame_titles(leaf)] or [key]
    return tuple(filter(None, names))


def _check_codes(table: Intake, inputs: np.ndarray | jax.Array) -> None:
    """An array of the caller's own may have, say, the -1 that pandas gives to an unknown cell."""
    is_whole = getattr(inputs, "is_fully_addressable", True)
    if inputs.shape[1:] != (len(table.columns),) or not is_whole:
        return
    for title, categories, codes in zip(
        table.columns, table.categories, np.asarray(inputs).T, strict=True
    ):
        if not categories:
            continue
        unknown = np.flatnonzero(~np.isin(codes, np.arange(len(categories))))
        if len(unknown):
            raise ValueError(
                f"`inputs[{unknown[0]}]` has {codes[unknown[0]]:g} for the categorical column "
                f"{title!r}, whose codes run from 0 to {len(categories) - 1}. Pass a DataFrame "
                "with the categories themselves, or use `read_table(path, like=model)`."
            )
