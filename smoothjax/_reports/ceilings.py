"""Comparing runs that can reach different radii.

A run's ceiling is the radius of unanimous votes. More samples raise it, and with it the average
radius of the very same model. Cutting every radius down to one ceiling takes that advantage away.
"""

import math
import numbers
from typing import Literal

from smoothjax._display import format_radius
from smoothjax._reports.results import Result
from smoothjax._validation import warn

Ceiling = float | Literal["lowest"] | None

_NOTICEABLE = 0.01  # The share of an average radius that a higher ceiling may add without a word.


def common_ceiling(results: list[Result], asked: float | Literal["lowest"]) -> float:
    """The radius to which these results are cut."""
    if isinstance(asked, numbers.Real) and not isinstance(asked, bool) and asked > 0:
        return float(asked)
    if asked != "lowest":
        raise ValueError(f'`ceiling` must be "lowest" or a positive radius, not {asked!r}.')
    lowest = min(result.ceiling for result in results)
    for result in results:
        # A log whose ceiling is not known is safe only if it has reached the others'.
        if math.isinf(result.ceiling) and result.largest_radius < lowest:
            raise ValueError(
                f"The ceiling of {result.name} is not known, and may be the lowest: its log has no "
                f"settings, and its largest radius is {format_radius(result.largest_radius)}. Give "
                "a radius as `ceiling` or --ceiling."
            )
    return lowest


def warn_of_unequal_ceilings(results: list[Result]) -> None:
    """Warns, once, if a run owes part of its average radius to a higher ceiling at its sigma."""
    lowest_at: dict[float, Result] = {}
    comparable = [result for result in results if result.measures_average and len(result)]
    for result in sorted(comparable, key=lambda result: result.ceiling):
        if result.sigma is None:
            continue
        lowest = lowest_at.setdefault(result.sigma, result)
        if result.largest_radius <= lowest.ceiling or result.claim != lowest.claim:
            continue
        average = result.earned_radius().mean()
        cut = result.capped(lowest.ceiling).earned_radius().mean()
        if average - cut > _NOTICEABLE * average:
            warn(
                f"{lowest.name} can certify at most {format_radius(lowest.ceiling)}, and "
                f"{result.name} has larger radii, which raise its ACR. To compare them at the "
                'lower ceiling, pass `ceiling="lowest"` or `--ceiling lowest`.'
            )
            return
