"""The one reader of text with cells: tables of features, files of labels, and logs.

It works in three steps. `find_separator` compares the ways to split the first lines. pandas then
parses the whole text, and leaves each cell as text. Last, `headers.py` finds the header. Each line
ends up as a row, as the header, as a blank, or in a warning. What could be read in two ways is
refused.
"""

import dataclasses
import io
import re
from typing import NamedTuple, Self

import numpy as np

from smoothjax._files.atomic import PathLike
from smoothjax._files.headers import TOP_ROWS, Hints, Top, are_distinct, extent_of, shown
from smoothjax._files.numbers_as_titles import counts_up
from smoothjax._files.separators import find_separator
from smoothjax._validation import warn

# NumPy puts one before its header. A spreadsheet's `#N/A` or `#DIV/0!` is a cell instead.
_COMMENT_MARK = re.compile(r"#+(?: +|(?=[^\W\d])(?!N/A|[A-Z/0]+[!?]))")


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The rows of a file below its header, without the blank ones.

    Attributes:
        titles: The header's cell for each column, which may be empty. None if there is no header.
        cells: Strings without spaces at their ends, shaped `[rows, columns]`.
        lines: The line of the file on which each row starts, counted from 1.
        lengths: The cells that each row's first line has at most, by its separators.
        width: The number of columns that a row may fill. `cells` has more if one overflows.
        notes: What the user must be told of the lines that are left out.
    """

    path: PathLike
    separator: str
    titles: list[str] | None
    cells: np.ndarray
    lines: np.ndarray
    lengths: np.ndarray
    width: int
    notes: tuple[str, ...] = ()

    def without(self, unwanted: np.ndarray, reason: str) -> Self:
        """Leaves out the rows of a mask, and notes that."""
        lines = self.lines[unwanted]
        if not len(lines):
            return self
        first = shown(self.cells[unwanted][0])
        note = f"{self.path}, line {lines[0]}: {first} is left out as {reason}."
        if len(lines) > 1:
            note += f" That makes {len(lines):,} such lines, up to line {lines[-1]}."
        return dataclasses.replace(
            self,
            cells=self.cells[~unwanted],
            lines=self.lines[~unwanted],
            lengths=self.lengths[~unwanted],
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


def read_sheet(text: str, path: PathLike, hints: Hints) -> Sheet:
    """Splits a file's text into a header and rows. Call `accepted` before using the cells."""
    lines = _split_lines(text)
    commented = _remove_comment_marks(lines)
    separator = find_separator(lines[:TOP_ROWS], hints.is_value)
    cells, numbers, spans = _parse(lines, separator, path)
    lengths = np.array([_most_cells(lines[number - 1], separator) for number in numbers], int)
    sheet = Sheet(path, separator, None, cells, numbers, lengths, cells.shape[1])
    if not len(cells):
        return sheet

    top = Top(cells, numbers, commented, separator, hints, path)
    header = top.find_header()
    start = top.first_without_header() if header is None else header
    _check_quotes(sheet, lines, spans, start)
    above = np.arange(len(cells)) < start
    sheet = sheet.without(above, "a heading above the table")
    if header is None:
        return dataclasses.replace(sheet, width=_width_without_header(sheet, top.extent))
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


def _most_cells(line: str, separator: str) -> int:
    """There are fewer if a quoted cell holds a separator."""
    return len(line.split()) if separator == " " else line.count(separator) + 1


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

    most_cells = max(_most_cells(line, separator) for line in lines)
    # pandas takes the number of columns from the first row, so that row is one of our own.
    text = "\n".join([separator.join("x" * (most_cells + 2)), *lines])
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
    narrowest = max(min(map(extent_of, sheet.cells[start:]), default=0), 2)
    for first, spanning in spans.items():
        later_lines = lines[first : first + spanning.count("\n")]
        widest = max(line.count(sheet.separator) for line in later_lines) + 1
        if min(widest, spanning.count(sheet.separator) + 1) >= narrowest:
            raise ValueError(
                f"{sheet.path}, line {first}: a quote is not closed on this line, and hides the "
                "rows that follow. Close or remove it."
            )


def _with_header(sheet: Sheet, lines: list[str]) -> Sheet:
    """Makes the first row the header."""
    header = sheet.cells[0]
    header_line = lines[sheet.lines[0] - 1]
    sheet = dataclasses.replace(
        sheet, cells=sheet.cells[1:], lines=sheet.lines[1:], lengths=sheet.lengths[1:]
    )
    repeats = sheet.cells[:, 0] == header[0]
    repeats[repeats] = (sheet.cells[repeats] == header).all(axis=1)
    sheet = sheet.without(repeats, "a repeat of the header")

    titles = [" ".join(title.split("\n")) for title in header]
    width = extent_of(header)
    if not header_line.endswith(sheet.separator) and _has_row_names(sheet, lines, width):
        titles = ["", *titles[:-1]]
        width += 1
    return dataclasses.replace(sheet, titles=titles, width=width)


def _has_row_names(sheet: Sheet, lines: list[str], num_titles: int) -> bool:
    """Whether each row starts with a name that has no title, as from R's `write.table`."""
    names = sheet.cells[:, 0]
    if not len(names) or not (sheet.cells[:, num_titles] != "").all() or not are_distinct(names):
        return False
    if all(lines[line - 1].startswith('"') for line in sheet.lines):
        return True
    # With commas, the extra cell is as likely to be the decimals of a number.
    return sheet.separator != "," and counts_up(names)


def _width_without_header(sheet: Sheet, usual_extent: int) -> int:
    """The usual row's, or more if every line has separators for further cells."""
    if sheet.separator == " ":
        return usual_extent
    return max(usual_extent, int(min(sheet.lengths, default=1)))
