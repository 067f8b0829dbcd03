"""A CSV file, a Parquet file or a DataFrame, with a row for each input and a column of labels.

`_columns.py` opens the table. Its label and its features are chosen here, by title or by number.
A column that may only name the rows is never a feature by default. `_features.py` converts them.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from smoothjax._data.classes import Classes, ClassesLike, some_names, whole_number
from smoothjax._data.exact_values import wants_cells_as_written
from smoothjax._data.intake import Features, Intake, intake_like, spread_of
from smoothjax._data.titles import (
    ColumnKey,
    are_numbered,
    column_number,
    plain_title,
    unknown_title,
)
from smoothjax._files.atomic import PathLike
from smoothjax._files.headers import HEADER_ADVICE
from smoothjax._files.numbers_as_titles import counts_up
from smoothjax.datasets._columns import (
    USUAL_LABELS,
    RawTable,
    as_text,
    is_titled_as_row_names,
    open_table,
    with_titles,
)
from smoothjax.datasets._features import CATEGORICAL_OPTION, encode_columns
from smoothjax.datasets._labels import LABEL_OPTION, label_cells

if TYPE_CHECKING:
    import pandas as pd

_LONG_COUNT = 10  # From so many rows, it is no accident that a titled column counts them.
_MOST = 0.9  # The share of a column that must look like an index.
_COLUMNS_OPTION = "`columns=` or `--columns`"
_IGNORE_OPTION = "`ignore=` or `--ignore`"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TableFile:
    """What `read_table` returns. It unpacks to `(inputs, labels)`.

    Attributes:
        inputs: Float32, shaped `[rows, columns]`, in the table's own units. A categorical
            column holds codes: 0 for its first category, 1 for the next, and so on. If they were
            read `like` a model of `from_function` that may tell the difference, they are float64.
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
        decimal: The decimal mark. Pass it if the table leaves open whether `1,234` is about one or
            about a thousand.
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

    as_written = open_table(path, label_column, header)
    table = with_titles(as_written, titles, stored.titles)
    label = _find_label(table, label_column)
    named = {table.find(key, CATEGORICAL_OPTION) for key in categorical}
    left_out = {label, *(table.find(key, _IGNORE_OPTION) for key in ignore)}
    if asked or stored.columns:
        chosen = _named_features(table, asked or stored.columns, left_out)
    else:
        chosen = _other_features(table, left_out, vouched=named)
    if not asked and stored.columns and are_numbered(stored.columns):
        _check_same_places(table, {*chosen, *left_out})
    if not table.places:
        raise ValueError(f"{table.file} has no rows below its header.")

    names = as_text(table.cells[label])
    labelling = label_cells(
        dict(zip(table.places, names, strict=True)), classes, stored.classes, table.file
    )
    if header is None and not table.has_header and classes is None and stored.classes is None:
        _check_first_is_class(table, names[0], labelling.labels)

    encoded = encode_columns(
        table, chosen, label=label, named=named, stored=stored, decimal=decimal
    )
    feature_titles = tuple(table.titles[position] for position in chosen)
    dtype = np.float64 if wants_cells_as_written(like) else np.float32
    inputs = encoded.values.astype(dtype).view(Features)
    inputs.intake = Intake(
        classes=labelling.classes,
        guessed=labelling.guessed,
        columns=feature_titles,
        categories=encoded.categories if any(encoded.categories) else (),
        label_column=table.titles[label],
        titles=stored.titles if table is as_written else tuple(table.titles),
    )
    of_titles = zip(feature_titles, encoded.categories, strict=True)
    return TableFile(
        inputs=inputs,
        labels=labelling.labels,
        classes=labelling.classes,
        columns=feature_titles,
        categories={title: categories for title, categories in of_titles if categories},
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
    table = with_titles(open_table(file, label_column, header), None, titles)
    if column is None:
        return table.places
    cells = as_text(table.cells[table.find(column, "`--name-column`")])
    return [cell or place for cell, place in zip(cells, table.places, strict=True)]


def _find_label(table: RawTable, key: ColumnKey | None) -> int:
    if key is not None:
        return table.find(key, LABEL_OPTION)
    found = [
        position
        for position, title in enumerate(table.titles)
        if plain_title(title) in USUAL_LABELS
    ]
    if len(found) != 1:
        raise unknown_title(
            USUAL_LABELS, table.titles, table.file, LABEL_OPTION, repeated=bool(found)
        )
    return found[0]


def _named_features(table: RawTable, keys: Sequence[ColumnKey], left_out: set[int]) -> list[int]:
    chosen = [table.find(key, _COLUMNS_OPTION) for key in keys]
    both = [table.titles[position] for position in chosen if position in left_out]
    if both:
        raise ValueError(f"{some_names(both)} cannot be a feature, and the label or ignored too.")
    return chosen


def _other_features(table: RawTable, left_out: set[int], vouched: set[int]) -> list[int]:
    """All the remaining columns, unless one that is not `vouched` for may only name the rows."""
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
        if position in table.doubtful or is_titled_as_row_names(table.titles[position])
    ]
    if not suspects and len(chosen) > 1 and _numbers_the_rows(table, chosen[0]):
        suspects = chosen[:1]
    suspects = [position for position in suspects if position not in vouched]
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


def _numbers_the_rows(table: RawTable, position: int) -> bool:
    """Whether the first feature may be an index, even a shuffled one. Untitled, IDs count too."""
    cells = as_text(table.cells[position])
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


def _check_same_places(table: RawTable, used: set[int]) -> None:
    """A model that knows its columns only by number would not notice that they have moved."""
    extra = set(range(max(used) + 1, len(table.titles))) - table.skipped
    if extra:
        raise ValueError(
            f"{table.file} has {len(table.titles)} columns, and the model knows its own only by "
            f"their numbers, up to {max(used) + 1}. If they are in the same places here, leave "
            f"the later ones out with {_IGNORE_OPTION}. If not, give {_COLUMNS_OPTION} and "
            f"{LABEL_OPTION}."
        )


def _check_first_is_class(table: RawTable, name: str, labels: np.ndarray) -> None:
    """Among titles that are numbers, that of the labels would pass for a class of one row."""
    if whole_number(name) is None and labels[0] not in labels[1:]:
        raise ValueError(
            f"{table.file}, {table.places[0]}: no other row has the label {name!r}, so it is "
            f"unclear whether this one is a header. {HEADER_ADVICE}"
        )
