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
_NEEDED = ("label", "predict", "radius")
_OTHER_TITLES = {  # As other people's scripts write them.
    "idx": r"i|id|index|(original|orig|image|img|sample|example|input|test)_?(idx|index|id)",
    "label": r"y|y_true|labels|target|gt|ground_truth|(true|gt|original)_(label|class)",
    "predict": r"y_pred|(smoothed_)?(pred|predicted|prediction)(_label|_class)?",
    "radius": r"radii|(certified|cert|l2|certified_l2)_radius|radius_l2",
    "correct": r"is_correct|correctness",
    "time": r"seconds|duration|elapsed|runtime|time_elapsed|elapsed_time|time_\(?s(ec)?\)?",
}
_WORD = re.compile("label|pred|radi", re.IGNORECASE)
_TOTAL = re.compile(r"\b(totals?|sum|mean|average|avg|overall|acc|accuracy|acr)\b(?!\.\w)", re.I)
_TEXT = re.compile(r"[\s\"',;]*([^\W\d]|[#=*`]|--)")  # A line that starts with no number.


class Cells:
    """The known columns of a log as text, indexed by line number."""

    def __init__(self, text: str, path: PathLike) -> None:
        self.path = path
        lines = io.StringIO(text.translate(_TYPESET), newline=None).readlines()
        top, separator = _find_header(lines, path)
        lines = lines[: top + 1] + _without_totals(lines[top + 1 :], separator)
        try:
            table = pd.read_csv(
                io.StringIO("".join(lines)), sep=separator, skiprows=top, header=None,
                dtype=object, keep_default_na=False, skip_blank_lines=False,
            )  # fmt: skip
        except pd.errors.ParserError as error:
            raise ValueError(f"{path} has uneven rows. {str(error).strip()}") from error
        table = table.fillna("").map(str.strip)
        table.index += top + 1
        if len(
            joined := table.index[table.map(lambda x: "\n" in x and separator in x).any(axis=1)]
        ):
            raise ValueError(f"{path}, line {joined[0]}: a quote is not closed, and hides rows.")
        table.columns = titles = self._titles([_plain(title) for title in table.iloc[0]])
        table = table[(table != table.iloc[0]).any(axis=1)]  # Joined logs repeat their header.
        table = table[self._usable(titles)]
        # A spreadsheet's totals have no index, label or prediction.
        named = (table.filter(["idx", "label", "predict"]) != "").any(axis=1)
        self.texts = table[(table != "").any(axis=1) & named[::-1].cummax()]
        self._mark_abstentions()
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
        values = parse(distinct.to_series()).iloc[codes]
        if name != "time" or "count" in self.texts:  # No figure needs a published log's times.
            self.require(name, values.notna(), expected)
        types = {"integer": np.int64, "norm": object, "stop": object, "votes": object}
        return values.to_numpy(types.get(kind, float), copy=True)

    def require(self, name: str, valid: np.ndarray | pd.Series, expected: str) -> None:
        if not valid.all():
            line = self.texts.index[valid.argmin()]
            value = self.texts[name][line]
            raise ValueError(f"{self.path}, line {line}: `{name}` is {value!r}, not {expected}.")

    def _titles(self, titles: list[str]) -> list[str]:
        """Our name for each column. Another usual title counts only where ours is absent."""
        for name in _OTHER_TITLES:
            own = [title for title in titles if title == name]
            if len(found := own or [title for title in titles if _name(title) == name]) > 1:
                raise ValueError(
                    f"{self.path} has more than one column that may be `{name}`: {found}. Give "
                    "that title to exactly one."
                )
            titles = [name if title in found else title for title in titles]
        return titles

    def _usable(self, titles: list[str]) -> list[str]:
        """The columns to read, in the file's order. Another tool may have a `votes` of its own."""
        others = [title for title in titles if title not in _TYPES and title]
        if lacking := [name for name in _NEEDED if name not in titles]:
            like = difflib.get_close_matches(lacking[0], others, 1, 0.5)
            hint = f" If `{like[0]}` is `{lacking[0]}`, rename it." if like else ""
            raise ValueError(
                f"{self.path} has no column named `{'` or `'.join(lacking)}`. Its columns are "
                f"{titles!s:.200}.{hint}"
            )
        known = names(2 if set(names(2)) - set(names(0)) <= set(titles) else 1)
        known += ["stop"] * ("norm" in titles or "num_samples" in titles)
        return [title for title in titles if title in known and titles.count(title) == 1]

    def _mark_abstentions(self) -> None:
        """Other scripts abstain with a word or any negative class, and then give no real radius."""
        predict, radius = self.texts["predict"], self.texts["radius"]
        abstains = predict.str.fullmatch(r"-[1-9]\d*([.,]0+)?|abstain(ed)?", case=False)
        void = abstains & radius.str.fullmatch(r"-[\d.,e+]*|-inf|nan|none|n/?a|", case=False)
        self.texts = self.texts.assign(
            predict=predict.mask(abstains, "-1"), radius=radius.mask(void, "0")
        )

    def _is_torn(self) -> bool:
        """Whether the last line was cut short, which in our logs leaves its last cell invalid."""
        last, name = self.texts.iloc[-1:], self.texts.columns[-1]
        values = _READERS[_TYPES[name]][0](last[name])
        if values.isna().any() or name != "votes":
            return values.isna().any()
        total = sum(values.iloc[0].values())
        return bool(total) and total != _integers(last["num_samples"]).iloc[0]


def _without_totals(lines: list[str], separator: str) -> list[str]:
    """Drops the lines of text below rows of numbers. One that may be a row stays."""

    def may_be_row(line: str) -> bool:
        cells = [cell.strip(' "\n') for cell in line.split(separator)]
        has_class = any(re.fullmatch(r"-?\d+([.,]0+)?", cell) for cell in cells)
        is_whole = len(cells) >= len(lines[0].split(separator))
        return (
            has_class and is_whole and not _TOTAL.search(line) if _TEXT.match(line) else any(cells)
        )

    end = len(lines)
    while end > 1 and not _TEXT.match(lines[0]) and not may_be_row(lines[end - 1]):
        end -= 1
    return lines[:end]


def _plain(title: str) -> str:
    return "_".join(title.strip().strip('"#').lower().replace("-", " ").split())


def _name(title: str) -> str:
    return next(
        (ours for ours, other in _OTHER_TITLES.items() if re.fullmatch(other, title)), title
    )


def _find_header(lines: list[str], path: PathLike) -> tuple[int, str]:
    """The first line and separator that give the needed titles, or else the most known ones."""
    known = {
        (number, separator): {_name(_plain(x)) for x in line.split(separator)} & _TYPES.keys()
        for number, line in enumerate(lines)
        if _WORD.search(line)
        for separator in "\t,;"
    }
    if max(map(len, known.values()), default=0) < 2:
        raise ValueError(
            f"{path} is not a certification log. It must be text, with a header such as "
            f"`{' '.join(names(0))}` separated by tabs, commas or semicolons."
        )
    enough = (place for place, titles in known.items() if titles.issuperset(_NEEDED))
    return next(enough, max(known, key=lambda place: len(known[place])))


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


def _rules(texts: pd.Series) -> pd.Series:
    valid = texts.str.fullmatch(r"none|(at|within)( \d+\.?\d*(e[-+]?\d+)?)+", case=False)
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
    "stop": (_rules, "`none`, or a rule such as `at 0 0.5` or `within 0.1`"),
    "votes": (_votes, "the votes of each class, such as `3=990 5=10`"),
}
