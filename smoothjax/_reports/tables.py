"""Tables as text, Markdown, CSV, LaTeX and HTML. In each, a run's name stays plain text."""

import html
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from tabulate import SEPARATING_LINE

from smoothjax._display import format_table

if TYPE_CHECKING:
    import pandas as pd

TableFormat = Literal["text", "markdown", "csv", "latex", "booktabs"]
FORMATS = get_args(TableFormat)

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # After `\\`, these would be its arguments.
}
_CSV_SUFFIXES = {
    "value": "",
    "spread": " standard deviation",
    "low": " low",
    "high": " high",
    "difference": " difference",
    "error": " standard error",
}


class Cell(NamedTuple):
    """A figure as it is printed, with its interval, its difference and its spread over seeds."""

    value: str
    low: str = ""
    high: str = ""
    difference: str = ""
    error: str = ""
    spread: str = ""
    best: bool = False


class Row(NamedTuple):
    """A run or an envelope. An envelope has no sigma."""

    name: str
    cells: list[Cell]
    method: str = ""
    sigma: str = ""


class Table(NamedTuple):
    """Blocks of rows that are compared with each other, under the titles of their cells."""

    titles: list[str]
    blocks: list[list[Row]]
    grouped: bool = False
    baseline: str = ""


class _Markup(NamedTuple):
    """How a format writes each part of a table."""

    escape: Callable[[str], str] = str
    title: Callable[[str], str] = str
    bold: str = "{}"
    interval: str = "{}-{}"
    difference: str = "{} ({})"
    indent: str = "  "
    rules: bool = True
    repeats_sigma: bool = True


class Report(str):
    """The text of a table, which a notebook shows as a table."""

    _table: Table

    def to_frame(self) -> "pd.DataFrame":
        """The figures as printed, with a row for each run. What was not measured is NaN."""
        frame = _frame(self._table, str).set_index("run")
        figures = frame.columns.drop(["method", "runs", "inputs"], errors="ignore")
        frame[figures] = frame[figures].replace("", "nan").astype(float)
        counts = [name for name in ("runs", "inputs") if name in frame]
        whole = [name for name in counts if frame[name].str.fullmatch(r"\d*").all()]
        frame[whole] = frame[whole].replace("", None).astype("Int64")
        return frame

    def _repr_html_(self) -> str:
        return _text(self._table, "unsafehtml", _HTML)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self)


def render(table: Table, format: TableFormat) -> Report:
    """The table, ending in a line break."""
    if format not in FORMATS:
        raise ValueError(f"`format` must be one of {', '.join(FORMATS)}, not {format!r}.")
    if format == "csv":
        text = _frame(table, _no_formula).to_csv(index=False, lineterminator="\n")[:-1]
    else:
        text = _text(table, *_STYLES[format])
    if format == "booktabs":  # Tabulate's own booktabs style would escape our markup.
        top, *middle, bottom = text.split(r"\hline")
        text = top + r"\toprule" + r"\midrule".join(middle) + r"\bottomrule" + bottom
    report = Report(text + "\n")
    report._table = table
    return report


def _text(table: Table, style: str, markup: _Markup) -> str:
    names = ["sigma", "method"] if table.grouped else ["run"]
    header = [markup.title(title) for title in names + table.titles]
    return str(format_table(header, _lines(table, markup), style, left=len(names)))


def _lines(table: Table, markup: _Markup) -> list[Any]:
    lines: list[Any] = []
    for block in table.blocks:
        if lines and markup.rules:
            lines.append(SEPARATING_LINE)
        for place, row in enumerate(block):
            sigma = (row.sigma or "envelope") if markup.repeats_sigma or not place else ""
            for line in _lines_of(row, table, markup):
                lines.append([sigma, *line] if table.grouped else line)
                sigma = ""
    return lines


def _lines_of(row: Row, table: Table, markup: _Markup) -> list[list[str]]:
    """The figures, then the intervals and the differences on lines of their own."""
    name = markup.escape(_printable(row.method if table.grouped else row.name))
    lines = [[name, *(markup.bold.format(c.value) if c.best else c.value for c in row.cells)]]
    notes = {
        "s.d. of runs": [cell.spread for cell in row.cells],
        "95% interval": [c.low and markup.interval.format(c.low, c.high) for c in row.cells],
        f"vs {_printable(table.baseline)} (s.e.)": [_difference(c, markup) for c in row.cells],
    }
    return lines + [
        [markup.indent + markup.escape(label), *note] for label, note in notes.items() if any(note)
    ]


def _difference(cell: Cell, markup: _Markup) -> str:
    """Is empty where neither run certifies any input, as at a large radius and a small sigma."""
    if not cell.difference or not any(map(float, (cell.value, cell.difference, cell.error))):
        return ""
    return markup.difference.format(cell.difference, cell.error)


def _frame(table: Table, escape: Callable[[str], str]) -> "pd.DataFrame":
    """Gives each end of an interval, each difference and each standard error a column."""
    import pandas as pd  # Slow to import.

    rows = [row for block in table.blocks for row in block]
    columns = [("run", [escape(row.name) for row in rows])]
    if table.grouped:
        columns.append(("method", [escape(row.method) for row in rows]))
        columns.append(("sigma", [row.sigma for row in rows]))
    for place, title in enumerate(table.titles):
        for part, suffix in _CSV_SUFFIXES.items():
            if any(texts := [getattr(row.cells[place], part) for row in rows]) or not suffix:
                columns.append((title + suffix, texts))
    return pd.concat([pd.Series(texts, name=title) for title, texts in columns], axis=1)


def _printable(name: str) -> str:
    return "".join(char if char.isprintable() else " " for char in name)


def _no_formula(name: str) -> str:
    """The apostrophe keeps a spreadsheet from running the name as a formula."""
    text = _printable(name)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_markdown(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|!])", r"\\\1", text.strip())
    return re.sub(r"[&<>$~]", lambda match: f"&#{ord(match[0])};", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX_ESCAPES))


def _latex_title(title: str) -> str:
    if title == "sigma":
        return r"$\sigma$"
    return f"${title}$".replace(">=", r" \geq ") if "=" in title else title


def _escape_html(text: str) -> str:
    """A notebook would read what stands between two dollar signs of one element as mathematics."""
    return html.escape(text).replace("$", "<span>$</span>")


_HTML = _Markup(_escape_html, html.escape, bold="<b>{}</b>", indent="&emsp;", rules=False)
_MARKDOWN = _Markup(escape=_escape_markdown, bold="**{}**", indent="", rules=False)
_LATEX = _Markup(
    escape=_escape_latex,
    title=_latex_title,
    bold=r"\textbf{{{}}}",
    interval="{}--{}",
    difference=r"{{\scriptsize ${}$\,({})}}",
    indent=r"\quad ",
    repeats_sigma=False,
)
_STYLES = {
    "text": ("plain", _Markup()),
    "markdown": ("pipe", _MARKDOWN),
    "latex": ("latex_raw", _LATEX),
    "booktabs": ("latex_raw", _LATEX),
}
