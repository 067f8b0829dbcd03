"""Parsing the cells of a log. This module is imported late, since pandas takes a while to load."""

import difflib
import io
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from smoothjax._files.atomic import PathLike
from smoothjax._runs import tasks
from smoothjax._runs.columns import COLUMNS, NORMS, UNKNOWN, CellType, names, read_votes
from smoothjax._validation import warn

_TYPES = {column.name: column.type for column in COLUMNS}
_TYPESET = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}", "- ")
_WORD = re.compile("|".join(names(0)), re.IGNORECASE)


class Cells:
    """The known columns of a log as text, indexed by line number."""

    def __init__(self, text: str, path: PathLike) -> None:
        self.path = path
        lines = io.StringIO(text.translate(_TYPESET), newline=None).readlines()
        top, separator = _find_header(lines, path)
        try:
            table = pd.read_csv(
                io.StringIO("".join(lines)), sep=separator, skiprows=top, header=None,
                dtype=object, keep_default_na=False, skip_blank_lines=False,
            )  # fmt: skip
        except pd.errors.ParserError as error:
            raise ValueError(f"{path} has uneven rows. {str(error).strip()}") from error
        table = table.fillna("").map(str.strip)
        table.index += top + 1
        table.columns = titles = ["_".join(title.lower().split()) for title in table.iloc[0]]
        table = table.iloc[1:][self._usable(titles)]
        self.texts = table[(table != "").any(axis=1)]
        if len(self.texts) and not lines[-1].endswith("\n") and self._is_torn():
            warn(f"{path} ends in an unfinished line, which is left out.")
            self.texts = self.texts.iloc[:-1]

    def read(self, name: str) -> np.ndarray:
        """The values of a column. A cell that is damaged or ambiguous is an error."""
        kind, texts = _TYPES[name], self.texts[name]
        if kind == "radius" and (commas := texts.str.contains(",", regex=False)).any():
            decimal = texts.str.contains(r"\b0,|,\d{1,2}\b|,\d{4}").any()
            clear = ~commas | (decimal and not texts.str.contains(".", regex=False).any())
            self.require(name, clear, "clear: its comma may be a decimal or a thousands mark")
        parse, expected = _READERS[kind]
        codes, distinct = texts.factorize()  # Most columns repeat a few values.
        self.require(name, (values := parse(distinct.to_series()).iloc[codes]).notna(), expected)
        types = {"integer": np.int64, "norm": object, "votes": object}
        return values.to_numpy(types.get(kind, float), copy=True)

    def require(self, name: str, valid: np.ndarray | pd.Series, expected: str) -> None:
        if not valid.all():
            line = self.texts.index[valid.argmin()]
            value = self.texts[name][line]
            raise ValueError(f"{self.path}, line {line}: `{name}` is {value!r}, not {expected}.")

    def _usable(self, titles: list[str]) -> list[str]:
        """The columns to read, in the file's order. Another tool may have a `votes` of its own."""
        others = [title for title in titles if title not in _TYPES and title]
        for name in names(0):
            if titles.count(name) > 1:
                raise ValueError(f"{self.path} has more than one column named `{name}`.")
        if lacking := [name for name in names(0) if name not in titles]:
            like = difflib.get_close_matches(lacking[0], others, 1, 0.5)
            hint = f" If `{like[0]}` is `{lacking[0]}`, rename it." if like else ""
            raise ValueError(
                f"{self.path} has no column named `{'` or `'.join(lacking)}`. Its columns are "
                f"{titles!s:.200}.{hint}"
            )
        version = 2 if all(titles.count(name) == 1 for name in names(2)) else 1
        return [title for title in titles if title in names(version) and titles.count(title) == 1]

    def _is_torn(self) -> bool:
        """Whether the last line was cut short, which in our logs leaves its last cell invalid."""
        last, name = self.texts.iloc[-1:], self.texts.columns[-1]
        values = _READERS[_TYPES[name]][0](last[name])
        if values.isna().any() or name != "votes":
            return values.isna().any()
        total = sum(values.iloc[0].values())
        return bool(total) and total != _integers(last["num_samples"]).iloc[0]


def _find_header(lines: list[str], path: PathLike) -> tuple[int, str]:
    """The line and the separator that give the most known titles. A heading may come first."""
    known = {
        (number, separator): sum(
            x.strip().strip('"') in _TYPES for x in line.lower().split(separator)
        )
        for number, line in enumerate(lines)
        if _WORD.search(line)
        for separator in "\t,;"
    }
    if max(known.values(), default=0) < 2:
        raise ValueError(
            f"{path} is not a certification log. It must be text, with the header "
            f"`{' '.join(names(0))}` separated by tabs, commas or semicolons."
        )
    return max(known, key=known.__getitem__)


def _numbers(texts: pd.Series) -> pd.Series:
    return pd.to_numeric(texts.str.replace(",", "."), errors="coerce").astype(float)


def _integers(texts: pd.Series) -> pd.Series:
    """Allows `7.0`, but not `7.000`, which may be seven thousand."""
    return _numbers(texts.where(texts.str.fullmatch(r"[-+]?\d{1,15}([.,]00?)?")))


def _truths(texts: pd.Series) -> pd.Series:
    return _integers(texts.str.lower().replace({"true": "1", "false": "0"}))


def _lengths(texts: pd.Series) -> pd.Series:
    return _numbers(texts).where(lambda x: np.isfinite(x) & (x >= 0))


def _seconds(texts: pd.Series) -> pd.Series:
    """Also reads a spreadsheet's `00:14.0`, but not `00:14`, which may be hours and minutes."""
    clock = texts.str.replace(",", ".").str.replace(r"^(\d+:\d+\.\d*)$", r"0:\1", regex=True)
    spans = pd.to_timedelta(clock.where(clock.str.count(":") == 2), errors="coerce")
    return _numbers(texts).fillna(spans.dt.total_seconds())


def _norms(texts: pd.Series) -> pd.Series:
    known = "|".join(task.pattern for task in tasks.TASKS)
    valid = texts.str.fullmatch(rf"({'|'.join(NORMS)})( ({known}))?", case=False)
    return texts.str.lower().where(valid)


def _votes(texts: pd.Series) -> pd.Series:
    valid = texts.str.fullmatch(rf"{UNKNOWN}|((\d{{1,9}}|none)=\d{{1,10}}( +|$))+", case=False)
    return texts.where(valid).map(read_votes, na_action="ignore")


_READERS: dict[CellType, tuple[Callable[[pd.Series], pd.Series], str]] = {
    "integer": (_integers, "a whole number"),
    "radius": (_lengths, "a finite length"),
    "correct": (_truths, "1 or 0"),
    "seconds": (_seconds, "seconds, or hours:minutes:seconds"),
    "norm": (_norms, "l0, l1, l2 or linf, with an optional task such as top-5"),
    "votes": (_votes, "the votes of each class, such as `3=990 5=10`"),
}
