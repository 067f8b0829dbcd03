"""Matching the columns of a table with a model's, by their titles.

The table may be a DataFrame, what `read_table` gives, or the rows of a data set or a loader. It
comes out in the model's order, and with the model's codes for its categories.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from smoothjax._data.categories import Categories, TableColumn, codes_of, find_categories
from smoothjax._data.classes import some_names
from smoothjax._data.exact_values import TakesExactValues
from smoothjax._data.frames import (
    as_pandas,
    column_of,
    has_text,
    is_declared_categorical,
    numbers_of,
    place_in_frame,
)
from smoothjax._data.intake import (
    AS_IS,
    Features,
    Intake,
    columns_of,
    distinct_columns,
    has_room_for_intake,
    intake_of,
)
from smoothjax._data.items import MappedItems, has_items, map_input
from smoothjax._data.loaders import MappedLoader, is_loader
from smoothjax._data.titles import are_numbered, frame_titles, places_of, plain_title

Module = TypeVar("Module", bound=nnx.Module)


def in_model_order(model: object, inputs: Any) -> Any:
    """The columns of a table that the model knows by name, in its order and with its codes.

    Other inputs pass.
    """
    inputs = _matched_by_name(model, inputs)
    known = intake_of(model)
    if frame_titles(inputs) and known.categories:
        return _frame_as_features(model, inputs, known.columns, known.categories)
    if has_text(inputs):
        return _frame_as_features(model, inputs, columns_of(model) or frame_titles(inputs), ())
    if isinstance(inputs, Features) and inputs.intake.columns and known.columns:
        return _recoded(inputs, known)
    return inputs


def for_training(model: object, inputs: Any) -> Any:
    """Like `in_model_order`, but a model that knows no columns gets a table's own categories."""
    if columns_of(model) or not has_text(inputs):
        return in_model_order(model, inputs)
    categories = tuple(
        find_categories(column_of(series), named=is_declared_categorical(series))
        for _, series in as_pandas(inputs).items()
    )
    titles = frame_titles(inputs)
    if any(categories) and not distinct_columns(inputs):
        raise ValueError(f"The table has a title twice, among {titles!s:.300}. Rename one.")
    return _frame_as_features(model, inputs, titles, categories if any(categories) else ())


def knowing_columns(model: Module, inputs: object) -> Module:
    """The model, or a copy that has learned the columns of the table that it will be trained on."""
    columns = distinct_columns(inputs)
    intake = intake_of(model)
    if not columns or intake.columns or not has_room_for_intake(model):
        return model
    copy: Any = nnx.clone(model)
    # A range that the model knows is that of all entries, and none of a column.
    copy.intake = dataclasses.replace(
        intake.without_columns(), columns=columns, categories=intake_of(inputs).categories
    )
    return copy


def check_same_columns(models: Sequence[object], who: str) -> None:
    """For models that get the very same rows. `who` names them, to start an error."""
    known = [columns for columns in map(columns_of, models) if not are_numbered(columns)]
    for columns in known[1:]:
        if list(map(plain_title, columns)) != list(map(plain_title, known[0])):
            raise ValueError(
                f"{who} get the same rows, but take the columns {known[0]!s:.200} and "
                f"{columns!s:.200}. Train them on one order. If only the titles differ, set "
                "`intake = None` on one of them."
            )
    if len({intake_of(model).categories for model in models if columns_of(model)}) > 1:
        raise ValueError(
            f"{who} get the same rows, but have different codes for the categories. Train them on "
            "one table, or read the second's with `like=` the first."
        )


