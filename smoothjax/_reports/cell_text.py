"""From figures to the cells of a table.

A cell holds its figures as text, rounded once, so that every format prints and ranks the same
digits. A figure that was not measured is NaN, and gives an empty cell.
"""

import math

import numpy as np

from smoothjax._reports.tables import Cell, Row


def radius_digits(radius: float) -> int:
    """The digits after the point that leave at least three significant ones."""
    if 0 < radius < 0.1:
        return 2 - math.floor(math.log10(radius))
    return 3


def with_mean_rounded_down(cell: Cell, by_seed: np.ndarray) -> Cell:
    """The ACR in another unit, in which it may be in the thousands and need no decimals."""
    mean = by_seed.mean()
    digits = cell.digits if mean < 10 else max(3 - math.floor(math.log10(mean)), 0)
    floored = math.floor(mean * 10**digits) / 10**digits
    return mean_cell(by_seed, digits)._replace(value=figure_cell(floored, digits).value)


def figure_cell(value: float, digits: int) -> Cell:
    return Cell("" if math.isnan(value) else f"{value:z.{digits}f}")


def mean_cell(by_seed: np.ndarray, digits: int) -> Cell:
    """The mean of a figure over the seeds, with its standard deviation if there are several."""
    cell = figure_cell(by_seed.mean(), digits)
    if len(by_seed) == 1 or not cell.value:
        return cell
    return cell._replace(spread=f"{by_seed.std(ddof=1):.{digits}f}")


def with_interval(cell: Cell, low: float, high: float) -> Cell:
    if not cell.value or math.isnan(low):
        return cell
    return cell._replace(low=f"{low:.{cell.digits}f}", high=f"{high:.{cell.digits}f}")


def with_own_error(cell: Cell, error: float) -> Cell:
    if not cell.value or math.isnan(error):
        return cell
    return cell._replace(own_error=_error_text(error, float(cell.value), cell.digits))


def with_difference(cell: Cell, difference: float, error: float) -> Cell:
    if not cell.value or math.isnan(difference):
        return cell
    return cell._replace(
        difference=f"{difference:+z.{cell.digits}f}",
        error=_error_text(error, difference, cell.digits),
    )


def _error_text(error: float, figure: float, digits: int) -> str:
    """An error that is more than float64's own rounding is never shown as 0."""
    is_real = error > 1e-12 * abs(figure)
    shown = max(error, 10.0**-digits) if is_real else 0
    return f"{shown:.{digits}f}"


def with_best_marked(rows: list[Row], num_unranked: int) -> list[Row]:
    """Marks the largest of each column as printed, with its ties.

    Zero is never the best, and neither is any figure in a column that some run did not measure.
    """
    if len(rows) < 2:
        return rows
    marked = [row._replace(cells=list(row.cells)) for row in rows]
    for column in range(num_unranked, len(rows[0].cells)):
        texts = [row.cells[column].value for row in rows]
        if not all(texts):
            continue
        best = max(map(float, texts))
        for row, text in zip(marked, texts, strict=True):
            if float(text) == best and best > 0:
                row.cells[column] = row.cells[column]._replace(best=True)
    return marked
