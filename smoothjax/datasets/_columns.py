"""Opening a CSV file, a Parquet file or a DataFrame as `RawTable`, the one form of all three.

Nothing is chosen or converted yet, but the columns that may only name the rows are marked.
"""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from smoothjax._data.categories import TableColumn
from smoothjax._data.classes import some_names
from smoothjax._data.frames import as_pandas, is_declared_categorical, stored_cells
from smoothjax._data.titles import (
    ColumnKey,
    are_numbered,
    column_number,
    find_column,
    frame_titles,
    numbered_title,
    plain_title,
)
from smoothjax._files.atomic import PathLike
from smoothjax._files.headers import Hints
from smoothjax._files.separators import is_fraction
from smoothjax._files.sheets import read_sheet
from smoothjax._validation import import_extra
from smoothjax.datasets._text import text_of

if TYPE_CHECKING:
    import pandas as pd

_PARQUET = (".parquet", ".pq")
_UCI = (".data", ".dat", ".all-data", ".train", ".tra", ".trn", ".test", ".tes", ".tst")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_UCI, *_PARQUET)
USUAL_LABELS = ("label", "labels", "target")
# Also what pandas, Arrow and R's readr call an index that was saved and read back as a column.
_ROW_NAMES = re.compile(
    r"(.* )?id|index|idx|#|row( ?(number|names?))?|unnamed: [\d.]+|(index )?level \d+|\.\.\.\d+"
)
_TITLES_OPTION = "`titles=` or `--titles`"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RawTable:
    """The columns of a file, in its order.

    Attributes:
        file: Its path, or what an error calls a DataFrame.
        titles: A column that has none in the file is called by its number.
        cells: For each column, strings in an array of objects, or what Parquet stores.
        places: Where each row is in the file, such as `line 7`.
        skipped: The positions of empty columns, and of an index that is clearly no feature.
        doubtful: The positions of those that may be an index or a feature.
        has_header: Whether it surely has one. Words with spaces between may be a mere heading.
        dots_may_group: Whether it may be from a spreadsheet that writes 1234 as `1.234`.
        declared: The positions of those that a DataFrame or Parquet stores as categories.
        lengths: For text, the most cells that each row's line can hold.
    """

    file: Path | str
    titles: list[str]
    cells: list[np.ndarray]
    places: list[str]
    skipped: set[int]
    doubtful: set[int]
    has_header: bool = True
    dots_may_group: bool = False
    declared: frozenset[int] = frozenset()
    lengths: np.ndarray | None = None

    def column(self, position: int) -> TableColumn:
        return TableColumn(
            self.titles[position],
            self.cells[position],
            lambda row: f"{self.file}, {self.places[row]}",
        )

    def find(self, key: ColumnKey, option: str) -> int:
        return find_column(key, self.titles, self.file, option)


def open_table(
    path: "PathLike | pd.DataFrame", label_column: ColumnKey | None, header: bool | None
) -> RawTable:
    if frame_titles(path):
        return _read_frame(as_pandas(path), "The table")
    file = Path(path).expanduser()
    if file.suffix.lower() in _PARQUET:
        return _read_parquet(file)
    return _read_csv(file, label_column, header)


def with_titles(
    table: RawTable, given: Sequence[str] | None, remembered: tuple[str, ...]
) -> RawTable:
    """Names the columns of a file without a header, as the user does now or did for the model."""
    is_untitled = are_numbered(table.titles)
    if given is None and not (remembered and is_untitled):
        return table
    if not is_untitled:
        raise ValueError(
            f"{table.file} has a header, with {some_names(table.titles)}. Leave out "
            f"{_TITLES_OPTION}, or if that row is data, pass `header=False` or `--no-header`."
        )
    titles = list(remembered if given is None else map(str, given))
    if len(titles) != len(table.titles) or not all(titles):
        whose = "The model was trained with" if given is None else "There are"
        raise ValueError(
            f"{table.file} has {len(table.titles)} columns and no header. {whose} "
            f"{sum(map(bool, titles))} titles. Give one for each column, with the labels' too, in "
            f"{_TITLES_OPTION}."
        )
    return dataclasses.replace(table, titles=titles)


def _read_csv(file: Path, label_column: ColumnKey | None, header: bool | None) -> RawTable:
    by_title = label_column is not None and column_number(label_column) is None
    wanted = [plain_title(str(label_column))] if by_title else USUAL_LABELS
    hints = Hints(
        is_title=lambda cell: plain_title(cell) in wanted, titles_given=by_title, header=header
    )
    sheet = read_sheet(text_of(file), file, hints).accepted()
    if sheet.width < 2:
        raise ValueError(f"{file} is no table: it needs two columns or more.")

    cells = list(sheet.cells.T)
    written = sheet.titles or [""] * len(cells)
    untitled = [position for position, title in enumerate(written) if not title]
    skipped = {position for position in untitled if not any(cells[position])}
    doubtful: set[int] = set()
    if sheet.titles is not None:
        for position in set(untitled) - skipped:
            is_first = not any(written[:position])
            is_index = is_first and not any(map(is_fraction, cells[position]))
            (skipped if is_index else doubtful).add(position)
    may_be_sentence = sheet.separator == " " and not any(map(hints.is_title, written))
    return RawTable(
        file=file,
        titles=[title or numbered_title(position) for position, title in enumerate(written)],
        cells=cells,
        places=[f"line {line}" for line in sheet.lines],
        skipped=skipped,
        doubtful=doubtful,
        has_header=sheet.titles is not None and not may_be_sentence,
        dots_may_group=sheet.separator in ";\t",
        lengths=sheet.lengths,
    )


def _read_parquet(file: Path) -> RawTable:
    import pandas as pd

    arrow = import_extra("pyarrow", "parquet")
    try:
        frame = pd.read_parquet(file, engine="pyarrow")
    except (arrow.ArrowException, ValueError) as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from error
    return _read_frame(frame, file)


def _read_frame(frame: "pd.DataFrame", file: Path | str) -> RawTable:
    """A named index comes after the columns. It may be the labels, a feature or neither."""
    titles = list(map(str, frame.columns))
    stored = [series for _, series in frame.items()]
    skipped: set[int] = set()
    doubtful: set[int] = set()
    for level, name in enumerate(frame.index.names):
        if name is None or str(name) in titles:
            continue
        (skipped if is_titled_as_row_names(str(name)) else doubtful).add(len(titles))
        titles.append(str(name))
        stored.append(frame.index.get_level_values(level).to_series())
    places = [f"row {number}" for number in range(1, len(frame) + 1)]
    return RawTable(
        file=file,
        titles=titles,
        cells=list(map(stored_cells, stored)),
        places=places,
        skipped=skipped,
        doubtful=doubtful,
        declared=frozenset(
            position for position, series in enumerate(stored) if is_declared_categorical(series)
        ),
    )


def as_text(cells: np.ndarray) -> list[str]:
    return list(map(str, cells.tolist()))


def is_titled_as_row_names(title: str) -> bool:
    spaced = re.sub("(?<=[a-z])(?=I[dD]$)", " ", title)  # As in `animalId`.
    return bool(_ROW_NAMES.fullmatch(plain_title(spaced)))
