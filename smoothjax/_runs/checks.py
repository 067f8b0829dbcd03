"""What a log's rows must satisfy. A misread radius would be a false certificate."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from smoothjax._bounds.binomial import MARGIN
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.stopping import looks_up_to
from smoothjax._runs.proofs import PATCH, proved
from smoothjax._runs.run import Run, best_look, last_look

if TYPE_CHECKING:
    from smoothjax._runs.cells import Cells

# How much higher another device's score may be. Within the margin, it is still a lower bound.
_SLACK = MARGIN / 2


def check_rows(cells: "Cells", run: Run, correct: np.ndarray) -> None:
    """Checks the columns that every log has, and the numbers of samples if there are settings."""
    first = np.isin(np.arange(len(run)), np.unique(run.index, return_index=True)[1])
    cells.require("idx", first, "a unique index")
    hits = run.label == run.prediction
    if not np.array_equal(correct, np.cumsum(hits)):  # Some scripts log a running total.
        cells.require("correct", (correct != 0) == hits, "what `label` and `predict` say")
    if run.settings and run.num_samples is not None:
        total = run.settings["num_samples"]
        looks = looks_up_to(total, run.settings["stop"] is not None)[0]
        expected = f"one that the .json file allows, which is for a run of {total:,} samples"
        unsampled = (run.num_samples == 0) & (run.prediction == ABSTAIN)  # A non-finite input.
        cells.require("num_samples", np.isin(run.num_samples, looks) | unsampled, expected)


def check_ceiling(cells: "Cells", run: Run, factor: float) -> None:
    """Refuses radii of more than `factor` times the most that the settings allow."""
    most = run.settings["ceiling"]
    cells.require("radius", run.radius <= most * factor, f"within the run's ceiling, {most:.4g}")


def check_votes(cells: "Cells", run: Run) -> None:
    """Checks that the columns of version 2 agree with each other, which reveals damage to one."""
    assert run._votes is not None and run.candidate is not None

    def fits(votes: dict[int, int], candidate: int, *counts: int) -> bool:
        rival = max((count for c, count in votes.items() if c != candidate), default=0)
        return not votes or (votes.get(candidate, 0), rival, sum(votes.values())) == counts

    last, best = last_look(run), best_look(run)
    fitting = np.array(list(map(fits, run._votes, run.candidate, *last)))
    cells.require("votes", fitting, "what the row's counts say")
    name = "candidate" if run.task in (None, PATCH) else "label"
    chosen = (run.prediction == ABSTAIN) | (run.prediction == getattr(run, name))
    cells.require("predict", chosen, f"the `{name}` or -1")
    later = last - best  # Each of these samples added at most one vote.
    earlier = (later >= 0).all(0) & (later[0] + later[1] <= later[2])
    expected = "consistent with the row's counts and its other `look_` cells"
    cells.require("look_count", earlier, expected)


def lower_to_proof(cells: "Cells", run: Run) -> tuple[Run, str | None]:
    """Lowers each radius to what its counts prove. Also returns a message if any was larger.

    A stopped run of version 1 has only the counts of its last look, and an earlier one may have
    given the radius. Such a radius is believed unless the log's radii have been rounded.
    """
    known = best_look(run)[2] > 0
    counts = np.where(known, best_look(run), last_look(run))
    proven, loose = (proved(run, counts, slack) for slack in (0, _SLACK))
    # Where a family's radius levels off, the slack adds less than one unit of the last digit.
    most = np.maximum(loose.radius, proven.radius * (1 + 1e-5))
    over = (run.radius > most) | (
        (run.prediction != loose.prediction) & (run.prediction != ABSTAIN)
    )
    over &= known | _look_rounded(run.radius[~known])
    if not over.any():
        return run, None
    radius = np.where(over, proven.radius, run.radius)
    prediction = np.where(over, proven.prediction, run.prediction)
    return dataclasses.replace(run, radius=radius, prediction=prediction), (
        f"{cells.path} has {over.sum():,} radii above what their counts prove, the first on line "
        f"{cells.texts.index[over.argmax()]}. A spreadsheet may have rounded them."
    )


def _look_rounded(radii: np.ndarray) -> bool:
    """Whether over a fifth of the radii have only four digits. Unrounded, 1 in 100 would."""
    distinct = np.unique(radii[radii > 0])
    return sum(float(f"{radius:.4g}") == radius for radius in distinct) > len(distinct) / 5
