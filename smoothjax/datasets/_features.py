"""From the chosen columns of a table to its features: numbers, or the codes of categories.

What a model knows of a column holds. Only where nothing is known do the cells decide its kind.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smoothjax._data.categories import NAME_IT, Categories, codes_of, find_categories, is_gap
from smoothjax._data.classes import some_names
from smoothjax._data.intake import Intake
from smoothjax._data.titles import places_of
from smoothjax._validation import warn
from smoothjax.datasets._columns import RawTable, as_text
from smoothjax.datasets._labels import is_summary
from smoothjax.datasets._numbers import to_floats

CATEGORICAL_OPTION = "`categorical=` or `--categorical`"


class Encoded(NamedTuple):
    """The features in float64, and the categories of each. A numeric one has none."""

    values: np.ndarray
    categories: tuple[Categories, ...]


def encode_columns(
    table: RawTable,
    chosen: list[int],
    *,
    label: int,
    named: set[int],
    stored: Intake,
    decimal: str | None,
) -> Encoded:
    """`chosen` are the features' positions, and `named` those that the user calls categorical."""
    unused = [table.titles[position] for position in sorted(named - set(chosen))]
    if unused:
        raise ValueError(f"{some_names(unused)} is in {CATEGORICAL_OPTION}, but is no feature.")
    known = _known_categories(table, chosen, stored)
    # A row of totals has its name in a column of words, where it would pass for a new category.
    _check_no_totals(table, {label, *named, *known})
    found = {
        position: _categories_at(table, position, known.get(position), named) for position in chosen
    }
    categories = tuple(found[position] for position in chosen)
    values = _values(table, chosen, categories, decimal)
    _warn_of_gaps(
        table, {position: found[position] for position in chosen if position not in known}
    )
    return Encoded(values, categories)


def _known_categories(table: RawTable, chosen: list[int], stored: Intake) -> dict[int, Categories]:
    """What a model knows of the chosen columns: by their titles, or else by their order."""
    of_each = stored.categories_of_each
    places = [places_of(table.titles[position], stored.columns) for position in chosen]
    if len(chosen) == len(of_each) and not all(places):
        return dict(zip(chosen, of_each, strict=True))
    pairs = zip(chosen, places, strict=True)
    return {position: of_each[found[0]] for position, found in pairs if found}


def _categories_at(
    table: RawTable, position: int, known: Categories | None, named: set[int]
) -> Categories:
    """Those of one column. What a model has `known` of it holds, even that it is numeric."""
    column = table.column(position)
    if known is None:
        categories = find_categories(column, named=position in named | table.declared)
    elif position in named and not known:
        raise ValueError(
            f"The model takes {column.title!r} as numbers. Remove it from {CATEGORICAL_OPTION}."
        )
    else:
        categories = known
    if "" in categories and table.lengths is not None:
        cut_short = np.flatnonzero((table.lengths <= position) & (column.cells == ""))
        if len(cut_short):
            raise ValueError(
                f"{column.place(cut_short[0])}: the row ends before the column {column.title!r}, "
                "so its cells may be in the wrong columns. Complete the row, or remove it."
            )
    return categories


def _values(
    table: RawTable, chosen: list[int], categories: Sequence[Categories], decimal: str | None
) -> np.ndarray:
    """The features, as numbers or as codes."""
    columns = [table.column(position) for position in chosen]
    values = np.empty((len(table.places), len(columns)))
    numeric = [place for place, found in enumerate(categories) if not found]
    numbers = to_floats(
        [columns[place] for place in numeric], decimal, dots_may_group=table.dots_may_group
    )
    for place, own in zip(numeric, numbers, strict=True):
        values[:, place] = own
    for place, found in enumerate(categories):
        if found:
            values[:, place] = codes_of(columns[place], found)
    return values


def _warn_of_gaps(table: RawTable, categories: dict[int, Categories]) -> None:
    gaps = [
        f"{text!r} in {table.titles[position]!r}"
        for position, found in categories.items()
        for text in filter(is_gap, found)
    ]
    if gaps:
        warn(f"{table.file}: each gap is kept as a category of its own: {', '.join(gaps):.300}.")


def _check_no_totals(table: RawTable, vouched: set[int]) -> None:
    """Refuses a last row that is called a summary, outside the columns that are `vouched` for."""
    for position, cells in enumerate(table.cells):
        last = str(cells[-1])
        if position in vouched or not is_summary(last):
            continue
        if as_text(cells).count(last) == 1:
            raise ValueError(
                f"{table.file}, {table.places[-1]}: {last!r} looks like the name of a summary. "
                f"Remove the row. If it is an input, rename it, or {NAME_IT}."
            )
