"""The cells of a log, ours or published, as the values of the columns that we know.

`read_sheet` finds the header and the rows. Here other people's titles become ours, totals below the
rows are left out, and each column is parsed by its type. This module is imported late, since pandas
takes a while to load.
"""

import difflib
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from smoothjax._files.atomic import PathLike
from smoothjax._files.headers import Hints
from smoothjax._files.sheets import Sheet, read_sheet
from smoothjax._runs import tasks
from smoothjax._runs.columns import COLUMNS, NORMS, UNKNOWN, CellType, names, read_votes
from smoothjax._validation import warn

_TYPES = {column.name: column.type for column in COLUMNS}
_TYPESET = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}", "- ")
_NEEDED = ("label", "predict", "radius")
_OTHER_TITLES = {  # As other people's scripts write them.
    "idx": r"i|id|index|(original|orig|image|img|sample|example|input|test)_?(idx|index|id)",
    "label": r"y|y_true|labels|target|gt|ground_truth|(true|gt|original)_(label|class)",
    "predict": r"y_pred|(smoothed_)?(pred|predicted|prediction)(_label|_class)?",
    "radius": r"radii|(certified|cert|l2|certified_l2)_radius|radius_l2",
    "correct": r"is_correct|correctness",
    "time": r"seconds|duration|elapsed|runtime|time_elapsed|elapsed_time|time_\(?s(ec)?\)?",
}
_TOTAL = re.compile(r"\b(totals?|sum|mean|average|avg|overall|acc|accuracy|acr)\b(?!\.\w)", re.I)
_TEXT = re.compile(r"[\s\"']*([^\W\d]|[#=*`]|--)")  # A cell that starts with no number.
# `7.0` and `7.000000` are seven, and so is NumPy's `7.000e+00`. `7.000` may be seven thousand.
_WHOLE = r"[-+]?(\d{1,15}([.,](00?|0{4,}))?|\d(\.\d+)?e[-+]0\d)"
_NO_RADIUS = r"-[\d.,]*(e[-+]?\d+)?|-inf|nan|none|n/?a|"  # What an abstention may have.


