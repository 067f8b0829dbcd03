"""A radius in sigmas, and what it allows each column of a table.

With a sigma for each column, the certified region is every `delta` with `|delta / sigma| < s`, in
the norm of the noise. Here `s` is the *radius in sigmas*, which no column's unit changes. The plain
radius is `s` times the smallest sigma above 0, so `s` can be had back from it.

A column's *allowance* is how far it may move. If it moves alone, that is `s` times its sigma. If
all `d` noisy columns move at once, it is `d^(1 / norm)` times less, which puts the corners of the
box on the edge of the region.

The factors here are in float64, for logs and for print. `Certificate` has the same in JAX.
"""

from collections.abc import Sequence

import numpy as np

from smoothjax._display import format_amount, format_table
from smoothjax._noise.base import Noise, Shape
from smoothjax._noise.gaussian import Gaussian
from smoothjax._noise.laplace import Laplace
from smoothjax._noise.quantized import QuantizedGaussian
from smoothjax._noise.uniform import Uniform

# Their regions stretch with each feature's scale. Any other family, even a subclass of one of
# these, promises only the ball of its radius.
_STRETCHING = (Gaussian, Laplace, Uniform)


def why_no_sigmas(noise: Noise) -> str | None:
    """Says why this noise has no radius in sigmas and no allowances, if it has none."""
    family = type(noise).__name__
    if noise.norm == 0:
        return f"The radius of {family} counts features, so it has no sigmas and no allowances."
    if np.ndim(noise.scale_as_given) and type(noise) not in _STRETCHING:
        return (
            f"{family} has a scale for each feature, but is known to certify only the ball of its "
            "radius. Sigmas and allowances need one scale, or `Gaussian`, `Laplace` or `Uniform`."
        )
    return None


def check_has_sigmas(noise: Noise) -> None:
    reason = why_no_sigmas(noise)
    if reason:
        raise ValueError(reason)


def sigmas_of(noise: Noise) -> np.ndarray:
    """The scale that was sampled with, to the last bit."""
    check_has_sigmas(noise)
    return np.asarray(noise.scale_as_given, float)


def has_unequal_sigmas(noise: Noise | None, shape: Shape | None) -> bool:
    """Whether the noisy columns of a table have different sigmas. `shape` may be unknown.

    The plain radius then follows the unit of the column with the smallest, and means little.
    """
    if noise is None or why_no_sigmas(noise):
        return False
    sigmas = sigmas_of(noise)
    is_table = sigmas.ndim == 1 and (shape is None or len(shape) == 1)
    return is_table and len(np.unique(sigmas[sigmas > 0])) > 1


def sigmas_per_radius(noise: Noise) -> float:
    """What turns a plain radius into one in sigmas."""
    sigmas = sigmas_of(noise)
    return float(1 / sigmas[sigmas > 0].min())


def allowances_per_radius(noise: Noise, shape: Shape, *, at_once: bool) -> np.ndarray:
    """What turns a plain radius into the allowance of each feature of one input."""
    sigmas = np.broadcast_to(sigmas_of(noise), shape)
    alone = sigmas * sigmas_per_radius(noise)
    if not at_once:
        return alone
    return alone / np.count_nonzero(sigmas) ** (1 / noise.norm)


def column_titles(titles: Sequence[str], shape: Shape) -> list[str]:
    """A title for each column of a table. Without any, they are numbered from 1, as in a file."""
    if len(shape) != 1:
        raise ValueError(
            f"Only the row of a table has columns, but one input has shape {shape}. `allowances` "
            "gives an array for any shape."
        )
    if not len(titles):
        return [f"column {number}" for number in range(1, shape[0] + 1)]
    if len(titles) != shape[0]:
        raise ValueError(f"There are {len(titles)} titles for the {shape[0]} columns of an input.")
    return [str(title) for title in titles]


def allowances_in_words(claim: str, radius: float, noise: Noise, titles: Sequence[str]) -> str:
    """A sentence that begins with `claim`, and a table of both allowances of each column."""
    shape = (len(titles),)
    alone = radius * allowances_per_radius(noise, shape, at_once=False)
    together = radius * allowances_per_radius(noise, shape, at_once=True)
    rows = [
        [title, format_amount(first), format_amount(second)]
        for title, first, second in zip(titles, alone, together, strict=True)
        if first > 0
    ]
    lines = [
        f"{claim} if just one column moves, up or down, by less than its first figure,",
        "or if all of them move at once, each by less than its second.",
        format_table(["column", "one at a time", "all at once"], rows, "plain"),
    ]
    fixed = [title for title, allowance in zip(titles, alone, strict=True) if allowance == 0]
    if fixed:
        lines.append(f"These may not change: {', '.join(fixed)}.")
    if isinstance(noise, QuantizedGaussian):
        lines.append(f"Each move must end on the grid of {noise.levels:,} values from 0 to 1.")
    return "\n".join(lines)
