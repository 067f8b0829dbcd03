"""Categorical columns: which those are, and the code of each cell.

A categorical column stays one feature, whose value is a *code*: the place of the cell's text among
the column's sorted categories. A gap, such as `?` or an empty cell, is a category like any other.
It is never filled in, and a cell that is none of the categories is never given a code.
"""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from smoothjax._data.classes import DAMAGE, plain_name, some_names
from smoothjax._files.headers import MISSING, is_word
from smoothjax._files.separators import is_number

Categories = tuple[str, ...]  # Of one column, in the order of their codes. A numeric one has none.

NAME_IT = "name the column in `categorical=` of `read_table` or in `--categorical`"
LEAVE_IT_OUT = "leave the column out with `ignore=` or `--ignore`"
_ENOUGH_ROWS = 10  # From so many, it is no accident that most cells of a column differ.
_MOST_CATEGORIES = 1000  # More are taken for names or free text, unless the user says otherwise.


class TableColumn(NamedTuple):
    """A column of a file or of a DataFrame.

    Attributes:
        cells: Numbers, or strings in an array of objects.
        place: Says where the row at a position is, such as `people.csv, line 7`.
    """

    title: str
    cells: np.ndarray
    place: Callable[[int], str]


class _Distinct(NamedTuple):
    """The different texts in a column, as they first come, and which of them each row has."""

    texts: list[str]
    of_row: np.ndarray

    def first_row(self, text: str) -> int:
        return int(np.argmax(self.of_row == self.texts.index(text)))

    def count_rows(self, test: Callable[[str], bool]) -> int:
        return int(np.array(list(map(test, self.texts)), bool)[self.of_row].sum())


def find_categories(column: TableColumn, *, named: bool) -> Categories:
    """Those of a column that is mostly words, or that the user has `named` as categorical.

    Any other column has none. It must then hold only numbers, so a stray word in it is refused.
    """
    if not named and column.cells.dtype != object:
        return ()
    distinct = _distinct(column)
    if not named:
        filled = distinct.count_rows(lambda text: not is_gap(text))
        if distinct.count_rows(is_word) <= filled / 2:
            return ()
        _check_no_numbers(column, distinct)
        _check_undamaged(column, distinct)
        _check_not_names(column, distinct)
        _check_spellings(column, distinct)
    return tuple(sorted(set(distinct.texts)))


def codes_of(column: TableColumn, categories: Categories) -> np.ndarray:
    """The code of each cell: by its text, or else by the one category that it spells otherwise."""
    exact = {category: code for code, category in enumerate(categories)}
    spellings: dict[str, list[int]] = {}
    for code, category in enumerate(categories):
        spellings.setdefault(_spelling(category), []).append(code)

    distinct = _distinct(column)
    codes = []
    for text in distinct.texts:
        found = [exact[text]] if text in exact else spellings.get(_spelling(text), [])
        if len(found) != 1:
            problem = f"holds {text!r:.60}" if text else "is empty"
            raise ValueError(
                f"{column.place(distinct.first_row(text))}: the column {column.title!r} {problem}, "
                f"but the model knows only the categories {some_names(categories)}. Correct the "
                "cell, remove the row, or train on a table that has such cells."
            )
        codes.append(found[0])
    return np.array(codes, np.int64)[distinct.of_row]


def is_gap(text: str) -> bool:
    """Whether a cell says that its value is missing."""
    return text.casefold() in MISSING


def _distinct(column: TableColumn) -> _Distinct:
    import pandas as pd  # It takes a while to load.

    of_row, cells = pd.factorize(column.cells, use_na_sentinel=False)
    return _Distinct([_as_seen(str(cell)) for cell in cells], of_row)


def _as_seen(cell: str) -> str:
    """With plain spaces, and with each accent joined to its letter, which macOS keeps apart."""
    return " ".join(unicodedata.normalize("NFC", cell).split())


def _spelling(text: str) -> str:
    """The same for `Self-employed` and `self employed`, and for `7`, `07` and `7.0`."""
    visible = "".join(filter(str.isprintable, text))
    return plain_name(visible) or text


def _check_no_numbers(column: TableColumn, distinct: _Distinct) -> None:
    """A number among words may have slipped from another column, or the words may be damage."""
    number = next(filter(is_number, distinct.texts), None)
    if number is not None:
        word = next(filter(is_word, distinct.texts))
        raise ValueError(
            f"{column.place(distinct.first_row(number))}: the column {column.title!r} holds "
            f"{number!r:.60} among words such as {word!r:.60}. If they are all categories, "
            f"{NAME_IT}. If not, correct the cells, or {LEAVE_IT_OUT}."
        )


def _check_undamaged(column: TableColumn, distinct: _Distinct) -> None:
    damaged = next(filter(DAMAGE.search, distinct.texts), None)
    if damaged is not None:
        raise ValueError(
            f"{column.place(distinct.first_row(damaged))}: the column {column.title!r} holds "
            f"{damaged!r:.60}, with a control character or a damaged one. Remove that. If the cell "
            f"is right, {NAME_IT}."
        )


def _check_not_names(column: TableColumn, distinct: _Distinct) -> None:
    rows = len(column.cells)
    count = len(set(distinct.texts))
    if count > _MOST_CATEGORIES or (rows >= _ENOUGH_ROWS and count > rows / 2):
        raise ValueError(
            f"{column.place(0)}: the column {column.title!r} has {count:,} different texts in "
            f"{rows:,} rows, such as {distinct.texts[0]!r:.60}, so they may be names or notes. If "
            f"so, {LEAVE_IT_OUT}. If they are categories, {NAME_IT}."
        )


def _check_spellings(column: TableColumn, distinct: _Distinct) -> None:
    first_spellings: dict[str, str] = {}
    for text in distinct.texts:
        first = first_spellings.setdefault(_spelling(text), text)
        if first != text:
            raise ValueError(
                f"{column.place(distinct.first_row(text))}: the column {column.title!r} has both "
                f"{text!r:.60} and {first!r:.60}. Spell them alike if they are one category. If "
                f"they are two, {NAME_IT}."
            )
