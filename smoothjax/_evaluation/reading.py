"""Reading logs: ours, published ones, and either after a trip through a spreadsheet."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import charset_normalizer
import numpy as np

from smoothjax._bounds.binomial import MARGIN
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._evaluation.columns import COLUMNS
from smoothjax._evaluation.proofs import DIGITS, proven_radius
from smoothjax._evaluation.run import Run
from smoothjax._evaluation.settings import expected_rows, read_settings
from smoothjax._noise.base import Noise, rebuild_noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._storage import PathLike

if TYPE_CHECKING:
    from smoothjax._evaluation.cells import Cells

_SLACK = MARGIN / 2  # By how much another device's score may differ. It is still a lower bound.


def read_run(path: PathLike, *, name: str | None = None, sigma: float | None = None) -> Run:
    """Opens a log from `certify_dataset`, or one in the format of Cohen et al. (2019).

    In a log with counts and settings, a radius above what its counts prove is lowered to that, with
    a warning. A spreadsheet that shows fewer digits saves such radii.

    Args:
        path: A table with the columns `idx label predict radius correct time`, in any order. Tabs,
            commas or semicolons separate them. Times are seconds, or like `0:00:14.03`.
        name: What tables and plots call the run. By default, the name of the file.
        sigma: The Gaussian noise of a log without settings, for `Run.top_probability`.
    """
    run = read_rows(path := Path(path))
    total = expected_rows(run.settings) if run.settings else None
    if not len(run) and total != 0:
        raise ValueError(f"{path} has no rows yet.")
    if len(run) < (total or 0):
        warnings.warn(f"{path} holds only {len(run):,} of its {total:,} inputs.", stacklevel=2)
    noise = Gaussian(sigma) if sigma is not None and not run.settings else run.noise
    return dataclasses.replace(run, name=name or run.name, noise=noise)


def read_rows(path: Path) -> Run:
    """The rows of a log, however few."""
    text, settings = charset_normalizer.from_bytes(path.read_bytes()).best(), read_settings(path)
    noise = rebuild_noise(settings["noise"]) if settings else None
    run, overstated = parse_log(str(text or ""), path, settings, noise)
    if overstated:
        warnings.warn(f"{overstated} They are lowered to that.", stacklevel=3)
    return run


def run_name(path: Path) -> str:
    """Keeps the end of a name such as `noise_0.50`, which is no extension."""
    return path.stem if path.suffix.lower() in (".tsv", ".csv", ".txt", ".log") else path.name


def parse_log(
    text: str, path: Path, settings: Mapping[str, Any], noise: Noise | None
) -> tuple[Run, str | None]:
    """Checks every cell, since a misread radius would be a false certificate.

    Also returns a sentence on the radii that had to be lowered, if there are any.
    """
    from smoothjax._evaluation.cells import Cells

    cells = Cells(text, path)
    found: dict[str, Any] = {
        column.attribute: cells.read(column.name)
        for column in COLUMNS
        if column.name in cells.texts
    }
    correct, norms = found.pop("correct"), found.pop("norm", np.zeros(0))
    norm = noise.norm if noise else norms[0] if len(norms) else 2
    cells.require("norm", norms == norm, f"l{norm:g}, like the rest of the run")
    norm = int(norm) if np.isfinite(norm) else float(norm)
    run = Run(name=run_name(path), norm=norm, noise=noise, settings=settings, **found)
    _check_rows(cells, run, correct)
    if any(counts is None for counts in (run.count, run.runner_up_count, run.num_samples)):
        return run, None
    if run.candidate is None:
        run = _from_version_1(run)
    else:
        _check_votes(cells, run)
    return (run, None) if noise is None else _lowered(cells, run, noise)


def _check_rows(cells: "Cells", run: Run, correct: np.ndarray) -> None:
    first = np.isin(np.arange(len(run)), np.unique(run.index, return_index=True)[1])
    cells.require("idx", first, "an index of its own")
    hits = run.label == run.prediction
    if not np.array_equal(correct, np.cumsum(hits)):  # Some scripts log a running total.
        cells.require("correct", (correct != 0) == hits, "what `label` and `predict` say")
    if run.settings:
        most = run.settings["ceiling"]
        cells.require("radius", run.radius <= most * 1.001, f"within the run's ceiling, {most:.4g}")


def _check_votes(cells: "Cells", run: Run) -> None:
    """The columns of version 2 repeat each other, so damage to one shows."""
    assert run._votes is not None and run.candidate is not None

    def fits(votes: dict[int, int], candidate: int, *counts: int) -> bool:
        rival = max((count for c, count in votes.items() if c != candidate), default=0)
        return not votes or (votes.get(candidate, 0), rival, sum(votes.values())) == counts

    counts = np.array([run.count, run.runner_up_count, run.num_samples])
    fitting = np.array(list(map(fits, run._votes, run.candidate, *counts)))
    cells.require("votes", fitting, "what the row's counts say")
    chosen = (run.prediction == ABSTAIN) | (run.prediction == run.candidate)
    cells.require("predict", chosen, "the `candidate` or -1")


def _from_version_1(run: Run) -> Run:
    """Fills in the later columns, as far as they are known."""
    known = bool(run.settings) and run.settings["stop"] is None
    top, rival, samples = known * np.array([run.count, run.runner_up_count, run.num_samples])
    return dataclasses.replace(
        run, candidate=run.prediction.copy(), _votes=np.full(len(run), {}, object),
        _look_count=top, _look_runner_up_count=rival, _look_samples=samples,
    )  # fmt: skip


def _lowered(cells: "Cells", run: Run, noise: Noise) -> tuple[Run, str | None]:
    """Holds each radius to what its counts prove.

    A stopped run of version 1 has only the counts of its last look, and an earlier one may have
    given the radius. Such a radius is believed while it still has its digits.
    """
    look = np.array([run._look_count, run._look_runner_up_count, run._look_samples])
    counts = np.where(
        look[2] > 0, look, np.array([run.count, run.runner_up_count, run.num_samples])
    )
    most = proven_radius(counts, noise, run.settings, _SLACK)
    believed = (look[2] == 0) & (cells.digits("radius") >= DIGITS - 1)
    over = ~believed & ((run.radius > most) | ((most == 0) & (run.prediction != ABSTAIN)))
    if not over.any():
        return run, None
    radius = np.where(over, proven_radius(counts, noise, run.settings), run.radius)
    prediction = np.where(over & (radius == 0), ABSTAIN, run.prediction)
    return dataclasses.replace(run, radius=radius, prediction=prediction), (
        f"{cells.path} has {over.sum():,} radii above what their counts prove, the first on line "
        f"{cells.texts.index[over.argmax()]}. A spreadsheet may have rounded them."
    )
