"""The figures of the auditor's page, as text: for the run, for each class and for single inputs.

They come from the same `Result` as those of `report`. Radii and certified accuracies round down,
and intervals outwards. What early stopping left unmeasured is None.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from smoothjax._certification.allowances import allowances_per_radius, sigmas_of, why_no_sigmas
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._display import format_amount
from smoothjax._reports.figures import radii_to_show
from smoothjax._reports.grouping import Entry, comparable
from smoothjax._reports.results import Result
from smoothjax._runs.run import Run
from smoothjax._runs.units import Unit

_CLASS_RADII = 3  # The most radii in the table of classes, which must fit on paper.
_NAMED_COLUMNS = 12  # The most whose allowances are listed for each input.


class Totals(NamedTuple):
    """Of some inputs. `shares` has the certified accuracy at each of `Contents.class_radii`."""

    name: str
    inputs: int
    correct: int | None
    abstained: int | None
    wrong: int | None
    accuracy: str | None
    average_radius: str | None
    shares: list[str | None]


class Accuracy(NamedTuple):
    """The inputs that are correct with at least this radius, and a 95% interval for their share."""

    radius: str
    inputs: int
    share: str
    low: str
    high: str


class Allowed(NamedTuple):
    """How far a column may move. `at_once` is None if the number of features is not known."""

    title: str
    sigma: str
    alone: str
    at_once: str | None


class Input(NamedTuple):
    """One row of the run. `answer` is None for an abstention."""

    name: str
    label: str
    answer: str | None
    radius: str
    allowances: list[Allowed]


@dataclasses.dataclass(frozen=True)
class Contents:
    """All the figures of one run.

    Attributes:
        name_of: What to call the input with a data set index.
        num_listed: The most inputs in each list.
    """

    run: Run
    name_of: Callable[[int], str]
    num_listed: int

    @property
    def unit(self) -> Unit:
        return "sigmas" if self.run._ruler.prefers_sigmas else "inputs"

    @functools.cached_property
    def overall(self) -> Totals:
        return self._totals("All", np.ones(len(self.run), bool))

    @property
    def classes(self) -> list[Totals]:
        run = self.run
        labels = np.unique(run.label).tolist()
        return [self._totals(run._class_name(label), run.label == label) for label in labels]

    @property
    def class_radii(self) -> list[str]:
        return [f"{radius:,g}" for radius in self._class_radii]

    @property
    def accuracies(self) -> list[Accuracy]:
        result = self._result
        radii = self._radii
        counts = result.certified(radii).sum(0).tolist()
        lows, highs = result.accuracy_interval(radii)
        return [
            Accuracy(
                radius=f"{radius:,g}",
                inputs=count,
                share=_percent(count, len(result)),
                low=f"{math.floor(1000 * low) / 10:.1f}%",
                high=f"{math.ceil(1000 * high) / 10:.1f}%",
            )
            for radius, count, low, high in zip(radii, counts, lows, highs, strict=True)
        ]

    @property
    def ceiling(self) -> str | None:
        """The radius of unanimous votes, if it is known."""
        ceiling = self._result.ceiling
        return format_amount(ceiling) if math.isfinite(ceiling) else None

    @property
    def weakest(self) -> list[Input]:
        """The correct answers with the smallest radii."""
        return self._listed(self._correct_by_radius)

    @property
    def typical(self) -> Input | None:
        """Half of the correct answers have at least its radius."""
        row = self._typical_row
        return None if row is None else self._input(row)

    @property
    def move_of_every_value(self) -> str | None:
        """How far all of an image's values may move at once, within the `typical` radius."""
        row = self._typical_row
        shape = self.run._ruler.shape
        if row is None or not shape or self.run.norm == 0:
            return None
        return format_amount(self.run.radius[row] / math.prod(shape) ** (1 / self.run.norm))

    @property
    def abstentions(self) -> list[Input]:
        return self._listed(np.flatnonzero(self.run.prediction == ABSTAIN))

    @property
    def mistakes(self) -> list[Input]:
        """The wrong answers, from the firmest down."""
        rows = np.flatnonzero(~self.run.correct & (self.run.prediction != ABSTAIN))
        return self._listed(rows[np.argsort(-self.run.radius[rows], kind="stable")])

    @functools.cached_property
    def titles(self) -> list[str]:
        """Those of a table's columns. It is empty if the inputs have no allowances by column."""
        ruler = self.run._ruler
        if ruler.noise is None or why_no_sigmas(ruler.noise):
            return []
        is_table = ruler.prefers_sigmas if ruler.shape is None else len(ruler.shape) == 1
        # A long vector with one sigma and no titles, such as a flat image, is no table.
        is_anonymous = not ruler.columns and not ruler.prefers_sigmas
        if not is_table or (is_anonymous and math.prod(ruler.shape or ()) > _NAMED_COLUMNS):
            return []
        return ruler.titles(at_once=False)

    @property
    def clean_titles(self) -> list[str]:
        """Those of the columns that get no noise."""
        return [title for title, sigma in self._sigmas if sigma == 0]

    @property
    def num_named_columns(self) -> int:
        return _NAMED_COLUMNS

    @functools.cached_property
    def _sigmas(self) -> list[tuple[str, float]]:
        if not self.titles:
            return []
        sigmas = np.broadcast_to(sigmas_of(self.run._ruler.known_noise()), len(self.titles))
        return list(zip(self.titles, sigmas.tolist(), strict=True))

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        return comparable(self.run, group=False, unit=self.unit)

    @property
    def _result(self) -> Result:
        return self._entries[0].results[0]

    @functools.cached_property
    def _radii(self) -> np.ndarray:
        """Round radii at which the accuracy was measured."""
        radii = radii_to_show(self._entries)
        return radii[self._result.measures_radii(radii)]

    @functools.cached_property
    def _class_radii(self) -> np.ndarray:
        positive = self._radii[self._radii > 0]
        count = min(len(positive), _CLASS_RADII)
        return positive[np.linspace(0, len(positive) - 1, count).astype(int)]

    @functools.cached_property
    def _correct_by_radius(self) -> np.ndarray:
        rows = np.flatnonzero(self.run.correct)
        return rows[np.argsort(self.run.radius[rows], kind="stable")]

    @property
    def _typical_row(self) -> int | None:
        rows = self._correct_by_radius
        return int(rows[(len(rows) - 1) // 2]) if len(rows) else None

    @functools.cached_property
    def _contributions(self) -> tuple[np.ndarray, np.ndarray]:
        return self._result.earned_radius(), self._result.certified(self._class_radii)

    def _totals(self, name: str, chosen: np.ndarray) -> Totals:
        earned, certified = self._contributions
        size = int(chosen.sum())
        correct = int(self.run.correct[chosen].sum())
        abstained = int(np.sum(self.run.prediction[chosen] == ABSTAIN))
        average = format_amount(earned[chosen].mean())
        totals = Totals(
            name=name,
            inputs=size,
            correct=correct,
            abstained=abstained,
            wrong=size - correct - abstained,
            accuracy=_percent(correct, size),
            average_radius=average if self._result.measures_average else None,
            shares=[_percent(count, size) for count in certified[chosen].sum(0).tolist()],
        )
        if 0 in self._radii:
            return totals
        return totals._replace(correct=None, abstained=None, wrong=None, accuracy=None)

    def _listed(self, rows: np.ndarray) -> list[Input]:
        return [self._input(row) for row in rows[: self.num_listed]]

    def _input(self, row: int) -> Input:
        run = self.run
        prediction = int(run.prediction[row])
        radius = float(run.radius[row])
        shown = radius * run._ruler.factor(self.unit)
        return Input(
            name=self.name_of(int(run.index[row])),
            label=run._class_name(int(run.label[row])),
            answer=None if prediction == ABSTAIN else run._class_name(prediction),
            radius=format_amount(shown),
            allowances=self._allowances(radius),
        )

    def _allowances(self, radius: float) -> list[Allowed]:
        """Of the columns that get noise."""
        if not self.titles:
            return []
        ruler = self.run._ruler
        shape = (len(self.titles),)
        alone = radius * allowances_per_radius(ruler.known_noise(), shape, at_once=False)
        together = radius * allowances_per_radius(ruler.known_noise(), shape, at_once=True)
        return [
            Allowed(
                title=title,
                sigma=f"{sigma:,g}",
                alone=format_amount(alone[place]),
                at_once=None if ruler.shape is None else format_amount(together[place]),
            )
            for place, (title, sigma) in enumerate(self._sigmas)
            if sigma > 0
        ]


def _percent(count: int, total: int) -> str:
    """Rounds down, in integers so that 29 of 100 does not become 28.9%."""
    return f"{1000 * count // total / 10:.1f}%"
