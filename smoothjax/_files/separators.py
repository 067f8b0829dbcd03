"""Which character separates the cells of a text file.

Each candidate splits the first lines. It stays in the race if that lays bare values, such as
numbers, and the one that gives the most lines of one width wins.
"""

import collections
import csv
import re
from collections.abc import Callable

CellTest = Callable[[str], bool]

_CANDIDATES = "\t;|, "  # Of equals the first wins, since the later ones are usual inside cells.
_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?(\d+([.,]\d+|\s\d{3})*\.?|\.\d+)(e[-+\N{MINUS SIGN}]?\d+)?"
    r"|-?inf|true|false",
    re.IGNORECASE,
)
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?", re.IGNORECASE)


def is_number(cell: str) -> bool:
    """Whether it is a number with either decimal mark, or a truth value."""
    return bool(_NUMBER.fullmatch(cell))


def is_fraction(cell: str) -> bool:
    """Whether it is a number that is written with decimals, after either mark."""
    return bool(_FRACTION.fullmatch(cell))


def find_separator(lines: list[str], is_value: CellTest) -> str:
    """The separator of these lines. It is a comma if nothing splits them."""
    splits = {separator: _split(lines, separator) for separator in _CANDIDATES}
    with_values = {
        separator: [row for row in rows if any(map(is_value, row))]
        for separator, rows in splits.items()
    }
    most = max(map(len, with_values.values()))
    if most:
        running = [separator for separator, rows in with_values.items() if len(rows) > most / 2]
    else:
        running = [separator for separator, rows in splits.items() if rows]

    others = [separator for separator in running if separator != ","]
    if any(_has_decimal_commas(with_values[separator]) for separator in others):
        running = others
    if len(running) > 1 and " " in running:  # Words have spaces between them too.
        running.remove(" ")
    return max(running, key=lambda separator: _most_of_one_width(splits[separator]), default=",")


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """The rows of two cells or more. Each line is split alone, so a stray quote spoils only one."""
    rows = []
    for line in lines:
        if separator not in line:
            continue
        try:
            (cells,) = csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)
        except csv.Error:  # A cell is longer than any that a table has.
            continue
        if len(cells) > 1 and any(cells):
            rows.append([cell.strip() for cell in cells])
    return rows


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    """Whether most of the cells that hold a comma are numbers. A heading may have others."""
    in_number = [is_number(cell) for row in rows for cell in row if "," in cell]
    return sum(in_number) > len(in_number) / 2


def _most_of_one_width(rows: list[list[str]]) -> int:
    return max(collections.Counter(map(len, rows)).values())
