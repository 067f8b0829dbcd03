"""Noticing that a run is no better than chance, as when its labels do not fit the model."""

import collections
import math

import numpy as np

from smoothjax._runs.run import Run
from smoothjax._validation import warn

_ENOUGH = 100  # Inputs after which accuracy near chance is reported.
_LOPSIDED = 0.1  # How far the largest class's share of them may exceed that in the whole run.


def rows_to_judge(labels: np.ndarray) -> int:
    """How many of the first inputs are enough to judge accuracy: more if sorted by class."""
    largest_share = np.unique(labels, return_counts=True)[1].max(initial=0) / max(len(labels), 1)
    counts, most = collections.Counter[int](), 0
    for rows, label in enumerate(labels.tolist(), 1):
        counts[label] += 1
        most = max(most, counts[label])
        if rows >= _ENOUGH and most / rows <= largest_share + _LOPSIDED:
            return rows
    return len(labels)


def warn_near_chance(run: Run, num_logits: int) -> None:
    """Warns if guessing, or the model's own answers in a random order, would do about as well."""
    if len(run) < _ENOUGH // 4:
        return
    labels = np.bincount(run.label, minlength=num_logits)
    answers = np.bincount(run.prediction[run.prediction >= 0], minlength=num_logits)
    varied = len(run) - labels.max() >= _ENOUGH // 10
    chance = max(1 / num_logits, varied * float(labels @ answers) / len(run) ** 2)
    margin = max(2.5 * math.sqrt(chance * (1 - chance) / len(run)), 0.03 * (1 - chance))
    if (accuracy := run.correct.mean()) < chance + margin:
        warn(
            f"Accuracy is {accuracy:.0%} on the first {len(run)} inputs, where chance is "
            f"{chance:.1%}. The usual causes: the pixel scale ([0, 1] or [0, 255]), channels first "
            "or last, normalisation that is missing from the model, the label order, weights that "
            "were not loaded, or a model not trained with noise.",
        )
