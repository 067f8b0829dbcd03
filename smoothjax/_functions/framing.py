"""Giving a model DataFrames like the one that it was fitted on, words and all.

The engine has only numbers, and holds a code in place of each category. Here each code becomes the
cell that it stands for again, with the very value and type that the model has seen.
"""

import dataclasses
from typing import Any, Self

import numpy as np

from smoothjax._data.categories import Categories, codes_of, find_categories
from smoothjax._data.frames import as_pandas, column_of
from smoothjax._data.titles import frame_titles, places_of


@dataclasses.dataclass(frozen=True, eq=False)
class Framing:
    """The columns of a DataFrame.

    Attributes:
        titles: As pandas has them, which need not be as text.
        categories: Those of each column, if any column has some.
        cells: The position of each categorical column, and an array with a cell for each code.
    """

    titles: tuple[Any, ...]
    categories: tuple[Categories, ...] = ()
    cells: tuple[tuple[int, Any], ...] = ()

    @classmethod
    def like(cls, table: Any, columns: tuple[str, ...]) -> Self:
        """For those columns of a table, or else for all. One without numbers is categorical."""
        frame = as_pandas(table)
        if columns:
            frame = frame.iloc[:, [_place_of(title, frame_titles(frame)) for title in columns]]
        categories: list[Categories] = []
        cells = []
        for position, (_, series) in enumerate(frame.items()):
            if series.dtype.kind in "iufb":
                categories.append(())
                continue
            column = column_of(series)
            categories.append(find_categories(column, named=True))
            _, first_rows = np.unique(codes_of(column, categories[-1]), return_index=True)
            if len(first_rows) < series.nunique(dropna=False):
                raise ValueError(
                    f"The column {column.title!r} of `like` has cells that differ only in spaces, "
                    "in type or in how they are empty. Make them alike, and fit the model again."
                )
            cells.append((position, series.array.take(first_rows)))
        return cls(tuple(frame.columns), tuple(categories) if cells else (), tuple(cells))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(map(str, self.titles))

    def frame(self, batch: np.ndarray) -> Any:
        import pandas as pd  # It takes a while to load.

        if batch.shape[1:] != (len(self.titles),):
            raise ValueError(
                f"The model was fitted on {len(self.titles)} columns, {self.columns!s:.200}, but "
                f"each input has shape {batch.shape[1:]}."
            )
        frame = pd.DataFrame(batch.astype(np.float64, copy=False), columns=self.titles, copy=False)
        for position, cells in self.cells:
            codes = np.clip(np.nan_to_num(batch[:, position]), 0, len(cells) - 1).astype(np.intp)
            if (codes != batch[:, position]).any():
                raise ValueError(
                    f"The categorical column {self.columns[position]!r} must hold whole codes from "
                    f"0 to {len(cells) - 1}. It takes no noise, so give it a sigma of 0."
                )
            # Without the type, pandas would guess another for text that is held as objects.
            frame.isetitem(position, pd.Series(cells.take(codes), dtype=cells.dtype, copy=False))
        return frame


def _place_of(title: str, titles: tuple[str, ...]) -> int:
    places = places_of(title, titles)
    if len(places) != 1:
        raise ValueError(
            f"The model was fitted on a column {title!r}, which `like` does not have exactly once."
        )
    return places[0]
