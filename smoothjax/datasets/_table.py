"""A CSV file, a Parquet file or a DataFrame, with a row for each input and a column of labels.

Each kind of table is first brought to one form, `_Columns`. The label and the features are then
chosen by title or by number. A column that may only name the rows is never a feature by default.
Last, each feature becomes numbers or the codes of categories.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from smoothjax._data.categories import (
    NAME_IT,
    Categories,
    TableColumn,
    codes_of,
    find_categories,
    is_gap,
)
from smoothjax._data.classes import Classes, ClassesLike, some_names, whole_number
from smoothjax._data.frames import as_pandas, is_declared_categorical, stored_cells
from smoothjax._data.intake import Features, Intake, intake_like, spread_of
from smoothjax._data.titles import (
    ColumnKey,
    are_numbered,
    column_number,
    find_column,
    frame_titles,
    numbered_title,
    places_of,
    plain_title,
    unknown_title,
)
from smoothjax._files.atomic import PathLike
from smoothjax._files.headers import HEADER_ADVICE, Hints
from smoothjax._files.numbers_as_titles import counts_up
from smoothjax._files.sheets import read_sheet
from smoothjax._validation import import_extra, warn
from smoothjax.datasets._labels import LABEL_OPTION, is_summary, label_cells
from smoothjax.datasets._numbers import to_floats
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
_CATEGORICAL_OPTION = "`categorical=` or `--categorical`"
_TITLES_OPTION = "`titles=` or `--titles`"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TableFile:
    """What `read_table` returns. It unpacks to `(inputs, labels)`.

    Attributes:
        inputs: Float32, shaped `[rows, columns]`, in the table's own units. A categorical
            column holds codes: 0 for its first category, 1 for the next, and so on.
        labels: The class of each row.
        classes: The names in the order of their labels, the map that was given, or None if the
            table holds the labels as numbers.
        columns: The title of each column of `inputs`. Without a header, the file's third column is
            called `column 3`.
        categories: By the title of each categorical column, its categories in order.
    """

    inputs: Features
    labels: np.ndarray
    classes: Classes | None
    columns: tuple[str, ...]
    categories: dict[str, tuple[str, ...]]

    @property
    def spread(self) -> np.ndarray:
        """The standard deviation of each column, and 0 for a categorical one.

        So `sj.Gaussian(0.1 * table.spread)` gives each numeric column a tenth of its own spread as
        sigma, and keeps the others clean. Make the noise once, from the training table.
        """
        return spread_of(self.inputs, self.inputs.intake)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.inputs, self.labels))

    def __repr__(self) -> str:
        return f"TableFile({self.inputs.shape})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Columns:
    """The columns of a file, in its order.

    Attributes:
        file: Its path, or what an error calls a DataFrame.
        titles: A column that has none in the file is called by its number.
        cells: For each column, strings in an array of objects, or what Parquet stores.
        places: Where each row is in the file, such as `line 7`.
        skipped: The positions of empty columns, and of an index that is clearly no feature.
        doubtful: The positions of those that may be an index or a feature.
        has_header: Whether it surely has one. Words with spaces between may be a mere heading.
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


