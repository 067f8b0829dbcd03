"""The one reader of text with cells: tables of features, files of labels, and logs.

It works in three steps. `find_separator` compares the ways to split the first lines. pandas then
parses the whole text, and leaves each cell as text. Last, the header is found from the rows'
structure: it is a row that has words where the rows below it have values. Each line ends up as a
row, as the header, as a blank, or in a warning. What could be read in two ways is refused.
"""

import collections
import dataclasses
import io
import re
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from smoothjax._files.atomic import PathLike
from smoothjax._files.numbers_as_titles import (
    counts_columns,
    counts_up,
    stands_out,
    surely_counts_columns,
)
from smoothjax._files.separators import CellTest, find_separator, is_number
from smoothjax._validation import warn

MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "<na>"}  # In any case.
HEADER_ADVICE = (
    "Pass `header=True` or `--header` if it holds titles, and `header=False` or `--no-header` if "
    "it holds data."
)
_TOP_ROWS = 200  # The header and the usual form of a row must show within so many.
# NumPy puts one before its header. A spreadsheet's `#N/A` or `#DIV/0!` is a cell instead.
_COMMENT_MARK = re.compile(r"#+(?: +|(?=[^\W\d])(?!N/A|[A-Z/0]+[!?]))")


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The rows of a file below its header, without the blank ones.

    Attributes:
        titles: The header's cell for each column, which may be empty. None if there is no header.
        cells: Strings without spaces at their ends, shaped `[rows, columns]`.
        lines: The line of the file on which each row starts, counted from 1.
        width: The number of columns that a row may fill. `cells` has more if one overflows.
        notes: What the user must be told of the lines that are left out.
    """

    path: PathLike
    separator: str
    titles: list[str] | None
    cells: np.ndarray
    lines: np.ndarray
    width: int
    notes: tuple[str, ...] = ()

    def without(self, unwanted: np.ndarray, reason: str) -> Self:
        """Leaves out the rows of a mask, and notes that."""
        lines = self.lines[unwanted]
        if not len(lines):
            return self
        first = _shown(self.cells[unwanted][0])
        note = f"{self.path}, line {lines[0]}: {first} is left out as {reason}."
        if len(lines) > 1:
            note += f" That makes {len(lines):,} such lines, up to line {lines[-1]}."
        return dataclasses.replace(
            self,
            cells=self.cells[~unwanted],
            lines=self.lines[~unwanted],
            notes=(*self.notes, note),
        )

    def accepted(self) -> Self:
        """Ends the reading, and gives the notes as warnings.

        A row with too many cells is refused, since its others may be in the wrong columns.
        """
        overflows = (self.cells[:, self.width :] != "").any(axis=1)
        if overflows.any():
            limit = "most rows have" if self.titles is None else "the header has titles"
            raise ValueError(
                f"{self.path} has uneven rows. On line {self.lines[overflows][0]}: there are more "
                f"cells than {limit}. Put a cell that holds {self.separator!r} in quotes, and give "
                "every column a title."
            )
        for note in self.notes:
            warn(note)
        titles = None if self.titles is None else self.titles[: self.width]
        return dataclasses.replace(self, titles=titles, cells=self.cells[:, : self.width])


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


def read_sheet(text: str, path: PathLike, hints: Hints) -> Sheet:
    """Splits a file's text into a header and rows. Call `accepted` before using the cells."""
    lines = _split_lines(text)
    commented = _remove_comment_marks(lines)
    separator = find_separator(lines[:_TOP_ROWS], hints.is_value)
    cells, numbers, spans = _parse(lines, separator, path)
    sheet = Sheet(path, separator, None, cells, numbers, cells.shape[1])
    if not len(cells):
        return sheet

    top = _Top(sheet, hints, commented)
    header = top.find_header()
    start = top.first_without_header() if header is None else header
    _check_quotes(sheet, lines, spans, start)
    above = np.arange(len(cells)) < start
    sheet = sheet.without(above, "a heading above the table")
    if header is None:
        return dataclasses.replace(sheet, width=_width_without_header(sheet, lines, top.extent))
    return _with_header(sheet, lines)


def _split_lines(text: str) -> list[str]:
    # A crash can leave zeros at the end of a file. Elsewhere, pandas would end a cell at one.
    text = text.rstrip("\0\x1a").replace("\0", "\N{REPLACEMENT CHARACTER}")
    if "\r" in text:
        text = re.sub(r"\r+\n?", "\n", text)
    return text.split("\n")


