"""Small tables and progress bars for terminals and notebooks."""

import decimal
import html
from collections.abc import Callable, Sequence
from typing import Any

from tqdm.auto import tqdm

_PREVIEW_ROWS = 8


def format_radius(radius: Any, digits: int = 4) -> str:
    """Rounds down to this many significant digits, so that no radius is shown too large."""
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_FLOOR)
    return f"{context.create_decimal_from_float(float(radius)):f}"


def progress_bar(shown: bool, unit: str, total: int, done: int, scaled: bool = False) -> tqdm:
    """A bar with the time left. What was done before does not count towards its speed."""
    return tqdm(
        total=total,
        initial=done,
        unit=unit,
        unit_scale=scaled,
        disable=not shown,
        mininterval=1,
        smoothing=0.1,
    )


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """Aligns the first column to the left and the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def preview_text(title: str, header: list[str], length: int, row: Callable[[int], list]) -> str:
    """A title, and the first and last rows of a table."""
    return f"{title}\n{text_table([header, *_ends(length, row)])}"


def preview_html(title: str, header: list[str], length: int, row: Callable[[int], list]) -> str:
    """`preview_text` for a notebook."""

    def line(tag: str, cells: list[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(str(c))}</{tag}>" for c in cells) + "</tr>"

    body = "".join(line("td", cells) for cells in _ends(length, row))
    return (
        f"<p>{html.escape(title)}</p>"
        f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )


def _ends(length: int, row: Callable[[int], list]) -> list[list[Any]]:
    if length <= _PREVIEW_ROWS:
        return [row(i) for i in range(length)]
    first = [row(i) for i in range(_PREVIEW_ROWS - 3)]
    return [*first, ["..."] * len(first[0]), row(length - 2), row(length - 1)]
