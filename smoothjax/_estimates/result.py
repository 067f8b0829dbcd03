"""The result of `estimate`. It keeps the trails, and weighs them for whichever figure is asked."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from smoothjax._display import counted, preview_html, preview_text
from smoothjax._estimates.plan import FEWEST_INPUTS, Plan, Prospects
from smoothjax._estimates.trails import Trails
from smoothjax._estimates.weighing import Figures, Weigher
from smoothjax._estimates.yardstick import Yardstick
from smoothjax._noise.base import Noise
from smoothjax._runs.selecting import selected_rows
from smoothjax._runs.settings import Settings
from smoothjax._runs.tasks import task_for
from smoothjax._runs.units import Ruler, Unit
from smoothjax._validation import Numbers, warn

_SAFETY = 1.5  # A suggested budget aims at this many times the inputs that a radius needs.


class _Accuracies(NamedTuple):
    """The figures at some radii, and whether each radius is measured well enough to be shown."""

    figures: Figures
    is_measured: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Estimate:
    """The figures that a full run of `certify_dataset` would give, each with its standard error.

    It is no certificate, and holds no radius for any one input. `report` and the plots take it
    beside runs.

    Attributes:
        name: What tables and plots call it.
        noise: The noise.
        settings: Everything stored with the log, such as the `budget`, and the `radii` that it
            measures best.
    """

    name: str
    noise: Noise
    settings: Mapping[str, Any]
    _trails: Trails  # They may be longer than the effort in the settings needs.

    def __len__(self) -> int:
        return len(self.index)

    @property
    def index(self) -> np.ndarray:
        """Each input's position in the data set."""
        return self._trails.indices

    @property
    def label(self) -> np.ndarray:
        """Each input's true class."""
        return self._trails.label

    @property
    def num_samples(self) -> np.ndarray:
        """The samples that each input took, its selection samples included."""
        ends = self._settings.num_selection_samples + self._weigher.looks
        return np.concatenate([[0], ends])[self._weigher.trails.lengths]

    def accuracy(self, radii: Numbers, *, unit: Unit = "inputs") -> tuple[np.ndarray, np.ndarray]:
        """The certified accuracy at each radius, and its standard error.

        Both are NaN at a radius that too few inputs went far enough to measure, and a warning then
        names the budget that it needs. The values are left unbiased, so they may rise a little
        with the radius, or fall outside 0 to 1. On a few hundred inputs, one of them can sway a
        value by ten points or more. Its error then shows that, and a warning says so.

        Args:
            unit: That of `radii`: `"inputs"`, `"sigmas"`, or a column's `Allowance`.

        Examples:
            >>> x = jnp.linspace(0.01, 2, 200)[:, None]  # Each is that far from the boundary.
            >>> model, labels = lambda x: jnp.hstack([x, -x]), jnp.zeros(200, int)
            >>> key, noise = jax.random.key(0), sj.Gaussian(1.0)
            >>> found = sj.estimate(key, model, x, labels, noise, progress=False)
            >>> value, error = found.accuracy(1.0)
            >>> print(abs(value - 0.5) < 2 * error)
            True
        """
        flat = np.ravel(self._ruler.from_unit(radii, unit))
        reason = self._shortfall(flat)
        if reason:
            warn(f"{self.name}: {reason}")
        figures, is_measured = self._accuracies(flat)

        def shaped(values: np.ndarray) -> np.ndarray:
            # For one radius, `[()]` gives a number in place of an array without axes.
            return np.where(is_measured, values, np.nan).reshape(np.shape(radii))[()]

        return shaped(figures.values), shaped(figures.errors)

    def average_radius(self, *, unit: Unit = "inputs") -> tuple[float, float]:
        """The mean certified radius in `unit`, and its standard error. A wrong answer counts 0."""
        figures = self._weigher.radius()
        factor = self._ruler.factor(unit)
        return float(figures.values[0]) * factor, float(figures.errors[0]) * factor

    def select(self, indices: Numbers) -> "Estimate":
        """The estimate on the inputs with these data set indices, to compare like with like.

        Choose them without looking at `num_samples`. That depends on where each input stopped, so
        such a choice would bias the figures.
        """
        kept = selected_rows(self.name, self.index, indices)
        return dataclasses.replace(self, _trails=self._trails.take(kept))

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings.of(self.settings)

    @property
    def _ruler(self) -> Ruler:
        return Ruler.of(self.name, self.noise, self._settings)

    @functools.cached_property
    def _weigher(self) -> Weigher:
        effort = self.settings["effort"]
        yardstick = Yardstick(task_for(self.noise, self._settings))
        return Weigher(self._trails.cut_to(effort), effort, yardstick)

    @functools.cached_property
    def _prospects(self) -> Prospects:
        plan = Plan.of(self._weigher.yardstick, self.settings["radii"])
        return plan.prospects(self._trails.first_misses)

    @functools.cached_property
    def _latest_accuracies(self) -> dict[bytes, _Accuracies]:
        return {}

    def _accuracies(self, radii: np.ndarray) -> _Accuracies:
        """Tables and plots ask for the same radii several times, so the last answer is kept."""
        latest = self._latest_accuracies
        if radii.tobytes() not in latest:
            latest.clear()
            most_misses = self._weigher.yardstick.most_misses(radii)
            is_measured = self._prospects.measures(self.settings["effort"], most_misses, len(self))
            latest[radii.tobytes()] = _Accuracies(self._weigher.accuracies(radii), is_measured)
        return latest[radii.tobytes()]

    def _shortfall(self, radii: np.ndarray) -> str | None:
        """Says what it would take to measure all of these radii well, if this estimate does not."""
        figures, is_measured = self._accuracies(radii)
        reasons = []
        if not is_measured.all():
            budget = self._budget_to_measure(radii[~is_measured])
            reasons.append(
                "Too few inputs take enough samples to measure the accuracy at radius "
                f"{_in_words(radii[~is_measured])}. That needs a budget of about {budget:,}."
            )
        # Such a figure is still shown. To hide it when the coins fall so would bias the others.
        is_swayed = is_measured & figures.rest_on_one_input
        if is_swayed.any():
            reasons.append(
                f"The accuracy at radius {_in_words(radii[is_swayed])} has a large error, most of "
                "it from one input that stands in for many and happens to be unlike them. A larger "
                "budget evens that out."
            )
        if not reasons:
            return self._weigher.yardstick.task.shortfall(float(radii.max(initial=0)))
        reasons.append("With the same log, a larger budget draws only the samples that it adds.")
        return " ".join(reasons)

    def _budget_to_measure(self, radii: np.ndarray) -> int:
        most_misses = self._weigher.yardstick.most_misses(radii)
        fewest = _SAFETY * FEWEST_INPUTS
        effort = self.settings["effort"]
        # This ends, since an effort at which no input stops leaves no doubt.
        while not self._prospects.measures(effort, most_misses, len(self), fewest).all():
            effort = math.ceil(1.2 * effort)
        budget = self._prospects.cost(effort)
        unit = 10 ** (math.floor(math.log10(budget)) - 1)  # Two digits are enough.
        return unit * math.ceil(budget / unit)

    def __repr__(self) -> str:
        return preview_text(*self._preview())

    def _repr_html_(self) -> str:
        return preview_html(*self._preview())

    def _preview(self) -> tuple[str, list[str], int, Any]:
        factor = 1.0
        label = f"l{self.noise.norm:g} radius"
        mark = ""
        radii = self.settings["radii"]
        if self._ruler.prefers_sigmas:
            conversion = self._ruler.conversion("sigmas")
            factor, label, mark = conversion
            radii = conversion.round_radii(radii)
        average, error = np.multiply(self.average_radius(), factor)
        title = (
            f"Estimate {self.name!r}, which is no certificate: {counted(len(self), 'input')}, "
            f"average radius {average:.3f} ± {error:.3f} {mark}"
        ).rstrip()
        figures, is_measured = self._accuracies(np.array(radii) / factor)

        def row(place: int) -> list[str]:
            share = f"{100 * figures.values[place]:z.1f} ± {100 * figures.errors[place]:.1f}"
            if figures.rest_on_one_input[place]:
                share += " (swayed by one input)"
            return [f"{radii[place]:g}", share if is_measured[place] else ""]

        return title, [label, "certified accuracy, %"], len(radii), row


def _in_words(radii: np.ndarray) -> str:
    return ", ".join(f"{radius:g}" for radius in radii)
