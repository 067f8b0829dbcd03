"""A CSV or Parquet table, with a row for each input and a column of labels.

Either kind of file is first brought to one form, `_Columns`. The label and the features are then
chosen by title or by number. A column that may only name the rows is never a feature by default.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from smoothjax._data.classes import Classes, ClassesLike, some_names, whole_number
from smoothjax._data.intake import Features, Intake, intake_like
from smoothjax._data.titles import (
    ColumnKey,
    are_numbered,
    column_number,
    find_column,
    numbered_title,
    plain_title,
    unknown_title,
)
from smoothjax._files.atomic import PathLike
from smoothjax._files.headers import HEADER_ADVICE, Hints
from smoothjax._files.numbers_as_titles import counts_up
from smoothjax._files.sheets import read_sheet
from smoothjax._validation import import_extra
from smoothjax.datasets._labels import LABEL_OPTION, is_summary, label_cells
from smoothjax.datasets._numbers import Feature, to_floats
from smoothjax.datasets._text import text_of

if TYPE_CHECKING:
    import pandas as pd

_PARQUET = (".parquet", ".pq")
_UCI = (".data", ".dat", ".all-data", ".train", ".tra", ".trn", ".test", ".tes", ".tst")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_UCI, *_PARQUET)
_USUAL_LABELS = ("label", "labels", "target")
# Also what pandas, Arrow and R's readr call an index that was saved and read back as a column.
_ROW_NAMES = re.compile(
    r"(.* )?id|index|idx|#|row( ?(number|names?))?|unnamed: [\d.]+|(index )?level \d+|\.\.\.\d+"
)
_LONG_COUNT = 10  # From so many rows, it is no accident that a titled column counts them.
_MOST = 0.9  # The share of a column that must look like an index.
_COLUMNS_OPTION = "`columns=` or `--columns`"
_IGNORE_OPTION = "`ignore=` or `--ignore`"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TableFile:
    """What `read_table` returns. It unpacks to `(inputs, labels)`.

    Attributes:
        inputs: Float32, shaped `[rows, columns]`, in the table's own units.
        labels: The class of each row.
        classes: The names in the order of their labels, the map that was given, or None if the
            table holds the labels as numbers.
        columns: The title of each column of `inputs`. Without a header, the file's third column is
            called `column 3`.
    """

    inputs: Features
    labels: np.ndarray
    classes: Classes | None
    columns: tuple[str, ...]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.inputs, self.labels))

    def __repr__(self) -> str:
        return f"TableFile({self.inputs.shape})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Columns:
    """The columns of a file, in its order.

    Attributes:
        titles: A column that has none in the file is called by its number.
        cells: For each column, strings in an array of objects, or what Parquet stores.
        places: Where each row is in the file, such as `line 7`.
        skipped: The positions of empty columns, and of an index that is clearly no feature.
        doubtful: The positions of those that may be an index or a feature.
        has_header: Whether it surely has one. Words with spaces between may be a mere heading.
    """

    file: Path
    titles: list[str]
    cells: list[np.ndarray]
    places: list[str]
    skipped: set[int]
    doubtful: set[int]
    has_header: bool = True
    dots_may_group: bool = False

    def find(self, key: ColumnKey, option: str) -> int:
        return find_column(key, self.titles, self.file, option)


def read_table(
    path: PathLike,
    *,
    label_column: str | int | None = None,
    columns: Sequence[str | int] | None = None,
    ignore: Sequence[str | int] = (),
    classes: ClassesLike | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    like: object = None,
) -> TableFile:
    """Reads a CSV or Parquet table whose other columns are numbers. Nothing is scaled.

    A column is named by its title, or by its number from 1, which also serves without a header.
    A missing value, a cell that is no number and a column that looks like an ID are refused, with
    their place. An index without a title, as pandas and R write it, is left out. So is a heading
    above the table, with a warning.

    Args:
        path: The file. One that ends in `.parquet` or `.pq` needs the `parquet` extra. Any other is
            text, with commas, semicolons, tabs, bars or spaces between its cells.
        label_column: The labels, unless their title is `label` or `target`. Whole numbers from
            0 up are the labels themselves. Names get theirs from `classes`, or are sorted as text.
        columns: The features, in the model's order. By default, all the other columns.
        ignore: Columns to leave out instead.
        classes: As for `image_folder`.
        decimal: The decimal mark, for a table that does not show whether `1,234` is near 1.
        header: Whether the first row holds titles, for a table that does not show it.
        like: A checkpoint, or its model. It supplies the columns and the classes of the table that
            it was trained on, so that their order in this file does not matter.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}.")
    if isinstance(columns, str | int) or isinstance(ignore, str | int):
        raise TypeError("`columns` and `ignore` must be lists, even of one title or number.")
    file = Path(path).expanduser()
    stored = intake_like(like)
    if label_column is None:
        label_column = stored.label_column
    asked = [] if columns is None else list(columns)

    table = _read_columns(file, label_column, header)
    label = _find_label(table, label_column)
    left_out = {label, *(table.find(key, _IGNORE_OPTION) for key in ignore)}
    if asked or stored.columns:
        chosen = _named_features(table, asked or stored.columns, left_out)
    else:
        chosen = _other_features(table, left_out)
    if not asked and stored.columns and are_numbered(stored.columns):
        _check_same_places(table, {*chosen, *left_out})
    if not table.places:
        raise ValueError(f"{file} has no rows below its header.")

    names = _as_text(table.cells[label])
    labelling = label_cells(
        dict(zip(table.places, names, strict=True)), classes, stored.classes, file
    )
    if header is None and not table.has_header and classes is None and stored.classes is None:
        _check_first_is_class(table, names[0], labelling.labels)
    _check_no_totals(table, {label, *chosen})

    features = [_as_feature(table, position) for position in chosen]
    values = to_floats(features, table.places, decimal, file, dots_may_group=table.dots_may_group)
    titles = tuple(feature.title for feature in features)
    inputs = values.view(Features)
    inputs.intake = Intake(
        classes=labelling.classes,
        guessed=labelling.guessed,
        columns=titles,
        label_column=table.titles[label],
    )
    return TableFile(
        inputs=inputs, labels=labelling.labels, classes=labelling.classes, columns=titles
    )