def _remove_comment_marks(lines: list[str]) -> set[int]:
    """Takes `#` off the first lines, in place, and returns the numbers of those that had it."""
    commented = set()
    for position, line in enumerate(lines):
        mark = _COMMENT_MARK.match(line)
        if mark:
            lines[position] = line[mark.end() :]
            commented.add(position + 1)
        elif line.strip(" \t#"):
            break
    return commented


class _Parsed(NamedTuple):
    """The rows that are not blank.

    Attributes:
        starts: The line on which each starts.
        spans: By that line, the text of a row's cells that run over several lines.
    """

    cells: np.ndarray
    starts: np.ndarray
    spans: dict[int, str]


def _parse(lines: list[str], separator: str, path: PathLike) -> _Parsed:
    import pandas as pd  # It takes a while to load.

    if separator == " ":
        most_cells = max(len(line.split()) for line in lines) + 1
    else:
        most_cells = max(line.count(separator) for line in lines) + 1
    # pandas takes the number of columns from the first row, so that row is one of our own.
    text = "\n".join([separator.join("x" * (most_cells + 1)), *lines])
    try:
        frame = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            header=None,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{path} cannot be split into rows, most likely since a quote is not closed. Close or "
            f"remove it. pandas says: {str(error).strip()}"
        ) from error
    cells = frame.to_numpy()[1:]

    heights = np.ones(len(cells), np.int64)
    if '"' in text:  # A quoted cell may hold line breaks.
        heights += ["".join(row).count("\n") for row in cells]
    starts = np.cumsum(heights) - heights + 1
    spans = {  # Before the cells are stripped, since one may start with its line break.
        start: "".join(cell for cell in row if "\n" in cell)
        for start, row in zip(starts[heights > 1].tolist(), cells[heights > 1], strict=True)
    }
    cells = np.frompyfunc(str.strip, 1, 1)(cells)
    filled = np.array([any(row) for row in cells], bool)
    return _Parsed(cells[filled], starts[filled], spans)


def _check_quotes(sheet: Sheet, lines: list[str], spans: dict[int, str], start: int) -> None:
    """Refuses a quoted cell whose lines could be rows. Two stray quotes make such a cell."""
    if not spans:
        return
    narrowest = max(min(map(_extent, sheet.cells[start:]), default=0), 2)
    for first, spanning in spans.items():
        later_lines = lines[first : first + spanning.count("\n")]
        widest = max(line.count(sheet.separator) for line in later_lines) + 1
        if min(widest, spanning.count(sheet.separator) + 1) >= narrowest:
            raise ValueError(
                f"{sheet.path}, line {first}: a quote is not closed on this line, and hides the "
                "rows that follow. Close or remove it."
            )


class _Top:
    """The first rows of a file, among which its header is, if it has one.

    Attributes:
        value_columns: Those that hold values in the most usual form of row.
        extent: The cells of that form, up to its last one that is filled.
        first_data: The position of the first row that is data by its structure.
    """

    def __init__(self, sheet: Sheet, hints: Hints, commented: set[int]) -> None:
        self.sheet = sheet
        self.hints = hints
        self.rows = sheet.cells[:_TOP_ROWS]
        self.is_comment = [line in commented for line in sheet.lines[:_TOP_ROWS]]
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
            fits = _extent(row) == self.extent
            is_text = _is_word(filled[0]) or _is_prose(filled)
            if fits or not is_text or self.hints.is_value(filled[0]):
                return position
        return self.first_data

    def _is_data(self, position: int) -> bool:
        row = self.rows[position]
        if self.is_comment[position] or _extent(row) < 2:
            return False
        # Some values may be missing, so that the row is refused and not taken for a heading.
        cells = [cell for cell in row[self.value_columns] if cell.casefold() not in MISSING]
        if len(cells) > len(self.value_columns) / 2 and all(map(self.hints.is_value, cells)):
            return True
        if _extent(row) < self.extent:
            return False
        # A column titled `target` may well have a class of that name too.
        is_header = self._has_title(position) and self._has_only_words(position)
        return self._recurs(position) and not is_header

    def _could_be_header(self, position: int) -> bool:
        row = self.rows[position]
        if sum(map(bool, row)) < 2 and _extent(row) != self.extent:
            return False
        if self._has_title(position):
            return True
        if _extent(row) > self.extent and self.sheet.separator == " ":
            return False  # It is a sentence.
        if _extent(row) == self.extent - 1:  # R gives no title to its column of row names.
            return self._has_only_words(position) and _are_distinct(self.rows[position + 1 :, 0])
        if self.is_comment[position]:  # It is no data, even if it has only numbers.
            return _extent(row) == self.extent
        return _extent(row) >= self.extent and any(map(_is_word, row))

    def _likeness(self, position: int) -> tuple[int, bool]:
        """How much it is like a header: first by its titles, and then by its width."""
        row = self.rows[position]
        return sum(map(self.hints.is_title, row)), _extent(row) == self.extent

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
        return bool(cells) and all(map(_is_word, cells)) and not any(map(self.hints.is_value, row))

    def _recurs(self, position: int) -> bool:
        """Whether one of its words is in the same column of another row, as a class's name is."""
        row = self.rows[position]
        columns = [column for column, cell in enumerate(row) if _is_word(cell)]
        below = self.sheet.cells[position + 1 :]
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
                f"{self.sheet.path}, line {self.sheet.lines[below]}: {_shown(self.rows[below])} "
                "is unlike the rows below it, and may be their header. If so, remove the lines "
                f"above it. If the titles are on line {self.sheet.lines[header]}, pass "
                "`header=True` or `--header`."
            )

    def _names_a_file(self, position: int) -> bool:
        return any(
            self.hints.is_value(cell) and not is_number(cell) for cell in self.rows[position]
        )

    def _unclear(self, position: int) -> ValueError:
        return ValueError(
            f"{self.sheet.path}, line {self.sheet.lines[position]}: it is unclear whether "
            f"{_shown(self.rows[position])} is a header. {HEADER_ADVICE}"
        )


