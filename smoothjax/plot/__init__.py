"""Pictures of bounds, votes, regions and runs. They need the `examples` extra.

Each function draws on the Matplotlib axes `ax`, or on a new figure, and returns the axes.
With `group=True`, the curves of runs take an array of axes, with a panel for each sigma.
"""

from smoothjax.plot._curves import certified_accuracy, top_probability
from smoothjax.plot._inputs import noisy_images, segmentation, votes
from smoothjax.plot._plane import certified_regions, decision_regions
from smoothjax.plot._shifts import shift_bound, shifted_gaussians

__all__ = [
    "certified_accuracy",
    "certified_regions",
    "decision_regions",
    "noisy_images",
    "segmentation",
    "shift_bound",
    "shifted_gaussians",
    "top_probability",
    "votes",
]
