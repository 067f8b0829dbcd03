"""The sigma of a run: from its noise, or from its name if its radii confirm that.

A published log has no settings. But its largest radius is nearly always that of unanimous votes,
which is a known multiple of sigma for each usual number of samples. That checks a number in the
log's name, and gives the log's ceiling.
"""

import dataclasses
import math
import re
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from smoothjax._noise.gaussian import Gaussian
from smoothjax._runs.run import Run

_NAME = re.compile(
    r"""
    (?P<method>.*?)
    (?:^|[-_\ /\\]+)                # The start of the name, or a separator.
    (?:(?:sigma|noise)[-_=\ ]*)?
    (?P<sigma>\d+(?:\.\d+)?)
    (?:\.(?:tsv|csv|txt|log))?
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_SEED = re.compile(r"(^seed[-_= ]?\d+[-_ /\\]+|[-_ /\\]+seed[-_= ]?\d+)", re.IGNORECASE)
_SAYS_SIGMA = re.compile(r"(?:sigma|noise)[-_= ]*(\d+(?:\.\d+)?)", re.IGNORECASE)

# The radius of unanimous votes, in sigmas, for alpha = 0.001 and 1,000 to 1,000,000 samples.
_USUAL_CEILINGS = [NormalDist().inv_cdf(0.001 ** (1 / 10**power)) for power in (3, 4, 5, 6)]
PUBLISHED_ROUNDING = 0.006  # Published radii have three significant digits.
# The range in which the largest radius of any log lies, in sigmas. 7 would take 10^12 samples.
_LEAST_POSSIBLE = 0.5
_MOST_POSSIBLE = 7
_REMEDY = "State it with `read_run(path, sigma=...)` or `--sigma`."


class NameParts(NamedTuple):
    """A name such as `macer-0.25`. The number at its end may or may not be a sigma."""

    method: str
    number: float | None


def without_seed(name: str) -> str:
    """Turns `macer-0.25-seed2` or `macer/seed_2/noise_0.25` into the name that its seeds share."""
    return _SEED.sub("", name) or name


def split_name(name: str) -> NameParts:
    """Splits `macer-0.25` or `macer/sigma_0.25.tsv` into `macer` and 0.25."""
    match = _NAME.fullmatch(without_seed(name))
    if match is None:
        return NameParts(name, None)
    return NameParts(match["method"] or "run", float(match["sigma"]))


def known_sigma(run: Run, label: str) -> float | None:
    """The sigma, if it is one number that the noise states or that a name and the radii agree on.

    `label` is the caller's name for the run.
    """
    scale = _stated_scale(run)
    if scale is None:
        return _confirmed_sigma(run, label)
    return single_sigma(scale)


def single_sigma(scale: np.ndarray) -> float | None:
    """The scale of some noise, if it is the same for every feature."""
    values = np.unique(scale)
    if len(values) != 1:
        return None
    return float(f"{values[0]:.6g}")  # Six digits make float32's 0.12 equal the 0.12 in a name.


def with_sigma(run: Run, label: str) -> Run:
    """Gives a published log the sigma in its name or `label`. If unsure, it raises."""
    if run.settings:
        return run
    confirmed = _confirmed_sigma(run, label)
    if run.noise is None:
        sigma = confirmed or _spelled_out_sigma(run, label)
        return dataclasses.replace(run, noise=Gaussian(sigma))
    given = known_sigma(run, label)
    if confirmed and given and given != confirmed:
        raise ValueError(
            f"{run.name} was given the sigma {given:g}, but its name and its radii both say "
            f"{confirmed:g}. Leave out `sigma=` or `--sigma`, or give each log its own."
        )
    return run


def published_ceiling(run: Run, sigma: float | None) -> float:
    """The ceiling of a log without settings, if its rows show it. Otherwise it is infinite."""
    largest = float(run.radius.max(initial=0))
    if run.count is not None and run.num_samples is not None and run._stop_text == "none":
        # A log of ours has the votes. Those of a top-k run say nothing of its radii.
        unanimous = (run.count == run.num_samples) & (run.radius > 0)
        if run.task is None and unanimous.any():
            return largest
    # One input could have such a radius by chance. At a ceiling, they pile up.
    piled_up = np.sum(run.radius == largest) > 1
    if sigma is not None and piled_up and _confirms(run, sigma):
        return largest
    return math.inf


def _numbers_in_names(run: Run, label: str) -> list[float]:
    numbers = [split_name(name).number for name in (label, run.name)]
    return [number for number in numbers if number]


def _confirmed_sigma(run: Run, label: str) -> float | None:
    for number in _numbers_in_names(run, label):
        if _confirms(run, number):
            return number
    return None


def _confirms(run: Run, sigma: float) -> bool:
    """Whether the largest radius is that of unanimous votes at this sigma, in a usual run."""
    if run.norm != 2:
        return False
    largest = run.radius.max(initial=0) / sigma
    return any(math.isclose(largest, c, rel_tol=PUBLISHED_ROUNDING) for c in _USUAL_CEILINGS)


def _spelled_out_sigma(run: Run, label: str) -> float:
    """A number that a name calls `sigma` or `noise`, unless the radii rule it out."""
    numbers = _numbers_in_names(run, label)
    if not numbers:
        raise ValueError(
            f"The sigma of {run.name} is unknown: its log has no settings, and its name does not "
            f"end in a sigma, as `macer-0.25` does. {_REMEDY}"
        )
    largest = run.radius.max(initial=0)
    for text in _SAYS_SIGMA.findall(f"{label} {run.name}"):
        sigma = float(text)
        if sigma in numbers and _LEAST_POSSIBLE <= largest / sigma <= _MOST_POSSIBLE:
            return sigma
    raise ValueError(
        f"The sigma of {run.name} is unknown: its largest radius, {largest:.3g}, does not confirm "
        f"the {numbers[0]:g} in its name. {_REMEDY}"
    )


def _stated_scale(run: Run) -> np.ndarray | None:
    """The noise's scale. For a family that is not imported, that is its first stored field."""
    if run.noise is not None:
        return np.asarray(run.noise.scale_as_given)
    if run._settings is None:
        return None
    fields = [value for name, value in run._settings.noise.items() if name != "kind"]
    return np.asarray(fields[0]) if fields else None
