"""Small tables and progress bars for terminals and notebooks."""

import decimal
import html
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tabulate import SEPARATING_LINE, tabulate
from tqdm.auto import tqdm

_PREVIEW_ROWS = 8
_PANDAS_DECIMALS = 6
_SECONDS_BETWEEN_LINES = 60  # Of a bar in a file, which keeps every state that is drawn.


def format_radius(radius: Any, digits: int = 4) -> str:
    """Rounds down to this many significant digits, so that no radius is shown too large."""
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_FLOOR)
    return f"{context.create_decimal_from_float(float(radius)):f}"


def format_amount(amount: Any) -> str:
    """For sentences, such as `9,120`. It rounds down, to three significant digits."""
    return f"{decimal.Decimal(format_radius(amount, 3)):,f}"


def rounded_down_for_pandas(amounts: np.ndarray) -> np.ndarray:
    """Drops the digits that pandas would not show.

    It shows six decimals, of the number itself or of its scientific form. A column with a number
    too small for the first always gets the second.
    """
    exponents = np.floor(np.log10(np.where(amounts > 0, amounts, 1)))
    may_be_plain = exponents >= -_PANDAS_DECIMALS
    exponents = np.where(may_be_plain, np.maximum(exponents, 0), exponents)
    per_unit = 10.0 ** (_PANDAS_DECIMALS - exponents)
    return np.floor(amounts * per_unit) / per_unit


def format_duration(seconds: float) -> str:
    """Such as `40 seconds`, `12 minutes` or `2.5 hours`."""
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    minutes = seconds / 60
    return f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"


def counted(number: int, noun: str) -> str:
    """Such as `1 input` or `1,000 inputs`."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def progress_bar(
    shown: bool,
    unit: str,
    total: float,
    done: float,
    scaled: bool = False,
    layout: str | None = None,
) -> tqdm:
    """A bar with the time left. What was done before does not count towards its speed."""
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    is_redrawn = is_terminal or "ipykernel" in sys.modules  # A notebook redraws too.
    return tqdm(
        total=total,
        initial=done,
        unit=unit,
        unit_scale=scaled,
        bar_format=layout,
        disable=not shown,
        mininterval=1 if is_redrawn else _SECONDS_BETWEEN_LINES,
        miniters=0,  # Otherwise a thread of tqdm also draws the bar in between.
        smoothing=0.1,
    )


def format_table(header: Sequence[str], rows: Sequence[Any], style: str, *, left: int = 1) -> str:
    """A table in one of tabulate's styles, with the first `left` columns aligned to the left.

    Cells are shown as they are. Read as numbers, they would be rounded again, perhaps upwards.
    """
    return tabulate(
        [row if row is SEPARATING_LINE else [str(cell) for cell in row] for row in rows],
        header,
        style,
        disable_numparse=True,
        preserve_whitespace=True,
        colglobalalign="right",
        colalign=["left"] * left,
    )


def preview_text(title: str, header: list[str], length: int, row: Callable[[int], list]) -> str:
    """A title, and the first and last rows of a table."""
    return f"{title}\n{format_table(header, _ends(length, row), 'plain')}"


def preview_html(title: str, header: list[str], length: int, row: Callable[[int], list]) -> str:
    """`preview_text` for a notebook."""
    return f"<p>{html.escape(title)}</p>{format_table(header, _ends(length, row), 'html', left=0)}"


def _ends(length: int, row: Callable[[int], list]) -> list[list[Any]]:
    """All rows of a short table. Of a long one, the first few, a row of dots and the last two."""
    if length <= _PREVIEW_ROWS:
        return [row(place) for place in range(length)]
    first = [row(place) for place in range(_PREVIEW_ROWS - 3)]
    dots = ["..."] * len(first[0])
    return [*first, dots, row(length - 2), row(length - 1)]
