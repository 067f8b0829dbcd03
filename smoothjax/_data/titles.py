"""The titles of a table's columns: finding one by its title or number, and those of a DataFrame."""

import numbers
import re
from collections.abc import Sequence

from smoothjax._data.classes import plain_name

ColumnKey = str | int  # A title, or a number that counts the file's columns from 1.

_NUMBERED = re.compile(r"column (\d+)")


def numbered_title(position: int) -> str:
    """The title that we give to a column that has none."""
    return f"column {position + 1}"


def are_numbered(titles: Sequence[str]) -> bool:
    """Whether these are only the places of the columns in a file without a header, or none."""
    return all(map(_NUMBERED.fullmatch, titles))


def column_number(key: ColumnKey) -> int | None:
    """The number that `3`, `"3"` or `"column 3"` stands for."""
    digits = str(key).removeprefix("column ")
    return int(digits) if re.fullmatch(r"-?\d+", digits) else None


def plain_title(title: str) -> str:
    """A title in any spelling. A `#` at its start is lost where it makes the header a comment."""
    return plain_name(title.lstrip("# ") or title)


def places_of(title: str, titles: Sequence[str]) -> list[int]:
    """The positions of a title: as it is written, or else in any spelling."""
    exact = [position for position, other in enumerate(titles) if other == title]
    if exact:
        return exact
    plain = plain_title(title)
    return [position for position, other in enumerate(titles) if plain_title(other) == plain]


def find_column(key: ColumnKey, titles: Sequence[str], source: object, option: str) -> int:
    """The position of one column. `option` is how the user names it, for an error.

    Where titles are numbers themselves, as pandas' are by default, a string is always a title.
    """
    found = places_of(str(key), titles)
    number = column_number(key)
    if isinstance(key, numbers.Integral):
        if found and found != [key - 1]:
            raise ValueError(
                f"In {source}, {key} may be the title of column {found[0] + 1}, or a number from "
                f"1. Give {option} the column's title, as a string."
            )
    elif len(found) == 1:
        return found[0]
    elif found or number is None or any(title.isdecimal() for title in titles):
        raise unknown_title([str(key)], titles, source, option, repeated=bool(found))
    if number is None or not 1 <= number <= len(titles):
        raise ValueError(
            f"{source} has no column {number}. {option} counts its columns from 1 to {len(titles)}."
        )
    return number - 1


def unknown_title(
    wanted: Sequence[str], titles: Sequence[str], source: object, option: str, *, repeated: bool
) -> ValueError:
    """The error for a table that has none of the wanted titles, or more than one."""
    called = " or ".join(map(repr, wanted))
    if are_numbered(titles):
        return ValueError(
            f"{source} has no header, and so no column called {called}. Give the column's number, "
            f"from 1 to {len(titles)}, with {option}. If its first row does hold titles, pass "
            "`header=True` or `--header`."
        )
    return ValueError(
        f"{source} has {'more than one' if repeated else 'no'} column called {called}. Its header "
        f"has {str(list(titles))[1:-1]:.300}. Name a title that it has once, with {option}."
    )


def frame_titles(inputs: object) -> tuple[str, ...]:
    """The titles of a table of pandas, Polars or Arrow. Other inputs have none."""
    if not hasattr(inputs, "__array__") or not hasattr(type(inputs), "columns"):
        return ()
    attribute = "column_names" if hasattr(type(inputs), "column_names") else "columns"
    return tuple(map(str, getattr(inputs, attribute)))
