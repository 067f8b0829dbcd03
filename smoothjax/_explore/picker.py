"""The controls that choose an input: its index, steps, and filters on what the steps visit.

Outcomes and radii are those of the run, since only a run knows them for every input.
"""

import math

import ipywidgets as widgets
import numpy as np

from smoothjax._certification.allowances import has_unequal_sigmas, sigmas_per_radius
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._display import format_radius
from smoothjax._explore.markup import small_print
from smoothjax._explore.subject import Subject
from smoothjax._runs.run import Run

_ANY = "any"
_OUTCOMES = ("wrong", "abstained", "right")
_ORDERS = ("weakest first", "by index")
_NARROW = {"description_width": "64px"}


class Picker(widgets.VBox):
    """`index` holds the chosen input, which need not pass the filters."""

    def __init__(self, subject: Subject, run: Run | None, index: int | None) -> None:
        self._subject = subject
        size = len(subject.data)
        self._outcomes = np.full(size, "", object)
        self._radii = np.full(size, np.nan)  # NaN where the run has no row.
        self._unit = ""
        if run is not None:
            abstained = run.prediction == ABSTAIN
            outcomes = np.select([run.correct, abstained], ["right", "abstained"], "wrong")
            self._outcomes[run.index] = outcomes
            self._radii[run.index] = run.radius
            if run.noise is not None and has_unequal_sigmas(run.noise, subject.shape):
                self._radii *= sigmas_per_radius(run.noise)
                self._unit = " sigmas"
        self._has_run = run is not None

        self._make_filters()
        self._matches = self._find_matches()
        first = int(self._matches[0]) if index is None else index
        self.index = widgets.IntText(first, description="input", **_sized(160))
        self.previous = widgets.Button(description="Previous", layout={"width": "84px"})
        self.next = widgets.Button(description="Next", layout={"width": "84px"})
        self.position = widgets.HTML(layout={"margin": "2px 10px"})
        wrapping = {"flex_flow": "row wrap", "align_items": "center"}
        steps = [self.index, self.previous, self.next, self.position]
        filters = [self.label] if subject.labels.max() >= 0 else []
        if self._has_run:
            filters += [self.outcome, self.least_radius, self.most_radius, self.order]
        else:
            filters.append(widgets.HTML(small_print("Pass run= to filter by outcome and radius.")))
        super().__init__([widgets.Box(row, layout=wrapping) for row in (steps, filters)])

        self._show_position()
        self.index.observe(lambda change: self._show_position(), "value")
        self.previous.on_click(lambda button: self._step(-1))
        self.next.on_click(lambda button: self._step(1))
        for control in (self.label, self.outcome, self.least_radius, self.most_radius, self.order):
            control.observe(lambda change: self._filter(), "value")

    def _make_filters(self) -> None:
        labels = np.unique(self._subject.labels[self._subject.labels >= 0]).tolist()
        classes = [(_ANY, _ANY), *((self._subject.name(label), label) for label in labels)]
        largest = math.ceil(np.nanmax(self._radii, initial=0))
        self.label = widgets.Dropdown(options=classes, description="class", **_sized(200))
        self.outcome = widgets.Dropdown(
            options=[_ANY, *_OUTCOMES], description="outcome", **_sized(175)
        )
        self.least_radius = widgets.FloatText(0, description="radius", **_sized(145))
        self.most_radius = widgets.FloatText(
            largest, description="to", style={"description_width": "16px"}, layout={"width": "97px"}
        )
        self.order = widgets.Dropdown(options=_ORDERS, description="order", **_sized(195))
        self._whole_range = (0, largest)

    def _find_matches(self) -> np.ndarray:
        """The indices that pass the filters, in the chosen order."""
        passes = np.ones(len(self._radii), bool)
        if self.label.value != _ANY:
            passes &= self._subject.labels == self.label.value
        if self.outcome.value != _ANY:
            passes &= self._outcomes == self.outcome.value
        least = self.least_radius.value
        most = self.most_radius.value
        if (least, most) != self._whole_range:
            passes &= (least <= self._radii) & (self._radii <= most)
        matches = np.flatnonzero(passes)
        if self.order.value == "by index":
            return matches
        # Wrong answers from the most confident down, abstentions, and right answers upwards. The
        # inputs that are not in the run come last, as NaN does.
        signed_radii = np.where(self._outcomes == "right", self._radii, -self._radii)
        return matches[np.argsort(signed_radii[matches], kind="stable")]

    def _place(self) -> int | None:
        """That of the chosen input among the matches."""
        places = np.flatnonzero(self._matches == self.index.value)
        return int(places[0]) if len(places) else None

    def _filter(self) -> None:
        self._matches = self._find_matches()
        if len(self._matches):
            self.index.value = int(self._matches[0])
        self._show_position()

    def _step(self, step: int) -> None:
        """It goes round at the ends, and to the first match from an input that is none."""
        place = self._place()
        target = 0 if place is None else (place + step) % len(self._matches)
        self.index.value = int(self._matches[target])

    def _show_position(self) -> None:
        count = len(self._matches)
        place = self._place()
        if count == 0:
            position = "No input passes the filters."
        elif place is None:
            position = f"Not among the {count:,} that pass the filters."
        else:
            position = f"{place + 1:,} of {count:,}."
        self.position.value = small_print(" ".join([position, *self._facts(self.index.value)]))
        self.previous.disabled = count == 0
        self.next.disabled = count == 0

    def _facts(self, index: int) -> list[str]:
        if not 0 <= index < len(self._radii):
            return []
        facts = []
        label = int(self._subject.labels[index])
        if label >= 0:
            facts.append(f"Its label is {self._subject.name(label)}.")
        outcome = self._outcomes[index]
        if outcome == "abstained":
            facts.append("The run abstained.")
        elif outcome:
            radius = format_radius(self._radii[index]) + self._unit
            facts.append(f"The run was {outcome}, with radius {radius}.")
        elif self._has_run:
            facts.append("It is not in the run.")
        return facts


def _sized(width: int) -> dict[str, dict[str, str]]:
    """The options of a control that is so many pixels wide."""
    return {"style": _NARROW, "layout": {"width": f"{width}px"}}