class Cells:
    """The known columns of a log as text.

    Attributes:
        texts: A column for each of our names, indexed by line number.
    """

    def __init__(self, text: str, path: PathLike) -> None:
        self.path = path
        hints = Hints(is_title=lambda cell: _our_name(_plain(cell)) in _TYPES, titles_given=True)
        sheet = read_sheet(text.translate(_TYPESET), path, hints)
        written = sheet.titles or []
        if sum(map(hints.is_title, written)) < 2:
            raise ValueError(
                f"{path} is not a certification log. It must be text, with a header such as "
                f"`{' '.join(names(0))}` above all its rows, separated by tabs, commas or "
                "semicolons."
            )
        titles = self._renamed([_plain(title) for title in written[: sheet.width]])
        usable = self._usable(titles)
        sheet = sheet.without(_find_totals(sheet, titles), "a summary below the rows").accepted()

        table = pd.DataFrame(sheet.cells, index=sheet.lines, columns=titles, dtype=object)
        self.texts = _with_plain_abstentions(table[usable])
        if len(self.texts) and not text.endswith(("\n", "\r")) and self._is_torn():
            warn(f"{path} ends in an unfinished line, which is left out.")
            self.texts = self.texts.iloc[:-1]

    def read(self, name: str) -> np.ndarray:
        """The values of a column. A cell that is damaged or ambiguous is an error."""
        reader = _READERS[_TYPES[name]]
        if _TYPES[name] == "radius":
            self._check_commas(name)
        codes, distinct = self.texts[name].factorize()  # Most columns repeat a few values.
        values = reader.parse(distinct.to_series()).iloc[codes]
        is_published = "count" not in self.texts
        if not (name == "time" and is_published):  # No figure needs those times.
            self.require(name, values.notna(), reader.expected)
        return values.to_numpy(reader.dtype, copy=True)

    def require(self, name: str, valid: np.ndarray | pd.Series, expected: str) -> None:
        """Refuses the first cell of a column that is not `valid`, and says what was `expected`."""
        if not valid.all():
            line = self.texts.index[valid.argmin()]
            value = self.texts[name][line]
            raise ValueError(f"{self.path}, line {line}: `{name}` is {value!r}, not {expected}.")

    def _check_commas(self, name: str) -> None:
        """A comma is a decimal mark if some cell shows that, and none has a point."""
        texts = self.texts[name]
        has_comma = texts.str.contains(",", regex=False)
        if not has_comma.any():
            return
        shows_decimals = texts.str.contains(r"\b0,|,\d{1,2}\b|,\d{4}").any()
        has_point = texts.str.contains(".", regex=False).any()
        if has_point or not shows_decimals:
            self.require(name, ~has_comma, "clear: its comma may be a decimal or a thousands mark")

    def _renamed(self, titles: list[str]) -> list[str]:
        """Our name for each column. Another usual title counts only where ours is absent."""
        for name in _OTHER_TITLES:
            found = [title for title in titles if title == name]
            if not found:
                found = [title for title in titles if _our_name(title) == name]
            if len(found) > 1:
                raise self._twice(name, found)
            titles = [name if title in found else title for title in titles]
        return titles

    def _usable(self, titles: list[str]) -> list[str]:
        """The columns to read, in the file's order."""
        lacking = [name for name in _NEEDED if name not in titles]
        if lacking:
            others = [title for title in titles if title and title not in _TYPES]
            like = difflib.get_close_matches(lacking[0], others, n=1, cutoff=0.5)
            hint = f" If `{like[0]}` is `{lacking[0]}`, rename it." if like else ""
            raise ValueError(
                f"{self.path} has no column named `{'` or `'.join(lacking)}`. Its columns are "
                f"{titles!s:.200}.{hint}"
            )
        # Another tool may have a `votes` or a `stop` of its own, so ours count only among the rest.
        has_version_2 = set(names(2)) - set(names(0)) <= set(titles)
        known = names(2 if has_version_2 else 1)
        if "norm" in titles or "num_samples" in titles:
            known = [*known, "stop"]
        usable = [title for title in titles if title in known]
        repeated = [title for title in usable if usable.count(title) > 1]
        if repeated and {"count", "num_samples"} <= set(usable):  # They prove our own radii.
            raise self._twice(repeated[0], [repeated[0]] * usable.count(repeated[0]))
        return [title for title in usable if title not in repeated]

    def _twice(self, name: str, titles: list[str]) -> ValueError:
        return ValueError(
            f"{self.path} has more than one column that may be `{name}`: {titles}. Give that "
            "title to exactly one."
        )

    def _is_torn(self) -> bool:
        """Whether the last line was cut short, which in our logs leaves its last cell invalid."""
        last_row = self.texts.iloc[-1:]
        name = self.texts.columns[-1]
        values = _READERS[_TYPES[name]].parse(last_row[name])
        if values.isna().any():
            return True
        if name != "votes":
            return False
        total = sum(values.iloc[0].values())  # Cut votes are valid, but too few.
        return bool(total) and total != _integers(last_row["num_samples"]).iloc[0]


def _find_totals(sheet: Sheet, titles: list[str]) -> np.ndarray:
    """A mask of the last lines that are no rows. One that may be a row stays."""
    totals = np.zeros(len(sheet.cells), bool)
    if not len(sheet.cells):
        return totals
    naming = [place for place, title in enumerate(titles) if title in ("idx", "label", "predict")]
    first_row = sheet.cells[0]

    def is_total(row: np.ndarray) -> bool:
        if not any(row[naming]):  # As a spreadsheet's means are.
            return True
        if _starts_with_text(first_row) or not _starts_with_text(row):
            return False
        has_classes = all(row[naming]) and any(re.fullmatch(_WHOLE, cell) for cell in row)
        return not has_classes or bool(_TOTAL.search(" ".join(row)))

    for position in reversed(range(1, len(totals))):
        if not is_total(sheet.cells[position]):
            break
        totals[position] = True
    return totals


