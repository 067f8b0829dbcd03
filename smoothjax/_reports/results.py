"""All that tables and plots ask of a run.

Every figure in a table is a mean over the inputs. A `Result` gives each input's contribution to
each figure, says which figures were measured, and describes the experiment. To report something
other than a `Run`, subclass `Result` as `estimated.py` does, and let `grouping.py` make it.
"""

import abc
import dataclasses
from statistics import NormalDist
from typing import Self

import numpy as np

from smoothjax._certification import statistics
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.stopping import looks_up_to
from smoothjax._noise.ablation import Ablation
from smoothjax._noise.base import Noise
from smoothjax._noise.by_feature import smallest_scale
from smoothjax._noise.gaussian import Gaussian
from smoothjax._reports.sigmas import known_sigma, published_ceiling, with_sigma
from smoothjax._runs.run import Run
from smoothjax._runs.settings import Settings
from smoothjax._runs.stopped import are_stopped_at
from smoothjax._runs.tasks import task_named
from smoothjax._runs.units import Ruler

NORMAL_95 = 1.96  # The standard errors to each side of a 95% interval.
ENTRIES_CLAIM = "entries of any channel"  # An l0 radius that counts each channel of a pixel.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Result(abc.ABC):
    """One experiment on a data set, as tables and plots see it.

    Attributes:
        name: What tables and plots call it.
        index: Each input's position in the data set.
        label: Each input's true class.
        time: The seconds spent on each input.
        settings: None if they are not known, as for a published log.
        sigma: The scale of the noise, if it is known and is one number.
        norm: The norm of the radii.
        unit: What the radii measure, in words.
        task: As `Run.task`.
        claim: What is certified, in words. Only results with the same claim can be pooled.
        exact: Whether the certificates are exact, as those for patches are.
        ceiling: The largest radius that it could show. It is infinite if that is not known.
        largest_radius: The largest radius that it does show, of a right or a wrong answer.
        stopped_at: After `StopAtRadii`, the only radii that were measured. Otherwise None.
        has_votes: Whether `confident` goes by shares of the votes, and not by lower bounds.
        ruler: What turns its radii into other units.
    """

    name: str
    index: np.ndarray
    label: np.ndarray
    time: np.ndarray
    settings: Settings | None
    sigma: float | None
    norm: float
    unit: str
    task: str | None
    claim: str
    exact: bool
    ceiling: float
    largest_radius: float
    stopped_at: list[float] | None
    has_votes: bool
    ruler: Ruler

    def __len__(self) -> int:
        return len(self.index)

    @property
    def is_estimate(self) -> bool:
        """Whether its figures are estimated. They are then marked, and show their errors."""
        return False

    @property
    def unit_mark(self) -> str:
        """What follows its name in a table, if its radii are not in the units of the inputs."""
        return ""

    @property
    def precision(self) -> str | None:
        """The narrowest type that the model multiplied in, if its settings say."""
        return None if self.settings is None else self.settings.precision

    # Each input's contribution to a figure. It has a meaning only if that figure was measured.

    @abc.abstractmethod
    def abstained(self) -> np.ndarray:
        """To the share of abstentions, as `[inputs]`."""

    @abc.abstractmethod
    def earned_radius(self) -> np.ndarray:
        """To the average certified radius, as `[inputs]`."""

    @abc.abstractmethod
    def certified(self, radii: np.ndarray) -> np.ndarray:
        """To the certified accuracy at each radius, as `[inputs, radii]`."""

    @abc.abstractmethod
    def confident(self, levels: np.ndarray) -> np.ndarray:
        """To the share that is correct with at least each probability, as `[inputs, levels]`."""

    def unseen_variances(self, radii: np.ndarray) -> np.ndarray:
        """The variance of a contribution beyond what those at hand show.

        The first entry is for the average radius, and the others for the accuracy at each radius.
        """
        return np.zeros(1 + len(radii))

    # Which figures were measured. The share of abstentions was if radius 0 was.

    @property
    def best_radii(self) -> list[float]:
        """The radii that an estimate measured best."""
        return []

    @property
    def measures_average(self) -> bool:
        """Whether the average certified radius was measured."""
        return self.stopped_at is None

    def measures_radii(self, radii: np.ndarray) -> np.ndarray:
        """Whether the certified accuracy at each radius was measured."""
        reachable = radii <= self.ceiling
        if self.stopped_at is None:
            return reachable
        return reachable & are_stopped_at(radii, self.stopped_at)

    @abc.abstractmethod
    def measures_levels(self, levels: np.ndarray) -> np.ndarray:
        """Whether the share that is correct with at least each probability was measured."""

    @abc.abstractmethod
    def shortfall(self, radii: np.ndarray) -> str | None:
        """Says what it would take to reach all of these radii, if the settings cannot."""

    # What else depends on the kind of result.

    @abc.abstractmethod
    def accuracy_interval(self, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ends of a 95% interval for the certified accuracy at each radius."""

    @abc.abstractmethod
    def procedure(self) -> dict[str, object]:
        """What must be equal in the seeds of a method, beside their `settings`."""

    @abc.abstractmethod
    def without_votes(self) -> Self:
        """The result with lower bounds in place of shares of the votes, if it has such bounds."""

    def weighed_on(self, indices: np.ndarray) -> Self:
        """A result with at least these inputs, whose errors and blanks are right for just them."""
        return self

    def capped(self, ceiling: float) -> Self:
        """The result with no radius above this one. `earned_radius` must respect `ceiling`."""
        return dataclasses.replace(
            self,
            ceiling=min(self.ceiling, ceiling),
            largest_radius=min(self.largest_radius, ceiling),
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RunResult(Result):
    """A `Run`, in which each input contributes its own radius, or 0 or 1."""

    run: Run

    def abstained(self) -> np.ndarray:
        return self.run.prediction == ABSTAIN

    def earned_radius(self) -> np.ndarray:
        return np.minimum(self.run._earned, self.ceiling)

    def certified(self, radii: np.ndarray) -> np.ndarray:
        return self.run.correct[:, None] & (self.run.radius[:, None] >= radii)

    def confident(self, levels: np.ndarray) -> np.ndarray:
        return self.run.correct[:, None] & (self.run.top_probability()[:, None] >= levels)

    def measures_levels(self, levels: np.ndarray) -> np.ndarray:
        if self.stopped_at is not None:
            return np.zeros(len(levels), bool)
        confident = self.confident(levels)  # It raises for a run that has no such figure.
        if not self.has_votes:
            # A bound is read from a radius, so it cannot exceed the bound behind the ceiling.
            assert self.run.noise is not None
            sigma = float(smallest_scale(self.run.noise))
            return levels <= NormalDist().cdf(self.ceiling / sigma)
        if self.exact or self.run.num_samples is None:
            return np.ones(len(levels), bool)
        # To tell a share `p` from 1, an input needs `1 / (1 - p)` samples.
        too_few = self.run.num_samples[:, None] * (1 - levels) <= 1 - 1e-9
        return ~(confident & too_few).any(axis=0)

    def require_radii(self, radii: np.ndarray) -> None:
        """Raises, and names the cure, unless all of these radii up to the ceiling were measured."""
        self.run._require("the certified accuracy at other radii", radii[radii <= self.ceiling])

    def shortfall(self, radii: np.ndarray) -> str | None:
        task = self.run._task
        return None if task is None else task.shortfall(float(radii.max()))

    def accuracy_interval(self, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.run._interval(radii, 0.95)

    def procedure(self) -> dict[str, object]:
        run = self.run
        if self.settings is not None:
            return {"noise": self.settings.noise, "task": run.task}
        # A log of ours without its .json file still shows some of its settings in its columns.
        num_samples = None
        if run.num_samples is not None and run._stop_text == "none":
            num_samples = run.num_samples.max(initial=0)
        return {
            "noise": type(run.noise).__name__,
            "task": run.task,
            "votes": "logged" if self.has_votes else "not logged",
            "stop": run._stop_text,
            "num_samples": num_samples,
        }

    def without_votes(self) -> Self:
        if not isinstance(self.run.noise, Gaussian):
            return self
        run = dataclasses.replace(self.run, count=None)
        return dataclasses.replace(self, run=run, has_votes=False)


def run_result(run: Run, label: str | None, *, needs_sigma: bool) -> RunResult:
    """A run as a `Result`, with the name that it came with.

    Args:
        label: The caller's name for it, if there is one. Either name may state its sigma.
        needs_sigma: Whether to raise if the sigma of a published log is not known.
    """
    label = run.name if label is None else label
    if needs_sigma:
        run = with_sigma(run, label)
    sigma = known_sigma(run, label)
    largest_radius = float(run.radius.max(initial=0))
    return RunResult(
        run=run,
        name=run.name,
        index=run.index,
        label=run.label,
        time=run.time,
        settings=run._settings,
        sigma=sigma,
        norm=run.norm,
        unit=run._unit,
        task=run.task,
        claim=claim_of(run.task, run.noise),
        exact=task_named(run.task).exact,
        # The last digit of a logged radius may be above that of a ceiling computed in another way.
        ceiling=max(_ceiling(run, sigma), largest_radius),
        largest_radius=largest_radius,
        stopped_at=run._stopped_at,
        has_votes=run.count is not None and run.num_samples is not None,
        ruler=run._ruler,
    )


def claim_of(task: str | None, noise: Noise | None) -> str:
    """What is certified, as `Result.claim` says it."""
    if task:
        return task
    if isinstance(noise, Ablation) and noise.channel_axis is None:
        return ENTRIES_CLAIM
    return "top-1"


def _ceiling(run: Run, sigma: float | None) -> float:
    """The radius of unanimous votes, or infinity if that is not known."""
    settings = run._settings
    if settings is None:
        return published_ceiling(run, sigma)
    runner_up = settings.bound == "runner_up"
    stops = settings.stop is not None
    if run.noise is None or not (runner_up or stops):
        return settings.ceiling
    # The stored ceiling spends all of alpha on one bound. These runs have only a part of it left.
    _, shares = looks_up_to(settings.num_samples, stops)
    alpha = settings.alpha * shares[-1]
    return statistics.ceiling(settings.num_samples, run.noise, alpha, runner_up)
