"""Tables as text, Markdown, CSV and LaTeX. In each, a run's name stays plain text."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

from smoothjax._display import text_table

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # After `\\`, these would be its arguments.
}


class Cell(NamedTuple):
    """A figure, and the ends of its confidence interval if it has one."""

    value: str
    low: str = ""
    high: str = ""


class Row(NamedTuple):
    name: str
    cells: list[Cell]


def render(header: list[str], rows: list[Row], format: str, intervals: bool) -> str:
    """The table, ending in a line break."""
    if format not in _FORMATS:
        raise ValueError(f"`format` must be one of {', '.join(_FORMATS)}, not {format!r}.")
    tidy = [
        Row(
            "".join(char if char.isprintable() else " " for char in name),
            cells if intervals else [Cell(cell.value) for cell in cells],
        )
        for name, cells in rows
    ]
    return _FORMATS[format](header, tidy)


def _lines(rows: list[Row], escape: Callable[[str], str], dash: str = "-") -> list[list[str]]:
    """Puts the intervals on a line of their own, under their run."""
    lines = []
    for name, cells in rows:
        lines.append([escape(name), *(cell.value for cell in cells)])
        if any(cell.low for cell in cells):
            spans = (cell.low and cell.low + dash + cell.high for cell in cells)
            lines.append([escape("  95% interval"), *spans])
    return lines


def _text(header: list[str], rows: list[Row]) -> str:
    return text_table([header, *_lines(rows, str)]) + "\n"


def _markdown(header: list[str], rows: list[Row]) -> str:
    def escape(text: str) -> str:
        text = re.sub(r"([\\`*_\[\]|!])", r"\\\1", text.strip())
        return re.sub(r"[&<>$~]", lambda match: f"&#{ord(match[0])};", text)

    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *_lines(rows, escape)]
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)


def _latex(header: list[str], rows: list[Row]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in text)

    titles = [f"${title}$".replace(">=", r" \geq ") if "=" in title else title for title in header]
    top, *body = (" & ".join(line) + r" \\" for line in [titles, *_lines(rows, escape, "--")])
    start = r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}"
    return "\n".join([start, r"\hline", top, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def _csv(header: list[str], rows: list[Row]) -> str:
    """Gives each end of an interval a column."""
    columns = [
        (place, end)
        for place in range(len(header) - 1)
        for end in Cell._fields
        if end == "value" or any(row.cells[place].low for row in rows)
    ]
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    titles = (f"{header[place + 1]} {end}".removesuffix(" value") for place, end in columns)
    writer.writerow([header[0], *titles])
    for name, cells in rows:
        # The apostrophe keeps a spreadsheet from running the name as a formula.
        text = "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name
        writer.writerow([text, *(getattr(cells[place], end) for place, end in columns)])
    return buffer.getvalue()


_FORMATS = {"text": _text, "markdown": _markdown, "csv": _csv, "latex": _latex}
