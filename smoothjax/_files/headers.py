"""Finding the header among the first rows of a file, from their structure.

It is a row that has words where the rows below it have values. The titles that the caller expects
only choose among such rows. A row that could be either titles or data is refused.
"""

import collections
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from smoothjax._files.atomic import PathLike
from smoothjax._files.numbers_as_titles import counts_columns, stands_out, surely_counts_columns
from smoothjax._files.separators import CellTest, is_number

MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "<na>"}  # In any case.
HEADER_ADVICE = (
    "Pass `header=True` or `--header` if it holds titles, and `header=False` or `--no-header` if "
    "it holds data."
)
TOP_ROWS = 200  # The header and the usual form of a row must show within so many.


class Hints(NamedTuple):
    """What the caller knows of a file.

    Attributes:
        is_title: Whether a cell is the title of a column that the caller needs. It only chooses
            among rows that could be the header by their structure.
        titles_given: Whether those titles come from the user or the format, and are not just usual.
        is_value: Whether a cell is data and hardly a title.
        header: The user's word on whether there is a header.
        is_stray: Whether the caller would leave this row out with a warning. It then does not
            matter whether it is data or a header that has none of the titles.
    """

    is_title: CellTest
    titles_given: bool
    is_value: CellTest = is_number
    header: bool | None = None
    is_stray: Callable[[np.ndarray], bool] = lambda _: False


class Top:
    """The first rows of a file, among which its header is, if it has one.

    Attributes:
        cells: Those of all the file's rows, each of which starts on one of `lines`.
        value_columns: Those that hold values in the most usual form of row.
        extent: The cells of that form, up to its last one that is filled.
        first_data: The position of the first row that is data by its structure.
    """

    def __init__(
        self,
        cells: np.ndarray,
        lines: np.ndarray,
        commented: set[int],
        separator: str,
        hints: Hints,
        path: PathLike,
    ) -> None:
        self.cells = cells
        self.lines = lines
        self.separator = separator
        self.hints = hints
        self.path = path
        self.rows = cells[:TOP_ROWS]
        self.is_comment = [line in commented for line in lines[:TOP_ROWS]]
        self.value_columns, self.extent = _usual_form(self.rows, hints.is_value)
        data = filter(self._is_data, range(len(self.rows)))
        self.first_data = next(data, len(self.rows))

    def find_header(self) -> int | None:
        """The position of the header, or None if the file has none."""
        if self.hints.header is False:
            return None
        candidates = list(filter(self._could_be_header, range(self.first_data)))
        # Of equals, the first wins. The others are then rows, and are refused as such.
        best = max(candidates, key=self._merit, default=None)
        below = self.first_data if self.first_data < len(self.rows) else None
        if best is not None and not self._outranks(below, best):
            if self.hints.header or self._has_title(best) or self._has_only_words(best):
                self._check_no_second_header(best, below)
                return best
            if not self.is_comment[best] and not self.hints.is_stray(self.rows[best]):
                raise self._unclear(best)
        if below is not None and self._has_numbers_as_titles(below):
            return below
        return None

    def first_without_header(self) -> int:
        """Where the rows start. A line that may be a damaged row is kept, to be refused later."""
        for position, row in enumerate(self.rows[: self.first_data]):
            if self.is_comment[position]:
                continue
            filled = [cell for cell in row if cell]
            fits = extent_of(row) == self.extent
            is_text = is_word(filled[0]) or _is_prose(filled)
            if fits or not is_text or self.hints.is_value(filled[0]):
                return position
        return self.first_data

    def _is_data(self, position: int) -> bool:
        row = self.rows[position]
        if self.is_comment[position] or extent_of(row) < 2:
            return False
        # Some values may be missing, so that the row is refused and not taken for a heading.
        cells = [cell for cell in row[self.value_columns] if cell.casefold() not in MISSING]
        if len(cells) > len(self.value_columns) / 2 and all(map(self.hints.is_value, cells)):
            return True
        if extent_of(row) < self.extent:
            return False
        # A column titled `target` may well have a class of that name too.
        is_header = self._has_title(position) and self._has_only_words(position)
        return self._recurs(position) and not is_header

    def _could_be_header(self, position: int) -> bool:
        row = self.rows[position]
        if sum(map(bool, row)) < 2 and extent_of(row) != self.extent:
            return False
        if self._has_title(position):
            return True
        if extent_of(row) > self.extent and self.separator == " ":
            return False  # It is a sentence.
        if extent_of(row) == self.extent - 1:  # R gives no title to its column of row names.
            return self._has_only_words(position) and are_distinct(self.rows[position + 1 :, 0])
        if self.is_comment[position]:  # It is no data, even if it has only numbers.
            return extent_of(row) == self.extent
        return extent_of(row) >= self.extent and any(map(is_word, row))

    def _likeness(self, position: int) -> tuple[int, bool]:
        """How much it is like a header: first by its titles, and then by its width."""
        row = self.rows[position]
        return sum(map(self.hints.is_title, row)), extent_of(row) == self.extent

    def _merit(self, position: int) -> tuple[tuple[int, bool], bool]:
        return self._likeness(position), not self.is_comment[position]

    def _outranks(self, data: int | None, candidate: int) -> bool:
        """Whether a row that looks like data has the titles, so that the other is a heading."""
        if data is None or not self._has_title(data) or self._recurs(data):
            return False
        return self._likeness(data) > self._likeness(candidate)

    def _has_title(self, position: int) -> bool:
        return any(map(self.hints.is_title, self.rows[position]))

    def _has_only_words(self, position: int) -> bool:
        """Whether it has no value, and words in the columns of values. Gaps do not count."""
        row = self.rows[position]
        cells = [cell for cell in row[self.value_columns] if cell.casefold() not in MISSING]
        return bool(cells) and all(map(is_word, cells)) and not any(map(self.hints.is_value, row))

    def _recurs(self, position: int) -> bool:
        """Whether one of its words is in the same column of another row, as a class's name is."""
        row = self.rows[position]
        columns = [column for column, cell in enumerate(row) if is_word(cell)]
        below = self.cells[position + 1 :]
        sharing = below[(below[:, columns] == row[columns]).any(axis=1)]
        # Joined files repeat their header, but no other row has words in place of values.
        words = [column for column in self.value_columns if column in columns]
        return any((other[words] != row[words]).any() or not words for other in sharing)

    def _has_numbers_as_titles(self, position: int) -> bool:
        """Whether a row that looks like data is a header, such as `400,410,label`."""
        if self.hints.header:
            return True
        row = self.rows[position]
        has_title = self._has_title(position)
        if self._names_a_file(position) or (self.hints.is_stray(row) and not has_title):
            return False
        is_odd = stands_out(self.rows[position:])
        if self._recurs(position) and not is_odd:
            return False
        counts = counts_columns(row)
        if has_title and (counts or self.hints.titles_given):
            return True
        if surely_counts_columns(self.rows[position:]):
            return True
        if has_title or counts or is_odd:
            raise self._unclear(position)
        return False

    def _check_no_second_header(self, header: int, below: int | None) -> None:
        """Words without a wanted title may be a heading above a header of numbers."""
        if below is None or self.hints.header or self._has_title(header):
            return
        if not self._names_a_file(below) and stands_out(self.rows[below:]):
            raise ValueError(
                f"{self.path}, line {self.lines[below]}: {shown(self.rows[below])} "
                "is unlike the rows below it, and may be their header. If so, remove the lines "
                f"above it. If the titles are on line {self.lines[header]}, pass "
                "`header=True` or `--header`."
            )

    def _names_a_file(self, position: int) -> bool:
        return any(
            self.hints.is_value(cell) and not is_number(cell) for cell in self.rows[position]
        )

    def _unclear(self, position: int) -> ValueError:
        return ValueError(
            f"{self.path}, line {self.lines[position]}: it is unclear whether "
            f"{shown(self.rows[position])} is a header. {HEADER_ADVICE}"
        )


