"""All that is shown of one model: its sentences, its pictures and its table of columns.

The work comes in three steps, from the quickest and most important to the slowest. A view holds
only what belongs to the present request, so a step that is stopped or fails leaves nothing stale.
"""

import contextlib
from typing import Literal, NamedTuple

import ipywidgets as widgets
import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._explore import panels, wording
from smoothjax._explore.attacker import Attack, Attacker
from smoothjax._explore.canvas import Drawing
from smoothjax._explore.column_table import ColumnTable
from smoothjax._explore.exploration import Exploration
from smoothjax._explore.gradient import Differentiator, Gradient
from smoothjax._explore.markup import inline_picture, paragraph
from smoothjax._explore.plane import Plane
from smoothjax._explore.subject import FEW_SAMPLES, Choice, Subject, Tick, Verdict, part_of
from smoothjax._explore.worker import Begin
from smoothjax._sampling.question import Reason

FACTORS = [2 ** (power / 2) for power in range(-4, 5)]  # Of the scale: from 1/4 to 4.
_PLACES = ("input", "gradient", "perturbation", "votes", "lengths", "sweep")
AttackLength = float | Literal["shortest"]  # A number is in certified radii.


class Request(NamedTuple):
    """What the controls are set to."""

    choice: Choice
    attack: AttackLength


class View:
    """Its widgets are `words`, `pictures` and `table`, which the explorer lays out.

    Args:
        name: What its answer is introduced with, if there are two models.
    """

    def __init__(self, subject: Subject, name: str = "") -> None:
        self.subject = subject
        self._name = name
        self._gradients = Differentiator(subject)
        self._plane = Plane(subject) if subject.is_planar else None
        self._columns = None
        if not subject.has_images and (self._plane is None or subject.columns):
            self._columns = ColumnTable(subject)
        self._verdicts: dict[Choice, Verdict] = {}

        self.words = widgets.HTML()
        self.words.add_class("smoothjax-answer")
        self.pictures = {place: widgets.HTML() for place in _PLACES}
        self.table = widgets.HTML()
        self.table.add_class("smoothjax-wide")
        self.clear()

    def clear(self) -> None:
        self.verdict: Verdict | None = None
        self._gradient: Gradient | None = None
        self._attack: Attack | None = None
        self.sentences: list[str] = []
        self.drawings: dict[str, Drawing] = {}
        self.words.value = ""
        for part in (*self.pictures.values(), self.table):
            part.value = ""
            part.layout.display = "none"

    def certify(self, request: Request, begin: Begin) -> None:
        self.verdict = self._verdict(request.choice, begin("Sampling"))
        answer, evidence = wording.describe_verdict(self.subject, self.verdict)
        self._say(self._name + answer, evidence)
        self._show("votes", panels.votes_panel(self.subject, self.verdict, None))

    def inspect(self, request: Request, begin: Begin) -> None:
        """Shows the input with its gradient, and any attack."""
        subject = self.subject
        verdict = self.verdict
        assert verdict is not None
        if verdict.reason == Reason.BAD_INPUT:
            return
        if subject.noise.norm != 0:  # No gradient leads to a replaced feature.
            begin("Finding the gradient")
            x = subject.input(verdict.choice.index)
            self._gradient = self._gradients.at(verdict.choice, verdict.leader, x)
        if subject.has_images:
            self._show("input", panels.copies_panel(subject, verdict))
            if self._gradient is not None:
                self._show("gradient", panels.image_gradient_panel(self._gradient))

        if request.attack:
            self._run_attack(verdict, request.attack, begin)
        if self._columns is not None:
            title = paragraph([f"{self._name}its columns"]) if self._name else ""
            self.table.value = title + self._columns.html(verdict, self._gradient, self._attack)
            self.table.layout.display = None
        if self._plane is not None:
            tick = begin("Mapping the plane")
            self._show("input", self._plane.whole(verdict, part_of(tick, 0, 2)))
            near = self._plane.close_up(verdict, self._gradient, self._attack, part_of(tick, 1, 2))
            self._show("gradient", near)

    def sweep(self, request: Request, begin: Begin) -> None:
        """Shows the radius at other scales of the noise."""
        assert self.verdict is not None
        tick = begin(f"Trying other values of {self.subject.noise.scale_field_name}")
        # It certifies nine times, and only to show a trend.
        num_samples = min(request.choice.num_samples, FEW_SAMPLES)
        own = request.choice._replace(num_samples=num_samples)
        # A slider's value has been rounded, and stands for the factor that it is close to.
        others = [factor for factor in FACTORS if abs(factor / own.factor - 1) > 0.01]
        found = [self._verdict(own, part_of(tick, 0, len(others) + 1))]
        for number, factor in enumerate(others, 1):
            within = part_of(tick, number, len(others) + 1)
            with contextlib.suppress(ValueError):  # A denoiser, for one, takes a single sigma.
                found.append(self._verdict(own._replace(factor=factor), within))
        found.sort(key=lambda verdict: verdict.choice.factor)
        self._show("sweep", panels.sweep_panel(self.verdict, found))

    def exploration(self) -> Exploration:
        verdict = self.verdict
        assert verdict is not None
        fields: dict = {}
        if self._gradient is not None:
            fields["gradient"] = np.array(self._gradient.values[None])
            fields["gradient_of"] = self._gradient.of
        if self._attack is not None:
            fields["attacked"] = np.array(self._attack.moved[None])
            fields["perturbation"] = np.array(self._attack.shift[None])
            fields["attacked_votes"] = np.array(self._attack.after.votes[None])
            fields["attack_length"] = self._attack.length
            fields["answer_changed"] = self._attack.has_changed_answer
        return Exploration(
            index=verdict.choice.index,
            input=np.array(self.subject.input(verdict.choice.index)[None]),
            noise=verdict.noise,
            certificate=verdict.certificate,
            votes=np.array(verdict.votes[None]),
            **fields,
        )

    def _run_attack(self, verdict: Verdict, length: AttackLength, begin: Begin) -> None:
        attacker = Attacker(self.subject, self._gradients, verdict)
        if length != "shortest":
            attack = attacker.of_radii(length, begin("Attacking"))
        elif verdict.answer != ABSTAIN:
            attack = attacker.shortest(begin("Searching for the shortest attack"))
        else:
            self._say("The votes tell no answer here, so there is none for an attack to change.")
            return
        self._attack = attack
        self._say(wording.describe_attack(self.subject, attack))
        self._show("votes", panels.votes_panel(self.subject, verdict, attack))
        self._show("lengths", panels.lengths_panel(attack))
        if self.subject.has_images:
            self._show("perturbation", panels.perturbation_panel(attack))

    def _verdict(self, choice: Choice, tick: Tick) -> Verdict:
        if choice not in self._verdicts:
            self._verdicts[choice] = self.subject.verdict(choice, tick)
        return self._verdicts[choice]

    def _say(self, *sentences: str) -> None:
        self.sentences += sentences
        self.words.value = paragraph(self.sentences, first_is_bold=True)

    def _show(self, place: str, drawing: Drawing) -> None:
        self.drawings[place] = drawing
        self.pictures[place].value = inline_picture(drawing)
        self.pictures[place].layout.display = None
