"""A CSV or Parquet table, with a row for each input and a column of labels."""

import collections
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from smoothjax._data.classes import Classes, ClassesLike, plain_name, some_names
from smoothjax._data.intake import Intake, intake_like
from smoothjax._files.atomic import PathLike
from smoothjax._validation import import_extra
from smoothjax.datasets._labels import label_cells
from smoothjax.datasets._text import SEPARATORS, TITLE_ROWS, cells_of, text_of

if TYPE_CHECKING:
    import pandas as pd

_PARQUET = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_PARQUET)
_USUAL_LABELS = ("label", "labels", "target")
_ROW_NAMES = re.compile(r"(.* )?id|index|idx|row( number)?|unnamed: \d+")
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:\{}\d{{3}})+"  # A whole number with marks between thousands.


class Features(np.ndarray):
    """An array that knows which table it is from. What is made from it does not."""

    intake = Intake()

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False, /
    ) -> np.ndarray:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TableFile:
    """What `read_table` returns. It unpacks to `(inputs, labels)`.

    Attributes:
        inputs: Float32, shaped `[rows, columns]`, in the table's own units.
        labels: The class of each row.
        classes: The names in the order of their labels, the map that was given, or None if the
            table holds the labels as numbers.
        columns: The title of each column of `inputs`.
    """

    inputs: Features
    labels: np.ndarray
    classes: Classes | None
    columns: tuple[str, ...]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.inputs, self.labels))

    def __repr__(self) -> str:
        return f"TableFile({self.inputs.shape})"


def read_table(
    path: PathLike,
    *,
    label_column: str | None = None,
    columns: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    classes: ClassesLike | None = None,
    decimal: Literal[".", ","] | None = None,
    like: object = None,
) -> TableFile:
    """Reads a CSV or Parquet table whose other columns are numbers. Nothing is scaled.

    A missing value, a cell that is no number and a column that looks like an ID are refused, with
    their place. A first column without a title, as pandas writes its index, is left out.

    Args:
        path: The file. One that ends in `.parquet` or `.pq` needs the `parquet` extra. Any other is
            text, with commas, semicolons, tabs, bars or spaces between its cells.
        label_column: The title of the labels, unless it is `label` or `target`. Whole numbers from
            0 up are the labels themselves. Names get theirs from `classes`, or are sorted as text.
        columns: The titles of the features, in the model's order. By default, all the others.
        ignore: Titles of columns to leave out instead.
        classes: As for `image_folder`.
        decimal: The decimal mark, for a table that does not show whether `1,234` is near 1.
        like: A checkpoint, or its model. It supplies the columns and the classes of the table that
            it was trained on, so that their order in this file does not matter.
    """
    file, stored = Path(path).expanduser(), intake_like(like)
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}.")
    if isinstance(columns, str) or isinstance(ignore, str):
        raise TypeError("`columns` and `ignore` must be lists of titles, not one string.")
    label_column = label_column or stored.label_column
    wanted = _USUAL_LABELS if label_column is None else (label_column,)
    if file.suffix.lower() in _PARQUET:
        frame, separator = _read_parquet(file), ","
    else:
        frame, separator = _read_csv(file, wanted)
    titles = list(frame.columns)
    label = _find_title(titles, wanted, file, "`label_column=` or `--label-column`")
    chosen = _choose_features(frame, label, columns or stored.columns, ignore, file)
    if frame.empty:
        raise ValueError(f"{file} has no rows below its header.")
    cells = frame[label].astype(object).fillna("").map(lambda cell: str(cell).strip())
    labelling = label_cells(cells.to_dict(), classes, stored.classes, file)
    inputs = _numbers(frame[chosen], decimal, separator, file).view(Features)
    inputs.intake = Intake(
        classes=labelling.classes,
        guessed=labelling.guessed,
        columns=tuple(columns or stored.columns or chosen),
        label_column=label,
    )
    return TableFile(
        inputs=inputs, labels=labelling.labels, classes=labelling.classes, columns=tuple(chosen)
    )


