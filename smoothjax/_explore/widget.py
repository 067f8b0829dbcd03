"""The explorer itself: it lays out the controls and the views, and turns the one into the other."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np
from IPython.display import display

from smoothjax._bounds.binomial import check_alpha, check_enough_samples
from smoothjax._explore import wording
from smoothjax._explore.dials import Dial
from smoothjax._explore.exploration import Exploration
from smoothjax._explore.markup import STYLE, paragraph, small_print
from smoothjax._explore.picker import Picker
from smoothjax._explore.still import LIVE_CLASS, Still
from smoothjax._explore.subject import Choice, Subject, ignore_progress, least_scale
from smoothjax._explore.view import FACTORS, AttackLength, Request, View
from smoothjax._explore.worker import Begin, Worker
from smoothjax._runs.run import Run
from smoothjax._validation import check_count, check_positive

_SAMPLES = [100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000]
_ALPHAS = [1e-6, 1e-4, 0.001, 0.01, 0.05]
_ATTACKS = [tenths / 10 for tenths in range(31)]


class Explorer(widgets.VBox):
    """What `explore` returns. Its methods for users are `choose`, `result` and `wait`."""

    def __init__(
        self,
        subjects: Sequence[Subject],
        run: Run | None,
        *,
        index: int | None,
        num_samples: int,
        alpha: float,
        attack: AttackLength,
    ) -> None:
        self._subject = subjects[0]
        noise = self._subject.noise
        # With a scale for each feature, the control is a factor on all of them.
        self._first_scale = 1.0 if np.ndim(noise.scale_as_given) else least_scale(noise)
        first = self._checked(index or 0, self._first_scale, num_samples, alpha, attack)

        names = ["First model: ", "Second model: "] if len(subjects) > 1 else [""]
        self._views = [View(subject, name) for subject, name in zip(subjects, names, strict=True)]
        self._still = Still()
        self._is_setting = False
        self._worker = Worker(self._replace_still)
        self._picker = Picker(self._subject, run, None if index is None else first.choice.index)
        self._comparison = widgets.HTML()
        self._make_dials(first)
        super().__init__(self._laid_out(), layout={"max_width": "980px"})
        self.add_class(LIVE_CLASS)

        # The first choice runs on the caller's thread, so that a mistake in the call raises there.
        self._update(self._values(), begin=lambda doing: ignore_progress)
        boxes = [dial.box for dial in (self.sigma, self.num_samples, self.alpha, self.attack)]
        for control in (self.input, *boxes, self._shortest):
            control.observe(lambda change: self._start(), "value")

    def choose(
        self,
        *,
        index: int | None = None,
        sigma: float | None = None,
        num_samples: int | None = None,
        alpha: float | None = None,
        attack: AttackLength | None = None,
    ) -> None:
        """Sets some controls. A bad value raises, and sets none.

        Args:
            sigma: The scale of the noise, or the factor on them if each feature has its own.
        """
        given = {
            "index": index,
            "sigma": sigma,
            "num_samples": num_samples,
            "alpha": alpha,
            "attack": attack,
        }
        values = self._values()
        values.update({name: value for name, value in given.items() if value is not None})
        self._checked(**values)
        self._is_setting = True
        self.input.value = int(values["index"])
        self.sigma.value = float(values["sigma"])
        self.num_samples.value = float(values["num_samples"])
        self.alpha.value = float(values["alpha"])
        self._shortest.value = values["attack"] == "shortest"
        if not self._shortest.value:
            self.attack.value = float(values["attack"])
        self._is_setting = False
        self._start()

    def wait(self) -> None:
        """Returns once the work on the present choice has ended."""
        self._worker.wait()

    def result(self, *, second: bool = False) -> Exploration:
        """Waits, and returns what is shown. It raises if the work failed or was stopped.

        Args:
            second: Gives the result of the model in `compare`.
        """
        if second and len(self._views) == 1:
            raise ValueError("There is no second model. Pass one to `explore` as `compare`.")
        self.wait()
        if self._worker.error is not None:
            raise self._worker.error
        return self._views[1 if second else 0].exploration()

    def _make_dials(self, first: Request) -> None:
        noise = self._subject.noise
        name = noise.scale_field_name
        if np.ndim(noise.scale_as_given):
            name += " ×"  # noqa: RUF001
        scales = [float(f"{self._first_scale * factor:.3g}") for factor in FACTORS]
        scales[FACTORS.index(1)] = self._first_scale
        self.input = self._picker.index
        self.sigma = Dial(name, scales, self._first_scale, "The scale of the noise")
        self.num_samples = Dial("samples", _SAMPLES, first.choice.num_samples, "Noisy copies")
        self.alpha = Dial("alpha", _ALPHAS, first.choice.alpha, "The chance of a wrong certificate")
        length = 0 if first.attack == "shortest" else first.attack
        self.attack = Dial("attack", _ATTACKS, length, "Its length, in certified radii")
        self._shortest = widgets.Checkbox(
            first.attack == "shortest",
            description="find the shortest attack",
            indent=False,
            disabled=noise.norm == 0,
            layout={"width": "190px", "margin": "2px 10px"},
        )
        self._enable_attack()

    def _enable_attack(self) -> None:
        self.attack.enable(not self._shortest.value and not self._shortest.disabled)

    def _laid_out(self) -> list[widgets.Widget]:
        """Two models have a column each, and their pictures of one kind are side by side."""
        views = self._views
        if len(views) == 1:
            views[0].words.add_class("smoothjax-wide")
        else:  # A picture that only one of them has must not shift the others.
            for view, side in zip(views, ("left", "right"), strict=True):
                for picture in view.pictures.values():
                    picture.add_class(f"smoothjax-{side}")
        cells = [view.words for view in views]
        cells += [view.table for view in views]
        cells += [view.pictures[place] for place in views[0].pictures for view in views]
        grid = {
            "grid_template_columns": "repeat(2, minmax(0, 1fr))",
            "grid_gap": "0 12px",
            "align_content": "flex-start",
            "min_height": "440px",  # The page would jump each time that the views are cleared.
        }
        dials = [self.sigma, self.num_samples, self.alpha, self.attack, self._shortest]
        return [
            widgets.HTML(STYLE + self._still.hiding_rule, layout={"display": "none"}),
            self._picker,
            widgets.Box(dials, layout={"flex_flow": "row wrap"}),
            self._worker,
            self._comparison,
            widgets.GridBox(cells, layout=grid),
            widgets.HTML(small_print(wording.caveat(self._subject.noise))),
        ]

    def _values(self) -> dict[str, Any]:
        samples = self.num_samples.value
        return {
            "index": self.input.value,
            "sigma": self.sigma.value,
            "num_samples": int(samples) if samples.is_integer() else samples,
            "alpha": self.alpha.value,
            "attack": "shortest" if self._shortest.value else self.attack.value,
        }

    def _checked(
        self, index: int, sigma: float, num_samples: int, alpha: float, attack: AttackLength
    ) -> Request:
        noise = self._subject.noise
        size = len(self._subject.data)
        if not isinstance(index, numbers.Integral) or not 0 <= index < size:
            raise ValueError(f"The index of an input is from 0 to {size - 1:,}, not {index!r}.")
        if np.ndim(sigma):
            raise ValueError("`sigma` is one number. If each feature has its own, it is a factor.")
        check_positive(noise.scale_field_name, sigma)
        if isinstance(num_samples, float):
            raise TypeError(f"The number of samples must be an integer, not {num_samples}.")
        check_enough_samples(check_count("num_samples", num_samples), check_alpha(alpha))
        if not isinstance(attack, numbers.Real) and attack != "shortest":
            raise ValueError(f'`attack` must be a length in radii or "shortest", not {attack!r}.')
        if attack != "shortest":
            check_positive("attack", attack, or_zero=True)
        if attack and noise.norm == 0:
            raise ValueError(f"There is no attack under {type(noise).__name__}. Leave it out.")
        factor = float(sigma) / self._first_scale
        return Request(Choice(int(index), factor, int(num_samples), float(alpha)), attack)

    def _start(self) -> None:
        if self._is_setting:
            return
        self._enable_attack()
        # The values are read now, since the controls may have moved on by the time that it runs.
        self._worker.start(functools.partial(self._update, self._values()))

    def _update(self, values: dict[str, Any], begin: Begin) -> None:
        self._comparison.value = ""
        for view in self._views:
            view.clear()
        request = self._checked(**values)
        for view in self._views:
            view.certify(request, begin)
        self._comparison.value = paragraph(self._compared())
        for view in self._views:
            view.inspect(request, begin)
        for view in self._views:
            view.sweep(request, begin)

    def _compared(self) -> list[str]:
        """A sentence on two models, once both have a verdict."""
        verdicts = [view.verdict for view in self._views if view.verdict is not None]
        return [wording.describe_comparison(self._subject, *verdicts)] if len(verdicts) == 2 else []

    def _still_bundle(self) -> dict[str, str]:
        views = [view for view in self._views if view.verdict is not None]
        paragraphs = []
        for view in views:
            assert view.verdict is not None
            paragraphs += [[wording.describe_choice(view.verdict)], view.sentences]
        if self._worker.error is not None:
            paragraphs.append([f"Unfinished: {wording.message_of(self._worker.error)}"])
        drawings = [
            view.drawings[place]
            for place in self._views[0].pictures
            for view in views
            # Two models' pictures stay in their columns only if both have them.
            if all(place in other.drawings for other in views)
        ]
        tables = "".join(view.table.value for view in views)
        return self._still.bundle(paragraphs, drawings, tables)

    def _replace_still(self) -> None:
        if self._still.is_displayed:
            self._still.replace(self._still_bundle())

    def _ipython_display_(self) -> None:
        self.wait()
        # Where no widget runs, this output shows nothing, and the still speaks for it.
        display(self._repr_mimebundle_() | {"text/plain": ""}, raw=True)
        self._still.show(self._still_bundle())
