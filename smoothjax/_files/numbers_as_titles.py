"""Whether a first row of numbers may be titles, such as years, wavelengths or pandas' 0, 1, 2.

Such a header has the form of a row, so only its numbers can give it away. A row of data is like the
rows below it, while titles tend to form a scale, or to be of quite another size than the values.
"""

from collections.abc import Sequence

import numpy as np

from smoothjax._files.separators import is_number

_ENOUGH_ROWS = 10  # To know what rows are like.
_LONG_RUN = 8  # So many numbers of a row are hardly in order by accident.


def counts_up(cells: Sequence[str] | np.ndarray) -> bool:
    """Whether the cells are 0, 1, 2 and so on, or the same from 1."""
    if not len(cells) or cells[0] not in ("0", "1"):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))


def counts_columns(row: np.ndarray) -> bool:
    """Whether it numbers the columns as pandas does, apart from a label's title at one end."""
    cells = [cell for cell in row if cell]
    return any(len(part) > 1 and counts_up(part) for part in (cells, cells[:-1], cells[1:]))


def surely_counts_columns(rows: np.ndarray) -> bool:
    """Whether the first row counts for too long to be data, or above columns of fractions."""
    columns = rows[:, rows[0] != ""].T
    if not counts_up(columns[:, 0]) or len(rows) <= _ENOUGH_ROWS:
        return False
    never_whole = sum(not any(map(str.isdecimal, column[1:])) for column in columns)
    return never_whole > 1 or (len(columns) >= _LONG_RUN and stands_out(rows))


def stands_out(rows: np.ndarray) -> bool:
    """Whether the numbers of the first row are unlike those of all the others."""
    import pandas as pd  # It takes a while to load.

    cells = rows[:, list(map(is_number, rows[0]))]
    texts = [cell.replace(",", ".") for cell in cells.ravel()]
    numbers = np.reshape(pd.to_numeric(texts, errors="coerce"), cells.shape).astype(float)
    numbers[np.isinf(numbers)] = np.nan
    if len(numbers) < 2:
        return False
    parts = (numbers, numbers[:, :-1], numbers[:, 1:])  # The labels may be at either end.
    return any(map(_is_only_scale, parts)) or _is_far_off(numbers)


def _is_only_scale(numbers: np.ndarray) -> bool:
    """Whether the first row alone is in order for long, or alone has even steps and new values."""
    steps = np.diff(numbers)
    in_order = np.abs(np.sign(steps).sum(axis=1)) == steps.shape[1]
    if numbers.shape[1] < 3 or not in_order[0]:
        return False
    if numbers.shape[1] >= _LONG_RUN and in_order.sum() == 1:
        return True
    even = in_order & np.isclose(steps, steps[:, :1]).all(axis=1)
    recurs = (numbers[1:] == numbers[0]).any(axis=0)
    return even[0] and even.sum() == 1 and recurs.mean() < 0.5


def _is_far_off(numbers: np.ndarray) -> bool:
    """Whether it is a whole range away from the others in all columns but one, and two at least."""
    if len(numbers) <= _ENOUGH_ROWS:
        return False
    first = numbers[0]
    low = np.fmin.reduce(numbers[1:])
    high = np.fmax.reduce(numbers[1:])
    width = high - low
    far = (first < low - width) | (first > high + width)
    return far.sum() >= max(len(far) - 1, 2)
