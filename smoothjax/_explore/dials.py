"""The controls for numbers: a slider of usual values, beside a box for an exact one."""

from collections.abc import Sequence

import ipywidgets as widgets
import numpy as np


class Dial(widgets.HBox):
    """The box holds the value. The slider writes to it, and follows it as closely as it can.

    The box has no limits, since it would change a value outside them without a word.
    """

    def __init__(self, name: str, usual: Sequence[float], value: float, hint: str) -> None:
        self._usual = np.array(usual)
        self._is_following = False
        self.slider = widgets.SelectionSlider(
            options=usual,
            description=name,
            readout=False,
            continuous_update=False,
            tooltip=hint,
            style={"description_width": "64px"},
            layout={"width": "210px"},
        )
        # `IntText` would read 1e6 as 1.
        self.box = widgets.FloatText(value, tooltip=hint, layout={"width": "88px"})
        super().__init__([self.slider, self.box])
        self._follow()
        self.box.observe(lambda change: self._follow(), "value")
        self.slider.observe(lambda change: self._slide(), "value")

    @property
    def value(self) -> float:
        return self.box.value

    @value.setter
    def value(self, value: float) -> None:
        self.box.value = value

    def enable(self, is_enabled: bool) -> None:
        self.slider.disabled = not is_enabled
        self.box.disabled = not is_enabled

    def _slide(self) -> None:
        if not self._is_following:
            self.box.value = self.slider.value

    def _follow(self) -> None:
        self._is_following = True
        self.slider.index = int(np.abs(self._usual - self.box.value).argmin())
        self._is_following = False