def _read_parquet(file: Path) -> "pd.DataFrame":
    import pandas as pd

    arrow = import_extra("pyarrow", "parquet")
    try:
        frame = pd.read_parquet(file, engine="pyarrow")
    except (arrow.ArrowException, ValueError) as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from error
    frame.index = pd.Index([f"row {number + 1}" for number in range(len(frame))])
    return frame.rename(columns=str)


def _read_csv(file: Path, wanted: Sequence[str]) -> tuple["pd.DataFrame", str]:
    """The rows below the header, keyed by their lines, and the separator."""
    import pandas as pd

    text, names = text_of(file), set(map(plain_name, wanted))
    separator, line, titles = _find_header(text, names)
    if len(titles) < 2:
        raise ValueError(f"{file} is no table: it needs a header, and two columns or more.")
    body = "".join(text.split("\n", line)[line:])
    # Where a number may hold a comma, all are read as text, so that one decimal mark is chosen.
    as_text = separator == ";" or ('"' if separator == "," else ",") in body
    spare = len(titles)  # One more column shows a row that has too many cells.
    texts = [i for i, title in enumerate([*titles, ""]) if as_text or plain_name(title) in names]
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            frame = pd.read_csv(
                io.StringIO("\n" * line + body), sep=separator, names=range(spare + 1),
                index_col=False, dtype=dict.fromkeys(texts, object), keep_default_na=False,
                na_values=[""], skipinitialspace=True, skip_blank_lines=False, low_memory=False,
            )  # fmt: skip
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise ValueError(f"{file} has a row that does not fit its header: {error}") from error
    for place in frame.select_dtypes(exclude="number"):
        cells = frame[place].astype("string").str.strip()
        frame[place] = cells.mask(cells.fillna("") == "")
    frame = frame.dropna(how="all").rename(index=lambda number: f"line {number + 1}")
    if (long := frame.pop(spare).first_valid_index()) is not None:
        raise ValueError(
            f"{file}, {long}: there are more cells than the header has titles. Put a cell that "
            f"holds {separator!r} in quotes."
        )
    frame.columns = pd.Index(titles)
    used = [i for i, title in enumerate(titles) if title or (i and frame.iloc[:, i].notna().any())]
    return frame.iloc[:, used], separator


def _find_header(text: str, names: set[str]) -> tuple[str, int, list[str]]:
    """The separator, the line and the cells of the first row with one of the names.

    If there is none, it is the widest row, whose titles the error will list.
    """
    rows = [
        (separator, line, row)
        for separator in SEPARATORS
        for line, row in itertools.islice(cells_of(text, separator), TITLE_ROWS)
        if sum(map(bool, row)) > 1
    ]
    # Words have spaces between them too, so spaces separate cells only if nothing else does.
    if len(marked := [entry for entry in rows if entry[0] != " "]) > 1:
        rows = marked
    named = [entry for entry in rows if names & set(map(plain_name, entry[2]))]
    return max(named or rows, key=lambda entry: len(entry[2]), default=(",", 0, []))


def _find_title(titles: list[str], wanted: Sequence[str], file: Path, option: str) -> str:
    """The one title that is among those wanted: as written, or else in any spelling."""
    found = [title for title in titles if title == wanted[0] and len(wanted) == 1]
    found = found or [title for title in titles if plain_name(title) in map(plain_name, wanted)]
    if len(found) != 1:
        raise ValueError(
            f"{file} has {'more than one' if found else 'no'} column called "
            f"{' or '.join(map(repr, wanted))}. Its header has {str(titles)[1:-1]:.300}. "
            f"Name a title that it has once, with {option}."
        )
    return found[0]


