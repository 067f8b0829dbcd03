"""Reading and checking logs, ours or published. A misread radius would be a false certificate.

`Cells` parses the columns. Here they become a `Run`, and are compared with each other and with the
settings. Last, each radius is computed again from its counts, and lowered if it was larger.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from smoothjax._bounds.binomial import MARGIN
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.stopping import looks_up_to
from smoothjax._files.formats import read_text
from smoothjax._noise.base import Noise, rebuild_noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._runs.columns import COLUMNS, NORMS, norm_cell
from smoothjax._runs.run import Run, best_look, last_look, proved
from smoothjax._runs.settings import Settings, read_settings, settings_path
from smoothjax._runs.tasks import task_for, task_named
from smoothjax._runs.tasks.task import LookCounts
from smoothjax._validation import warn

if TYPE_CHECKING:
    from smoothjax._runs.cells import Cells

UNNAMED = "run"  # The name of a run that has no log.
# How much higher another device's score may be. Within the margin, it is still a lower bound.
_SLACK = MARGIN / 2


def read_certified(path: Path, sigma: float | None) -> Run:
    """A log of `certify_dataset`, or a published one. `sigma` is as for `read_run`."""
    run = read_rows(path)
    total = run._settings.num_rows if run._settings else None
    if not len(run) and total != 0:  # A shard may rightly have none.
        raise ValueError(f"{path} has no rows yet.")
    if total is not None and len(run) < total:
        warn(f"{path} holds only {len(run):,} of its {total:,} inputs.")
    noise = Gaussian(sigma) if sigma is not None and not run.settings else run.noise
    return dataclasses.replace(run, name=run_name(path), noise=noise)


def read_rows(path: Path) -> Run:
    """The rows of a log, however few, named by its path."""
    text = read_text(path)
    settings = read_settings(path)
    noise = _stored_noise(path, Settings.of(settings)) if settings else None
    run, overstated = parse_log(text, path, settings, noise)
    if overstated:
        warn(f"{overstated} They are lowered to the proven radii.")
    return run


def run_name(path: Path | None) -> str:
    """The log's name without a known extension. The `.50` of `noise_0.50` is kept."""
    if path is None:
        return UNNAMED
    return path.stem if path.suffix.lower() in (".tsv", ".csv", ".txt", ".log") else path.name


def _stored_noise(path: Path, settings: Settings) -> Noise | None:
    """The noise of a log, unless its family is not imported or now gives other radii."""
    try:
        noise = rebuild_noise(settings.noise)
        if noise is None:
            return None
        most = task_for(noise, settings).most()
    except Exception as error:  # A user's family may raise anything.
        problem = f"cannot be rebuilt ({type(error).__name__}: {error})"
    else:
        if math.isclose(most, settings.ceiling, rel_tol=1e-3):
            return noise
        problem = f"gives the ceiling {most:.4g}, where the run had {settings.ceiling:.4g}"
    warn(
        f"The noise in {settings_path(path)} {problem}. So the radii are not checked against the "
        "counts.",
    )
    return None


def parse_log(
    text: str, path: Path, settings: Mapping[str, Any], noise: Noise | None
) -> tuple[Run, str | None]:
    """The checked rows, and a sentence on the radii that had to be lowered, if there are any."""
    from smoothjax._runs.cells import Cells  # It imports pandas.

    cells = Cells(text, path)
    values: dict[str, Any] = {
        column.attribute: cells.read(column.name)
        for column in COLUMNS
        if column.name in cells.texts
    }
    values.setdefault("index", np.arange(len(cells.texts)))
    values.setdefault("time", np.full(len(cells.texts), np.nan))
    # A run keeps none of these three for each row.
    correct = values.pop("correct", None)
    norms = values.pop("norm", np.zeros(0, object))
    stops = values.pop("_stop", np.zeros(0, object))

    stop = _stopping_rule(stops, values)
    run = Run(name=str(path), noise=noise, settings=settings, _stop=stop, **values)
    cells.require("stop", stops == run._stop_text, f"`{run._stop_text}`, like the rest of the run")
    run = _with_norm(cells, run, norms)
    _check_columns(cells, run, correct)
    if run.candidate is not None:
        _check_votes(cells, run)
    elif run.count is not None and not run.task and run.num_samples is not None:
        run = _from_version_1(run)

    provable = noise is not None and run._look_samples is not None
    _check_ceiling(cells, run, provable)
    if not provable:
        return run, None
    return _lower_to_proof(cells, run)


def _stopping_rule(stops: np.ndarray, values: Mapping[str, Any]) -> str:
    """Before version 4, only their unequal numbers of samples show that rows stopped early."""
    if len(stops):
        return stops[0]
    sample_sizes = set(values.get("num_samples", ())) - {0}
    return "unknown" if "count" in values and len(sample_sizes) > 1 else "none"


def _with_norm(cells: "Cells", run: Run, norms: np.ndarray) -> Run:
    """Takes the norm and the task from the settings, or else from the first row."""
    if run._task:
        expected = norm_cell(run._task.noise.norm, run._task.name)
    else:
        expected = norms[0] if len(norms) else "l2"
    cells.require("norm", norms == expected, f"{expected}, like the rest of the run")
    name, _, task = expected.partition(" ")
    norm = run.noise.norm if run.noise else NORMS[name]
    return dataclasses.replace(run, norm=norm, task=task or None)


