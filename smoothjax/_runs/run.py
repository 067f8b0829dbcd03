"""The results of certifying a data set, and the figures that papers quote from them.

A `Run` is the only form that rows have in memory: an array for each column of the log. Its figures
refuse what early stopping left unmeasured. The functions below it prove its radii anew.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jax.scipy.special import ndtr

from smoothjax._bounds.binomial import lower_score
from smoothjax._certification.allowances import allowances_in_words, allowances_per_radius
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._data.classes import names_by_label
from smoothjax._display import (
    counted,
    format_radius,
    preview_html,
    preview_text,
    rounded_down_for_pandas,
)
from smoothjax._noise.base import Noise
from smoothjax._noise.by_feature import smallest_scale
from smoothjax._noise.gaussian import Gaussian
from smoothjax._runs.selecting import selected_rows, take
from smoothjax._runs.settings import Settings
from smoothjax._runs.stopped import are_stopped_at, not_measured, radii_of_rule
from smoothjax._runs.tasks import task_for, task_named
from smoothjax._runs.tasks.task import Evidence, LookCounts, Task
from smoothjax._runs.units import Ruler, Unit
from smoothjax._validation import Numbers, warn

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Run:
    """A certified data set: NumPy arrays with an entry for each input, and how they came about.

    Attributes:
        name: What tables and plots call it.
        index: Each input's position in the data set.
        label: The true class.
        prediction: The class of the smoothed classifier, or `ABSTAIN`.
        radius: The certified radius of the prediction, right or wrong.
        time: The seconds spent. NaN where a published log does not say.
        candidate: The class that the selection samples chose, even if the run then abstained. A log
            of format version 1 gives -1 for an abstention. This and the next three are None for a
            *published log*, which is one from other code, in the format of Cohen et al. (2019).
        count: The votes for that class.
        runner_up_count: The most votes of any other class.
        num_samples: The estimation samples used.
        norm: The norm of the radii.
        task: None for the usual certificate. With `top_k=3` it is `"top-3"`, and `prediction` is
            the label wherever that is certified to stay in the top 3. With `Bands` it is `"patch"`,
            and `radius` is the side of the largest certified patch.
        noise: The noise, if it is known.
        settings: Everything stored with the log. Empty for a published one.
        stage_shares: For a `Cascade`, the share of the rows that reached each stage, in the call
            that returned this run. Logs do not keep it.
    """

    name: str
    index: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    radius: np.ndarray
    time: np.ndarray
    candidate: np.ndarray | None = None
    count: np.ndarray | None = None
    runner_up_count: np.ndarray | None = None
    num_samples: np.ndarray | None = None
    norm: float = 2
    task: str | None = None
    noise: Noise | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stage_shares: tuple[float, ...] | None = None
    # The counts at the look that gave the radius. They are 0 where that is not known.
    _look_count: np.ndarray | None = None
    _look_runner_up_count: np.ndarray | None = None
    _look_samples: np.ndarray | None = None
    _votes: np.ndarray | None = None  # A dict from classes to votes. It is empty if not known.
    _stop: str = "none"  # What the log itself says of its stopping rule. It may be "unknown".
    _is_selection: bool = False  # Whether `select` has left out rows.

    def __len__(self) -> int:
        return len(self.index)

    @property
    def correct(self) -> np.ndarray:
        """Whether each prediction is the label. An abstention never is."""
        return (self.prediction == self.label) & (self.prediction != ABSTAIN)

    def radius_in_sigmas(self) -> np.ndarray:
        """Each radius as a multiple of sigma, as `Certificate.radius_in_sigmas` explains."""
        return self.radius * self._ruler.factor("sigmas")

    def allowances(self, *, at_once: bool = False) -> "pd.DataFrame":
        """How far each column of a table may move, up or down, with a row for each `index`.

        The guarantee is that of `Certificate.allowances`, for the prediction, right or wrong. They
        are rounded down to the digits that pandas shows by default, since it would round them up.

        Args:
            at_once: By default, only one column may move. This gives the smaller allowances that
                all columns may use at the same time.
        """
        import pandas as pd  # Slow to import.

        titles = self._ruler.titles(at_once=at_once)
        factors = allowances_per_radius(self._ruler.known_noise(), (len(titles),), at_once=at_once)
        allowances = rounded_down_for_pandas(np.outer(self.radius, factors))
        return pd.DataFrame(allowances, index=self.index, columns=titles)

    def describe_allowances(self, index: int) -> str:
        """Both kinds of `allowances` in words, for the input with this data set index."""
        own = self.select([index])
        titles = self._ruler.titles(at_once=True)
        if own.prediction[0] == ABSTAIN:
            return f"Input {index} has no certificate, since the smoothed classifier abstained."
        answer = f"class {self._class_name(own.prediction[0])}"
        if self.task:
            answer += f" in its {self.task}"
        wrong = "" if own.correct[0] else ", which is not its label,"
        claim = f"Input {index} keeps {answer}{wrong}"
        return allowances_in_words(claim, own.radius[0], self._ruler.known_noise(), titles)

    def certified_accuracy(self, radii: Numbers, *, unit: Unit = "inputs") -> np.ndarray:
        """The share of inputs that are correct with a radius of at least `r`, for each `r`.

        It warns if a radius is more than the run's settings can certify. After `StopAtRadii`, only
        those radii were measured, and any other raises a `ValueError`.

        Args:
            unit: That of `radii`: `"inputs"`, `"sigmas"`, or a column's `Allowance`.
        """
        radii = self._ruler.from_unit(radii, unit)
        self._require("the certified accuracy at other radii", radii)
        self._warn_of_shortfall(radii)
        return self._hits(radii) / self._size

    def accuracy_interval(
        self, radii: Numbers, *, confidence: float = 0.95, unit: Unit = "inputs"
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of a Clopper-Pearson interval for `certified_accuracy`.

        It treats the inputs as a random sample from a larger population.
        """
        if not 0.8 <= confidence <= 1 - 1e-9:
            raise ValueError(f"`confidence` must be at least 0.8 and below 1, not {confidence}.")
        radii = self._ruler.from_unit(radii, unit)
        self._require("the certified accuracy at other radii", radii)
        return self._interval(radii, confidence)

    def _interval(self, radii: Numbers, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        hits = self._hits(radii)
        misses = len(self) - hits
        # The upper end for the hits is one minus the lower end for the misses.
        counts = np.stack([hits, misses]).astype(np.int32)
        scores = lower_score(counts, len(self), (1 - confidence) / 2)
        least_hits, least_misses = np.asarray(ndtr(scores), float)
        return least_hits, 1 - least_misses

    def average_radius(self, *, unit: Unit = "inputs") -> float:
        """The mean certified radius, where wrong answers and abstentions count as 0.

        A model can raise it by giving up on hard inputs (Sun et al., 2025), so report the certified
        accuracy too. After `StopAtRadii` it was not measured, and raises a `ValueError`.

        Args:
            unit: `"inputs"`, `"sigmas"`, or a column's `Allowance`. With a sigma for each column,
                `"inputs"` says little, since it follows the unit of the column with the smallest
                sigma.
        """
        self._require("the average radius")
        return float(self._earned.sum() / self._size) * self._ruler.factor(unit)

    def abstention_rate(self) -> float:
        """The share of inputs without an answer."""
        self._require("the share of abstentions", 0)
        return float(np.sum(self.prediction == ABSTAIN) / self._size)

    def top_probability(self) -> np.ndarray:
        """The share of the votes that each input's chosen class got.

        A published log has no votes. If it was read with `sigma=`, this returns instead the lower
        bound on the probability that each radius implies, and NaN for an abstention. After
        `StopAtRadii` there are too few votes, and it raises a `ValueError`.
        """
        if task_named(self.task).predicts_label:
            raise ValueError(
                f"{self.name!r} certifies the {self.task}, so a correct answer need not be the "
                "class with the most votes. Use a run without `top_k`."
            )
        self._require("the share of the votes")
        if self.count is not None and self.num_samples is not None:
            return self.count / np.maximum(self.num_samples, 1)
        if not isinstance(self.noise, Gaussian):
            raise ValueError(
                f"The log of {self.name!r} holds no votes. To work out the probabilities from its "
                "radii, give its sigma with `read_run(path, sigma=...)` or `--sigma`."
            )
        score = self.radius / smallest_scale(self.noise)
        bound = np.asarray(ndtr(score), float)
        return np.where(self.prediction == ABSTAIN, np.nan, bound)

    def select(self, indices: Numbers) -> "Run":
        """The run on the inputs with these data set indices, to compare like with like.

        The rows keep the run's own order, and not that of `indices`. To pair the rows of two runs,
        match their `index`.
        """
        kept = selected_rows(self.name, self.index, indices)
        is_selection = self._is_selection or not kept.all()
        return dataclasses.replace(take(self, kept), _is_selection=is_selection)

    def reanalyze(
        self,
        *,
        alpha: float | None = None,
        bound: Literal["one_vs_rest", "runner_up"] | None = None,
    ) -> "Run":
        """The run that another `alpha` or `bound` would have given. It needs no model.

        The run must not have stopped early, since both options decide where sampling stops.

        Guarantee:
            That of `certify`, if the options are chosen without looking at the results. If you
            keep the better of two analyses, the failure probability is up to the sum of their
            alphas.
        """
        old = self._settings
        if old is None or self.candidate is None:
            raise ValueError(
                f"{self.name!r} has no votes or no settings. Only a log of `certify_dataset`, with "
                "its .json file beside it, can be reanalyzed."
            )
        if old.stop is not None:
            raise ValueError(
                f"{self.name!r} stopped early, and with another alpha or bound it would have "
                "stopped elsewhere. Only a run without `stop` can be reanalyzed."
            )
        if task_named(self.task).exact:
            raise ValueError(f"{self.name!r} is exact, and has no alpha or bound to change.")
        if self.noise is None:
            kind = old.noise["kind"]
            raise ValueError(
                f"The noise of {self.name!r} could not be rebuilt. Import the noise family {kind}, "
                "as it was when the log was written, and read the log again."
            )
        alpha = old.alpha if alpha is None else float(alpha)
        new = dataclasses.replace(old, alpha=alpha, bound=bound or old.bound)
        task = task_for(self.noise, new)
        task.ask(shape=(), stop=None)  # It checks the options.
        settings = dataclasses.replace(new, ceiling=task.most()).stored()
        run = proved(dataclasses.replace(self, settings=settings), last_look(self))
        lost = self.index[(run.radius > 0) & (run.prediction == ABSTAIN)]
        if len(lost):
            raise ValueError(
                f"{len(lost)} inputs of {self.name!r} would no longer abstain, but a log of "
                "version 1 does not keep the class of an abstention. Certify them again, with "
                f"`indices={lost.tolist()!s:.200}`."
            )
        return run

    @functools.cached_property
    def _settings(self) -> Settings | None:
        return Settings.of(self.settings) if self.settings else None

    @property
    def _task(self) -> Task | None:
        """What proves its radii, if the noise and the settings are known."""
        if self.noise is None or self._settings is None:
            return None
        return task_for(self.noise, self._settings)

    @property
    def _ruler(self) -> Ruler:
        return Ruler.of(self.name, self.noise, self._settings)

    def _class_name(self, label: int) -> str:
        return self._class_names.get(label, str(label))

    @functools.cached_property
    def _class_names(self) -> dict[int, str]:
        return names_by_label(self.settings.get("classes") or ())

    @property
    def _unit(self) -> str:
        """What the radii measure, in words."""
        return task_named(self.task).unit.format(norm=self.norm, name=self.task)

    @property
    def _stop_text(self) -> str:
        return self._settings.stop_text if self._settings else self._stop

    @property
    def _stopped_at(self) -> list[float] | None:
        """The only radii that were measured, or None if all were. Empty if that is not known."""
        return radii_of_rule(self._stop_text)

    @property
    def _size(self) -> float:
        """NaN for an empty run, whose shares and means are undefined."""
        return len(self) or np.nan

    @property
    def _earned(self) -> np.ndarray:
        """The radii, with 0 for wrong answers and abstentions."""
        return np.where(self.correct, self.radius, 0)

    def _hits(self, radii: Numbers) -> np.ndarray:
        """How many inputs are correct with at least each radius."""
        ordered = np.sort(self.radius[self.correct])
        return len(ordered) - np.searchsorted(ordered, np.asarray(radii, float))

    def _require(self, figure: str, radii: Numbers | None = None) -> None:
        """Raises unless the accuracy was measured at these radii, or by default at all."""
        stopped_at = self._stopped_at
        if stopped_at is None:
            return
        if radii is not None:
            # Above the ceiling, the accuracy is 0 whatever the rule.
            ceiling = self._settings.ceiling if self._settings else np.inf
            if np.all(are_stopped_at(radii, stopped_at) | (np.asarray(radii) > ceiling)):
                return
        raise not_measured(self.name, figure, stopped_at)

    def _warn_of_shortfall(self, radii: np.ndarray) -> None:
        """Warns if the settings cannot certify the largest of these radii."""
        if not radii.size or self._task is None:
            return
        if reason := self._task.shortfall(float(radii.max())):
            warn(f"{self.name}: {reason}")

    def __repr__(self) -> str:
        return preview_text(*self._preview())

    def _repr_html_(self) -> str:
        return preview_html(*self._preview())

    def _preview(self) -> tuple[str, list[str], int, Callable[[int], list[Any]]]:
        """The title, the headings, the number of rows and a function that gives one."""
        title = (
            f"Run {self.name!r}: {counted(len(self), 'input')}, {self.correct.sum():,} correct, "
            f"{np.sum(self.prediction == ABSTAIN):,} abstained"
        )

        radii = {self._unit: self.radius}
        if self._ruler.prefers_sigmas:
            radii = {self._ruler.conversion("sigmas").label: self.radius_in_sigmas()} | radii

        def row(place: int) -> list[Any]:
            answer = "abstain" if self.prediction[place] == ABSTAIN else self.prediction[place]
            shown = [format_radius(column[place]) for column in radii.values()]
            return [self.index[place], self.label[place], answer, *shown]

        return title, ["index", "label", "prediction", *radii], len(self), row


def proved(run: Run, look: LookCounts, slack: float = 0.0) -> Run:
    """The run with the predictions and radii that its votes prove, at this look."""
    assert run._task is not None
    candidate = run.prediction if run.candidate is None else run.candidate
    votes = np.full(len(run), {}) if run._votes is None else run._votes
    evidence = Evidence(run.label, candidate, look, votes)
    prediction, radius = run._task.prove(evidence, slack)
    return dataclasses.replace(run, prediction=prediction, radius=radius)


def last_look(run: Run) -> LookCounts:
    """The counts at which each row ended. The run must have counts."""
    assert run.count is not None and run.num_samples is not None
    rival = np.zeros(len(run), int) if run.runner_up_count is None else run.runner_up_count
    return LookCounts(run.count, rival, run.num_samples)


def best_look(run: Run) -> LookCounts:
    """Like `last_look`, but at the look that gave the radius, which may be an earlier one."""
    assert run._look_count is not None and run._look_runner_up_count is not None
    assert run._look_samples is not None
    return LookCounts(run._look_count, run._look_runner_up_count, run._look_samples)


def restored(run: Run) -> Run:
    """Recomputes the radii from the counts, in case a spreadsheet has rounded them."""
    if run.noise is None:
        return run
    proven = proved(run, best_look(run)).radius
    # A row of version 1 may lack the counts of its best look. It keeps the radius that it has.
    known = (proven > 0) & (run.prediction != ABSTAIN)
    return dataclasses.replace(run, radius=np.where(known, proven, run.radius))