def read_row_names(
    file: Path, column: ColumnKey | None, *, label_column: ColumnKey | None, header: bool | None
) -> list[str]:
    """A name for each row of `read_table`: its cell in a column, or else its place in the file."""
    table = _read_columns(file, label_column, header)
    if column is None:
        return table.places
    cells = _as_text(table.cells[table.find(column, "`--name-column`")])
    return [cell or place for cell, place in zip(cells, table.places, strict=True)]


def _read_columns(file: Path, label_column: ColumnKey | None, header: bool | None) -> _Columns:
    if file.suffix.lower() in _PARQUET:
        return _read_parquet(file)
    return _read_csv(file, label_column, header)


def _read_csv(file: Path, label_column: ColumnKey | None, header: bool | None) -> _Columns:
    by_title = label_column is not None and column_number(label_column) is None
    wanted = [plain_title(str(label_column))] if by_title else _USUAL_LABELS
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
            is_index = not any(written[:position]) and not _has_fractions(cells[position])
            (skipped if is_index else doubtful).add(position)
    may_be_sentence = sheet.separator == " " and not any(map(hints.is_title, written))
    return _Columns(
        file=file,
        titles=[title or numbered_title(position) for position, title in enumerate(written)],
        cells=cells,
        places=[f"line {line}" for line in sheet.lines],
        skipped=skipped,
        doubtful=doubtful,
        has_header=sheet.titles is not None and not may_be_sentence,
        dots_may_group=sheet.separator in ";\t",
    )


