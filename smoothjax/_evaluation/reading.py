"""Reading logs: ours, published ones, and either after a trip through a spreadsheet."""

import dataclasses
import io
import math
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import charset_normalizer
import numpy as np

from smoothjax._evaluation.run import Run
from smoothjax._evaluation.settings import read_settings
from smoothjax._noise.base import rebuild_noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._storage import PathLike

if TYPE_CHECKING:
    import pandas as pd

FIELD_COLUMNS = ("idx", "label", "predict", "radius", "correct", "time")
COUNT_COLUMNS = ("count", "runner_up_count", "num_samples")
COLUMNS = (*FIELD_COLUMNS, *COUNT_COLUMNS, "norm")
NORMS = {"l1": 1, "l2": 2, "linf": math.inf}

_HEADER = re.compile(r"^[^\n]*?\bidx\b\"? *([\t,;])[^\n]*\bradius\b", re.IGNORECASE | re.MULTILINE)


def read_run(path: PathLike, *, name: str | None = None, sigma: float | None = None) -> Run:
    """Opens a log from `certify_dataset`, or one in the format of Cohen et al. (2019).

    Args:
        path: A table with the columns `idx label predict radius correct time`. Tabs, commas or
            semicolons separate them. Times are seconds, or like `0:00:14.03`.
        name: What tables and plots call the run. By default, the name of the file.
        sigma: The Gaussian noise of a log without settings, for `Run.top_probability`.
    """
    path = Path(path)
    text = charset_normalizer.from_bytes(path.read_bytes()).best()
    run = parse_log(str(text or ""), path, name or run_name(path), read_settings(path))
    if not len(run):
        raise ValueError(f"{path} has no rows yet.")
    if len(run) < run.settings.get("num_inputs", 0):
        total = run.settings["num_inputs"]
        warnings.warn(f"{path} holds only {len(run):,} of its {total:,} inputs.", stacklevel=2)
    if sigma is not None and not run.settings:
        return dataclasses.replace(run, noise=Gaussian(sigma))
    return run


def run_name(path: Path) -> str:
    """Keeps the end of a name such as `noise_0.50`, which is no extension."""
    return path.stem if path.suffix.lower() in (".tsv", ".csv", ".txt", ".log") else path.name


def parse_log(text: str, path: PathLike, name: str, settings: Mapping[str, Any]) -> Run:
    """Checks every cell: a misread radius would be a false certificate."""
    table = _Table(text.replace("\r\n", "\n").replace("\r", "\n"), path)
    index, label, prediction = (table.integers(column) for column in FIELD_COLUMNS[:3])
    radius, correct = table.radii(), table.convert("correct", _truth, "1 or 0")
    table.require("idx", ~table.cells["idx"].duplicated().to_numpy(), "an index of its own")
    table.require("correct", correct == (label == prediction), "what `label` and `predict` say")
    if settings:
        most = settings["ceiling"]
        table.require("radius", radius <= most * 1.001, f"within the run's ceiling, {most:.4g}")
    counts: dict[str, Any] = {c: table.integers(c) for c in COUNT_COLUMNS if c in table.cells}
    noise = rebuild_noise(settings["noise"]) if settings else None
    norm = noise.norm if noise else 2
    if "norm" in table.cells and len(index):
        norms = table.convert("norm", NORMS.get, "l1, l2 or linf")
        norm = norm if noise else NORMS[f"l{norms[0]:g}"]
        table.require("norm", norms == norm, f"l{norm:g}, like the rest of the run")
    return Run(
        name=name,
        index=index,
        label=label,
        prediction=prediction,
        radius=radius,
        time=table.convert("time", _seconds, "seconds, or hours:minutes:seconds"),
        norm=norm,
        noise=noise,
        settings=settings,
        **counts,
    )


class _Table:
    """The cells of a log as text, indexed by line number."""

    def __init__(self, text: str, path: PathLike) -> None:
        import pandas as pd  # Slow to import, and only logs need it.

        self.path = path
        if not (header := _HEADER.search(text)):
            raise ValueError(
                f"{path} is not a certification log. It must be text, with the header "
                f"`{' '.join(FIELD_COLUMNS)}` separated by tabs, commas or semicolons."
            )
        try:
            cells = pd.read_csv(
                io.StringIO(text), sep=header[1], skiprows=text.count("\n", 0, header.start()),
                header=None, dtype=object, keep_default_na=False, skip_blank_lines=False,
            )  # fmt: skip
        except pd.errors.ParserError as error:
            raise ValueError(f"{path} has uneven rows. {str(error).strip()}") from error
        cells.index += text.count("\n", 0, header.start()) + 1
        cells.columns = names = [name.strip().lower() for name in cells.iloc[0]]
        for column in FIELD_COLUMNS:
            if names.count(column) != 1:
                raise ValueError(f"{path} must have exactly one column named `{column}`.")
        cells = cells.iloc[1:][[column for column in COLUMNS if names.count(column) == 1]]
        self.cells: pd.DataFrame = cells[(cells != "").any(axis=1)]
        if len(self.cells) and not text.endswith("\n") and _torn(self.cells.iloc[-1]):
            warnings.warn(f"{path} ends in an unfinished line, which is left out.", stacklevel=4)
            self.cells = self.cells.iloc[:-1]

    def require(self, column: str, valid: np.ndarray, expected: str) -> None:
        if not valid.all():
            line = self.cells.index[valid.argmin()]
            value = self.cells[column][line]
            raise ValueError(f"{self.path}, line {line}: `{column}` is {value!r}, not {expected}.")

    def convert(self, column: str, parse: Callable[[str], Any], expected: str) -> np.ndarray:
        codes, texts = self.cells[column].factorize()
        values = np.array([_attempt(parse, text) for text in texts.to_numpy()], float)[codes]
        self.require(column, ~np.isnan(values), expected)
        return values

    def integers(self, column: str) -> np.ndarray:
        return self.convert(column, _whole, "a whole number").astype(np.int64)

    def radii(self) -> np.ndarray:
        """Takes decimal commas too, unless they could be separators of thousands."""
        texts = self.cells["radius"].to_numpy()
        if "," in (joined := " ".join(texts)):
            sure = "." not in joined and re.search(r"\b0,|,\d{1,2}\b|,\d{4}", joined)
            valid = np.array([bool(sure) or "," not in text for text in texts])
            self.require("radius", valid, "clear: its comma may be a decimal or a thousands mark")
        radius = self.convert("radius", _number, "a number")
        self.require("radius", np.isfinite(radius) & (radius >= 0), "a finite length")
        return radius


def _torn(row: "pd.Series") -> bool:
    """Whether a last line, without its line end, was cut short. Ours end in the norm."""
    if "norm" in row:
        return row["norm"].strip() not in NORMS
    return math.isnan(_attempt(_seconds, row["time"]))


def _attempt(parse: Callable[[str], Any], text: str) -> float:
    try:
        return float(parse(text.strip().replace("\N{MINUS SIGN}", "-")))
    except (TypeError, ValueError):
        return math.nan


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _whole(text: str) -> int:
    """Allows `7.0`, but not `7.000`, which may be seven thousand."""
    return int(text if text.isdigit() else re.sub(r"[.,]00?$", "", text))


def _truth(text: str) -> bool:
    return text.lower() == "true" if text.lower() in ("true", "false") else bool(_whole(text))


def _seconds(text: str) -> float:
    """Also takes a spreadsheet's `00:14.0`. Without the tenths, that could be hours and minutes."""
    parts = text.replace(",", ".").split(":")
    if len(parts) > 3 or (len(parts) == 2 and "." not in parts[1]):
        raise ValueError(text)
    return sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