class _Form(NamedTuple):
    value_columns: list[int]
    extent: int


def _usual_form(rows: np.ndarray, is_value: CellTest) -> _Form:
    """The most frequent form among the rows that have values. Of equals, the widest wins."""
    forms = collections.Counter(
        (tuple(column for column, cell in enumerate(row) if is_value(cell)), _extent(row))
        for row in rows
    )

    def merit(form: tuple[tuple[int, ...], int]) -> tuple[bool, bool, int, int, int]:
        columns, extent = form
        return extent > 1, bool(columns), forms[form], len(columns), extent

    columns, extent = max(forms, key=merit)
    return _Form(list(columns), extent)


def _with_header(sheet: Sheet, lines: list[str]) -> Sheet:
    """Makes the first row the header."""
    header = sheet.cells[0]
    header_line = lines[sheet.lines[0] - 1]
    sheet = dataclasses.replace(sheet, cells=sheet.cells[1:], lines=sheet.lines[1:])
    repeats = sheet.cells[:, 0] == header[0]
    repeats[repeats] = (sheet.cells[repeats] == header).all(axis=1)
    sheet = sheet.without(repeats, "a repeat of the header")

    titles = [" ".join(title.split("\n")) for title in header]
    width = _extent(header)
    if not header_line.endswith(sheet.separator) and _has_row_names(sheet, lines, width):
        titles = ["", *titles[:-1]]
        width += 1
    return dataclasses.replace(sheet, titles=titles, width=width)


def _has_row_names(sheet: Sheet, lines: list[str], num_titles: int) -> bool:
    """Whether each row starts with a name that has no title, as from R's `write.table`."""
    names = sheet.cells[:, 0]
    if not len(names) or not (sheet.cells[:, num_titles] != "").all() or not _are_distinct(names):
        return False
    if all(lines[line - 1].startswith('"') for line in sheet.lines):
        return True
    # With commas, the extra cell is as likely to be the decimals of a number.
    return sheet.separator != "," and counts_up(names)


def _width_without_header(sheet: Sheet, lines: list[str], usual_extent: int) -> int:
    """The usual row's, or more if every line has separators for further cells."""
    if sheet.separator == " ":
        return usual_extent
    fewest = min((lines[line - 1].count(sheet.separator) for line in sheet.lines), default=0)
    return max(usual_extent, fewest + 1)


def _is_prose(cells: list[str]) -> bool:
    """Whether it is one cell, mostly of letters, such as `2024 results`."""
    return len(cells) == 1 and sum(map(str.isalpha, cells[0])) > len(cells[0]) / 2


def _is_word(cell: str) -> bool:
    """Whether it is text that is neither a gap nor a number, not even a damaged one like `2 kg`."""
    return cell.casefold() not in MISSING and not re.match(r"\W*\d", cell) and not is_number(cell)


def _are_distinct(cells: np.ndarray) -> bool:
    return len(set(cells)) == len(cells)


def _extent(row: np.ndarray) -> int:
    """The number of cells up to the last one that is filled."""
    return int(np.flatnonzero(row != "").max(initial=-1)) + 1


def _shown(row: np.ndarray) -> str:
    return f"{row[: _extent(row)].tolist()!s:.120}"