def _has_fractions(cells: np.ndarray) -> bool:
    return any(re.fullmatch(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?", cell) for cell in cells)


def _read_parquet(file: Path) -> _Columns:
    """A named index comes after the columns. It may be the labels, a feature or neither."""
    import pandas as pd

    arrow = import_extra("pyarrow", "parquet")
    try:
        frame = pd.read_parquet(file, engine="pyarrow")
    except (arrow.ArrowException, ValueError) as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from error
    titles = list(map(str, frame.columns))
    cells = [_stored_cells(column) for _, column in frame.items()]
    skipped: set[int] = set()
    doubtful: set[int] = set()
    for level, name in enumerate(frame.index.names):
        if name is None or str(name) in titles:
            continue
        (skipped if _is_titled_as_row_names(str(name)) else doubtful).add(len(titles))
        titles.append(str(name))
        cells.append(_stored_cells(frame.index.get_level_values(level).to_series()))
    places = [f"row {number}" for number in range(1, len(frame) + 1)]
    return _Columns(
        file=file, titles=titles, cells=cells, places=places, skipped=skipped, doubtful=doubtful
    )


def _stored_cells(column: "pd.Series") -> np.ndarray:
    """Numbers stay so, and all else becomes text. A duration must not pass for its nanoseconds."""
    if column.dtype.kind in "iufb" and not column.hasnans:
        return np.asarray(column.tolist())
    gaps = column.isna().tolist()
    cells = ["" if gap else str(cell).strip() for cell, gap in zip(column, gaps, strict=True)]
    return np.array(cells, object)


def _as_text(cells: np.ndarray) -> list[str]:
    return list(map(str, cells.tolist()))


def _as_feature(table: _Columns, position: int) -> Feature:
    return Feature(table.titles[position], table.cells[position])


def _find_label(table: _Columns, key: ColumnKey | None) -> int:
    if key is not None:
        return table.find(key, LABEL_OPTION)
    found = [
        position
        for position, title in enumerate(table.titles)
        if plain_title(title) in _USUAL_LABELS
    ]
    if len(found) != 1:
        raise unknown_title(
            _USUAL_LABELS, table.titles, table.file, LABEL_OPTION, repeated=bool(found)
        )
    return found[0]


def _named_features(table: _Columns, keys: Sequence[ColumnKey], left_out: set[int]) -> list[int]:
    chosen = [table.find(key, _COLUMNS_OPTION) for key in keys]
    both = [table.titles[position] for position in chosen if position in left_out]
    if both:
        raise ValueError(f"{some_names(both)} cannot be a feature, and the label or ignored too.")
    return chosen


def _other_features(table: _Columns, left_out: set[int]) -> list[int]:
    """All the remaining columns, unless one of them may only name the rows."""
    unused = left_out | table.skipped
    chosen = [position for position in range(len(table.titles)) if position not in unused]
    if not chosen:
        raise ValueError(f"{table.file} must have at least one feature.")
    titles = [table.titles[position] for position in chosen]
    if len(set(titles)) < len(titles):
        repeated = next(title for title in titles if titles.count(title) > 1)
        raise unknown_title([repeated], table.titles, table.file, _COLUMNS_OPTION, repeated=True)

    suspects = [
        position
        for position in chosen
        if position in table.doubtful or _is_titled_as_row_names(table.titles[position])
    ]
    if not suspects and len(chosen) > 1 and _numbers_the_rows(table, chosen[0]):
        suspects = chosen[:1]
    if suspects:
        names = [table.titles[position] for position in suspects]
        keys = [column_number(name) if are_numbered([name]) else name for name in names]
        raise ValueError(
            f"The column {names[0]!r} of {table.file} seems to name the rows, and could give their "
            f"labels away. Leave it out with `ignore={keys}` or `--ignore "
            f"'{','.join(map(str, keys))}'`. If it is a feature, list all features with "
            f"{_COLUMNS_OPTION}."
        )
    return chosen


def _is_titled_as_row_names(title: str) -> bool:
    spaced = re.sub("(?<=[a-z])(?=I[dD]$)", " ", title)  # As in `animalId`.
    return bool(_ROW_NAMES.fullmatch(plain_title(spaced)))


def _numbers_the_rows(table: _Columns, position: int) -> bool:
    """Whether the first feature may be an index, even a shuffled one. Untitled, IDs count too."""
    cells = _as_text(table.cells[position])
    if not all(map(str.isdecimal, cells)):
        return False
    is_long = len(cells) >= _LONG_COUNT
    if table.has_header:
        return is_long and counts_up(sorted(cells, key=float))
    is_first = set(range(position)) <= table.skipped
    # An ID may come twice, and the index of joined tables starts again with each.
    mostly_distinct = len(set(cells)) > _MOST * len(cells)
    mostly_counts = is_long and np.mean(np.diff(list(map(float, cells))) == 1) > _MOST
    return is_first and (mostly_distinct or bool(mostly_counts))


def _check_same_places(table: _Columns, used: set[int]) -> None:
    """A model that knows its columns only by number would not notice that they have moved."""
    extra = set(range(max(used) + 1, len(table.titles))) - table.skipped
    if extra:
        raise ValueError(
            f"{table.file} has {len(table.titles)} columns, and the model knows its own only by "
            f"their numbers, up to {max(used) + 1}. If they are in the same places here, leave "
            f"the later ones out with {_IGNORE_OPTION}. If not, give {_COLUMNS_OPTION} and "
            f"{LABEL_OPTION}."
        )


def _check_first_is_class(table: _Columns, name: str, labels: np.ndarray) -> None:
    """Among titles that are numbers, that of the labels would pass for a class of one row."""
    if whole_number(name) is None and labels[0] not in labels[1:]:
        raise ValueError(
            f"{table.file}, {table.places[0]}: no other row has the label {name!r}, so it is "
            f"unclear whether this one is a header. {HEADER_ADVICE}"
        )


def _check_no_totals(table: _Columns, used: set[int]) -> None:
    """Refuses a last row that is called a summary in a column which is otherwise not read."""
    for position, cells in enumerate(table.cells):
        last = str(cells[-1])
        if position in used or not is_summary(last):
            continue
        if _as_text(cells).count(last) == 1:
            raise ValueError(
                f"{table.file}, {table.places[-1]}: {last!r} looks like the name of a summary. "
                "Remove the row, or rename it if it is an input."
            )
