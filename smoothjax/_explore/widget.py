"""The controls, and the thread that answers them."""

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

_FACTORS = [2 ** (power / 2) for power in range(-4, 5)]
_CAVEAT = (
    "Browsing over values of {0} certifies nothing. A radius holds only for the classifier with "
    "that one {0}, which must be fixed for all inputs before they are certified."
)


class _Stopped(Exception):
    """A newer choice has come, or the button was pressed."""


class Explorer(widgets.VBox):
    """What `explore` returns. Each control is an attribute."""

    def __init__(
        self, subject: Subject, labels: Mapping[int, int], listed: Mapping[int, str]
    ) -> None:
        self._subject, self._labels, self._turn = subject, labels, 0
        self._worker = concurrent.futures.ThreadPoolExecutor(1)
        self._work: concurrent.futures.Future | None = None
        self._verdicts: dict[Choice, Verdict] = {}
        self._drawn: Choice | None = None
        name = subject.noise.scale_field_name

        def title(row: int) -> str:
            parts = str(row), subject.name(labels[row]) if row in labels else "", listed[row]
            return ", ".join(filter(None, parts))

        slider = functools.partial(widgets.SelectionSlider, continuous_update=False)
        self.input = widgets.Dropdown(options=[(title(r), r) for r in listed], description="input")
        scales = [(f"{subject.scale_at(factor):.3g}", factor) for factor in _FACTORS]
        self.sigma = slider(options=scales, value=1, description=name)
        sizes = [(f"{n:,}", n) for n in FEWEST_SAMPLES * 10 ** np.arange(4)]
        self.num_samples = slider(options=sizes, value=1000, description="samples")
        self.alpha = slider(
            options=[1e-6, 1e-4, 0.001, 0.01, 0.05], value=0.001, description="alpha"
        )
        self.attack = widgets.FloatSlider(
            0, min=0, max=3, step=0.1, description="attack", continuous_update=False,
            readout_format=".1f", disabled=not subject.noise.norm,
            tooltip="The length of the attack, in certified radii.",
        )  # fmt: skip
        self.stop = widgets.Button(description="Stop", layout={"width": "80px"})
        self.progress = widgets.FloatProgress(0, max=1, layout={"width": "200px"})
        self.answer, self.message = widgets.HTML(), widgets.HTML()
        self.pictures = [widgets.Image(layout={"width": "380px"}) for _ in range(4)]
        self._busy = widgets.HBox([self.progress, self.stop], layout={"visibility": "hidden"})
        controls = [self.input, self.sigma, self.num_samples, self.alpha, self.attack]
        wrapping = {"flex_flow": "row wrap", "align_items": "flex-start", "max_width": "930px"}
        super().__init__([
            widgets.Box([*controls, self._busy], layout=wrapping), self.answer, self.message,
            widgets.Box(self.pictures, layout=wrapping), widgets.HTML(_lines(_CAVEAT.format(name))),
        ])  # fmt: skip
        self._update(self._choice, 0, lambda _: None)  # A mistake in the call raises here.
        for control in controls:
            control.observe(lambda _: self._start(), "value")
        self.stop.on_click(lambda _: self._halt())

    def wait(self) -> None:
        """Returns once the widget shows what its controls are set to."""
        if self._work is not None:
            self._work.result()

    @property
    def _choice(self) -> Choice:
        size = int(self.num_samples.value)
        return Choice(self.input.value, self.sigma.value, size, self.alpha.value)

    def _halt(self) -> None:
        self._turn += 1
        self._busy.layout.visibility = "hidden"
        self.message.value = _lines("Stopped. Move a control to go on.")

    def _start(self) -> None:
        self._turn = turn = self._turn + 1
        choice, length = self._choice, self.attack.value
        self.message.value, self._busy.layout.visibility = "", "visible"

        def tick(share: float) -> None:
            if turn != self._turn:
                raise _Stopped
            self.progress.value = share

        def work() -> None:
            try:
                self._update(choice, length, tick)
            except _Stopped:
                return
            except Exception as error:
                self.message.value = _lines(f"This choice failed. {error}")
            if turn == self._turn:
                self._busy.layout.visibility = "hidden"

        self._work = self._worker.submit(work)

    def _update(self, choice: Choice, length: float, tick: Tick) -> None:
        """Shows the certificate first. What belongs to an earlier choice is hidden meanwhile."""
        tick(0)
        subject, (inputs, votes, gradient, sweep) = self._subject, self.pictures
        fresh, self._drawn = choice != self._drawn, None
        if fresh:
            self.answer.value = _lines("Sampling…", "", "")
            for picture in self.pictures:
                picture.layout.visibility = "hidden"
        verdict = self._verdict(choice, tick)
        said = self._describe(choice, verdict)
        self.answer.value = _lines(*said, "Attacking…" * bool(length))
        label = int(verdict.votes.argmax())
        shift = np.zeros(subject.data.inputs.shape[1:], np.float32)
        if fresh:
            _show(votes, panels.votes_panel(subject, choice, verdict))
        if length:
            reach = length * (verdict.radius or subject.scale_at(choice.factor))
            shift = subject.attack(choice, label, reach, tick)
            after = subject.verdict(choice, tick, shift)
            self.answer.value = _lines(*said, self._describe_attack(reach, verdict, after))
        _show(inputs, panels.input_panel(subject, choice, verdict, shift))
        if fresh:
            tick(0)
            slope = subject.gradient(choice, label) if subject.noise.norm else None
            _show(gradient, panels.gradient_panel(subject, choice, slope))
            _show(sweep, panels.sweep_panel(subject, choice, self._sweep(choice, tick)))
        self._drawn = choice

    def _verdict(self, choice: Choice, tick: Tick) -> Verdict:
        if choice not in self._verdicts:
            self._verdicts[choice] = self._subject.verdict(choice, tick)
        return self._verdicts[choice]

    def _sweep(self, choice: Choice, tick: Tick) -> list[tuple[float, Verdict]]:
        found = []
        for number, factor in enumerate(_FACTORS):
            part = functools.partial(_tick_within, tick, number)
            with contextlib.suppress(ValueError):  # A denoiser, for one, takes a single sigma.
                found.append((factor, self._verdict(choice._replace(factor=factor), part)))
        return found

    def _describe(self, choice: Choice, verdict: Verdict) -> tuple[str, str]:
        name, label = self._subject.name, self._labels.get(choice.row)
        votes = f"{verdict.top_votes:,} of {choice.num_samples:,} votes"
        most = f"The ceiling for so many samples is {format_radius(verdict.ceiling)}."
        if verdict.prediction < 0:
            why = Reason(verdict.reason).name.lower().replace("_", " ")
            return f"Abstains: {why}.", f"The selected class has {votes}. {most}"
        first = f"Certified as {name(verdict.prediction)} to radius {format_radius(verdict.radius)}"
        if label not in (None, verdict.prediction):
            first += f", which is wrong: the label is {name(label or 0)}"
        bound = math.floor(verdict.bound * 1e5) / 1e5
        return f"{first}.", f"{votes} prove a probability above {bound}. {most}"

    def _describe_attack(self, length: float, before: Verdict, after: Verdict) -> str:
        where = "inside" if length < before.radius else "not inside"
        outcome = "is an abstention"
        if after.prediction >= 0:
            verb = "holds as" if after.prediction == before.prediction else "becomes"
            outcome = f"{verb} {self._subject.name(after.prediction)}"
        return f"After an attack of length {length:.3g}, {where} the radius, the answer {outcome}."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        picture = panels.side_by_side([bytes(panel.value) for panel in self.pictures])
        drawn = None
        if (choice := self._drawn) is not None:
            title = f"Input {choice.row}, under {self._subject.noise_at(choice.factor)}."
            drawn = " ".join([title, *self._describe(choice, self._verdicts[choice])])
        static = {
            "image/png": base64.b64encode(picture).decode(),
            "text/plain": drawn or "Explorer",
        }
        return super()._repr_mimebundle_(**options) | static


def _tick_within(tick: Tick, number: int, share: float) -> None:
    tick((number + share) / len(_FACTORS))


def _show(picture: widgets.Image, png: bytes) -> None:
    picture.value, picture.layout.visibility = png, "visible"


def _lines(*texts: str) -> str:
    """As HTML in which they stay text. The first of several is bold."""
    first, *rest = (html.escape(text) or "&nbsp;" for text in texts)
    lines = "<br>".join([f"<b>{first}</b>" if rest else first, *rest])
    return f'<div style="line-height: 1.5; color: var(--jp-ui-font-color1)">{lines}</div>'