def _check_ceiling(cells: "Cells", run: Run, provable: bool) -> None:
    """A radius that was rounded up can be lowered again, but rounding cannot double one."""
    if not run._settings:
        return
    ceiling = run._settings.ceiling
    allowed = ceiling * (2 if provable else 1.001)
    cells.require("radius", run.radius <= allowed, f"within the run's ceiling, {ceiling:.4g}")


def _from_version_1(run: Run) -> Run:
    """Fills in the later columns, as far as they are known."""
    settings = run._settings
    if run.runner_up_count is None and not (settings and settings.bound == "one_vs_rest"):
        return run
    if settings and settings.stop is None:
        top, rival, samples = last_look(run)
    else:  # An earlier look may have given the radius.
        top, rival, samples = np.zeros((3, len(run)), int)
    run = dataclasses.replace(
        run, _look_count=top, _look_runner_up_count=rival, _look_samples=samples
    )
    if run.runner_up_count is None:  # Enough to check the radii, but not to reanalyze.
        return run
    return dataclasses.replace(run, candidate=run.prediction.copy(), _votes=np.full(len(run), {}))


def _check_columns(cells: "Cells", run: Run, correct: np.ndarray | None) -> None:
    """Checks the columns that every log has, and the numbers of samples if there are settings."""
    _, first_rows = np.unique(run.index, return_index=True)
    cells.require("idx", np.isin(np.arange(len(run)), first_rows), "a unique index")
    hits = run.label == run.prediction
    # Some scripts log a running total.
    if correct is not None and not np.array_equal(correct, np.cumsum(hits)):
        cells.require("correct", (correct != 0) == hits, "what `label` and `predict` say")
    if run._settings and run.num_samples is not None:
        total = run._settings.num_samples
        looks = looks_up_to(total, run._settings.stop is not None)[0]
        expected = f"one that the .json file allows, which is for a run of {total:,} samples"
        unsampled = (run.num_samples == 0) & (run.prediction == ABSTAIN)  # A non-finite input.
        cells.require("num_samples", np.isin(run.num_samples, looks) | unsampled, expected)


def _check_votes(cells: "Cells", run: Run) -> None:
    """Checks that the columns of version 2 agree with each other, which reveals damage to one."""
    assert run._votes is not None and run.candidate is not None

    def fits(votes: dict[int, int], candidate: int, *counts: int) -> bool:
        rival = max((count for label, count in votes.items() if label != candidate), default=0)
        return not votes or (votes.get(candidate, 0), rival, sum(votes.values())) == counts

    last = last_look(run)
    best = best_look(run)
    fitting = np.array(list(map(fits, run._votes, run.candidate, *last)))
    cells.require("votes", fitting, "what the row's counts say")

    name = "label" if task_named(run.task).predicts_label else "candidate"
    chosen = (run.prediction == ABSTAIN) | (run.prediction == getattr(run, name))
    cells.require("predict", chosen, f"the `{name}` or -1")

    later = LookCounts(*np.subtract(last, best))  # Each of these samples added at most one vote.
    earlier = (later.top >= 0) & (later.rival >= 0) & (later.top + later.rival <= later.samples)
    expected = "consistent with the row's counts and its other `look_` cells"
    cells.require("look_count", earlier, expected)


def _lower_to_proof(cells: "Cells", run: Run) -> tuple[Run, str | None]:
    """Lowers each radius to what its counts prove. Also returns a message if any was larger.

    A stopped run of version 1 has only the counts of its last look, and an earlier one may have
    given the radius. Such a radius is believed unless the log's radii have been rounded.
    """
    known = best_look(run).samples > 0
    counts = LookCounts(*np.where(known, best_look(run), last_look(run)))
    proven = proved(run, counts)
    loose = proved(run, counts, _SLACK)
    # Where a family's radius levels off, the slack adds less than one unit of the last digit.
    most = np.maximum(loose.radius, proven.radius * (1 + 1e-5))
    other_class = (run.prediction != loose.prediction) & (run.prediction != ABSTAIN)
    over = (run.radius > most) | other_class
    over &= known | _seem_rounded(run.radius[~known])
    if not over.any():
        return run, None
    radius = np.where(over, proven.radius, run.radius)
    prediction = np.where(over, proven.prediction, run.prediction)
    message = (
        f"{cells.path} has {over.sum():,} radii above what their counts prove, the first on line "
        f"{cells.texts.index[over.argmax()]}. A spreadsheet may have rounded them."
    )
    return dataclasses.replace(run, radius=radius, prediction=prediction), message


def _seem_rounded(radii: np.ndarray) -> bool:
    """Whether over a fifth of the radii have only four digits. Unrounded, 1 in 100 would."""
    distinct = np.unique(radii[radii > 0])
    return sum(float(f"{radius:.4g}") == radius for radius in distinct) > len(distinct) / 5