def _choose_features(
    frame: "pd.DataFrame", label: str, columns: Sequence[str], ignore: Sequence[str], file: Path
) -> list[str]:
    titles, counts = list(frame.columns), collections.Counter(frame.columns)

    def find(names: Sequence[str], option: str) -> list[str]:
        return [n if counts[n] == 1 else _find_title(titles, [n], file, option) for n in names]

    left_out = {label, *find(ignore, "`ignore=` or `--ignore`")}
    others = [title for title in titles if title not in left_out]
    chosen = find(columns or others, "`columns=` or `--columns`")
    if both := [title for title in chosen if title in left_out]:
        raise ValueError(f"{some_names(both)} cannot be a feature, and the label or ignored too.")
    if not chosen or "" in chosen:
        raise ValueError(f"{file} must have a title for each feature, and at least one feature.")
    words = {title: plain_name(re.sub("(?<=[a-z])(?=I[dD]$)", " ", title)) for title in chosen}
    if not columns and (ids := [title for title in chosen if _ROW_NAMES.fullmatch(words[title])]):
        raise ValueError(
            f"The column {ids[0]!r} of {file} seems to name the rows, and could give their labels "
            f"away. Leave it out with `ignore={ids}` or `--ignore '{','.join(ids)}'`. If it is a "
            "feature, list all features with `columns=` or `--columns`."
        )
    return chosen


def _numbers(frame: "pd.DataFrame", decimal: str | None, separator: str, file: Path) -> np.ndarray:
    import pandas as pd

    texts = {
        title: _tidy(frame[title].astype("string").fillna(""))
        for title in frame.select_dtypes(exclude=["number", "bool"])
    }
    decimal = decimal or _decimal_mark(texts, separator, file)
    other = "," if decimal == "." else "."
    values = np.empty(frame.shape, np.float32)
    for place, (title, column) in enumerate(frame.items()):
        if (cells := texts.get(str(title))) is not None:
            grouped = cells.str.fullmatch(rf"{_GROUPED.format(other)}(?:\{decimal}\d*)?")
            cells = cells.mask(cells.str.contains(other, regex=False) & ~grouped, "")
            cells = cells.str.replace(other, "").str.replace(decimal, ".").str.lower()
            column = pd.to_numeric(cells.replace({"true": "1", "false": "0"}), errors="coerce")
        with np.errstate(over="ignore"):
            values[:, place] = column.to_numpy(float, na_value=np.nan)
    if len(bad := np.argwhere(~np.isfinite(values))):
        row, place = bad[0].tolist()
        cell = frame.iloc[row, place]
        problem = "is empty" if pd.isna(cell) is True else f"holds {str(cell)!r:.60}"
        raise ValueError(
            f"{file}, {frame.index[row]}: the column {frame.columns[place]!r} {problem}, but every "
            f"feature must be a finite number, with {decimal!r} as its decimal mark. Correct the "
            "cell, or leave the column out with `ignore=` or `--ignore`."
        )
    return values


def _tidy(cells: "pd.Series") -> "pd.Series":
    """Makes wide digits and the minus sign plain, and removes the spaces between thousands."""
    cells = cells.str.normalize("NFKC").str.replace("\u2212", "-")
    spaced = cells.str.fullmatch(rf"{_GROUPED.format(' ')}(?:[.,]\d*)?")
    return cells.mask(spaced, cells.str.replace(" ", ""))


def _decimal_mark(texts: dict[str, "pd.Series"], separator: str, file: Path) -> str:
    """The mark that some number shows to be the decimal one. `1,234` and `1.234` do not."""
    unclear = None
    for mark in ".,":
        for title, cells in texts.items():
            marked = cells[cells.str.fullmatch(rf"[+-]?[\d.,]*\{mark}\d+(?:[eE][+-]?\d+)?")]
            if not marked.str.fullmatch(_GROUPED.format(mark)).all():
                return mark
            if len(marked) and (mark == "," or separator == ";"):
                unclear = f"{marked.index[0]}: {marked.iloc[0]!r} in the column {title!r}"
    if unclear:
        raise ValueError(
            f"{file}, {unclear} may be in thousands or have three decimals. Give the decimal mark "
            "as `decimal=` or `--decimal`."
        )
    return "."