class _Form(NamedTuple):
    value_columns: list[int]
    extent: int


def _usual_form(rows: np.ndarray, is_value: CellTest) -> _Form:
    """The most frequent form among the rows that have values. Of equals, the widest wins."""
    forms = collections.Counter(
        (tuple(column for column, cell in enumerate(row) if is_value(cell)), extent_of(row))
        for row in rows
    )

    def merit(form: tuple[tuple[int, ...], int]) -> tuple[bool, bool, int, int, int]:
        columns, extent = form
        return extent > 1, bool(columns), forms[form], len(columns), extent

    columns, extent = max(forms, key=merit)
    return _Form(list(columns), extent)


def _is_prose(cells: list[str]) -> bool:
    """Whether it is one cell, mostly of letters, such as `2024 results`."""
    return len(cells) == 1 and sum(map(str.isalpha, cells[0])) > len(cells[0]) / 2


def is_word(cell: str) -> bool:
    """Whether it is text that is neither a gap nor a number, not even a damaged one like `2 kg`."""
    return cell.casefold() not in MISSING and not re.match(r"\W*\d", cell) and not is_number(cell)


def are_distinct(cells: np.ndarray) -> bool:
    return len(set(cells)) == len(cells)


def extent_of(row: np.ndarray) -> int:
    """The number of cells up to the last one that is filled."""
    return int(np.flatnonzero(row != "").max(initial=-1)) + 1


def shown(row: np.ndarray) -> str:
    return f"{row[: extent_of(row)].tolist()!s:.120}"
