"""The cells of a table of pandas, Polars or Arrow, in the form that those of a file have."""

from typing import TYPE_CHECKING, Any

import numpy as np

from smoothjax._data.categories import TableColumn
from smoothjax._data.titles import frame_titles

if TYPE_CHECKING:
    import pandas as pd

_NUMERIC = "iufb"  # NumPy's kinds of type.


def as_pandas(table: Any) -> "pd.DataFrame":
    return table if hasattr(table, "iloc") else table.to_pandas()


def has_text(inputs: Any) -> bool:
    """Whether it is a table with a column whose type is no number's."""
    if not frame_titles(inputs):
        return False
    dtypes = inputs.dtypes if hasattr(inputs, "iloc") else [np.asarray(inputs).dtype]
    return any(dtype.kind not in _NUMERIC for dtype in dtypes)


def is_declared_categorical(series: "pd.Series") -> bool:
    return series.dtype.name == "category"


def stored_cells(series: "pd.Series") -> np.ndarray:
    """Numbers stay so, and all else becomes text. A duration must not pass for its nanoseconds."""
    if series.dtype.kind in _NUMERIC and not series.hasnans:
        return np.asarray(series.tolist())
    gaps = series.isna().tolist()
    cells = ["" if gap else str(cell).strip() for cell, gap in zip(series, gaps, strict=True)]
    return np.array(cells, object)


def place_in_frame(position: int) -> str:
    return f"The table, row {position + 1}"


def column_of(series: "pd.Series") -> TableColumn:
    return TableColumn(str(series.name), stored_cells(series), place_in_frame)


def numbers_of(series: "pd.Series") -> np.ndarray:
    """A numeric column in float64. A gap stays NaN, as in a table that has only numbers."""
    import pandas as pd  # It takes a while to load.

    if series.dtype.kind in _NUMERIC:
        return series.to_numpy(float, na_value=np.nan)
    cells = stored_cells(series)
    truths = {"True": "1", "False": "0"}
    texts = np.array([truths.get(cell, cell) for cell in cells], object)
    numbers = np.asarray(pd.to_numeric(texts, errors="coerce"), float)
    damaged = np.flatnonzero(np.isnan(numbers) & (cells != ""))
    if len(damaged):
        raise ValueError(
            f"{place_in_frame(damaged[0])}: the column {str(series.name)!r} holds "
            f"{cells[damaged[0]]!r:.60}, which is no number. Correct the cell, or drop the "
            "column. If it holds categories, train on what `read_table(frame, categorical=...)` "
            "gives, and read later tables with its `like=`. For an estimator that takes words, "
            "pass its own DataFrame as `like=` of `from_function`."
        )
    return numbers
