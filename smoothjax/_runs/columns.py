"""The columns of a log, and a run as text.

`COLUMNS` is the one list of them. A column's type says how its cells are written, here, and how
they are parsed, in `cells.py`.
"""

import decimal
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from smoothjax._runs.run import Run
from smoothjax._runs.settings import RUN_FORMAT
from smoothjax._runs.tasks.task import DIGITS, NO_CLASS

CellType = Literal["integer", "radius", "correct", "seconds", "norm", "stop", "votes"]

NORMS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
UNKNOWN = "unknown"  # In place of the votes of a row that came from version 1.


class Column(NamedTuple):
    """A column, with the attribute of `Run` that it holds.

    Attributes:
        since: The first version of the log that has it. Published logs count as version 0.
    """

    name: str
    attribute: str
    type: CellType
    since: int


COLUMNS = (
    Column("idx", "index", "integer", 0),
    Column("label", "label", "integer", 0),
    Column("predict", "prediction", "integer", 0),
    Column("radius", "radius", "radius", 0),
    Column("correct", "correct", "correct", 0),
    Column("time", "time", "seconds", 0),
    Column("count", "count", "integer", 1),
    Column("runner_up_count", "runner_up_count", "integer", 1),
    Column("num_samples", "num_samples", "integer", 1),
    Column("norm", "norm", "norm", 1),
    Column("candidate", "candidate", "integer", 2),
    Column("look_count", "_look_count", "integer", 2),
    Column("look_runner_up_count", "_look_runner_up_count", "integer", 2),
    Column("look_samples", "_look_samples", "integer", 2),
    Column("stop", "_stop", "stop", 4),
    Column("votes", "_votes", "votes", 2),
)


def names(version: int) -> list[str]:
    """The titles of the columns in this version of the log."""
    return [column.name for column in COLUMNS if column.since <= version]


def header(version: int = RUN_FORMAT.version) -> str:
    return "\t".join(names(version)) + "\n"


def no_rows() -> dict[str, Any]:
    """The arrays of a run that has just begun."""
    types = {"integer": np.int64, "radius": float, "seconds": float, "votes": object}
    return {
        column.attribute: np.zeros(0, types[column.type])
        for column in COLUMNS
        if column.type in types
    }


def lines(run: Run) -> list[str]:
    """A line for each row."""
    values: dict[str, Any] = vars(run) | {
        "correct": run.correct,
        "norm": norm_cell(run.norm, run.task),
        "_stop": run._stop_text,
    }
    cells_by_column = []
    for column in COLUMNS:
        # The norm and the stopping rule are one value, which every row repeats.
        by_row = np.broadcast_to(values[column.attribute], len(run))
        cells_by_column.append(map(_WRITERS[column.type], by_row))
    return ["\t".join(row) + "\n" for row in zip(*cells_by_column, strict=True)]


def norm_cell(norm: float, task: str | None) -> str:
    """The text of the `norm` column. It names the task too, in case the settings are lost."""
    return f"l{norm:g} {task or ''}".strip()


def sparse_votes(totals: np.ndarray) -> np.ndarray:
    """For each row of a tally, a dict of the classes that have votes."""
    classes = np.append(np.arange(totals.shape[1] - 1), NO_CLASS)

    def as_dict(counts: np.ndarray) -> dict[int, int]:
        voted = counts > 0
        return dict(zip(classes[voted].tolist(), counts[voted].tolist(), strict=True))

    return np.array([as_dict(counts) for counts in totals], object)


def _write_votes(votes: dict[int, int]) -> str:
    """Writes `3=90 none=10`. A spreadsheet would read `3:90` as a time and `-1=10` as a formula."""
    if not votes:
        return UNKNOWN
    pairs = []
    for class_, count in votes.items():
        name = "none" if class_ == NO_CLASS else class_
        pairs.append(f"{name}={count}")
    return " ".join(pairs)


def read_votes(text: str) -> dict[int, int]:
    """The reverse of `_write_votes`."""
    votes = {}
    for pair in text.lower().removeprefix(UNKNOWN).split():
        name, count = pair.split("=")
        class_ = NO_CLASS if name == "none" else int(name)
        votes[class_] = int(count)
    return votes


def _write_radius(radius: float) -> str:
    """Writes all the digits, and no exponent. The radius has been rounded down to them already."""
    if radius == 0:
        return "0"
    digits = decimal.Decimal(f"{radius:.{DIGITS - 1}e}")
    return f"{digits:f}"


_WRITERS: dict[CellType, Callable[[Any], str]] = {
    "integer": str,
    "radius": _write_radius,
    "correct": lambda correct: str(int(correct)),
    "seconds": "{:.6f}".format,
    "norm": str,
    "stop": str,
    "votes": _write_votes,
}
