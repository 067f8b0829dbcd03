"""From the cells of numeric columns to floats, or to an error that names the cell.

One decimal mark holds for the whole table. Columns that a Parquet file stores as numbers skip the
parsing, and all are then checked for gaps and for what float32 would lose.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from smoothjax._data.categories import LEAVE_IT_OUT, NAME_IT, TableColumn

_OTHER_MARK = {".": ",", ",": "."}
_TRUTHS = {"true": "1", "false": "0"}
_JUDGED_ROWS = 10_000  # Among many more, some values of any column would be float32's neighbours.


def _in_thousands(mark: str) -> str:
    """The pattern of a whole number that has this mark between its thousands."""
    return rf"[+-]?[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+"


_GROUPED = {mark: re.compile(_in_thousands(mark)) for mark in ".,"}
_GROUPED_WITH_DECIMALS = {
    ",": re.compile(_in_thousands(",") + r"(?:\.\d*)?"),
    ".": re.compile(_in_thousands(".") + r"(?:,\d*)?"),
    " ": re.compile(_in_thousands(" ") + r"(?:[.,]\d*)?"),
}
_ENDS_IN_DECIMALS = {mark: re.compile(rf"[+-]?[\d.,]*\{mark}\d+(?:[eE][+-]?\d+)?") for mark in ".,"}


def to_floats(
    features: Sequence[TableColumn], decimal: str | None, *, dots_may_group: bool
) -> list[np.ndarray]:
    """The values of each feature, in float64.

    Args:
        dots_may_group: Whether the file could be from a spreadsheet that writes 1234 as `1.234`.
    """
    decimal = decimal or _decimal_mark(features, dots_may_group)
    return [_checked_floats(feature, decimal) for feature in features]


def _checked_floats(feature: TableColumn, decimal: str) -> np.ndarray:
    exact = _parse_column(feature.cells, decimal)
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    damaged = np.flatnonzero(~np.isfinite(rounded))
    if len(damaged):
        cell = str(feature.cells[damaged[0]])
        problem = f"holds {cell!r:.60}" if cell else "is empty"
        raise ValueError(
            f"{feature.place(damaged[0])}: the column {feature.title!r} {problem}, but a numeric "
            f"feature must be a finite number, with {decimal!r} as its decimal mark. Correct the "
            f"cell, remove the row, or {LEAVE_IT_OUT}. If a new model is to take its cells for "
            f"categories, {NAME_IT}."
        )
    if _is_blurred(exact[:_JUDGED_ROWS]):
        raise ValueError(
            f"{feature.place(0)}: the column {feature.title!r} has values, such as "
            f"{exact[0]:.15g}, that differ only in digits which float32 does not hold. Subtract a "
            f"common offset from them, or {LEAVE_IT_OUT}. If they are codes, {NAME_IT}."
        )
    return exact


def _parse_column(cells: np.ndarray, decimal: str) -> np.ndarray:
    """Float64, with NaN for a cell that is no number."""
    import pandas as pd

    if cells.dtype != object:
        return cells.astype(float)
    codes, distinct = pd.factorize(cells)
    values = np.full(len(distinct), np.nan)
    if decimal == ".":  # Most cells then need no step in Python.
        values[:] = pd.to_numeric(distinct, errors="coerce")
    rest = np.isnan(values)
    plain = np.array([_as_plain_number(cell, decimal) for cell in distinct[rest]], object)
    values[rest] = pd.to_numeric(plain, errors="coerce")
    return values[codes]


def _as_plain_number(cell: str, decimal: str) -> str:
    """The cell as Python would write its number. It is empty if a mark is out of place."""
    cell = _tidy(cell)
    grouping = _OTHER_MARK[decimal]
    if grouping in cell and not _GROUPED_WITH_DECIMALS[grouping].fullmatch(cell):
        return ""
    cell = cell.replace(grouping, "").replace(decimal, ".")
    return _TRUTHS.get(cell.lower(), cell)


def _tidy(cell: str) -> str:
    """Makes wide digits and the minus sign plain, and removes the spaces between thousands."""
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if _GROUPED_WITH_DECIMALS[" "].fullmatch(cell):
        return cell.replace(" ", "")
    return cell


def _decimal_mark(features: Sequence[TableColumn], dots_may_group: bool) -> str:
    """The mark that some number shows to be the decimal one. `1,234` and `1.234` do not."""
    texts = [feature for feature in features if feature.cells.dtype == object]
    unclear = None
    for mark in ".,":
        for feature in texts:
            for cell in _cells_with(mark, feature.cells):
                number = _tidy(cell)
                if not _ENDS_IN_DECIMALS[mark].fullmatch(number):
                    continue
                if not _GROUPED[mark].fullmatch(number):
                    return mark
                if unclear is None and (mark == "," or dots_may_group):
                    place = feature.place(feature.cells.tolist().index(cell))
                    unclear = f"{place}: {cell!r} in the column {feature.title!r}"
    if unclear:
        raise ValueError(
            f"{unclear} may be in thousands or have three decimals. Give the decimal mark "
            "as `decimal=` or `--decimal`."
        )
    return "."


def _cells_with(mark: str, cells: np.ndarray) -> Iterable[str]:
    import pandas as pd

    return (cell for cell in pd.unique(cells) if mark in cell)


def _is_blurred(values: np.ndarray) -> bool:
    """Whether rounding to float32 loses much of what tells the values apart, as with timestamps."""
    spread = np.ptp(values)
    error = np.abs(values - values.astype(np.float32)).max()
    is_constant = spread <= 1e-14 * np.abs(values).max()  # Up to the rounding of float64.
    if not is_constant and error > spread / 100:
        return True
    if error < 0.5:
        return False
    wholes = np.unique(np.floor(values))
    return len(np.unique(wholes.astype(np.float32))) < 0.9 * len(wholes)
