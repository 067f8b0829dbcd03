"""Tables as text, Markdown, CSV, LaTeX and HTML. In each, a run's name stays plain text.

A `Table` holds cells whose figures are already text. CSV and DataFrames give each part of a cell a
column. The other formats give it a line, and differ only in their `_Markup`.
"""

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
ENVELOPE = "upper envelope"  # The name of its row.
ESTIMATE_MARK = " (estimate)"  # It follows the name of every row or curve that is one.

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
    "own_error": " error of estimate",
    "spread": " standard deviation",
    "low": " low",
    "high": " high",
    "difference": " difference",
    "error": " standard error",
}


class Cell(NamedTuple):
    """A figure as it is printed, with its interval, its difference and its spread over seeds.

    Attributes:
        error: The standard error of the difference.
        own_error: That of the figure itself, if it is an estimate.
    """

    value: str
    low: str = ""
    high: str = ""
    difference: str = ""
    error: str = ""
    spread: str = ""
    own_error: str = ""
    best: bool = False

    @property
    def digits(self) -> int:
        """Those after the point, which the other parts of the cell have too."""
        return len(self.value.partition(".")[2])


class Row(NamedTuple):
    """A run or an envelope. An envelope has no sigma."""

    name: str
    cells: list[Cell]
    method: str = ""
    sigma: str = ""


class Table(NamedTuple):
    """Blocks of rows that are compared with each other, under the titles of their cells.

    Attributes:
        unit_mark: What follows the names, if the radii are not in the units of the inputs.
    """

    titles: list[str]
    blocks: list[list[Row]]
    grouped: bool = False
    baseline: str = ""
    unit_mark: str = ""

    @property
    def has_blanks(self) -> bool:
        """Whether some run lacks a figure. An envelope always lacks some, and does not count."""
        rows = [row for block in self.blocks for row in block if not row.name.startswith(ENVELOPE)]
        first_figure = self.titles.index("ACR")  # An estimate always lacks the abstentions.
        return any(not cell.value for row in rows for cell in row.cells[first_figure:])


class _Markup(NamedTuple):
    """How a format writes each part of a table.

    Attributes:
        style: The name of the format in tabulate.
        rules: Whether a line separates the blocks.
        repeats_sigma: Whether each row of a block states the sigma, and not only the first.
    """

    style: str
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
    _for_programs: Table  # The same, unless sigmas were chosen for the reader unasked.

    def to_frame(self) -> "pd.DataFrame":
        """The figures, rounded as in print, with a row for each run. An unmeasured one is NaN.

        Radii are in the units of the inputs, unless `report` was given another `unit`.
        """
        frame = _frame(self._for_programs, str).set_index("run")
        figures = frame.columns.drop(["method", "runs", "inputs"], errors="ignore")
        frame[figures] = frame[figures].replace("", "nan").astype(float)
        for name in ("runs", "inputs"):
            # Seeds of different sizes have `400 to 500` inputs, which stays text.
            if name in frame and frame[name].str.fullmatch(r"\d*").all():
                frame[name] = frame[name].replace("", None).astype("Int64")
        return frame

    def _repr_html_(self) -> str:
        return _text(self._table, _HTML)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self)


def render(table: Table, format: TableFormat, *, for_programs: Table) -> Report:
    """The table, ending in a line break."""
    if format not in FORMATS:
        raise ValueError(f"`format` must be one of {', '.join(FORMATS)}, not {format!r}.")
    if format == "csv":
        text = _frame(table, _no_formula).to_csv(index=False, lineterminator="\n")
    else:
        text = _text(table, _MARKUPS[format]) + "\n"
    if format == "booktabs":  # Tabulate's own booktabs style would escape our markup.
        top, *middle, bottom = text.split(r"\hline")
        text = top + r"\toprule" + r"\midrule".join(middle) + r"\bottomrule" + bottom
    report = Report(text)
    report._table = table
    report._for_programs = for_programs
    return report


def _text(table: Table, markup: _Markup) -> str:
    names = ["sigma", "method"] if table.grouped else ["run"]
    header = [markup.title(title) for title in names + table.titles]
    lines: list[Any] = []
    for block in table.blocks:
        if lines and markup.rules:
            lines.append(SEPARATING_LINE)
        lines += _block_lines(block, table, markup)
    return str(format_table(header, lines, markup.style, left=len(names)))