def _starts_with_text(row: np.ndarray) -> bool:
    return bool(_TEXT.match(next(filter(None, row))))


def _with_plain_abstentions(texts: pd.DataFrame) -> pd.DataFrame:
    """Other scripts abstain with a word or any negative class, and then give no real radius."""
    predict = texts["predict"]
    radius = texts["radius"]
    abstains = predict.str.fullmatch("abstain(ed)?", case=False) | (_integers(predict) < 0)
    void = abstains & radius.str.fullmatch(_NO_RADIUS, case=False)
    return texts.assign(predict=predict.mask(abstains, "-1"), radius=radius.mask(void, "0"))


def _plain(title: str) -> str:
    return "_".join(title.strip().strip('"#').lower().replace("-", " ").split())


def _our_name(title: str) -> str:
    for ours, others in _OTHER_TITLES.items():
        if re.fullmatch(others, title):
            return ours
    return title


# Each of these parses a column of text, and gives NaN for a cell that is not of its type.


def _numbers(texts: pd.Series) -> pd.Series:
    return pd.to_numeric(texts.str.replace(",", "."), errors="coerce").astype(float)


def _integers(texts: pd.Series) -> pd.Series:
    values = _numbers(texts.where(texts.str.fullmatch(_WHOLE, case=False), ""))
    return values.where(values == values.round())


def _truths(texts: pd.Series) -> pd.Series:
    return _integers(texts.str.lower().replace({"true": "1", "false": "0"}))


def _lengths(texts: pd.Series) -> pd.Series:
    values = _numbers(texts)
    return values.where(np.isfinite(values) & (values >= 0))


def _seconds(texts: pd.Series) -> pd.Series:
    """Also reads a spreadsheet's `00:14.0`, but not `00:14`, which may be hours and minutes."""
    clock = texts.str.replace(",", ".").str.replace(r"^(\d+:\d+\.\d*)$", r"0:\1", regex=True)
    spans = pd.to_timedelta(clock.where(clock.str.count(":") == 2), errors="coerce")
    return _numbers(texts).fillna(spans.dt.total_seconds())


def _norms(texts: pd.Series) -> pd.Series:
    known = "|".join(task.pattern for task in tasks.TASKS)
    valid = texts.str.fullmatch(rf"({'|'.join(NORMS)})( ({known}))?", case=False)
    return texts.str.lower().where(valid)


def _rules(texts: pd.Series) -> pd.Series:
    valid = texts.str.fullmatch(r"none|(at|within)( \d+\.?\d*(e[-+]?\d+)?)+", case=False)
    return texts.str.lower().where(valid)


def _votes(texts: pd.Series) -> pd.Series:
    valid = texts.str.fullmatch(rf"{UNKNOWN}|((\d{{1,9}}|none)=\d{{1,10}}( +|$))+", case=False)
    return texts.where(valid).map(read_votes, na_action="ignore")


class _Reader(NamedTuple):
    """How one type of cell is read. `expected` describes a valid one, for an error."""

    parse: Callable[[pd.Series], pd.Series]
    dtype: type
    expected: str


_READERS: dict[CellType, _Reader] = {
    "integer": _Reader(_integers, np.int64, "a whole number"),
    "radius": _Reader(_lengths, float, "a finite length"),
    "correct": _Reader(_truths, float, "1 or 0"),
    "seconds": _Reader(_seconds, float, "seconds, or hours:minutes:seconds"),
    "norm": _Reader(_norms, object, "l0, l1, l2 or linf, with an optional task such as top-5"),
    "stop": _Reader(_rules, object, "`none`, or a rule such as `at 0 0.5` or `within 0.1`"),
    "votes": _Reader(_votes, object, "the votes of each class, such as `3=990 5=10`"),
}
