"""Telling the user of a long run how long it will take, and how to shorten it."""

import sys

from tqdm import tqdm

from smoothjax._display import format_duration
from smoothjax._sampling.stream import Update

LONG_SECONDS = 300  # A longer run says how long it will take.
DEFAULT_BUDGET = 1000  # Of `estimate`, in samples for each input.
_WARM_UP = 3  # The first slices compile, or are short.
_TIMED = 10  # The slices after those, which show the pace.


class Forecast:
    """Watches the first slices of a run, and then speaks once.

    Args:
        estimable: Whether `estimate` can give the same figures.
    """

    def __init__(self, num_inputs: int, samples_each: int, stops: bool, estimable: bool) -> None:
        self._estimate_samples = num_inputs * DEFAULT_BUDGET
        self._suggests_estimate = estimable and samples_each > 2 * DEFAULT_BUDGET
        self._samples = num_inputs * samples_each
        self._stops = stops
        self._slices = 0
        self._timed_samples = 0
        self._timed_seconds = 0.0

    def follow(self, update: Update) -> None:
        self._slices += 1
        if self._slices > _WARM_UP:
            self._timed_samples += update.samples
            self._timed_seconds += update.seconds
        if self._slices == _WARM_UP + _TIMED and self._timed_samples:
            pace = self._timed_samples / self._timed_seconds
            if self._samples / pace > LONG_SECONDS:
                tqdm.write(self._message(pace), sys.stderr)

    def _message(self, pace: float) -> str:
        duration = format_duration(self._samples / pace)
        fewer = "take fewer inputs (--every) or fewer samples (--num-samples)"
        if self._stops:
            cost = f"Up to {self._samples:,} samples take at most {duration}."
            remedies = fewer
        else:
            cost = f"{self._samples:,} samples take about {duration}."
            remedies = f"stop early (--stop-within or --stop-at, or `stop`), {fewer}"
        sentences = [cost, f"To shorten that, {remedies}.", "An interrupted log resumes."]
        if self._suggests_estimate:
            sentences.append(
                "If you need only the table, and no certificate for each input, `estimate` gives "
                f"it with error bars in about {format_duration(self._estimate_samples / pace)}."
            )
        return " ".join(sentences)