def _block_lines(block: list[Row], table: Table, markup: _Markup) -> list[list[str]]:
    lines = []
    for place, row in enumerate(block):
        figures = _figure_line(row, table, markup)
        notes = _note_lines(row, table, markup)
        if table.grouped:
            states_sigma = markup.repeats_sigma or place == 0
            sigma = row.sigma or "envelope"
            figures = [sigma if states_sigma else "", *figures]
            notes = [["", *note] for note in notes]
        lines += [figures, *notes]
    return lines


def _figure_line(row: Row, table: Table, markup: _Markup) -> list[str]:
    name = row.method if table.grouped else row.name
    values = [markup.bold.format(cell.value) if cell.best else cell.value for cell in row.cells]
    return [markup.escape(_printable(name)), *values]


def _note_lines(row: Row, table: Table, markup: _Markup) -> list[list[str]]:
    """The lines under a row's figures, for those of the notes that any of its cells has."""
    versus = f"vs {_printable(table.baseline)} (s.e.)"
    notes = {
        "standard error": [cell.own_error for cell in row.cells],
        "s.d. of runs": [cell.spread for cell in row.cells],
        "95% interval": [_interval(cell, markup) for cell in row.cells],
        versus: [_difference(cell, markup) for cell in row.cells],
    }
    return [
        [markup.indent + markup.escape(label), *note] for label, note in notes.items() if any(note)
    ]


def _interval(cell: Cell, markup: _Markup) -> str:
    return markup.interval.format(cell.low, cell.high) if cell.low else ""


def _difference(cell: Cell, markup: _Markup) -> str:
    if not cell.difference:
        return ""
    if float(cell.value) == float(cell.difference) == float(cell.error) == 0:
        return ""  # Neither run certifies any input, as at a large radius and a small sigma.
    return markup.difference.format(cell.difference, cell.error)


def _frame(table: Table, escape: Callable[[str], str]) -> "pd.DataFrame":
    """Gives each end of an interval, each difference and each standard error a column."""
    import pandas as pd  # Slow to import.

    rows = [row for block in table.blocks for row in block]
    # A list and not a dictionary, since a radius may have been asked for twice.
    columns = [pd.Series([escape(row.name) for row in rows], name="run")]
    if table.grouped:
        columns.append(pd.Series([escape(row.method) for row in rows], name="method"))
        columns.append(pd.Series([row.sigma for row in rows], name="sigma"))
    for place, title in enumerate(table.titles):
        for part, suffix in _CSV_SUFFIXES.items():
            texts = [getattr(row.cells[place], part) for row in rows]
            if part == "value" or any(texts):
                columns.append(pd.Series(texts, name=title + suffix))
    return pd.concat(columns, axis=1)


def _printable(name: str) -> str:
    return "".join(char if char.isprintable() else " " for char in name)


def _no_formula(name: str) -> str:
    """The apostrophe keeps a spreadsheet from running the name as a formula."""
    text = _printable(name)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_markdown(text: str) -> str:
    """Not every dialect lets a backslash escape `&<>$~`, so those become HTML's entities."""
    text = re.sub(r"([\\`*_\[\]|!])", r"\\\1", text.strip())
    return re.sub(r"[&<>$~]", lambda match: f"&#{ord(match[0])};", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX_ESCAPES))


def _latex_title(title: str) -> str:
    if title == "sigma":
        return r"$\sigma$"
    if "=" in title:
        return f"${title}$".replace(">=", r" \geq ")
    return title


def _escape_html(text: str) -> str:
    """A notebook would read what stands between two dollar signs of one element as mathematics."""
    return html.escape(text).replace("$", "<span>$</span>")


_HTML = _Markup(
    style="unsafehtml",  # Tabulate's safe style would escape our markup. `escape` covers the names.
    escape=_escape_html,
    title=html.escape,
    bold="<b>{}</b>",
    indent="&emsp;",
    rules=False,
)
_MARKDOWN = _Markup(style="pipe", escape=_escape_markdown, bold="**{}**", indent="", rules=False)
_LATEX = _Markup(
    style="latex_raw",
    escape=_escape_latex,
    title=_latex_title,
    bold=r"\textbf{{{}}}",
    interval="{}--{}",
    difference=r"{{\scriptsize ${}$\,({})}}",
    indent=r"\quad ",
    repeats_sigma=False,
)
_MARKUPS = {
    "text": _Markup(style="plain"),
    "markdown": _MARKDOWN,
    "latex": _LATEX,
    "booktabs": _LATEX,
}
