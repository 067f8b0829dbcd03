"""The progress bar of `fit`, and the sentence that says how long a long training will take.

A cheap step takes a fraction of the time of the others. So both count *passes*: a pass is one noisy
copy of the batch going through the model, forwards or backwards.
"""

import sys
import time
from typing import Self

from tqdm import tqdm

from smoothjax._display import format_duration, progress_bar
from smoothjax._training.recipe import Recipe

_PASSES_FOR_A_COPY = 3  # Its logits, and the gradients in the activations and in the weights.
_PASSES_FOR_A_MOVE = 2
_UNTIMED_STEPS = 3  # They compile, or do not yet wait for the device.
_TIMED_SECONDS = 10
_LONG_SECONDS = 60
_WITHOUT_COUNTS = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


class Progress:
    """Follows the steps of a recipe, of which some may be done already."""

    def __init__(self, shown: bool, recipe: Recipe, steps_done: int) -> None:
        self._cheap_steps = recipe._cheap_steps
        full_passes = _PASSES_FOR_A_COPY * recipe.num_samples + _PASSES_FOR_A_MOVE
        self._cheap_cost = _PASSES_FOR_A_COPY / full_passes
        self._first_step = steps_done
        self._steps_done = steps_done
        self._total = self._cost_of(recipe._steps)
        layout = _WITHOUT_COUNTS if self._cheap_steps else None
        self._bar = progress_bar(
            shown, "step", self._total, self._cost_of(steps_done), layout=layout
        )
        self._may_speak = shown
        self._timed_from = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def show(self, figures: dict[str, float]) -> None:
        self._bar.set_postfix(figures, refresh=False)

    def tick(self) -> None:
        """One more step is done."""
        self._steps_done += 1
        self._bar.update(self._cost_of(self._steps_done) - self._bar.n)
        first_timed = self._first_step + _UNTIMED_STEPS
        if self._steps_done <= first_timed:
            self._timed_from = time.monotonic()
            return
        seconds = time.monotonic() - self._timed_from
        if self._may_speak and seconds > _TIMED_SECONDS:
            self._may_speak = False
            done = self._cost_of(self._steps_done)
            left = seconds * (self._total - done) / (done - self._cost_of(first_timed))
            if left > _LONG_SECONDS:
                tqdm.write(f"The steps will take about {format_duration(left)}.", sys.stderr)

    def _cost_of(self, steps: int) -> float:
        """Of the first so many steps, where a step that is not cheap counts as 1."""
        cheap = min(steps, self._cheap_steps)
        if not cheap:
            return steps  # An integer, which the bar shows as a count.
        return steps - cheap + cheap * self._cheap_cost