def read_table(
    path: "PathLike | pd.DataFrame",
    *,
    label_column: str | int | None = None,
    columns: Sequence[str | int] | None = None,
    ignore: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    classes: ClassesLike | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    titles: Sequence[str] | None = None,
    like: object = None,
) -> TableFile:
    """Reads features and labels from a CSV or Parquet file, or a DataFrame. Nothing is scaled.

    A column is named by its title, or by its number from 1, which also serves without a header.
    A column of words is *categorical*: each cell becomes the number of its category, and must get
    no noise. A gap there, such as `?`, is a category of its own, with a warning.

    These are refused, with their place: a gap or a word among numbers, a category that the model
    of `like` has not seen, and a column that looks like an ID. An index without a title, as pandas
    and R write it, is left out. So is a heading above the table, with a warning.

    Args:
        path: The file, or a DataFrame. A file that ends in `.parquet` or `.pq` needs the `parquet`
            extra. Any other is text, with commas, semicolons, tabs, bars or spaces between cells.
        label_column: The labels, unless their title is `label` or `target`. Whole numbers from
            0 up are the labels themselves. Names get theirs from `classes`, or are sorted as text.
        columns: The features, in the model's order. By default, all the other columns.
        ignore: Columns to leave out instead.
        categorical: Further categorical columns, such as those of numeric codes. One that pandas
            stores with the type `category` needs no mention.
        classes: As for `image_folder`.
        decimal: The decimal mark, for a table that does not show whether `1,234` is near 1.
        header: Whether the first row holds titles, for a table that does not show it.
        titles: A title for each column of a file without a header, in the file's order.
        like: A checkpoint, its model, or an earlier table. It supplies the columns, categories and
            classes of the table that it was trained on, so that their order in this file does not
            matter. It also supplies the `titles` that were given then.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}.")
    if any(isinstance(keys, str | int) for keys in (columns, ignore, categorical, titles)):
        raise TypeError(
            "`columns`, `ignore`, `categorical` and `titles` must be lists, even of one column."
        )
    stored = like.inputs.intake if isinstance(like, TableFile) else intake_like(like)
    if label_column is None:
        label_column = stored.label_column
    asked = [] if columns is None else list(columns)

    untitled = _open(path, label_column, header)
    table = _with_titles(untitled, titles, stored.titles)
    file = table.file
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

    named = {table.find(key, _CATEGORICAL_OPTION) for key in categorical}
    if named - set(chosen):
        unused = [table.titles[position] for position in sorted(named - set(chosen))]
        raise ValueError(f"{some_names(unused)} is in {_CATEGORICAL_OPTION}, but is no feature.")
    known = _known_categories(table, chosen, stored)
    # A row of totals has its name in a column of words, where it would pass for a new category.
    _check_no_totals(table, {label, *named, *known})
    categories = {
        position: _categories_at(table, position, known.get(position), named) for position in chosen
    }

    feature_titles = tuple(table.titles[position] for position in chosen)
    of_each = tuple(categories[position] for position in chosen)
    inputs = _values(table, chosen, of_each, decimal).view(Features)
    inputs.intake = Intake(
        classes=labelling.classes,
        guessed=labelling.guessed,
        columns=feature_titles,
        categories=of_each if any(of_each) else (),
        label_column=table.titles[label],
        titles=stored.titles if table is untitled else tuple(table.titles),
    )
    _warn_of_gaps(table, {at: found for at, found in categories.items() if at not in known})
    return TableFile(
        inputs=inputs,
        labels=labelling.labels,
        classes=labelling.classes,
        columns=feature_titles,
        categories={table.titles[at]: found for at, found in categories.items() if found},
    )


def read_row_names(
    file: Path,
    column: ColumnKey | None,
    *,
    label_column: ColumnKey | None,
    header: bool | None,
    titles: tuple[str, ...],
) -> list[str]:
    """A name for each row of `read_table`: its cell in a column, or else its place in the file."""
    table = _with_titles(_open(file, label_column, header), None, titles)
    if column is None:
        return table.places
    cells = _as_text(table.cells[table.find(column, "`--name-column`")])
    return [cell or place for cell, place in zip(cells, table.places, strict=True)]


def _open(
    path: "PathLike | pd.DataFrame", label_column: ColumnKey | None, header: bool | None
) -> _Columns:
    if frame_titles(path):
        return _read_frame(as_pandas(path), "The table")
    file = Path(path).expanduser()
    if file.suffix.lower() in _PARQUET:
        return _read_parquet(file)
    return _read_csv(file, label_column, header)


def _with_titles(
    table: _Columns, given: Sequence[str] | None, remembered: tuple[str, ...]
) -> _Columns:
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


def _known_categories(table: _Columns, chosen: list[int], stored: Intake) -> dict[int, Categories]:
    """What a model knows of the chosen columns: by their titles, or else by their order."""
    of_each = stored.categories or ((),) * len(stored.columns)
    places = [places_of(table.titles[position], stored.columns) for position in chosen]
    if len(chosen) == len(of_each) and not all(places):
        return dict(zip(chosen, of_each, strict=True))
    pairs = zip(chosen, places, strict=True)
    return {position: of_each[found[0]] for position, found in pairs if found}


def _categories_at(
    table: _Columns, position: int, known: Categories | None, named: set[int]
) -> Categories:
    """Those of one column. What a model has `known` of it holds, even that it is numeric."""
    column = table.column(position)
    if known is None:
        categories = find_categories(column, named=position in named | table.declared)
    elif position in named and not known:
        raise ValueError(
            f"The model takes {column.title!r} as numbers. Remove it from {_CATEGORICAL_OPTION}."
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
    table: _Columns, chosen: list[int], categories: Sequence[Categories], decimal: str | None
) -> np.ndarray:
    """The features in float32, as numbers or as codes."""
    columns = [table.column(position) for position in chosen]
    values = np.empty((len(table.places), len(columns)), np.float32)
    numeric = [place for place, found in enumerate(categories) if not found]
    values[:, numeric] = to_floats(
        [columns[place] for place in numeric],
        table.places,
        decimal,
        table.file,
        dots_may_group=table.dots_may_group,
    )
    for place, found in enumerate(categories):
        if found:
            values[:, place] = codes_of(columns[place], found)
    return values


def _warn_of_gaps(table: _Columns, categories: dict[int, Categories]) -> None:
    gaps = [
        f"{text!r} in {table.titles[position]!r}"
        for position, found in categories.items()
        for text in filter(is_gap, found)
    ]
    if gaps:
        warn(f"{table.file}: each gap is kept as a category of its own: {', '.join(gaps):.300}.")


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
        lengths=sheet.lengths,
    )


def _has_fractions(cells: np.ndarray) -> bool:
    return any(re.fullmatch(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?", cell) for cell in cells)


def _read_parquet(file: Path) -> _Columns:
    import pandas as pd

    arrow = import_extra("pyarrow", "parquet")
    try:
        frame = pd.read_parquet(file, engine="pyarrow")
    except (arrow.ArrowException, ValueError) as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from error
    return _read_frame(frame, file)


def _read_frame(frame: "pd.DataFrame", file: Path | str) -> _Columns:
    """A named index comes after the columns. It may be the labels, a feature or neither."""
    titles = list(map(str, frame.columns))
    stored = [series for _, series in frame.items()]
    skipped: set[int] = set()
    doubtful: set[int] = set()
    for level, name in enumerate(frame.index.names):
        if name is None or str(name) in titles:
            continue
        (skipped if _is_titled_as_row_names(str(name)) else doubtful).add(len(titles))
        titles.append(str(name))
        stored.append(frame.index.get_level_values(level).to_series())
    places = [f"row {number}" for number in range(1, len(frame) + 1)]
    return _Columns(
        file=file,
        titles=titles,
        cells=list(map(stored_cells, stored)),
        places=places,
        skipped=skipped,
        doubtful=doubtful,
        declared=frozenset(
            at for at, series in enumerate(stored) if is_declared_categorical(series)
        ),
    )


def _as_text(cells: np.ndarray) -> list[str]:
    return list(map(str, cells.tolist()))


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


def _check_no_totals(table: _Columns, vouched: set[int]) -> None:
    """Refuses a last row that is called a summary, outside the columns that are `vouched` for."""
    for position, cells in enumerate(table.cells):
        last = str(cells[-1])
        if position in vouched or not is_summary(last):
            continue
        if _as_text(cells).count(last) == 1:
            raise ValueError(
                f"{table.file}, {table.places[-1]}: {last!r} looks like the name of a summary. "
                f"Remove the row. If it is an input, rename it, or {NAME_IT}."
            )
