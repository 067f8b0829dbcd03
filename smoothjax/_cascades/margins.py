"""Choosing a cascade's margins from what each stage says of the same noisy copies.

The stages are taken from the back. Each gets the smallest margin at which the cascade from there on
still keeps its part of the last stage's average radius.
"""

import numpy as np

from smoothjax._certification.statistics import radius_from_counts
from smoothjax._noise.base import Noise

_TRIED_SHARES = np.linspace(1, 0, 101)  # Of the rows, that a stage may pass on.


def choose_margins(
    votes: np.ndarray, leads: np.ndarray, labels: np.ndarray | None, noise: Noise, max_loss: float
) -> list[float]:
    """From each stage's class and lead, both shaped `[stages, inputs, samples]`."""
    if np.isnan(leads).any() or not leads.size:
        raise ValueError("Calibration needs some inputs, and finite logits from every stage.")
    num_stages, _, num_samples = votes.shape
    truth = labels
    if truth is None:
        truth = np.array([np.bincount(row).argmax() for row in votes[-1].astype(int)])
    is_right = votes == truth[:, None]
    radius_of_count = np.asarray(radius_from_counts(np.arange(num_samples + 1), num_samples, noise))
    best = radius_of_count[is_right[-1].sum(1)]
    if not best.any():
        raise ValueError("The last stage certifies no input, so no margin can be chosen.")

    def loss(right: np.ndarray) -> float:
        losses = best - radius_of_count[right.sum(1)]
        if labels is None:  # Agreeing with the last stage more than it does itself is no gain.
            losses = np.maximum(losses, 0)
        return losses.sum()

    margins: list[float] = []
    right_later = is_right[-1]  # Whether the stages behind this one, together, get a row right.
    for stage in reversed(range(num_stages - 1)):
        allowed = max_loss * (len(margins) + 1) / (num_stages - 1) * best.sum()
        margin = np.inf
        for smaller in [*np.quantile(leads[stage], _TRIED_SHARES), 0]:
            if loss(np.where(leads[stage] >= smaller, is_right[stage], right_later)) > allowed:
                break
            margin = float(smaller)
        right_later = np.where(leads[stage] >= margin, is_right[stage], right_later)
        margins.insert(0, margin)
    return margins
