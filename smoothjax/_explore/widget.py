"""The controls, and the thread that answers them.

The work runs on one thread of its own, so that the notebook stays free to hear the controls. Each
move of a control starts a new turn. The work of an older turn sees that at its next tick, and ends.
"""

import base64
import concurrent.futures
import contextlib
import functools
import html
import math
from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets
import numpy as np

from smoothjax._display import format_radius
from smoothjax._explore import panels
from smoothjax._explore.subject import FEWEST_SAMPLES, Choice, Subject, Tick, Verdict
from smoothjax._sampling.question import Reason

_FACTORS = [2 ** (power / 2) for power in range(-4, 5)]  # Of the scale: from 1/4 to 4.
_ALPHAS = [1e-6, 1e-4, 0.001, 0.01, 0.05]
_CAVEAT = (
    "Browsing over values of {0} certifies nothing. A radius holds only for the classifier with "
    "that one {0}, which must be fixed for all inputs before they are certified."
)


class _Stopped(Exception):
    """A newer choice has come, or the button was pressed."""


class Explorer(widgets.VBox):
    """What `explore` returns. Each control is an attribute.

    Args:
        labels: The true class of each row, where it is known.
        listed: The rows that can be chosen, in order, each with a word on its result or with none.
    """

    def __init__(
        self, subject: Subject, labels: Mapping[int, int], listed: Mapping[int, str]
    ) -> None:
        self._subject = subject
        self._labels = labels
        self._turn = 0
        self._worker = concurrent.futures.ThreadPoolExecutor(1)
        self._work: concurrent.futures.Future | None = None
        self._verdicts: dict[Choice, Verdict] = {}
        self._drawn: Choice | None = None  # What all four pictures show, once they are finished.

        self._make_controls(listed)
        self._make_displays()
        controls = [self.input, self.sigma, self.num_samples, self.alpha, self.attack]
        wrapping = {"flex_flow": "row wrap", "align_items": "flex-start", "max_width": "930px"}
        super().__init__(
            [
                widgets.Box([*controls, self._busy], layout=wrapping),
                self.answer,
                self.message,
                widgets.Box(self.pictures, layout=wrapping),
                widgets.HTML(_lines(_CAVEAT.format(subject.noise.scale_field_name))),
            ]
        )

        # The first choice runs on the caller's thread, so that a mistake in the call raises there.
        self._update(self._choice, attack=0, tick=lambda share: None)
        for control in controls:
            control.observe(lambda change: self._start(), "value")
        self.stop.on_click(lambda button: self._halt())

    def _make_controls(self, listed: Mapping[int, str]) -> None:
        noise = self._subject.noise
        titles = [(self._title(row, note), row) for row, note in listed.items()]
        scales = [(f"{self._subject.scale_at(factor):.3g}", factor) for factor in _FACTORS]
        sizes = [(f"{size:,}", size) for size in FEWEST_SAMPLES * 10 ** np.arange(4)]

        slider = functools.partial(widgets.SelectionSlider, continuous_update=False)
        self.input = widgets.Dropdown(options=titles, description="input")
        self.sigma = slider(options=scales, value=1, description=noise.scale_field_name)
        self.num_samples = slider(options=sizes, value=1000, description="samples")
        self.alpha = slider(options=_ALPHAS, value=0.001, description="alpha")
        self.attack = widgets.FloatSlider(
            0,
            min=0,
            max=3,
            step=0.1,
            description="attack",
            continuous_update=False,
            readout_format=".1f",
            disabled=noise.norm == 0,  # No gradient leads to a replaced feature.
            tooltip="The length of the attack, in certified radii.",
        )
        self.stop = widgets.Button(description="Stop", layout={"width": "80px"})

    def _make_displays(self) -> None:
        self.progress = widgets.FloatProgress(0, max=1, layout={"width": "200px"})
        self.answer = widgets.HTML()
        self.message = widgets.HTML()
        self.pictures = [widgets.Image(layout={"width": "380px"}) for _ in range(4)]
        self._busy = widgets.HBox([self.progress, self.stop], layout={"visibility": "hidden"})

    def _title(self, row: int, note: str) -> str:
        parts = [str(row)]
        if row in self._labels:
            parts.append(self._subject.name(self._labels[row]))
        if note:
            parts.append(note)
        return ", ".join(parts)

    def wait(self) -> None:
        """Returns once the widget shows what its controls are set to."""
        if self._work is not None:
            self._work.result()

    @property
    def _choice(self) -> Choice:
        return Choice(
            row=self.input.value,
            factor=self.sigma.value,
            num_samples=int(self.num_samples.value),
            alpha=self.alpha.value,
        )

    def _halt(self) -> None:
        self._turn += 1
        self._busy.layout.visibility = "hidden"
        self.message.value = _lines("Stopped. Move a control to go on.")

    def _start(self) -> None:
        self._turn += 1
        # The work reads these now, since the controls may have moved on by the time that it runs.
        turn = self._turn
        choice = self._choice
        attack = self.attack.value
        self.message.value = ""
        self._busy.layout.visibility = "visible"

        def tick(share: float) -> None:
            if turn != self._turn:
                raise _Stopped
            self.progress.value = share

        def work() -> None:
            try:
                self._update(choice, attack, tick)
            except _Stopped:
                return
            except Exception as error:  # On this thread, no one would see a traceback.
                self.message.value = _lines(f"This choice failed. {error}")
            if turn == self._turn:
                self._busy.layout.visibility = "hidden"

        self._work = self._worker.submit(work)

    def _update(self, choice: Choice, attack: float, tick: Tick) -> None:
        """Shows the certificate first. What belongs to an earlier choice is hidden meanwhile.

        Args:
            attack: Its length, in certified radii.
        """
        tick(0)
        subject = self._subject
        input_picture, votes_picture, gradient_picture, sweep_picture = self.pictures
        is_new = choice != self._drawn  # If not, only the attack has changed.
        self._drawn = None
        if is_new:
            self.answer.value = _lines("Sampling…", "", "")  # Three lines, as the answer will have.
            for picture in self.pictures:
                picture.layout.visibility = "hidden"

        verdict = self._verdict(choice, tick)
        said = self._describe(choice, verdict)
        self.answer.value = _lines(*said, "Attacking…" if attack else "")
        if is_new:
            _show(votes_picture, panels.votes_panel(subject, choice, verdict))

        label = int(verdict.votes.argmax())
        shift = np.zeros(subject.data.inputs.shape[1:], np.float32)
        if attack:
            # An abstention has no radius, so there the length is in scales of the noise.
            length = attack * (verdict.radius or subject.scale_at(choice.factor))
            shift = subject.attack(choice, label, length, tick)
            after = subject.verdict(choice, tick, shift)
            self.answer.value = _lines(*said, self._describe_attack(length, verdict, after))
        _show(input_picture, panels.input_panel(subject, choice, verdict, shift))

        if is_new:
            tick(0)
            slope = None if subject.noise.norm == 0 else subject.gradient(choice, label)
            _show(gradient_picture, panels.gradient_panel(subject, choice, slope))
            _show(sweep_picture, panels.sweep_panel(subject, choice, self._sweep(choice, tick)))
        self._drawn = choice

    def _verdict(self, choice: Choice, tick: Tick) -> Verdict:
        if choice not in self._verdicts:
            self._verdicts[choice] = self._subject.verdict(choice, tick)
        return self._verdicts[choice]

    def _sweep(self, choice: Choice, tick: Tick) -> dict[float, Verdict]:
        """The verdict at each factor of the scale."""
        found = {}
        for number, factor in enumerate(_FACTORS):
            part = functools.partial(_tick_within, tick, number)
            with contextlib.suppress(ValueError):  # A denoiser, for one, takes a single sigma.
                found[factor] = self._verdict(choice._replace(factor=factor), part)
        return found

    def _describe(self, choice: Choice, verdict: Verdict) -> tuple[str, str]:
        """The answer, and the evidence for it."""
        name = self._subject.name
        label = self._labels.get(choice.row)
        votes = f"{verdict.top_votes:,} of {choice.num_samples:,} votes"
        most = f"The ceiling for so many samples is {format_radius(verdict.ceiling)}."
        if verdict.prediction < 0:
            why = Reason(verdict.reason).name.lower().replace("_", " ")
            return f"Abstains: {why}.", f"The selected class has {votes}. {most}"
        first = f"Certified as {name(verdict.prediction)} to radius {format_radius(verdict.radius)}"
        if label is not None and label != verdict.prediction:
            first += f", which is wrong: the label is {name(label)}"
        bound = math.floor(verdict.bound * 1e5) / 1e5  # A lower bound is rounded down.
        return f"{first}.", f"{votes} prove a probability above {bound}. {most}"

    def _describe_attack(self, length: float, before: Verdict, after: Verdict) -> str:
        where = "inside" if length < before.radius else "not inside"
        outcome = "is an abstention"
        if after.prediction >= 0:
            verb = "holds as" if after.prediction == before.prediction else "becomes"
            outcome = f"{verb} {self._subject.name(after.prediction)}"
        return f"After an attack of length {length:.3g}, {where} the radius, the answer {outcome}."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Adds a picture and a sentence, for viewers in which no widget runs."""
        picture = panels.side_by_side([bytes(panel.value) for panel in self.pictures])
        text = "Explorer"
        choice = self._drawn
        if choice is not None:
            title = f"Input {choice.row}, under {self._subject.noise_at(choice.factor)}."
            text = " ".join([title, *self._describe(choice, self._verdicts[choice])])
        static = {"image/png": base64.b64encode(picture).decode(), "text/plain": text}
        return super()._repr_mimebundle_(**options) | static


def _tick_within(tick: Tick, number: int, share: float) -> None:
    """Reports the progress at one factor as that of the whole sweep."""
    tick((number + share) / len(_FACTORS))


def _show(picture: widgets.Image, png: bytes) -> None:
    picture.value = png
    picture.layout.visibility = "visible"


def _lines(*texts: str) -> str:
    """As HTML in which they stay text. The first of several is bold."""
    lines = [html.escape(text) or "&nbsp;" for text in texts]
    if len(lines) > 1:
        lines[0] = f"<b>{lines[0]}</b>"
    body = "<br>".join(lines)
    return f'<div style="line-height: 1.5; color: var(--jp-ui-font-color1)">{body}</div>'