def _matched_by_name(model: object, inputs: Any) -> Any:
    wanted = columns_of(model)
    given = columns_of(inputs)
    if wanted and is_loader(inputs):  # Its batches may be tables.
        return MappedLoader(inputs, lambda batch: in_model_order(model, batch))
    if wanted and not given and has_items(inputs, labelled=False):
        return _items_in_model_order(model, inputs)
    if not wanted or not given or wanted == given:
        return inputs
    places = [places_of(title, given) for title in wanted]
    unmatched = [title for title, found in zip(wanted, places, strict=True) if len(found) != 1]
    if not unmatched and are_numbered(wanted) and not frame_titles(inputs):
        raise ValueError(
            f"The model was trained on {wanted!s:.300} of a file without a header, but these are "
            f"{given!s:.300}. Pass `like=model` to `read_table`, and choose no others. {AS_IS}"
        )
    if not unmatched:
        return _take_columns(inputs, [found[0] for found in places], wanted)

    # Numbers in place of titles say nothing, so such a table counts as a plain array.
    counted = given == tuple(map(str, range(len(given))))
    if len(given) == len(wanted) and (counted or are_numbered(given) or are_numbered(wanted)):
        return inputs
    raise ValueError(
        f"The model was trained on the columns {wanted!s:.300}, but the table does not have "
        f"{some_names(unmatched)} exactly once. It has {given!s:.300}. Rename them, or pass a "
        f"plain array in the model's order. {AS_IS}"
    )


def _items_in_model_order(model: object, items: Any) -> Any:
    """For a list or a data set, each of whose inputs may be a row of a table."""
    in_order = functools.partial(_row_in_model_order, model)
    if isinstance(items, list | tuple):
        rows = [map_input(in_order, item) for item in items]
        return rows if isinstance(items, list) else tuple(rows)
    if isinstance(items, Mapping | str):  # These are refused later.
        return items
    return MappedItems(items, in_order)


def _row_in_model_order(model: object, row: Any) -> Any:
    if isinstance(row, Features):
        return in_model_order(model, row)
    is_series = hasattr(row, "iloc") and row.ndim == 1
    if not is_series:
        return row
    # A row that has a cell of text holds its numbers as objects too.
    return np.asarray(in_model_order(model, row.to_frame().T))[0]


def _take_columns(table: Any, positions: list[int], titles: tuple[str, ...]) -> Any:
    """The same kind of table, since a column that is left out may hold text."""
    if isinstance(table, Features):
        chosen = table[..., positions]
        categories = table.intake.categories
        if categories:
            categories = tuple(categories[position] for position in positions)
        chosen.intake = dataclasses.replace(
            table.intake, columns=titles, categories=categories if any(categories) else ()
        )
        return chosen
    if hasattr(table, "iloc"):
        return table.iloc[:, positions]
    names = frame_titles(table)
    return table.select([names[position] for position in positions])


def _frame_as_features(
    model: object, table: Any, titles: tuple[str, ...], categories: tuple[Categories, ...]
) -> Features:
    frame = as_pandas(table)
    dtype = float if isinstance(model, TakesExactValues) else jax.dtypes.canonicalize_dtype(float)
    values = np.empty(frame.shape, dtype)
    for position, (_, series) in enumerate(frame.items()):
        if categories and categories[position]:
            values[:, position] = codes_of(column_of(series), categories[position])
        else:
            values[:, position] = numbers_of(series)
    features = values.view(Features)
    features.intake = Intake(columns=titles, categories=categories)
    return features


def _recoded(table: Features, wanted: Intake) -> Features:
    """A table that was read by itself numbers its categories in its own way."""
    intake = table.intake
    if intake.categories == wanted.categories:
        return table
    values = np.array(table, ndmin=2)
    for position, title in enumerate(intake.columns):
        own = intake.categories_of_each[position]
        known = wanted.categories_of_each[position]
        if bool(own) != bool(known):
            raise ValueError(
                f"The column {title!r} was read as {'categories' if own else 'numbers'}, but the "
                f"model takes {'categories' if known else 'numbers'} there. Read the table with "
                "`like=model`. An estimator that takes words needs its own DataFrame as `like=` of "
                "`from_function`."
            )
        if own:
            texts = np.array(own, object)[values[:, position].astype(int)]
            values[:, position] = codes_of(TableColumn(title, texts, place_in_frame), known)
    recoded = values.reshape(table.shape).view(Features)
    recoded.intake = dataclasses.replace(intake, categories=wanted.categories)
    return recoded
