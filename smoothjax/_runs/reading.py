"""Reading logs: ours, published ones, and either after a trip through a spreadsheet."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import read_text
from smoothjax._noise.base import Noise, rebuild_noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._runs.checks import check_ceiling, check_rows, check_votes, lower_to_proof
from smoothjax._runs.columns import COLUMNS, NORMS, norm_cell
from smoothjax._runs.proofs import run_ceiling, task_of
from smoothjax._runs.run import Run, last_look
from smoothjax._runs.settings import expected_rows, read_settings, settings_path
from smoothjax._validation import warn


def read_run(path: PathLike, *, name: str | None = None, sigma: float | None = None) -> Run:
    """Opens a log from `certify_dataset`, or one in the format of Cohen et al. (2019).

    If the log has vote counts and settings, each radius is checked against its counts. A radius
    that is too large is lowered, with a warning. That can happen after a spreadsheet rounded it.

    Args:
        path: A table with the columns `idx label predict radius correct time`, in any order. Tabs,
            commas or semicolons separate them. Times are seconds, or like `0:00:14.03`.
        name: What tables and plots call the run. By default, the name of the file.
        sigma: The standard deviation of the Gaussian noise, for a log without settings. It is used
            by `Run.top_probability`, and by `report` to group runs.
    """
    run = read_rows(path := Path(path))
    total = expected_rows(run.settings) if run.settings else None
    if not len(run) and total != 0:
        raise ValueError(f"{path} has no rows yet.")
    if len(run) < (total or 0):
        warn(f"{path} holds only {len(run):,} of its {total:,} inputs.")
    noise = Gaussian(sigma) if sigma is not None and not run.settings else run.noise
    return dataclasses.replace(run, name=name or run.name, noise=noise)


def read_rows(path: Path) -> Run:
    """The rows of a log, however few."""
    text, settings = read_text(path), read_settings(path)
    noise = _stored_noise(path, settings) if settings else None
    run, overstated = parse_log(text, path, settings, noise)
    if overstated:
        warn(f"{overstated} They are lowered to the proven radii.")
    return run


def run_name(path: Path) -> str:
    """The file's name without a known extension. The `.50` of `noise_0.50` is kept."""
    return path.stem if path.suffix.lower() in (".tsv", ".csv", ".txt", ".log") else path.name


def parse_log(
    text: str, path: Path, settings: Mapping[str, Any], noise: Noise | None
) -> tuple[Run, str | None]:
    """The checked rows, and a sentence on the radii that had to be lowered, if there are any."""
    from smoothjax._runs.cells import Cells

    cells = Cells(text, path)
    found: dict[str, Any] = {
        column.attribute: cells.read(column.name)
        for column in COLUMNS
        if column.name in cells.texts
    }
    correct, norms = found.pop("correct"), found.pop("norm", np.zeros(0, object))
    cell = norms[0] if len(norms) else "l2"
    cell = cell if noise is None else norm_cell(noise.norm, task_of(noise, settings))
    cells.require("norm", norms == cell, f"{cell}, like the rest of the run")
    name, _, task = cell.partition(" ")
    found |= {"norm": NORMS[name] if noise is None else noise.norm, "task": task or None}
    run = Run(name=run_name(path), noise=noise, settings=settings, **found)
    check_rows(cells, run, correct)
    if run.candidate is not None:
        check_votes(cells, run)
    elif run.count is not None and not run.task and run.num_samples is not None:
        run = _from_version_1(run)
    if noise is not None and run._look_samples is not None:
        check_ceiling(cells, run, 2)  # Rounding cannot double a radius.
        return lower_to_proof(cells, run)
    if settings:
        check_ceiling(cells, run, 1.001)
    return run, None


def _from_version_1(run: Run) -> Run:
    """Fills in the later columns, as far as they are known."""
    known = bool(run.settings) and run.settings["stop"] is None
    if run.runner_up_count is None and run.settings.get("bound") != "one_vs_rest":
        return run
    top, rival, samples = known * last_look(run)
    run = dataclasses.replace(
        run, _look_count=top, _look_runner_up_count=rival, _look_samples=samples
    )
    if run.runner_up_count is None:  # Enough to check the radii, but not to reanalyze.
        return run
    return dataclasses.replace(run, candidate=run.prediction.copy(), _votes=np.full(len(run), {}))


def _stored_noise(path: Path, settings: Mapping[str, Any]) -> Noise | None:
    """The noise of a log, unless its family is not imported or now gives other radii."""
    try:
        if (noise := rebuild_noise(settings["noise"])) is None:
            return None
        most = run_ceiling(noise, settings)
    except Exception as error:  # A user's family may raise anything.
        problem = f"cannot be rebuilt ({type(error).__name__}: {error})"
    else:
        if math.isclose(most, settings["ceiling"], rel_tol=1e-3):
            return noise
        problem = f"gives the ceiling {most:.4g}, where the run had {settings['ceiling']:.4g}"
    warn(
        f"The noise in {settings_path(path)} {problem}. So the radii are not checked against the "
        "counts.",
    )
    return None
